# The source is one archive, split over the Secrets in build.secrets.
RUN mkdir /top && cat /run/secrets/*/source.tar.xz.part | tar -xJ -C /top
