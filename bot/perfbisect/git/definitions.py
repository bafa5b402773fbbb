"""Where a tree defines a function, going by the look of C and its relatives."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from perfbisect.git.repository import Repository
from perfbisect.result import Source

SOURCE_SUFFIXES = (
    "c",
    "cc",
    "cpp",
    "cxx",
    "cu",
    "cuh",
    "h",
    "hh",
    "hpp",
    "inc",
    "inl",
    "hip",
    "m",
    "mm",
    "rs",
)
_NOT_CODE = re.compile(r"//.*|/\*(?s:.*?)\*/|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'")
_BRACKETS = re.compile(r"[(){};]")
_BEFORE_BODY = re.compile(r"[\w\s:<>&*,#\[\]-]*")  # const, noexcept, a return type, #endif
_MOST_FILES = 200


def definitions(repository: Repository, commit: str, names: Collection[str]) -> dict[str, list[Source]]:
    """By unqualified name. Overloads and other processors' versions make several."""
    found: dict[str, list[Source]] = {name: [] for name in names}
    patterns = [word for name in names for word in ("-e", name)]
    files = [f"*.{suffix}" for suffix in SOURCE_SUFFIXES]
    listing = repository.runner.ask("grep", "-lzwF", *patterns, commit, "--", *files) if names else ""
    for path in [row.partition(":")[2] for row in (listing or "").split("\0") if row][:_MOST_FILES]:
        code = without_comments(repository.read(commit, path) or "")
        for name in names:
            found[name] += [
                Source(commit=commit, path=path, start=a, lines=n) for a, n in _bodies(code, name)
            ]
    return found


def file_named(repository: Repository, commit: str, name: str) -> list[Source]:
    paths = (path for path in repository.files(commit) if PurePosixPath(path).name == name)
    return [
        Source(commit=commit, path=path, start=1, lines=(repository.read(commit, path) or "").count("\n"))
        for path in paths
    ]


def without_comments(text: str) -> str:
    """Or strings. Lines keep their numbers."""
    return _NOT_CODE.sub(lambda match: " " + "\n" * match[0].count("\n"), text)


def _bodies(code: str, name: str) -> Iterator[tuple[int, int]]:
    """The first line and the length of each `name(...) {...}`."""
    for match in re.finditer(rf"\b{re.escape(name)}(?:<[^(){{}};]*>)?\s*\(", code):
        parameters_end = _closing(code, match.end(), "(", ")")
        after = _BRACKETS.search(code, parameters_end)
        if not (after and after[0] == "{" and _BEFORE_BODY.fullmatch(code, parameters_end, after.start())):
            continue
        line = code.rfind("\n", 0, match.start()) + 1
        # The arms of an #if can leave braces unpaired, but a function at the margin also ends there.
        at_margin = code.find("\n}", after.end()) if not code[line].isspace() else -1
        end = min(_closing(code, after.end(), "{", "}"), at_margin + 2 if at_margin >= 0 else len(code))
        yield code.count("\n", 0, line) + 1, code.count("\n", line, end) + 1


def _closing(code: str, start: int, opening: str, closing: str) -> int:
    depth = 1
    for bracket in _BRACKETS.finditer(code, start):
        depth += (bracket[0] == opening) - (bracket[0] == closing)
        if not depth:
            return bracket.end()
    return len(code)
