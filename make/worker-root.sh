#!/bin/sh
# Usage: worker-root.sh FOLDER
# Gathers the worker image's system files from the Debian that this runs in: Python, kmod, zstd,
# keyctl, and BusyBox for dmesg, gzip, xz and the commands in users' modprobe.d files.
set -eu
root=$1
stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')

mkdir -p "$root/usr/bin" "$root/usr/sbin" "$root/usr/lib" "$root/usr/lib64" "$root/etc" "$root/run"
mkdir -m 1777 "$root/tmp"
for folder in bin sbin lib lib64; do ln -s "usr/$folder" "$root/$folder"; done
cp -L /etc/os-release /etc/passwd /etc/group "$root/etc"

# The standard library as bytecode alone, without the large packages that the worker has no use for.
cp -RL --parents "$stdlib" "$root"
(
    cd "$root$stdlib"
    rm -rf __pycache__ ./*/__pycache__ _pyrepl asyncio concurrent config-* ctypes curses dbm email \
        html http logging multiprocessing pydoc* sqlite3 test tomllib turtle.py unittest urllib \
        venv wsgiref xml xmlrpc zipfile
    find lib-dynload -name '*.so' ! -name 'mmap.*' ! -name '_contextvars.*' ! -name '_typing.*' \
        ! -name '_decimal.*' ! -name '_json.*' ! -name '_opcode.*' -delete
    python3 -OO -B -m compileall -q -b -s "$root" .
    find . -name '*.py' -delete
    rm -rf __pycache__ ./*/__pycache__
)

programs=$(for program in python3 kmod keyctl zstd busybox; do command -v "$program"; done)
cp -L $programs "$root/usr/bin"
# ldd does not name these: kmod opens two when it meets a compressed module, and wheels need one.
unlisted=$(ldconfig -p | awk '/lib(lzma|zstd|pthread)\.so/ { print $NF }')
libraries=$(ldd $programs "$root$stdlib"/lib-dynload/*.so | grep -o '/[^ ]* (' | tr -d ' (')
for library in $(printf '%s\n' $libraries $unlisted | sort -u); do
    mkdir -p "$root$(dirname "$library")/"
    cp -L "$library" "$root$library"
done
for command in depmod insmod lsmod modinfo modprobe rmmod; do
    ln -s ../bin/kmod "$root/usr/sbin/$command"
done
for command in $(busybox --list); do
    [ -e "$root/usr/bin/$command" ] || [ -L "$root/usr/sbin/$command" ] ||
        ln -s busybox "$root/usr/bin/$command"
done

# Vulnerability scanners and licence audits look for the packages that the files came from.
mkdir -p "$root/var/lib/dpkg/status.d"
files=$(realpath $programs $libraries $unlisted "$stdlib/os.py" "$stdlib/decimal.py")
for package in $(dpkg-query --search $files | grep -v '^diversion' | cut -d: -f1 | sort -u); do
    dpkg-query --status "$package" > "$root/var/lib/dpkg/status.d/$package"
    copyright=/usr/share/doc/$package/copyright
    [ ! -e "$copyright" ] || cp -L --parents "$copyright" "$root"
done
