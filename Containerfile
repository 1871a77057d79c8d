# Targets: manager, worker, signer. BASE is any Debian-like image whose python3 is 3.11 or newer.
ARG BASE=docker.io/library/debian:13-slim

FROM ${BASE} AS python
RUN apt-get update -q \
 && apt-get install -qy --no-install-recommends python3 \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
ENV PYTHONPATH=/opt/kmm PYTHONUNBUFFERED=1

FROM python AS libraries
RUN apt-get update -q && apt-get install -qy --no-install-recommends python3-pip
ARG PIP_CERT
ARG PIP_INDEX_URL
COPY requirements.lock /
RUN python3 -m pip install -q --no-cache-dir --require-hashes --only-binary :all: \
    -r /requirements.lock --target /opt/kmm

# Compiled here, since the containers cannot write and would compile again at every start.
FROM python AS source
COPY kmm /opt/kmm/kmm
COPY controllers /opt/kmm/controllers
COPY informers /opt/kmm/informers
COPY workqueue /opt/kmm/workqueue
RUN python3 -m compileall -q --invalidation-mode unchecked-hash /opt/kmm

FROM ${BASE} AS kbuild
RUN apt-get update -q \
 && package=$(apt-cache depends "linux-headers-$(dpkg --print-architecture)" --recurse --important \
    | grep -m1 '^linux-kbuild-') \
 && apt-get download "$package" \
 && dpkg-deb --extract linux-kbuild-*.deb /kbuild \
 && cp /kbuild/usr/lib/linux-kbuild-*/scripts/sign-file /sign-file

FROM ${BASE} AS signer
RUN apt-get update -q \
 && apt-get install -qy --no-install-recommends openssl xz-utils zstd \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=kbuild /sign-file /usr/local/bin/sign-file

# Every node pulls the worker, so it gets single files rather than Debian's packages.
FROM python AS worker-system
RUN apt-get update -q && apt-get install -qy --no-install-recommends busybox keyutils kmod zstd
COPY make/worker-root.sh /
RUN sh /worker-root.sh /worker

FROM scratch AS worker
COPY --from=worker-system /worker /
COPY --from=libraries /opt/kmm/msgspec /opt/kmm/msgspec
# Without its large C parser: only the Pods of other managers give the worker YAML.
COPY --from=libraries /opt/kmm/yaml/*.py /opt/kmm/yaml/
COPY --from=source /opt/kmm/kmm/__init__.py /opt/kmm/kmm/labels.py /opt/kmm/kmm/
COPY --from=source /opt/kmm/kmm/api /opt/kmm/kmm/api
COPY --from=source /opt/kmm/kmm/worker /opt/kmm/kmm/worker
COPY --from=source /opt/kmm/informers /opt/kmm/informers
ENV PATH=/usr/sbin:/usr/bin PYTHONPATH=/opt/kmm PYTHONUNBUFFERED=1
# A missing file fails the build here, and not the load on a node. This also compiles the rest.
RUN ["python3", "-Sc", "import yaml, kmm.worker.main"]
ENTRYPOINT ["python3", "-S", "-m", "kmm.worker"]

FROM python AS manager
COPY --from=libraries /opt/kmm /opt/kmm
COPY --from=source /opt/kmm /opt/kmm
# Python's threads take turns, so a heap for each would only keep memory that the others could use.
ENV MALLOC_ARENA_MAX=1
USER 65532:65532
ENTRYPOINT ["python3", "-m", "kmm.manager"]
