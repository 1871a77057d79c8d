# A private CA. apt may need it before the package ca-certificates is there to pick it up.
RUN set -e; \
    mkdir -p /usr/local/share/ca-certificates /etc/ssl/certs; \
    cat /run/ca-certificates/*/ca.crt | tee /usr/local/share/ca-certificates/private.crt \
        >> /etc/ssl/certs/ca-certificates.crt; \
    echo 'Acquire::https::CAInfo "/etc/ssl/certs/ca-certificates.crt";' > /etc/apt/apt.conf.d/private-ca
