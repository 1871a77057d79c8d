#!/bin/sh
# Usage: debian.sh base|node|kernel FOLDER
# Makes a minimal Debian 13 in FOLDER/base, and from it the packages of `make e2e`'s guest in
# FOLDER/node, or the kernel and compiler of `make test-kernel` in FOLDER/kernel.
set -eu
target=$2/$1
[ -d "$target" ] && exit
rm -rf "$target.partial"
mkdir -p "$2"

case $1 in
base)
    debootstrap --variant=minbase trixie "$target.partial"
    echo force-unsafe-io > "$target.partial/etc/dpkg/dpkg.cfg.d/unsafe-io"
    rm -rf "$target.partial"/usr/share/doc/* "$target.partial"/usr/share/locale/* \
        "$target.partial"/usr/share/man/* "$target.partial"/var/lib/apt/lists/* \
        "$target.partial"/var/cache/apt/archives/*.deb
    ;;
node)
    cp -a "$2/base" "$target.partial"
    # Without this, installing a daemon would start it on the host.
    printf '#!/bin/sh\nexit 101\n' > "$target.partial/usr/sbin/policy-rc.d"
    chmod +x "$target.partial/usr/sbin/policy-rc.d"
    DEBIAN_FRONTEND=noninteractive chroot "$target.partial" sh -ec '
        apt-get update -q
        set -- $(apt-cache pkgnames linux-image- | grep -E "^linux-image-[0-9].*-cloud-amd64$" \
            | sed s/linux-image-// | sort -V | tail -n 2)
        [ $# = 2 ] || { echo "the archive must have two kernels, and has: $*" >&2; exit 1; }
        apt-get install -qy --no-install-recommends "linux-image-$1" "linux-image-$2" \
            initramfs-tools systemd-sysv udev dbus kmod iproute2 iptables qemu-guest-agent \
            containerd runc containernetworking-plugins "linux-headers-$2" dkms xz-utils
        apt-get clean
        # The newer kernel waits here for patch day. Emulated, dpkg would take many minutes.
        mkdir -p /update/boot /update/modules
        mv /boot/*-"$2" /update/boot
        mv "/usr/lib/modules/$2" /update/modules'
    ;;
kernel)
    cp -a "$2/base" "$target.partial"
    DEBIAN_FRONTEND=noninteractive chroot "$target.partial" sh -ec '
        apt-get update -q
        apt-get install -qy --no-install-recommends linux-image-amd64 linux-headers-amd64 \
            make kmod busybox-static xz-utils zstd
        apt-get clean'
    ;;
esac
mv "$target.partial" "$target"
