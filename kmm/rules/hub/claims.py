"""How a spoke tells its hub which kernels and architectures it has.

The claim of kernels is the Go operator's: one kernel a line. The claim of architectures has a line
"* ARCH" for most kernels, and a line "KERNEL ARCH..." for each kernel that differs from that. The
claim of coming kernels, which nodes have installed and do not run yet, has only lines of that kind.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from kmm import labels
from kmm.api.ocm import ManagedCluster
from kmm.rules.images.kernels import architecture_in
from kmm.rules.kernel_versions import is_release

MAX_VALUE = 1024
_LONGEST_LINE = 65
"""Linux allows 64 characters in a kernel's release."""
_OTHERS = "*"

Architectures = tuple[str, ...]
"""Those of the nodes that run a kernel. Empty if neither the spoke nor the kernel's name says."""


@dataclass(frozen=True, slots=True)
class Claimed:
    kernels: Mapping[str, Architectures]
    """The kernels have no trailing +."""
    full: bool = False
    """Another kernel might not fit into the claim, so the cluster may have more than it names."""


def read_claims(cluster: ManagedCluster) -> Claimed:
    value = cluster.claim(labels.KERNELS_CLAIM)
    lines = (line.split() for line in cluster.claim(labels.ARCHITECTURES_CLAIM).splitlines())
    told = {words[0]: tuple(words[1:]) for words in lines if words}
    kernels = sorted({kernel.removesuffix("+") for kernel in value.split()} - {""})
    architectures = {
        kernel: told.get(kernel) or told.get(_OTHERS) or _by_name(kernel) for kernel in kernels
    }
    return Claimed(architectures, full=len(value) + _LONGEST_LINE > MAX_VALUE)


def read_coming(cluster: ManagedCluster) -> Claimed:
    lines = (line.split() for line in cluster.claim(labels.COMING_KERNELS_CLAIM).splitlines())
    told = {words[0]: tuple(words[1:]) for words in lines if words and is_release(words[0])}
    return Claimed({kernel: told[kernel] or _by_name(kernel) for kernel in sorted(told)})


def coming_value(kernels: Mapping[str, Collection[str]], claimed_so_far: str) -> str:
    """Given each kernel's architectures. If not all fit, those that are claimed already stay."""
    claimed = set(claimed_so_far.split())
    claimed_first = sorted(kernels, key=lambda kernel: (kernel not in claimed, kernel))
    lines = (" ".join((kernel, *sorted(kernels[kernel]))) for kernel in claimed_first)
    return "\n".join(sorted(_those_that_fit(lines)))


def kernels_value(kernels: Collection[str], claimed_so_far: str) -> str:
    """If not all fit, those that are claimed already stay: a hub unmaps a kernel that vanishes."""
    claimed = set(claimed_so_far.split())
    claimed_first = sorted(kernels, key=lambda kernel: (kernel not in claimed, kernel))
    return "\n".join(sorted(_those_that_fit(claimed_first)))


def architectures_value(kernels: Mapping[str, Architectures]) -> str:
    if not kernels:
        return ""
    [(usual, _)] = Counter(sorted(kernels.values())).most_common(1)
    lines = {kernel: " ".join((kernel, *kernels[kernel])) for kernel in sorted(kernels)}
    exceptions = [line for kernel, line in lines.items() if kernels[kernel] != usual]
    value = "\n".join([" ".join((_OTHERS, *usual)), *exceptions])
    # The line for all others would be a lie about an exception that had to be left out.
    return value if len(value) <= MAX_VALUE else "\n".join(_those_that_fit(lines.values()))


def _by_name(kernel: str) -> Architectures:
    architecture = architecture_in(kernel)
    return (architecture,) if architecture else ()


def _those_that_fit(lines: Iterable[str]) -> list[str]:
    kept, room = [], MAX_VALUE + 1
    for line in lines:
        if len(line) < room:
            kept.append(line)
            room -= len(line) + 1
    return kept
