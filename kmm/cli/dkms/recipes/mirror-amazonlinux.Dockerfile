ARG PACKAGE_MIRROR
RUN set -e; \
    rm -f /etc/yum.repos.d/*.repo; \
    printf '%s\n' '[mirror]' 'name=mirror' "baseurl=$PACKAGE_MIRROR/amazonlinux/2023/\$basearch/" \
        'gpgcheck=1' 'gpgkey=file:///etc/pki/rpm-gpg/RPM-GPG-KEY-amazon-linux-2023' \
        > /etc/yum.repos.d/mirror.repo
