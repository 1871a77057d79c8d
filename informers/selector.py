"""Label selectors, for telling whether a watch will ever report an object."""

import re
from collections.abc import Callable, Mapping

_WORD = r"[-\w./]"
_TERM = re.compile(
    rf"\s*(?:(?P<absent>!)?(?P<key>{_WORD}+)\s*"
    rf"(?:(?P<operator>==?|!=|(?<=\s)in|(?<=\s)notin)\s*(?P<values>\([^)]*\)|{_WORD}*))?)\s*(?:,|$)"
)


def matcher(selector: str) -> Callable[[Mapping[str, str]], bool]:
    if _TERM.sub("", selector):
        raise ValueError(f"not a label selector: {selector!r}")
    terms = [
        (
            term["key"],
            {v.strip() for v in term["values"].strip("()").split(",")}
            if term["operator"]
            else None,
            not term["absent"] and term["operator"] not in ("!=", "notin"),
        )
        for term in _TERM.finditer(selector)
    ]
    return lambda labels: all(
        (key in labels and (values is None or labels[key] in values)) == wanted
        for key, values, wanted in terms
    )
