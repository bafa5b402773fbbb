"""A whole pasted command: its variables, its program and that program's arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PureWindowsPath

from perfbisect.flags import is_flag
from perfbisect.pasted.words import COMMAND_END, LINE_END, split_words

KOBOLDCPP, OPS = "koboldcpp", "test-backend-ops"
SETTINGS_FILES = (".kcpps", ".kcppt")  # KoboldCpp's
ONLY_PRINT = ("--version", "--help", "-h", "--list-devices")
_TOOLS = (
    "batched-bench|bench|server|cli|completion|embedding|perplexity|mtmd-cli|llava-cli|run|sweep-bench"
    "|speculative-simple|speculative|parallel|batched|imatrix"
)
# Not anchored at a folder's end: sh drops the backslashes of a Windows path that is not quoted.
_LLAMA = re.compile(rf"llama[-_]({_TOOLS})(?:[-_][\w-]*)?(?:\.exe)?$", re.I)
_BEFORE_PREFIXES = re.compile(r"(?:^\.?|[\\/])(main|server|embedding|perplexity)(?:\.exe)?$", re.I)
_KOBOLDCPP = re.compile(r"koboldcpp(?:[\w-]|\.\d){0,60}(?:\.py|\.exe|\.sh)?$", re.I)
_IMAGE = re.compile(r"/llama\.cpp:(server|light|full)\b\S*$")
# As the `llama` program and the full container image name them.
_VERBS = {"serve": "server", "-s": "server", "-b": "bench", "complete": "completion"}
_VERBS |= dict.fromkeys(("main", "light", "-r", "run", "client"), "cli")
_TAKE_A_NAME = ("cd", "make", "--target", "--name", "--hostname")
_ASSIGNMENT = re.compile(r"(?:\$env:)?([A-Za-z_]\w*)=(.*)", re.I | re.DOTALL)
_REFERENCE = re.compile(r"\$(?:env:)?(\w+)|\$\{(\w+)\}|%(\w+)%")
_CONTINUATIONS = ("\\", "^", "`")
_PLACES_THE_PROGRAM = ("numactl", "taskset", "nice", "chrt", "docker", "podman", "prime-run", "start")


@dataclass(frozen=True)
class PastedCommand:
    args: tuple[str, ...]
    program: str = ""  # koboldcpp, or llama.cpp's by today's name, such as llama-server
    variables: dict[str, str] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()  # those that could change its speed
    has_later_flags: bool = False  # after its end, so they are not among `args`
    package: str = ""  # the program's path or image, which may tell a backend


def read_command(given: Sequence[str]) -> PastedCommand:
    """From the words after `--`: as the user's shell split them, or the whole text as one."""
    if len(given) != 1 or len(given[0].split()) < 2:
        return command_in(given)
    command = command_in(split_words(given[0]))
    is_a_file = given[0].endswith((*SETTINGS_FILES, ".gguf")) and not any(map(is_flag, command.args))
    return command_in(given) if is_a_file and not command.program else command


def command_in(given: Sequence[str], tries: int = 5) -> PastedCommand:
    # A continuation that was pasted into one line leaves its mark, or a space before the next flag.
    words = [word.lstrip() if is_flag(word.lstrip()) else word for word in given]
    words = [word for word in words if word not in (*_CONTINUATIONS, " ")]
    if found := _find_program(words):
        program, at, start = found
        before = words[:at]
    else:
        before = list(takewhile(lambda word: re.match(r"[A-Z_][A-Z0-9_]*=|[\n\0]|export$", word), words))
        program, start = "", len(before)
    variables, used = _variables(before), set[str]()

    def value_of(reference: re.Match[str]) -> str:
        used.add(name := reference[reference.lastindex or 0])
        return variables.get(name, reference[0])

    own, later = _until_its_end(
        words[start:], is_command=bool(program or any(map(is_flag, words[start:][:1])))
    )
    if program and own and set(own) <= set(ONLY_PRINT) and _find_program([*before, *later]):
        return command_in([*before, *later], tries - 1) if tries else PastedCommand(tuple(own), program)
    args = tuple(_REFERENCE.sub(value_of, word) for word in own if word not in (LINE_END, COMMAND_END))
    wrappers = (name for word in before if (name := PureWindowsPath(word).stem) in _PLACES_THE_PROGRAM)
    variables = {name: value for name, value in variables.items() if name not in used}
    package = " ".join(words[len(before) : start])
    return PastedCommand(
        args, program, variables, tuple(dict.fromkeys(wrappers)), any(map(is_flag, later)), package
    )


def program_named(word: str) -> str:
    """Empty if it is none of the two projects'."""
    if tool := _LLAMA.search(word):
        return f"llama-{tool[1].lower()}"
    if old := _BEFORE_PREFIXES.search(word):
        return f"llama-{_VERBS.get(old[1].lower(), old[1].lower())}"
    if word.lower().removesuffix(".exe").endswith(OPS):
        return OPS
    return KOBOLDCPP if _KOBOLDCPP.search(word) else ""


def _find_program(words: Sequence[str]) -> tuple[str, int, int] | None:
    """Also where it stands, and where its arguments start."""
    if not words or is_flag(words[0]):
        return None
    entry_point = ""
    for at, (before, word, after) in enumerate(zip(["", *words], words, [*words[1:], ""], strict=False)):
        verb = _VERBS.get(after.removeprefix("--"), after.removeprefix("--"))
        if image := _IMAGE.search(word):
            if named := entry_point or program_named(after):
                return named, at, at + 1 + (not entry_point)
            if image[1] != "full":
                return program_named("server" if image[1] == "server" else "main"), at, at + 1
        if (image or PureWindowsPath(word).stem == "llama") and re.fullmatch(_TOOLS, verb):
            return f"llama-{verb}", at, at + 2
        if "--entrypoint" in (before, word.partition("=")[0]):
            entry_point = program_named(word)
        elif before not in _TAKE_A_NAME and not _ASSIGNMENT.fullmatch(word) and program_named(word):
            return program_named(word), at, at + 1
    return None


def _variables(words: Sequence[str]) -> dict[str, str]:
    # PowerShell allows spaces around the sign.
    joined = re.sub(r"(\$env:\w+)\r?=\r?", r"\1=", "\r".join(words), flags=re.I).split("\r")
    found = (_ASSIGNMENT.fullmatch(word.removeprefix("--env=")) for word in joined)
    return {each[1]: each[2] for each in found if each and each[1].isupper()}


def _until_its_end(words: list[str], *, is_command: bool) -> tuple[list[str], list[str]]:
    """A line that starts with a flag goes on with a command: reports often leave out the continuation."""
    for at, (word, after) in enumerate(zip(words, [*words[1:], ""], strict=False)):
        if is_command and (word == COMMAND_END or (word == LINE_END and not is_flag(after))):
            return words[:at], words[at:]
    return words, []
