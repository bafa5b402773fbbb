"""Proof that a change cannot reach a build, from the files that the build read."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from perfbisect.git.repository import Repository

# CMake does not record the files that it reads this way.
_READ_BY_CMAKE = re.compile(r"file\s*\(\s*(?:READ|STRINGS)\s+\"?[^\s\")]*?([\w.-]+)[\"\s]", re.IGNORECASE)


class Inputs:
    def __init__(self, repository: Repository, tree: str, paths: Collection[str]) -> None:
        self._paths = frozenset(paths)
        parts = [PurePosixPath(path) for path in paths]
        self._names = {part.name for part in parts}
        self._globs = {(part.parent, part.suffix) for part in parts}
        build_files = (path for path in paths if path.endswith(("CMakeLists.txt", ".cmake")))
        texts = (repository.read(tree, path) or "" for path in build_files)
        self._read_by_name = {name for text in texts for name in _READ_BY_CMAKE.findall(text)}

    def touched_by(self, changes: Mapping[str, str]) -> bool:
        """`changes` holds git's status letter for each path."""
        return any(self._touches(path, status) for path, status in changes.items())

    def _touches(self, path: str, status: str) -> bool:
        part = PurePosixPath(path)
        if path in self._paths or part.name in self._read_by_name or status == "T":
            return True
        # A new file may match a glob, or hide a header of the same name.
        return status == "A" and ((part.parent, part.suffix) in self._globs or part.name in self._names)
