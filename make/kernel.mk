KERNEL_PACKAGES := buildah cpio debian-archive-keyring debootstrap ovmf qemu-system-x86 sbsigntool

.PHONY: test-kernel

# Needs root on an x86-64 Debian, for debootstrap and buildah. ARGS picks tests: ARGS='-k firmware'.
test-kernel: $(INSTALLED)
	@test "$$(id -u)" = 0 || { echo "make test-kernel needs root, for debootstrap and buildah" >&2; exit 1; }
	dpkg -s $(KERNEL_PACKAGES) >/dev/null 2>&1 || { apt-get update -q && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(KERNEL_PACKAGES); }
	$(BIN)/pytest --timeout=1800 tests/kernel/test_*.py $(ARGS)
