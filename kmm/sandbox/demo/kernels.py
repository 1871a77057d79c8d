"""Makes up a kernel that a mapping's regexp matches."""

import itertools
import re
import string

import re2

from kmm.sandbox.nodes.fleet import KERNEL

_COMMON = (KERNEL, "5.14.0-427.13.1.el9_4.x86_64", "6.1.0-25-amd64")
_CHARACTERS = string.digits + string.ascii_letters + ".-_+~"
_TOKEN = re.compile(
    r"""(?P<nothing> \^ | \$ | \\[AzbB] | \(\?[a-zA-Z-]*\) )
      | (?P<open> \( (?: \?[a-zA-Z-]*: | \?P?<\w+> )? )
      | (?P<anything> \.[*+]\?? )
      | (?P<repeat> [*+?] | \{(?P<least>\d+)(?:,\d*)?\} ) \??
      | \\Q (?P<quoted>.*?) (?:\\E|$)
      | (?P<set> \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^]])*\] | \\[pPx]\{\w+\} | \\x\w\w | \\[pP]?. )
      | .""",
    re.VERBOSE,
)


def kernels_matching(regexp: str) -> list[str]:
    """Return some kernels that it matches, the most lifelike first."""
    made_up = [
        prefix + _spell(regexp, filler) + suffix
        for suffix, filler, prefix in itertools.product(
            ("", ".0", ".0.0"), ("0", "0.0", "6.8.0-40"), ("", "6.8.0-40.")
        )
    ]
    matching = [kernel for kernel in (*_COMMON, *made_up) if kernel and re2.search(regexp, kernel)]
    return sorted(matching, key=lambda kernel: not re.match(r"\d+\.\d+\.\d", kernel))


def _spell(regexp: str, filler: str) -> str:
    """Take the first of all alternatives and the fewest repeats, with the filler for `.*`."""
    groups: list[list[list[str]]] = [[[]]]  # Each open group's alternatives, as lists of pieces.
    for token in _TOKEN.finditer(regexp):
        pieces = groups[-1][-1]
        if token["open"]:
            groups.append([[]])
        elif token[0] == ")":
            first = "".join(groups.pop()[0])
            groups[-1][-1].append(first)
        elif token[0] == "|":
            groups[-1].append([])
        elif token["repeat"]:
            pieces[-1] *= int(token["least"] or token["repeat"] == "+")
        elif token["set"]:
            pieces.append(next((c for c in _CHARACTERS if re2.fullmatch(token[0], c)), ""))
        elif token["nothing"]:
            pieces.append("")
        else:
            pieces.append(filler if token["anything"] else token["quoted"] or token[0])
    return "".join(groups[0][0])
