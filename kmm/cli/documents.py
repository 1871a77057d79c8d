"""YAML to JSON values, the way kubectl reads it. Faults raise ValueError, naming the line."""

import math
import re
from typing import Any

import yaml

MAX_DEPTH = 64
MAX_VALUES = 200_000
MAX_CHARACTERS = 16 * 2**20

_TRUE = {"y", "Y", "yes", "Yes", "YES", "on", "On", "ON", "true", "True", "TRUE"}
_FALSE = {"n", "N", "no", "No", "NO", "off", "Off", "OFF", "false", "False", "FALSE"}
_NULL = {"", "~", "null", "Null", "NULL"}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO]?[0-7]+|0|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_STRING_TAG = "tag:yaml.org,2002:str"


class _Loader(yaml.CSafeLoader):
    def resolve(self, kind: object, value: object, implicit: object) -> str:
        """Guess no tags: PyYAML, unlike kubectl, reads 1:30 and 2024-01-01 as no strings."""
        return "?"


def parse(content: bytes) -> list[Any]:
    """Return the value of each document; an empty one is None."""
    try:
        _check_depth(content)
        converter = _Converter()
        return [converter.value(node, 0) for node in yaml.compose_all(content, _Loader)]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"not UTF-8 text: {error.reason} at byte {error.position}") from None


def _check_depth(content: bytes) -> None:
    """Composing recurses in C, so it must never see deep nesting."""
    depth = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")


class _Converter:
    """Expands aliases, counting as it goes."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise _fault(node, f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise _fault(node, f"more than {MAX_VALUES} values or 16 MiB once aliases are expanded")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        assert isinstance(node, yaml.ScalarNode)
        self._characters += len(node.value)
        return node.value if node.style or node.tag == _STRING_TAG else _plain(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        seen = set()
        for key_node, value_node in node.value:
            key, value = self.value(key_node, depth), self.value(value_node, depth)
            if key == "<<":
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise _fault(key_node, "<< merges only mappings")
                    mapping |= merged
                continue
            if key is None or isinstance(key, list | dict):
                raise _fault(key_node, "a key is not text; is this an unfilled template?")
            key = str(key).lower() if isinstance(key, bool) else str(key)
            if key in seen:
                raise _fault(key_node, f"the key {key!r} is given twice; is a --- missing?")
            seen.add(key)
            mapping[key] = value
        return mapping


def _plain(text: str) -> object:
    if text in _NULL:
        return None
    if text in _TRUE or text in _FALSE:
        return text in _TRUE
    digits = text if text.startswith("_") else text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        return int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def _fault(node: yaml.Node, message: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {message}")
