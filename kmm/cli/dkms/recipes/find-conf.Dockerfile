# The source is the folder with the topmost dkms.conf.
RUN set -e; \
    top=$(find /source -name dkms.conf -printf '%d %h\n' | sort -n | head -n 1 | cut -d ' ' -f 2-); \
    [ -n "$top" ] || { echo "the source has no dkms.conf; give kmm init one with --conf" >&2; exit 1; }; \
    find "$top" -type f | grep -qE '\.(c|cc|cpp|S|rs|o|o_binary|o_shipped|a|ko|tar|tgz|gz|xz|bz2|zst|zip|run)$' \
        || { echo "there is no source beside dkms.conf; give kmm init that file with --conf" >&2; exit 1; }; \
    ln -s "$top" /top
