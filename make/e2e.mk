E2E_PACKAGES := buildah debian-archive-keyring debootstrap docker-registry e2fsprogs \
	qemu-system-x86 qemu-utils socat

.PHONY: e2e

# Needs root on an x86-64 Debian, for debootstrap and buildah. E2E_KVM=1 uses KVM.
e2e: $(INSTALLED)
	@test "$$(id -u)" = 0 || { echo "make e2e needs root, for debootstrap and buildah" >&2; exit 1; }
	dpkg -s $(E2E_PACKAGES) >/dev/null 2>&1 || { apt-get update -q && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(E2E_PACKAGES); }
	timeout --foreground 90m $(BIN)/python -m tests.e2e
