ARG BASE

FROM ${BASE} AS packages
RUN apt-get update -q && apt-get install -qy --no-install-recommends busybox-static
RUN mkdir -p /top/bin && cp /usr/bin/busybox /top/bin && chroot /top /bin/busybox --install -s /bin

FROM scratch
COPY --from=packages /top /
