"""What the tests do to the VM, and read from it, without a worker."""

import json
import shlex

from tests.kernel.node import FIRMWARE
from tests.kernel.vm import kernel_release

SEARCH_PATH = "/sys/module/firmware_class/parameters/path"
DISTRIBUTION = ""
"""The version of the distribution's dummy and crc8, which declare none."""


def drivers(node):
    """Return the build of each module that was loaded since the boot."""
    return {name: build for name, build in node.loaded().items() if name not in node.boot_modules}


def insmod(node, image, *names):
    """Load modules and keep no record, as the workers of earlier releases do."""
    for name in names:
        node.sh(f"insmod {node.image_root(image)}/opt/lib/modules/{kernel_release()}/{name}.ko")


def load_from_distribution(node, name):
    node.sh(f"modprobe {name}")


def set_busy(node, name, busy):
    node.sh(f"echo {int(busy)} > /sys/module/{name}/parameters/busy")


def parameter(node, module, name):
    return node.sh(f"cat /sys/module/{module}/parameters/{name}")


def firmware_files(node, folder=FIRMWARE):
    return node.sh(f"cd {folder}; find . -mindepth 1 | sort; find . -type f -exec cat {{}} +")


def write(node, path, text):
    node.sh(f"mkdir -p $(dirname {path}); printf '%s\\n' {shlex.quote(text)} > {path}")


def mount(node, arguments, place):
    """Mount something until the end of the test."""
    node.sh(f"mount {arguments} {place}; echo {place} >> /mounted")


def make_read_only(node, folder):
    mount(node, f"--bind {folder}", folder)
    node.sh(f"mount -o remount,bind,ro {folder}")


def link_number(node):
    """Return the index of the distribution's dummy0, which is new each time that dummy loads."""
    return node.sh("cat /sys/class/net/dummy0/ifindex")


def age_records(node):
    """Leave only the fields that the workers of commit 98b96e2 wrote."""
    records = json.loads(node.sh("cat /run/kmm/records.json"))
    old = {key: records[key] for key in ("boot_id", "ours", "firmware_path_before")}
    old["loads"] = {
        module: {key: load[key] for key in ("entry", "main", "modules")} | {"reconstructed": False}
        for module, load in records["loads"].items()
    }
    write(node, "/run/kmm/records.json", json.dumps(old))
