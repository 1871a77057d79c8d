"""upgradePolicy.podSelector: the Pods that use a driver without requesting its devices."""

from typing import Literal

import msgspec

from informers.resource import Value
from kmm.api.core import Json


class Requirement(Value, frozen=True, forbid_unknown_fields=True):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def holds(self, have: dict[str, str]) -> bool:
        found = self.key in have and ("In" not in self.operator or have[self.key] in self.values)
        return found == (self.operator in ("In", "Exists"))


class PodSelector(Value, frozen=True, forbid_unknown_fields=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def matches(self, have: dict[str, str]) -> bool:
        has_labels = self.match_labels.items() <= have.items()
        return has_labels and all(each.holds(have) for each in self.match_expressions)


def parse_selector(selector: Json) -> PodSelector | None:
    """Take Kubernetes' label selector, or plain labels as in spec.selector. Empty names no Pod.

    Raises msgspec.ValidationError for anything else.
    """
    is_plain = not selector.keys() & {"matchLabels", "matchExpressions"}
    parsed = msgspec.convert({"matchLabels": selector} if is_plain else selector, PodSelector)
    return None if parsed == PodSelector() else parsed
