"""Reads a command that was pasted from sh, cmd or PowerShell: its variables, program and arguments.

Nothing here is ever run. shlex knows only sh, and gives up on the stray quotes that bug reports have.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PureWindowsPath

from perfbisect.flags import is_flag
from perfbisect.git.naming import Spelling
from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.packages import backend_of_packages
from perfbisect.options import Backend

# These two stand among the words, for the end of a line and for an operator such as a pipe.
_LINE_END = "\n"
_COMMAND_END = "\0"
_OPERATOR = re.compile(r"(&&?|\|[|&]?|[;<])(?!\S)|[12&*]?>")
_SEMICOLON = re.compile(r";(?!\S)")
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\xa0\u202f", " ")
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("\0\r\u200b\ufeff", "")
)
_LONG_DASH_BEFORE_A_FLAG = re.compile(r"(?<!\S)[—–](?=[a-z])")
_SIGN_OF_WINDOWS = re.compile(r"\.exe\b|[\^`][ \t]*\n|\$env:|^\s*set \"?\w+=|\b[a-z]:\\|\.\\\w", re.I | re.M)
_CONTINUATION = re.compile(r"(?:\\|(?<!\S)\^|(?<![\w`])`)[ \t]*\n\s*")
_CONTINUATION_MARKS = ("\\", "^", "`", " ")

_FOLLOWED_BY_A_NAME = ("cd", "make", "--target", "--name", "--hostname")
_ASSIGNMENT = re.compile(r"(?:\$env:)?([A-Za-z_]\w*)=(.*)", re.I | re.DOTALL)
_SETS_A_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=|[\n\0]|export$")
_REFERENCE = re.compile(r"\$(?:env:)?(\w+)|\$\{(\w+)\}|%(\w+)%")
_WRAPPERS = ("numactl", "taskset", "nice", "chrt", "docker", "podman", "prime-run", "start")
_MOST_SKIPPED_COMMANDS = 5


@dataclass(frozen=True)
class PastedCommand:
    args: tuple[str, ...]
    program: str = ""  # This is today's name for it. It is empty if only flags were pasted.
    variables: dict[str, str] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()  # These programs start it, and could change its speed.
    has_later_flags: bool = False  # Flags follow its end, so they are not among `args`.
    backend: Backend | None = None  # The program's path or image says that it was built for this.


@dataclass(frozen=True)
class Programs:
    """How one project's programs look in a command. A function returns "" if it finds no program."""

    # This returns today's name of the program that a word, such as a path, names.
    named: Callable[[str], str]
    # This returns the program that a word and the verb after it start.
    started_by_verb: Callable[[str, str], str] = lambda _word, _verb: ""
    # This matches the project's container images.
    image: str = ""
    # This returns the program that such an image starts if it is given none.
    default_of_image: Callable[[str], str] = lambda _image: ""
    # If a path with this prefix in it follows a `#`, that is root's prompt and starts no comment.
    file_prefix: str = ""
    # A file with one of these endings can be given in place of flags.
    settings_files: tuple[str, ...] = ()
    # This tells whether a flag makes a program print something, such as its version, and end.
    only_prints: Callable[[str], bool] = lambda _flag: False


@dataclass(frozen=True)
class _Quoting:
    """A shell's rules. A piece is in double quotes, in single quotes, escaped, or one plain character."""

    piece: re.Pattern[str]
    escape_in_double_quotes: re.Pattern[str]


_SH = _Quoting(
    re.compile(r""""((?:\\.|[^"\\])*)"|'([^']*)'|\\(\S)|(\S)""", re.DOTALL),
    re.compile(r'\\(["\\$`])'),
)
# On Windows a backslash parts folders, and escapes only a quote.
_WINDOWS = _Quoting(
    re.compile(r""""((?:[\\`"]"(?=.*")|[^"])*)"|(?<![^\s=])'([^']*)'|[\\`^](")|(\S)""", re.DOTALL),
    re.compile(r'[\\`"](")'),
)


class CommandReader:
    """Reads the commands of the projects whose programs and packages it is given."""

    def __init__(self, projects: Sequence[Programs], spellings: Sequence[Spelling]) -> None:
        self._projects = projects
        self._spellings = spellings
        prefix = any_of(programs.file_prefix for programs in projects)
        self._comment_line = re.compile(rf"^[ \t]*(#(?! \S*[/.]\w*{prefix})|::|rem ).*\n?", re.I | re.M)
        self._image = re.compile(any_of(programs.image for programs in projects))
        self._file_endings = (".gguf", *(end for programs in projects for end in programs.settings_files))

    def read(self, given: Sequence[str]) -> PastedCommand:
        """Read the words after `--`: those that the user's shell has split, or the whole text as one."""
        if len(given) != 1 or len(given[0].split()) < 2:
            return self._read_words(given)
        command = self.read_text(given[0])
        has_only_words = not command.program and not any(map(is_flag, command.args))
        if has_only_words and given[0].endswith(self._file_endings):
            return self._read_words(given)  # It is one file, whose name has spaces.
        return command

    def read_text(self, text: str) -> PastedCommand:
        """Read a command that no shell has split."""
        text = _LONG_DASH_BEFORE_A_FLAG.sub("--", text.translate(_TYPOGRAPHY))
        quoting = _WINDOWS if _SIGN_OF_WINDOWS.search(text) else _SH
        text = _CONTINUATION.sub(" ", self._comment_line.sub("", text))
        return self._read_words(_split_words(text, quoting))

    def program_named(self, word: str) -> str:
        """Return today's name of the program that a word names, or "" if it names none."""
        for programs in self._projects:
            if program := programs.named(word):
                return program
        return ""

    def only_prints(self, flag: str) -> bool:
        """Tell whether a flag makes a program print something, such as its version, and end."""
        return any(programs.only_prints(flag) for programs in self._projects)

    def _read_words(self, given: Sequence[str], skips_left: int = _MOST_SKIPPED_COMMANDS) -> PastedCommand:
        # A continuation that was pasted into one line leaves its mark, or a space before the next flag.
        words = [word.lstrip() if is_flag(word.lstrip()) else word for word in given]
        words = [word for word in words if word not in _CONTINUATION_MARKS]
        if found := self._find_program(words):
            program, position, start_of_args = found
            before = words[:position]
        else:
            program = ""
            before = list(takewhile(_SETS_A_VARIABLE.match, words))
            start_of_args = len(before)

        args = words[start_of_args:]
        later: list[str] = []
        if program or (args and is_flag(args[0])):
            args, later = _split_at_end_of_command(args)
        only_prints = bool(program and args) and all(map(self.only_prints, args))
        if only_prints and self._find_program([*before, *later]):
            if not skips_left:
                return PastedCommand(tuple(args), program)
            return self._read_words([*before, *later], skips_left - 1)

        args = [word for word in args if word not in (_LINE_END, _COMMAND_END)]
        args, variables = _fill_in_variables(args, _variables_in(before))
        earlier_programs = dict.fromkeys(PureWindowsPath(word).stem for word in before)
        return PastedCommand(
            args=tuple(args),
            program=program,
            variables=variables,
            wrappers=tuple(name for name in earlier_programs if name in _WRAPPERS),
            has_later_flags=any(map(is_flag, later)),
            backend=backend_of_packages(" ".join(words[len(before) : start_of_args]), self._spellings),
        )

    def _find_program(self, words: Sequence[str]) -> tuple[str, int, int] | None:
        """Return the first program among the words, its position, and the position of its arguments."""
        if not words or is_flag(words[0]):
            return None
        entry_point = ""
        for position, word in enumerate(words):
            previous = words[position - 1] if position else ""
            following = words[position + 1] if position + 1 < len(words) else ""
            if started := self._started_by(word, following, entry_point):
                program, length = started
                return program, position, position + length
            program = self.program_named(word)
            if "--entrypoint" in (previous, word.partition("=")[0]):
                entry_point = program
            elif program and previous not in _FOLLOWED_BY_A_NAME and not _ASSIGNMENT.fullmatch(word):
                return program, position, position + 1
        return None

    def _started_by(self, word: str, following: str, entry_point: str) -> tuple[str, int] | None:
        """Return the program that an image or a launcher starts, and how many words say so."""
        if self._image.search(word):
            if entry_point:
                return entry_point, 1
            if program := self.program_named(following):
                return program, 2
        for programs in self._projects:
            if program := programs.default_of_image(word):
                return program, 1
            if program := programs.started_by_verb(word, following):
                return program, 2
        return None


def _split_words(text: str, quoting: _Quoting) -> list[str]:
    """Split a text into words. `_LINE_END` follows each line, and an operator becomes `_COMMAND_END`."""
    words: list[str] = []
    previous_end = -1
    is_in_comment = False
    for piece in quoting.piece.finditer(text):
        double_quoted, single_quoted, escaped, plain = piece.groups()
        if words and _LINE_END in text[previous_end : piece.start()]:
            words.append(_LINE_END)
            is_in_comment = False
        starts_word = piece.start() != previous_end
        previous_end = piece.end()
        if plain == "#" and starts_word and words and words[-1] != _LINE_END:
            is_in_comment = True
        if is_in_comment:
            continue

        operator = _OPERATOR if starts_word else _SEMICOLON
        if plain and operator.match(text, piece.start()):
            words.append(_COMMAND_END)
            continue
        if starts_word:
            words.append("")
        elif words[-1] == _COMMAND_END:
            continue  # This is the rest of an operator.
        if double_quoted:
            words[-1] += quoting.escape_in_double_quotes.sub(r"\1", double_quoted)
        else:
            words[-1] += single_quoted or escaped or plain or ""
    return words


def _split_at_end_of_command(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the command's own words, and those after it.

    A line that starts with a flag goes on with the command, since reports often leave out the continuation.
    """
    for position, word in enumerate(words):
        following = words[position + 1] if position + 1 < len(words) else ""
        if word == _COMMAND_END or (word == _LINE_END and not is_flag(following)):
            return words[:position], words[position:]
    return words, []


def _variables_in(words: Sequence[str]) -> dict[str, str]:
    # PowerShell allows spaces around the sign, so one assignment may be up to three words.
    rejoined = re.sub(r"(\$env:\w+)\r?=\r?", r"\1=", "\r".join(words), flags=re.I).split("\r")
    variables = {}
    for word in rejoined:
        assignment = _ASSIGNMENT.fullmatch(word.removeprefix("--env="))
        if assignment and assignment[1].isupper():
            variables[assignment[1]] = assignment[2]
    return variables


def _fill_in_variables(args: list[str], variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments with `$NAME` and `%NAME%` filled in, and the variables that were not used so."""
    used = set()

    def value_of(reference: re.Match[str]) -> str:
        name = reference[reference.lastindex or 0]
        used.add(name)
        return variables.get(name, reference[0])

    filled = [_REFERENCE.sub(value_of, word) for word in args]
    return filled, {name: value for name, value in variables.items() if name not in used}


def file_name(path: str) -> str:
    """Return a path without its folders, which often hold a person's name."""
    return PureWindowsPath(path).name or path
