"""Did the culprit change the benchmark itself, and not only what the benchmark measures?"""

import re
from itertools import pairwise
from pathlib import PurePosixPath

from perfbisect.commands.explain.culprit import Culprit

_WORD = re.compile(r"[^\s;&|<>()'\"`=,]+")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".rs", ".go", ".zig", ".py", ".java", ".ts")


def benchmark_changed(culprit: Culprit) -> None:
    workload = culprit.runner.workload
    named = _paths_named_in(workload.config.workload.command or "", *workload.options.args)
    for path in culprit.commits.repository.changed(culprit.parent, culprit.sha):
        if path.endswith(".md"):
            continue
        if path.startswith(workload.source_folders) or any(_is_meant(word, path) for word in named):
            culprit.note(f"It changes the benchmark itself (`{path}`), so what is measured may have changed.")
            return


def _paths_named_in(command: str, *arguments: str) -> list[PurePosixPath]:
    """Return the words of a custom project's command that may name a file or a folder."""
    if not command:
        return []
    paths = []
    for before, word in pairwise(["", *_WORD.findall(command), *arguments]):
        if before == "-m":
            paths.append(PurePosixPath(*word.split(".")))
        elif before != "cd" and not word.startswith("-"):
            paths.append(PurePosixPath(word.replace("\\", "/")))
    return [path for path in paths if path.name]


def _is_meant(word: PurePosixPath, changed: str) -> bool:
    """The command runs among the kept files, so a build may have copied or compiled what it names."""
    path = PurePosixPath(changed)
    if path.name == word.name or path.is_relative_to(word):
        return True
    return path.suffix in _SOURCE_SUFFIXES and path.stem == word.name.removesuffix(".exe")
