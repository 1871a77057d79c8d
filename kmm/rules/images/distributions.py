"""Which distribution a kernel's name points to, and whether its nodes can compile for it."""

import re
from functools import lru_cache
from typing import NamedTuple

_PREBUILT = "build the image elsewhere, and add a kernel mapping for it"
_NODE_HEADERS = "add a mapping for it, or let `kmm init` build from the node's own headers"


class Distribution(NamedTuple):
    name: str
    kernels: str
    """A regexp that is found in its kernels' names."""
    obstacle: str = ""
    """Why no build can use its nodes' headers, with the way on."""

    @property
    def way_on(self) -> str:
        return self.obstacle or _NODE_HEADERS


SUSE = Distribution("SUSE Linux", r"-\d{6}\.[\d.]+-[a-z0-9]+$|-(default|64kb)$")

_DISTRIBUTIONS = (
    Distribution(
        "Talos",
        r"-talos$",
        "it lets no Pod load a kernel module; use one of its system extensions",
    ),
    Distribution("Flatcar", r"-flatcar$", f"its nodes have no compiler; {_PREBUILT}"),
    # Arch Linux has -lts kernels too, but counts its builds from 1.
    Distribution("Alpine", r"-(0-lts|\d+-virt)$", f"it has no DKMS; {_PREBUILT}"),
    Distribution("Amazon Linux 2023", r"\.amzn2023\."),
    Distribution("Amazon Linux 2", r"\.amzn2\."),
    Distribution("Azure Linux", r"\.(azl\d+|cm2)\b"),
    Distribution("Oracle Linux", r"\.el\d+uek\b"),
    Distribution("RHEL or one of its relatives", r"\.el\d+"),
    Distribution("Fedora", r"\.fc\d+\."),
    Distribution("Proxmox VE", r"-pve$"),
    Distribution("Raspberry Pi OS", r"\+rpt"),
    Distribution("Arch Linux", r"-arch\d"),
    SUSE,
    Distribution("Debian", r"-(amd64|arm64|powerpc64le|riscv64|s390x)(-\d+k)?$"),
    Distribution("Ubuntu", r"^\d+\.\d+\.0-\d+-[a-z]"),
)
_BARE_NAME = re.compile(r"[\d.]+\+?")


@lru_cache(256)
def distribution_of(kernel: str) -> Distribution | None:
    return next((each for each in _DISTRIBUTIONS if re.search(each.kernels, kernel)), None)


def no_mapping(kernel: str) -> str:
    return f"no kernel mapping matches {kernel}; {advice(kernel)}".removesuffix("; ")


def advice(kernel: str) -> str:
    """Name the distribution of a kernel that has no image, and the way to get one."""
    if found := distribution_of(kernel):
        return f"it is a kernel of {found.name}: {found.way_on}"
    return caveat(kernel)


def caveat(kernel: str) -> str:
    """Say why a build from the node's headers will or may fail, or return ""."""
    if (found := distribution_of(kernel)) and found.obstacle:
        return advice(kernel)
    if _BARE_NAME.fullmatch(kernel):
        return (
            "Bottlerocket and Container-Optimized OS name their kernels like this, and their nodes"
            f" have no compiler; for those, {_PREBUILT}"
        )
    return ""
