# A private CA.
RUN cat /run/ca-certificates/*/ca.crt > /etc/pki/ca-trust/source/anchors/private.crt && update-ca-trust
