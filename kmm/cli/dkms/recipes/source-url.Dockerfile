ARG SOURCE_URL
ARG SOURCE_SHA256
# A URL that may hold a token is in a Secret instead.
RUN set -e; \
    url="${SOURCE_URL:-$(cat /run/secrets/*/source.url)}"; \
    curl --fail --silent --show-error --location --globoff --retry 3 -o /source.tar "$url"; \
    echo "$SOURCE_SHA256  /source.tar" | sha256sum --check \
        || { echo "the download does not have the checksum in SOURCE_SHA256" >&2; exit 1; }; \
    mkdir /source; \
    tar -xf /source.tar --no-same-owner -C /source
