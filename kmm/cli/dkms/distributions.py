"""The distributions that `kmm init` has a recipe for, and how their kernels are named."""

from typing import NamedTuple


class Release(NamedTuple):
    name: str
    recipe: str
    """The file recipes/install-RECIPE.Dockerfile installs its tools and its kernel's headers."""
    base_image: str
    kernels: str
    """A regexp for a kernel mapping."""

    @property
    def installer(self) -> str:
        return "apt" if self.recipe in ("debian", "ubuntu") else "dnf"


def _debian(release: int, kernels: str) -> Release:
    regexp = rf"^({kernels})(-cloud|-rt)?-(amd64|arm64)(-16k)?$"
    return Release(
        f"debian-{release}", "debian", f"docker.io/library/debian:{release}-slim", regexp
    )


def _ubuntu(release: str, series: str) -> Release:
    """The archive has no headers for FIPS, real-time or mainline kernels (6.2.0-060200)."""
    flavours = "generic|lowlatency|aws|azure|gcp|gke|gkeop|ibm|intel|kvm|nvidia|oem|oracle|raspi"
    variants = "64k|fde|iotg|lowlatency|nvidia|tegra"
    regexp = rf"^({series})\.0-\d{{1,4}}-({flavours})(-({variants}))*$"
    return Release(f"ubuntu-{release}", "ubuntu", f"docker.io/library/ubuntu:{release}", regexp)


RELEASES = (
    _debian(11, r"5\.10\.0-\d+|[\d.]+-0\.deb11\.\d+"),
    _debian(12, r"6\.1\.0-\d+|[\d.]+\+(deb12|bpo)[+\d]*"),
    _debian(13, r"[\d.]+\+deb13[+\d]*"),
    # A kernel's name does not tell its Ubuntu release: 6.8 is 24.04's, and a backport to 22.04.
    # Each series is built on the first LTS release whose own it is, or else on the one before it.
    _ubuntu("20.04", r"5\.4"),
    _ubuntu("22.04", r"5\.15|5\.19|6\.2|6\.5"),
    _ubuntu("24.04", r"6\.8|6\.11|6\.14|6\.17"),
    _ubuntu("26.04", r"7\.0"),
    # CentOS Stream's kernels name no minor release, and no rebuild has their headers.
    Release(
        "rhel-9",
        "rhel",
        "docker.io/library/almalinux:9",
        r"\.el9_\d+(\.\d+)*\.(x86_64|aarch64)(\+\w+)?$",
    ),
    Release(
        "amazonlinux-2023",
        "amazonlinux",
        "public.ecr.aws/amazonlinux/amazonlinux:2023",
        r"\.amzn2023\.(x86_64|aarch64)$",
    ),
)

NODE_HEADERS = Release("node", "node", "docker.io/library/busybox:1.37-musl", "^.+$")
"""The recipe for any kernel. It takes the headers and the tools from a node."""
