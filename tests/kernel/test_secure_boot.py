"""Signatures, in a second VM that boots through OVMF with Secure Boot on."""

import pytest

from tests.e2e.vm import run
from tests.kernel.node import booted_node
from tests.kernel.support import DISTRIBUTION, drivers, link_number, load_from_distribution
from tests.kernel.vm import kernel_release, secure_boot_key

REPLACES = {"config": {"inTreeModulesToRemove": ["dummy"]}}


@pytest.fixture(scope="module")
def booted():
    with booted_node(secure_boot=True) as node:
        assert "Secure boot enabled" in node.sh("dmesg")
        node.boot_modules = set(node.loaded())
        yield node


def signing(key, certificate, files="*.ko", flags=""):
    sign_file = f"/usr/src/linux-headers-{kernel_release()}/scripts/sign-file {flags}"
    return f"""echo '{key.read_text()}{certificate.read_text()}' > both.pem
        for file in {files}; do {sign_file} sha256 both.pem both.pem $file; done; rm both.pem"""


@pytest.mark.parametrize("flags", ["", "-k"], ids=["by issuer and serial", "by key ID"])
def test_a_trusted_key_loads(node, image, tmp_path, flags):
    load_from_distribution(node, "dummy")
    signed = image(script=signing(*secure_boot_key(tmp_path), flags=flags))
    assert (node.load(signed, **REPLACES).code, drivers(node)) == (0, {"gpu": "1", "core": "1"})
    assert (node.unload(signed, **REPLACES).code, drivers(node)) == (0, {"dummy": DISTRIBUTION})


def test_the_pull_pod_refuses_them_while_the_modules_own_driver_serves(node, image, tmp_path):
    trusted = signing(*secure_boot_key(tmp_path))
    assert node.load(image(script=trusted)).code == 0
    enforced = "image: core is not signed, and the kernel enforces signatures"
    assert node.check(image("2")) == node.check(image("1")) == [enforced]
    [finding] = node.check(image("2", script=foreign_key(tmp_path)))
    assert finding.startswith("image: core is signed with a key")
    assert node.check(image("2", script=trusted)) == []
    assert drivers(node) == {"gpu": "1", "core": "1"}


def unsigned(_folder):
    return ""


def unsigned_dependency(folder):
    return signing(*secure_boot_key(folder), files="gpu.ko")


def foreign_key(folder):
    """Its certificate has the trusted one's name."""
    _, trusted = secure_boot_key(folder)
    name = run("openssl", "x509", "-in", trusted, "-noout", "-subject", "-nameopt", "compat")
    key, certificate = folder / "foreign.key", folder / "foreign.pem"
    request = ("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", name.partition("=")[2])
    run("openssl", *request, "-keyout", key, "-out", certificate)
    return signing(key, certificate)


@pytest.mark.parametrize(
    ("script", "finding", "kernels_line"),
    [
        (unsigned, "core is not signed", "Loading of unsigned module is rejected"),
        (unsigned_dependency, "core is not signed", "Loading of unsigned module is rejected"),
        (foreign_key, "that the kernel does not trust", "module with unavailable key is rejected"),
    ],
)
def test_the_check_refuses_what_the_kernel_would_and_the_old_driver_goes_on_serving(
    node, image, tmp_path, script, finding, kernels_line
):
    load_from_distribution(node, "dummy")
    link, bad = link_number(node), image(script=script(tmp_path))
    refused = node.load(bad, **REPLACES)
    assert (refused.code, drivers(node), link_number(node)) == (1, {"dummy": DISTRIBUTION}, link)
    assert refused.log.startswith("a fault of the image: ")
    assert finding in refused.message
    assert kernels_line in node.load(bad).message
