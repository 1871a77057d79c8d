# DKMS wants the source in /usr/src, and cannot read a BOM or CRLF.
ARG DKMS_NAME
ARG DKMS_VERSION
RUN set -e; \
    source="/usr/src/$DKMS_NAME-$DKMS_VERSION"; \
    rm -rf "$source"; \
    cp -a /top/. "$source"; \
    LC_ALL=C sed -i -e '1s/^\xef\xbb\xbf//' -e 's/\r$//' "$source/dkms.conf"
