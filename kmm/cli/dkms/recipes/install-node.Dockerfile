# Nothing is installed. The node's programs, libraries and headers are under /host, read-only, and
# links to them take the place of this stage's own. A static BusyBox keeps working in between.
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN set -e; \
    [ -d /host/usr ] || { echo "this Dockerfile needs build.nodeHeaders" >&2; exit 1; }; \
    [ -x /bin/busybox ] || { echo "BASE_IMAGE must be a static BusyBox" >&2; exit 1; }; \
    mkdir -p /base /etc/dkms /tmp /var/lib/dkms; \
    cp /bin/busybox /base; \
    own=/base/busybox; \
    $own rm -rf /bin /sbin /lib /lib64 /usr /etc/alternatives; \
    $own mkdir -p /usr/src; \
    for entry in /host/usr/* /host/usr/src/*; do \
        case $entry in /host/usr/src | */'*') ;; *) $own ln -s "$entry" "${entry#/host}" ;; esac; \
    done; \
    for name in bin sbin lib lib64; do \
        if [ -d "/host/$name" ] && ! [ "/host/$name" -ef "/host/usr/$name" ]; \
        then $own ln -s "host/$name" "/$name"; else $own ln -s "usr/$name" "/$name"; fi; \
    done; \
    $own ln -s /host/etc/alternatives /etc/alternatives; \
    [ -e /usr/lib/os-release ] || echo ID=linux > /etc/os-release; \
    has() { for folder in $(IFS=:; echo $PATH); do [ ! -x "$folder/$1" ] || return 0; done; false; }; \
    lacking=; \
    headers="/lib/modules/$KERNEL_FULL_VERSION/build"; \
    [ -d "$headers" ] || [ ! -d "${headers%/*}+" ] || headers="${headers%/*}+/build"; \
    [ -d "$headers/include" ] || lacking=", the headers of $KERNEL_FULL_VERSION (in $headers)"; \
    compiler=$($own sed -n 's/^CONFIG_CC_VERSION_TEXT="\([^ ]*cc[^ ]*\|clang\) .*/\1/p' \
        "$headers/.config" 2> /dev/null || true); \
    has "${compiler:=gcc}" || has gcc || has clang || lacking="$lacking, $compiler"; \
    for tool in bash depmod dkms find make tar xz; do has $tool || lacking="$lacking, $tool"; done; \
    [ -z "$lacking" ] || echo "the node lacks${lacking#,}" > /base/lacking; \
    $own cat /kaniko/ssl/certs/* /usr/share/ca-certificates/*/*.crt /run/ca-certificates/*/ca.crt \
        > /etc/ca-bundle.crt 2> /dev/null || true
# Some builders quote the step that fails, and a long one would push its message out of the status.
RUN ["/base/busybox", "sh", "-c", "! /base/busybox cat /base/lacking 2> /dev/null"]
ENV CURL_CA_BUNDLE=/etc/ca-bundle.crt
