# The tools, and the kernel's headers.
# The base image is tied to one release of the repository, which may be older than the kernel.
RUN set -e; \
    dnf install -y --releasever=latest --allowerasing "kernel-devel-uname-r = $KERNEL_FULL_VERSION" \
        bzip2 diffutils dkms elfutils-libelf-devel findutils gcc gzip kmod make patch tar xz zstd; \
    mkdir -p "/lib/modules/$KERNEL_FULL_VERSION"; \
    ln -sfn "/usr/src/kernels/$KERNEL_FULL_VERSION" "/lib/modules/$KERNEL_FULL_VERSION/build"
