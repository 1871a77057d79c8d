# The tools, and the kernel's headers.
# A backported kernel was built with a newer compiler than the release's own, and asks for that.
ARG DEBIAN_FRONTEND=noninteractive
RUN set -e; \
    apt-get update -q; \
    apt-get install -qy --no-install-recommends "linux-headers-$KERNEL_FULL_VERSION" \
        bzip2 ca-certificates curl dkms gcc kmod libc6-dev make xz-utils zstd; \
    compiler=$(sed -n 's/^CONFIG_CC_VERSION_TEXT=".*\(gcc-[0-9][0-9]*\) (.*/\1/p' \
        "/lib/modules/$KERNEL_FULL_VERSION/build/.config"); \
    apt-get install -qy --no-install-recommends "${compiler:-gcc}"
