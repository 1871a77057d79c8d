ARG EXTRA_PACKAGES
RUN apt-get install -qy --no-install-recommends $EXTRA_PACKAGES
