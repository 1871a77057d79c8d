# The source is all that was fetched, or the one folder in it. Its dkms.conf comes from `kmm init`.
ARG DKMS_CONF_BASE64
RUN set -e; \
    set -- /source/*; \
    if [ $# = 1 ] && [ -d "$1" ]; then ln -s "$1" /top; else ln -s /source /top; fi; \
    rm -f /top/dkms.conf; \
    echo "$DKMS_CONF_BASE64" | base64 -d > /top/dkms.conf
