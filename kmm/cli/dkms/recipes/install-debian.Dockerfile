# The tools, and the kernel's headers.
ARG DEBIAN_FRONTEND=noninteractive
RUN set -e; \
    headers="linux-headers-$KERNEL_FULL_VERSION"; \
    apt-get update -q; \
    if ! apt-cache show "$headers" > /dev/null 2>&1; then \
        release=$(. /etc/os-release && echo "$VERSION_CODENAME"); \
        mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $release" | head -n 1); \
        backports="$release-backports"; \
        echo "deb $mirror $backports main" > /etc/apt/sources.list.d/backports.list; \
        apt-get update -q; \
        echo "APT::Default-Release \"$backports\";" > /etc/apt/apt.conf.d/backports; \
    fi; \
    apt-get install -qy --no-install-recommends "$headers" \
        bzip2 ca-certificates curl dkms gcc kmod libc6-dev make xz-utils zstd
