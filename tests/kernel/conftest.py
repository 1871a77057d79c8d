import pytest

from tests.kernel.drivers import make_image
from tests.kernel.node import FIRMWARE, booted_node
from tests.kernel.support import SEARCH_PATH


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    with booted_node() as node:
        for build in "12":
            firmware = {"firmware/vendor/gpu.bin": f"firmware {build}"}
            root = make_image(tmp_path_factory.mktemp("image") / "root", build, files=firmware)
            node.add_image(f"v{build}", root)
        node.boot_modules = set(node.loaded())
        yield node


@pytest.fixture
def node(booted):
    """The VM, with the images v1 and v2, and otherwise as it was when it had booted."""
    yield booted
    for name in booted.loaded():
        if name not in booted.boot_modules:
            booted.sh(
                f"rmmod {name} || {{ echo 0 > /sys/module/{name}/parameters/busy; rmmod {name}; }}"
            )
    booted.firmware_host_path = FIRMWARE
    booted.sh(f"""
        grep -qs . /mounted && umount $(tac /mounted)
        rm -rf /mounted /run/* /pods/* /etc/* /usr/* /var /lib/firmware; mkdir /lib/firmware
        printf '\\0' > {SEARCH_PATH}""")


@pytest.fixture
def image(node, tmp_path_factory):
    """Adds an image like v1, with the changes that `make_image` takes, and returns its name."""

    def add(build="1", **changes):
        folder = tmp_path_factory.mktemp("image")
        node.add_image(folder.name, make_image(folder / "root", build, **changes))
        return folder.name

    return add
