"""Reads the assignments of a Bash script without running it.

Where only running it would tell a value, as for `$(date)`, the value contains UNKNOWN.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

UNKNOWN = "\0"
MAX_VALUE = 4096
MAX_NESTING = 32

_TOKEN = re.compile(
    r"(?P<skip>[ \t]+|\\\n|#.*)"
    r"|(?P<heredoc><<-?[ \t]*['\"]?(?P<terminator>\w+)['\"]?.*\n)"
    r"|(?P<operator>&&|\|\||<<<|[<>]&?|[\n;&|()])"
)
_PLAIN = re.compile(r"[^\s;&|()<>'\"`$\\]+|\$\w*|\\.|[^\S\n \t]", re.S)
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(\[(?P<index>.*?)\])?(?P<append>\+?)=", re.S)
_PARAMETER = re.compile(
    r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(\[(?P<index>\d+)\])?(:?[-=](?P<default>.*))?\}", re.S
)
_CLOSERS = {"'": "'", '"': '"', "`": "`", "$(": ")", "${": "}", "(": ")"}
_OPENERS = ("if", "case", "for", "while", "until", "{")
_ENDS = ("fi", "esac", "done", "}")
_BEFORE_A_COMMAND = ("then", "else", "elif", "do", "!", "export", "declare", "readonly", "local")


@dataclass(frozen=True)
class Assigned:
    text: str
    line: int
    conditional: bool = False
    """It is assigned only under some condition, or in a function."""

    @property
    def is_certain(self) -> bool:
        return not self.conditional and UNKNOWN not in self.text


@dataclass
class Variables:
    arrays: dict[str, dict[str, Assigned]] = field(default_factory=dict)
    """Each variable's values by index. As in Bash, a plain variable is its own element 0."""
    sources_a_file: bool = False

    def get(self, name: str, index: str = "0") -> Assigned | None:
        return self.arrays.get(name, {}).get(index)


def read_assignments(script: str) -> Variables:
    """Raise ValueError, naming the line, if a quote or a bracket is never closed."""
    reader = _Reader()
    depth, chained, command = 0, False, list[tuple[int, str]]()
    for line, token in tokens(script + "\n"):
        if token in ("\n", ";", "&", "|", "&&", "||", "(", ")"):
            reader.run(command, conditional=depth > 0 or chained)
            chained = token in ("&&", "||", "(") or (chained and token == "\n" and not command)
            command = []
        elif command and (token, command[0][1]) != ("{", "function"):
            command.append((line, token))
        elif token in _OPENERS:
            depth, command = depth + 1, []
        elif token in _ENDS:
            depth = max(depth - 1, 0)
        elif token not in _BEFORE_A_COMMAND and not token.startswith("-"):
            command.append((line, token))
    return reader.variables


class _Reader:
    def __init__(self) -> None:
        self.variables = Variables()

    def run(self, command: list[tuple[int, str]], *, conditional: bool) -> None:
        # An assignment in front of a command holds only for that command.
        if all(_ASSIGNMENT.match(word) for _, word in command):
            for line, word in command:
                self._assign(word, line, conditional)
            return
        line, words = command[0][0], (word for _, word in command)
        program, *arguments = itertools.dropwhile(_ASSIGNMENT.match, words)
        self.variables.sources_a_file |= program in (".", "source", "eval")
        # Arithmetic, as in `let i++` or `((i++))`, changes a variable without an assignment.
        for word in arguments if program in ("let", "read", "unset") else [program]:
            name = re.match(r"[-+'\"]*(\w+)", word)
            if name and (array := self.variables.arrays.get(name[1])):
                array["0"] = Assigned(_unknown(line), line)

    def _assign(self, word: str, line: int, conditional: bool) -> None:
        target = _ASSIGNMENT.match(word)
        assert target is not None
        value, array = word[target.end() :], self.variables.arrays.setdefault(target["name"], {})
        if value.startswith("("):
            items = [self._expand(item, line) for _, item in tokens(value[1:-1]) if item != "\n"]
            if not (target["append"] or conditional):
                array.clear()
            first = len(array) if target["append"] else 0
            values = {str(index): item for index, item in enumerate(items, first)}
        else:
            index = self._index(target["index"] or "0", line)
            before = array[index].text if target["append"] and index in array else ""
            values = {index: before + self._expand(value, line)}
        for index, text in values.items():
            old = array.get(index)
            if len(text) > MAX_VALUE or (conditional and old and old.text != text):
                array[index] = Assigned(_unknown(line), line)
            elif not (conditional and old):
                array[index] = Assigned(text, line, conditional)

    def _index(self, text: str, line: int) -> str:
        """An index is arithmetic, so a bare name in it is a variable."""
        return self._expand(f"${text}" if text.isidentifier() else text, line)

    def _expand(self, word: str, line: int, *, quoted: bool = False) -> str:
        if len(word) > MAX_VALUE:
            return _unknown(line)
        text, position = "", 0
        while position < len(word) and len(text) <= MAX_VALUE:
            end = _end_of_part(word, position, quoted=quoted)
            part, position = word[position:end], end
            if part.startswith('"'):
                text += self._expand(part[1:-1], line, quoted=True)
            elif part.startswith("'") and not quoted:
                text += part[1:-1]
            elif part.startswith("\\"):
                text += part[1:].strip("\n")
            else:
                text += self._substitute(part, line) if part[0] in "$`" else part
        return text

    def _substitute(self, part: str, line: int) -> str:
        parameter = _PARAMETER.fullmatch(part)
        if parameter is None:
            return _unknown(line)
        name = parameter["bare"] or parameter["name"]
        found = self.variables.get(name, parameter["index"] or "0")
        if found and (found.text or parameter["default"] is None):
            return _unknown(found.line) if found.conditional else found.text
        # DKMS sets some lower-case variables itself, and another file may set any.
        maybe_set = name.islower() or self.variables.sources_a_file
        if parameter["default"] is None or maybe_set:
            return _unknown(line)
        return self._expand(parameter["default"], line)


def _unknown(line: int) -> str:
    """The line tells unknown values apart, so that a counter still works as an index."""
    return f"{UNKNOWN}{line}{UNKNOWN}"


def tokens(script: str) -> Iterator[tuple[int, str]]:
    """Yield each operator and each word, with its quotes, and the line that it starts on."""
    position, line = 0, 1
    while position < len(script):
        if (token := _TOKEN.match(script, position)) is None:
            try:
                end = _end_of_word(script, position)
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
            yield line, script[position:end]
        elif token["heredoc"]:
            last = re.compile(rf"^\t*{token['terminator']}$", re.M).search(script, token.end())
            end = last.end() if last else len(script)
        else:
            end = token.end()
            if token["operator"]:
                yield line, token["operator"]
        position, line = end, line + script.count("\n", position, end)


def _end_of_word(script: str, start: int) -> int:
    position = start
    while position < len(script):
        starts_array = script[position] == "(" and script[position - 1] == "=" and position > start
        if script[position] in " \t\n;&|()<>" and not starts_array:
            break
        position = _end_of_part(script, position)
    return position


def _end_of_part(text: str, start: int, depth: int = 0, *, quoted: bool = False) -> int:
    """Skip one quoted string, substitution, escape or run of plain characters."""
    openers = ('"', "`", "$(", "${") if quoted else _CLOSERS
    opener = next((each for each in openers if text.startswith(each, start)), None)
    if opener is None:
        plain = _PLAIN.match(text, start)
        return plain.end() if plain else start + 1
    if depth > MAX_NESTING:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep")
    position, closer = start + len(opener), _CLOSERS[opener]
    while position < len(text):
        character = text[position]
        if character == closer:
            return position + 1
        if opener in ("(", "$(") and character == "#" and text[position - 1].isspace():
            position = max(text.find("\n", position), position + 1)
        elif opener != "'" and character == "\\":
            position += 2
        elif opener not in ("'", "`") and text.startswith(tuple(_CLOSERS), position):
            position = _end_of_part(text, position, depth + 1, quoted=opener == '"')
        else:
            position += 1
    raise ValueError(f"a {opener} is never closed")
