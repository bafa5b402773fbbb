"""Splits one command of sh, cmd or PowerShell into the very words that its program would get.

Nothing is ever run. `pasted_command.py` mends what a bug report has garbled, which would change a request's
text, so this reader is exact instead.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

# This stands in a word for what only a shell could fill in, such as $NAME. No command can hold it.
UNKNOWN = "\0"


class BadCommand(Exception):
    """A command cannot be split. The message is a whole sentence, and holds nothing of the command."""


@dataclass(repr=False)
class Pipeline:
    """The words of each program of one command."""

    stages: list[list[str]] = field(default_factory=lambda: [[]])
    heredoc: str | None = None
    end: int = 0  # The command ends at this position of the text.


@dataclass(frozen=True)
class _Shell:
    """A shell's rules. Each piece of a word is a pattern, and a function from its group to its meaning."""

    space: re.Pattern[str]
    pieces: list[tuple[re.Pattern[str], Callable[[str], str]]]


def _shell(continuation: str, pieces: dict[str, Callable[[str], str]]) -> _Shell:
    # A line that starts with a flag goes on with the command, since pasting often loses the mark.
    space = rf"(?:[ \t\xa0]|{continuation}[ \t]*\n(?:>>? )?|{continuation}(?= +-)|\n\s*+(?=--?[A-Za-z]))++"
    compiled = [(re.compile(pattern, re.DOTALL), meaning) for pattern, meaning in pieces.items()]
    return _Shell(re.compile(space), compiled)


def _with_unknowns(text: str) -> str:
    return re.sub(r"\$(?=[A-Za-z_{(])", UNKNOWN, text)


def _expanded_by_sh(text: str, escapable: str = '\\$`"') -> str:
    def meaning(found: re.Match[str]) -> str:
        if found[1] is None:
            return UNKNOWN
        if found[1] == "\n":
            return ""
        return found[1] if found[1] in escapable else found[0]

    return re.sub(r"\\(.)|\$(?=[A-Za-z_{(])", meaning, text, flags=re.DOTALL)


_CONTROLS = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_BYTE = r"\\x([0-9a-fA-F]{1,2})|\\([0-3]?[0-7]{1,2})"
_C_ESCAPE = re.compile(
    rf"(?P<bytes>(?:{_BYTE})+)|\\(?:u(?P<short>[0-9a-fA-F]{{1,4}})|U(?P<long>00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{{4}})"
    r"|(?P<letter>.))"
)


def _with_c_escapes(text: str) -> str:
    """Return the meaning of $'text'."""

    def meaning(found: re.Match[str]) -> str:
        if letter := found["letter"]:
            return letter if letter in "\\'\"?" else _CONTROLS.get(letter, found[0])
        if not found["bytes"]:
            return chr(int(found["short"] or found["long"], 16))
        codes = re.findall(_BYTE, found["bytes"])
        content = bytes(int(in_hex, 16) if in_hex else int(in_octal, 8) for in_hex, in_octal in codes)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return content.decode("latin-1")  # Firefox writes é as \xe9.

    # A browser writes an emoji as two escapes, which are joined here.
    return _C_ESCAPE.sub(meaning, text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def as_windows_argument(text: str) -> str:
    """Return a quoted text as a program on Windows reads it: backslashes escape only before a quote."""

    def meaning(found: re.Match[str]) -> str:
        if found[0] == '""':
            return '"'
        if found[2]:
            return "\\" * (len(found[1]) // 2) + '"'
        return found[0]

    return re.sub(r'(\\++)("?)|""', meaning, text)


def _without_carets(text: str) -> str:
    """Return the meaning of ^"text^", in which a browser has put a backslash before each one of the text."""
    text = re.sub(r"\^\n?(.)", r"\1", text, flags=re.DOTALL)
    return re.sub(r'\\([\\"])', r"\1", text)


def _expanded_by_powershell(text: str) -> str:
    def meaning(found: re.Match[str]) -> str:
        if found[1]:
            return _CONTROLS.get(found[1], found[1])
        return '"' if found[0] == '""' else UNKNOWN

    return re.sub(r'`(.)|""|\$(?=[A-Za-z_{(])', meaning, text, flags=re.DOTALL)


_SH = _shell(
    r"\\",
    {
        r"'([^']*+)'": str,
        r"\$'((?:[^'\\]++|\\.)*+)'": _with_c_escapes,
        r'"((?:[^"\\]++|\\.)*+)"': _expanded_by_sh,
        r"\\(.)": str,
        r"""((?:[^\s'"\\|&;<$]++|\$(?!')|&(?=\w))++)""": _with_unknowns,
    },
)
_CMD = _shell(
    r"\^",
    {
        r'\^"((?:\^?\\\^?[\\"]|\^[^"]|[^^])*+)\^"': _without_carets,
        r'"((?:[^"\\]++|\\.|"")*+)"': as_windows_argument,
        r"'([^']*+)'": str,  # cmd has no such quotes, but it is plain what they mean.
        r'\^([^"])': str,
        r"""((?:[^\s'"^|&<]++|&(?=\w))++)""": str,
    },
)
_POWERSHELL = _shell(
    "`",
    {
        r"@'[ \t]*\n(.*?)\n'@": str,
        r'@"[ \t]*\n(.*?)\n"@': lambda text: _expanded_by_powershell(text.replace('""', '`"`"')),
        r"'((?:[^']++|'')*+)'": lambda text: text.replace("''", "'"),
        r'"((?:[^"`\\]++|`.|\\[\\"]?|"")*+)"': _expanded_by_powershell,
        r"`(.)": str,
        r"""((?:[^\s'"`|&;<]++|&(?=\w))++)""": _with_unknowns,
    },
)
_HEREDOC = re.compile(r"""<<-?[ \t]*(?P<quote>['"\\]?)(?P<mark>[\w.-]+)['"]?""")
_END = re.compile(r"\n|;|&&?|\|\||\Z")
_MOST_PIECES = 200_000


def _shell_of(first_line: str) -> _Shell:
    """Return the shell that a command is written for, by its first line."""
    line = first_line.rstrip()
    if line.endswith("^") or re.match(r'[\w.]+ +\^"', line) or ' "{""' in line:
        return _CMD
    if line.endswith(("`", " @'", ' @"')):
        return _POWERSHELL
    if re.match(r"\w+\.exe\b", line, re.IGNORECASE) and not line.endswith("\\"):
        return _POWERSHELL if re.search(r"""\s'[{@]|\{\s*`\"""", line) else _CMD
    return _SH


def read_pipeline(text: str, start: int) -> Pipeline:
    """Read the command that starts at a position of a text, or raise `BadCommand`."""
    shell = _shell_of(text[start : _end_of_line(text, start)])
    pipeline = Pipeline()
    heredoc = None
    pieces: list[str] = []
    position = start
    for _ in range(_MOST_PIECES):
        space = shell.space.match(text, position)
        is_comment = not pieces and text.startswith("#", position)
        if not space and not is_comment and (piece := _piece_at(text, position, shell)):
            meaning, position = piece
            pieces.append(meaning)
            continue
        if pieces:
            pipeline.stages[-1].append("".join(pieces))
            pieces = []

        if space:
            position = space.end()
        elif is_comment:
            position = _end_of_line(text, position)
        elif end := _END.match(text, position):
            pipeline.end = end.end()
            if heredoc:
                pipeline.heredoc, pipeline.end = _read_heredoc(text, position, heredoc)
            return pipeline
        elif text[position] == "|":
            pipeline.stages.append([])
            position += 1
        elif found := _HEREDOC.match(text, position):
            heredoc = found
            position = found.end()
        elif text[position] == "<":
            sign = "<<<" if text.startswith("<<<", position) else "<"
            pipeline.stages[-1].append(sign)
            position += len(sign)
        elif text[position].isspace():
            position += 1
        else:
            raise BadCommand("The command is cut off, or one of its quotes is not closed.")
    raise BadCommand("The command has too many words.")


def _piece_at(text: str, position: int, shell: _Shell) -> tuple[str, int] | None:
    """Return the meaning and the end of the piece of a word that starts there, if one does."""
    for pattern, meaning in shell.pieces:
        if found := pattern.match(text, position):
            return meaning(found[1]), found.end()
    return None


def _end_of_line(text: str, position: int) -> int:
    end = text.find("\n", position)
    return end if end >= 0 else len(text)


def _read_heredoc(text: str, position: int, opening: re.Match[str]) -> tuple[str, int]:
    """Return the text of a here-document that starts on the next line, and the end of its last line."""
    start = _end_of_line(text, position)
    closing = re.compile(rf"\n[ \t]*{re.escape(opening['mark'])}[ \t]*(?=\n|\Z)").search(text, start)
    if not closing:
        raise BadCommand("The command is cut off: its here-document has no last line.")
    content = text[start : closing.start()]
    if not opening["quote"]:
        content = _expanded_by_sh(content, escapable="\\$`")
    return content, closing.end()
