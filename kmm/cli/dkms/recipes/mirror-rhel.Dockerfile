ARG PACKAGE_MIRROR
RUN set -e; \
    rm -f /etc/yum.repos.d/*.repo; \
    add() { printf '%s\n' "[$1]" "name=$1" "baseurl=$PACKAGE_MIRROR/$2" 'gpgcheck=1' \
        "gpgkey=$PACKAGE_MIRROR/$3" >> /etc/yum.repos.d/mirror.repo; }; \
    add baseos 'almalinux/9/BaseOS/$basearch/os/' almalinux/RPM-GPG-KEY-AlmaLinux-9; \
    add appstream 'almalinux/9/AppStream/$basearch/os/' almalinux/RPM-GPG-KEY-AlmaLinux-9; \
    add epel 'epel/9/Everything/$basearch/' epel/RPM-GPG-KEY-EPEL-9
