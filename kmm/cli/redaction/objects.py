"""Copies objects and the manager's log field by field, with *** for all that is not allowed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import msgspec.yaml

from kmm import labels
from kmm.api.core import Json
from kmm.cli.redaction import allowed
from kmm.cli.redaction.text import TextFilter
from kmm.manifests import kernel_watcher
from kmm.rules.images import proxy
from kmm.rules.secrets import HIDDEN

_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.+-]{8,24}Z?")
_CONSTANT = re.compile(r"[A-Z][A-Za-z]*")
_IN_A_RECORD = re.compile(r"(?:[0-9a-f]{10}[/:.,+-]?)++|(?:[A-Z][a-z]++)++")
"""A revision's hash, or a constant such as a phase."""
_FLAG = re.compile(r"-[A-Za-z]|--[a-z][a-z-]*")
_NAME_AND_VALUE = re.compile(r"(-{0,2}[A-Za-z][\w.-]*+)=([^=].*)", re.S)
_PROGRAM = re.compile(r"[\w./-]+")
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/]*@|(?<=\?)\w++=.*", re.S)
_OUR_PREFIX = labels.MODULE_NAME.partition("/")[0] + "/"
_NAMED_VALUES = ("env", "buildArgs", "httpHeaders")
_ARGUMENTS = ("command", "args", "load", "unload", "parameters")
_CONFIG_FILE = "controller_config.yaml"


class _Place(NamedTuple):
    field: str = ""
    """The field that holds the present object. It is empty at the top."""
    in_record: bool = False
    """Inside one of KMM's own records, where no user chooses a field's name."""
    in_worker: bool = False


def is_worker(obj: Json) -> bool:
    """Whether it runs KMM's own code, so that its output is ours too."""
    have = obj.get("metadata", {}).get("labels", {})
    works = have.get(labels.WORKER_ACTION) in ("Load", "Unload", "Reboot", "CheckKernel")
    return works or have.get(labels.ROLE) == kernel_watcher.ROLE


class Redactor:
    def __init__(self, objects: Iterable[Json], *, all_output: bool = False) -> None:
        """It learns the values in these objects, so as to find them in messages and logs too.

        With all_output, it trusts every message, whoever wrote it.
        """
        self._all_output = all_output
        self._hidden: set[str] = set()
        self._shown: set[str] = set()
        self._names: set[str] = set()
        self._text = TextFilter((), (), set())
        for each in objects:
            self.object(each)
            meta = each.get("involvedObject") or each.get("metadata", {})
            self._names |= {meta.get("name", ""), f"{meta.get('namespace')}/{meta.get('name')}"}
        self._text = TextFilter(self._hidden, self._shown, self._names)

    def object(self, obj: Json) -> Json:
        return self._fields(obj, _Place(in_worker=is_worker(obj)))

    def text(self, text: str) -> str:
        """For a text that is trusted to hold no more than the values that its writer was given."""
        return self._text.trusted(text)

    def manager_log(self, log: str) -> str:
        return "".join(f"{self._log_line(line)}\n" for line in log.split("\n") if line)

    def _log_line(self, line: str) -> str:
        time, _, content = line.partition(" ")
        entry = _document(content if _TIME.fullmatch(time) else line)
        if not isinstance(entry, dict):
            return self.text(line) if self._all_output else HIDDEN
        kept = {}
        for field, value in entry.items():
            if field in allowed.LOG_STRINGS:
                kept[field] = value
            elif field in allowed.LOG_TEXTS:
                kept[field] = self.text(str(value))
            else:
                kept[field] = self._value(value, field, entry, _Place("log", in_record=True))
        return msgspec.json.encode(kept).decode()

    def _fields(self, obj: Json, place: _Place) -> Json:
        if place.field in _NAMED_VALUES and "value" in obj:
            name = str(obj.get("name"))
            return {"name": name, "value": self._named_value(name, obj["value"])}
        return {
            field: self._value(value, field, obj, place)
            for field, value in obj.items()
            if field != "managedFields"
        }

    def _value(self, value: Any, field: str, obj: Json, place: _Place) -> Any:
        """Judge one field of obj, or one item of it."""
        if field in allowed.WHOLE and not place.in_record:
            return value
        if isinstance(value, str):
            return self._string(value, field, obj, place)
        if not isinstance(value, list | dict):
            return value
        if isinstance(value, list):
            if field in _ARGUMENTS:
                return self._arguments(value, field, place)
            return [self._value(item, field, obj, place) for item in value]
        if field == "annotations":
            return {name: self._annotation(name, str(text)) for name, text in value.items()}
        # A ControllerRevision's data has a schema. That of an allocated device has none.
        is_known = field in allowed.OBJECTS or (field, place.field) == ("data", "")
        if not (is_known or place.in_record):
            return self._hide(value)
        in_record = field == "rollout" or (place.in_record and field not in allowed.RECORD_ENDS_AT)
        return self._fields(value, _Place(field, in_record, place.in_worker))

    def _string(self, text: str, field: str, obj: Json, place: _Place) -> Any:
        if field == "reason" and _CONSTANT.fullmatch(text):
            return text
        if field in allowed.MESSAGES:
            return self._message(text, obj, place)
        if field in allowed.STRINGS:
            return self._show(text, is_name=field in ("node", "image", "containerImage"))
        if field == "warning":
            return self.text(text)
        if field == _CONFIG_FILE:
            with suppress(msgspec.DecodeError):
                return self.object(msgspec.yaml.decode(text, type=dict[str, Any]))
        is_plain = _TIME.fullmatch(text) or (place.in_record and _IN_A_RECORD.fullmatch(text))
        return text if is_plain or not text else HIDDEN

    def _message(self, text: str, obj: Json, place: _Place) -> str:
        if self._all_output or (place.field == "terminated" and place.in_worker):
            return self.text(text)
        if place.field == "terminated":
            return HIDDEN
        if place.field == "imagesStates" and allowed.IMAGE_PROBLEMS.match(text):
            return self.text(text)
        reasons = ("event", "reason", "state", "phase", "verificationStatus")
        return self._text.message(text, next((str(obj[r]) for r in reasons if r in obj), ""))

    def _annotation(self, name: str, text: str) -> str:
        """Other tools keep anything in theirs, such as a copy of the whole manifest."""
        if allowed.SETTING.fullmatch(text) or _TIME.fullmatch(text):
            return text
        if not name.startswith(_OUR_PREFIX):
            return HIDDEN
        if name.removeprefix(_OUR_PREFIX) in allowed.ANNOTATIONS or _IN_A_RECORD.fullmatch(text):
            return text
        if not isinstance(record := _document(text), list | dict):
            return HIDDEN
        return msgspec.json.encode(self._value(record, "", {}, _Place(in_record=True))).decode()

    def _arguments(self, words: list[Any], field: str, place: _Place) -> list[str]:
        """Keep the program, and the names of flags and parameters."""
        kept: list[str] = []
        for before, word in pairwise(["", *map(str, words)]):
            is_program = field == "command" and not kept and _PROGRAM.fullmatch(word)
            # Elsewhere, an = may well be part of a value.
            is_named = word.startswith("-") or field == "parameters" or before == "--build-arg"
            if is_program or _FLAG.fullmatch(word):
                kept.append(self._show(word))
            elif is_named and (pair := _NAME_AND_VALUE.fullmatch(word)):
                kept.append(f"{self._show(pair[1])}={self._named_value(pair[1], pair[2])}")
            elif place.in_worker and field != "parameters":
                # Its script has the same words as its errors, so they must not be looked for.
                kept.append(HIDDEN)
            else:
                kept.append(self._hide(word))
        return kept

    def _named_value(self, name: str, value: Any) -> str:
        text = str(value)
        if allowed.VARIABLES.fullmatch(name) or allowed.SETTING.fullmatch(text):
            return self._show(text)
        # In a Pod's spec, $$ stands for the $ that a program prints.
        spellings = [text, text.replace("$$", "$"), text.strip("\"'")]
        if proxy.has_login(name, text):
            spellings += [each.decode(errors="replace") for each in proxy.credentials(spellings)]
        return self._hide(spellings)

    def _show(self, text: str, *, is_name: bool = False) -> str:
        text = _LOGIN_OR_QUERY.sub(HIDDEN, text)
        self._shown.add(text)
        if is_name:
            self._names.add(text)
        return text

    def _hide(self, value: Any) -> str:
        if isinstance(value, list | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._hide(each)
        elif isinstance(value, str):
            self._hidden.add(value)
        return HIDDEN


def _document(text: str) -> Any:
    """Return the JSON value in a text, or None if it holds none."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
