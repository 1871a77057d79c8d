# The tools, and the kernel's headers. The image's own repositories are asked first.
# RHEL's own headers need a subscription, so a rebuild's are used. Only the newest minor release is
# in the base image's repositories: older ones are in AlmaLinux's and Rocky Linux's vaults.
RUN set -e; \
    headers="kernel-devel-uname-r = $KERNEL_FULL_VERSION"; \
    minor=$(echo "$KERNEL_FULL_VERSION" | sed -n 's/.*\.el9_\([0-9]*\).*/9.\1/p'); \
    alma=https://repo.almalinux.org/almalinux alma_vault=https://vault.almalinux.org; \
    rocky=https://dl.rockylinux.org/pub/rocky rocky_vault=https://dl.rockylinux.org/vault/rocky; \
    if [ -n "$PACKAGE_MIRROR" ]; then \
        alma="$PACKAGE_MIRROR/almalinux" alma_vault="$PACKAGE_MIRROR/almalinux-vault"; \
        rocky="$PACKAGE_MIRROR/rocky" rocky_vault="$PACKAGE_MIRROR/rocky-vault"; \
    fi; \
    headers_from() { \
        printf '%s\n' '[headers]' 'name=headers' "baseurl=$1/AppStream/\$basearch/os/" \
            'includepkgs=kernel*-devel' 'skip_if_unavailable=1' 'metadata_expire=0' 'gpgcheck=1' \
            "gpgkey=$2" > /etc/yum.repos.d/headers.repo; \
        dnf install -y "$headers"; \
    }; \
    dnf install -y "$headers" \
        || headers_from "$alma_vault/$minor" "$alma/RPM-GPG-KEY-AlmaLinux-9" \
        || headers_from "$rocky_vault/$minor" "$rocky/RPM-GPG-KEY-Rocky-9" \
        || headers_from "$rocky/9" "$rocky/RPM-GPG-KEY-Rocky-9"; \
    dnf -q list dkms > /dev/null 2>&1 || dnf install -y epel-release \
        || dnf install -y https://dl.fedoraproject.org/pub/epel/epel-release-latest-9.noarch.rpm; \
    dnf install -y --setopt=install_weak_deps=False \
        bzip2 diffutils dkms elfutils-libelf-devel findutils gcc gzip kmod make patch tar xz zstd; \
    mkdir -p "/lib/modules/$KERNEL_FULL_VERSION"; \
    ln -sfn "/usr/src/kernels/$KERNEL_FULL_VERSION" "/lib/modules/$KERNEL_FULL_VERSION/build"
