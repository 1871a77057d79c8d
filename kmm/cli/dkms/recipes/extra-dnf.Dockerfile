ARG EXTRA_PACKAGES
RUN dnf install -y --setopt=install_weak_deps=False $EXTRA_PACKAGES
