BUILD_PACKAGES := buildah debian-archive-keyring debootstrap docker-registry kmod openssl

.PHONY: test-build

# Needs root on an x86-64 Debian, for debootstrap and buildah.
test-build: $(INSTALLED)
	@test "$$(id -u)" = 0 || { echo "make test-build needs root, for debootstrap and buildah" >&2; exit 1; }
	dpkg -s $(BUILD_PACKAGES) >/dev/null 2>&1 || { apt-get update -q && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(BUILD_PACKAGES); }
	$(BIN)/pytest tests/images/real_parts.py
