"""The branches of a hand-written argument parser in C++: `if (arg == "-t" || arg == "--threads") {...}`."""

import re
from collections.abc import Iterator

# The condition may hold more than the spellings: `llama_supports_rpc() && (arg == ...)`.
_BRANCH = re.compile(r'\bif\s*\(([^{};]*?\barg == "-[^{};]*)\)\s*(?=\{)')
_LINE_COMMENT = re.compile(r"^\s*//.*", re.MULTILINE)
_COUNTING_LOOP = re.compile(r"\bfor \([^;{]*;[^;{]*;[^{)]*\)")


def branches(source: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each flag's spellings, and the code that handles it."""
    source = _LINE_COMMENT.sub("", source)
    for branch in _BRANCH.finditer(source):
        if spellings := re.findall(r'arg == "(-[\w.-]+)"', branch[1]):
            yield tuple(spellings), _block(source, branch.end())


def takes_a_value(body: str) -> bool:
    """Return whether a branch moves on to the next word."""
    return bool(re.search(r"\+\+i\b|\bi\+\+|\bi \+= |argv\[|CHECK_ARG", _COUNTING_LOOP.sub("", body)))


def compared_words(body: str) -> frozenset[str]:
    """Return the words that a branch compares its value with, or none if it also takes numbers."""
    if re.search(r"\b(sto|ato|strto)(i|f|d|u?ll?)\(", body):
        return frozenset()
    return frozenset(re.findall(r'(?<!\barg) == "([^"\s]+)"', body))


def _block(source: str, start: int) -> str:
    """From the brace at `start` to its partner."""
    depth = 0
    for brace in re.compile("[{}]").finditer(source, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return source[start : brace.end()]
    return source[start:]
