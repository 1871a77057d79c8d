# DKMS would sign with a key that it makes up and nobody trusts. Signing is the Module's `sign`.
# It installs nothing here, yet it insists on a DEST_MODULE_LOCATION for each module.
# KERNEL_FULL_VERSION lacks a kernel's trailing +, and some depmods look in usr/lib/modules.
RUN set -e; \
    echo 'sign_file=/nonexistent' >> /etc/dkms/framework.conf; \
    echo 'for i in 0 "${!BUILT_MODULE_NAME[@]}"; do DEST_MODULE_LOCATION[i]=/updates; done' \
        > "/etc/dkms/$DKMS_NAME.conf"; \
    tree="/var/lib/dkms/$DKMS_NAME/$DKMS_VERSION" kernel="$KERNEL_FULL_VERSION"; \
    [ -d "/lib/modules/$kernel/build" ] || [ ! -d "/lib/modules/$kernel+" ] || kernel="$kernel+"; \
    dkms build -m "$DKMS_NAME" -v "$DKMS_VERSION" -k "$kernel" \
        || { tail -n 20 "$tree/build/make.log" 2> /dev/null; exit 1; }; \
    install -D -m 644 -t "/opt/lib/modules/$KERNEL_FULL_VERSION/extra" "$tree/$kernel"/*/module/*.ko*; \
    ln -s . /opt/usr; \
    depmod -b /opt "$KERNEL_FULL_VERSION"

FROM ${BASE_IMAGE}
COPY --from=build /opt/lib/modules /opt/lib/modules
