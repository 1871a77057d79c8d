# Files modules that were compiled for one kernel under the name of another.
ARG BASE
FROM ${BASE}
ARG KERNEL
RUN mv /opt/lib/modules/* "/opt/lib/modules/$KERNEL"
