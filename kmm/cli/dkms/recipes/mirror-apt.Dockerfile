ARG PACKAGE_MIRROR
RUN find /etc/apt -type f \( -name '*.list' -o -name '*.sources' \) -exec sed -i -E \
        "s#https?://((deb|security)\.debian\.org|[a-z.]*(archive|security|ports)\.ubuntu\.com)#$PACKAGE_MIRROR#" {} +
