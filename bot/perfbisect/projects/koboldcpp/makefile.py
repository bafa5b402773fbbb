"""What KoboldCpp's Makefile does for one library, and the proof of which files that read.

The Makefile's own lists of inputs have gaps, so the proof rests on those that the compilers write.
"""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

LIST_INPUTS = "-MD"  # With this flag, a compiler writes what it read beside each object.

_SOURCE_SUFFIXES = (".c", ".cpp", ".cu")
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh")
_ANNOUNCEMENT = "I "  # The Makefile begins the lines on its settings with this.
_SHELL_SYNTAX = re.compile(r"[;&|<>`]|\$\(| @")
_USERS_MAKEFILE = "Makefile.local"  # It counts even where it is missing, since a commit may add it.


@dataclass(frozen=True)
class MakePlan:
    """The commands that make would run in a clean tree."""

    objects: Mapping[str, str]  # The object of each file that is compiled on its own, by that file's path.
    does_more: bool  # Some command is neither a compiler's nor the linker's, and so may read any file.

    @classmethod
    def read(cls, dry_run: str) -> Self:
        """Read the output of `make -n`."""
        objects = {}
        does_more = False
        for line in dry_run.splitlines():
            words = line.split()
            if not words or line.startswith(_ANNOUNCEMENT):
                continue
            sources = [word for word in words if word.endswith(_SOURCE_SUFFIXES)]
            if _SHELL_SYNTAX.search(line) or "-o" not in words[:-1]:
                does_more = True
            elif "-c" in words and len(sources) == 1 and sources[0] not in objects:
                objects[sources[0]] = words[words.index("-o") + 1]
            elif sources or "-shared" not in words:
                does_more = True
        return cls(objects, does_more)

    def proven_inputs(
        self, source: Path, files: Collection[str], makefile: str, left_out: Collection[str]
    ) -> set[str] | None:
        """Return those of the tree's `files` that the build read, or None if it may have read any."""
        if self.does_more or not self.objects:
            return None
        read = set()
        for path, made in self.objects.items():
            if path in left_out:
                continue
            listing = (source / made).with_suffix(".d")
            if not listing.is_file():
                return None
            read |= _listed_in(listing)
        inputs = _within(source, read)
        if not inputs <= set(files):
            return None  # It read something that was generated, or a submodule.
        return inputs | _data_named_in(makefile, files) | {"Makefile", _USERS_MAKEFILE}


def _listed_in(listing: Path) -> set[str]:
    """Return the paths in a compiler's list of inputs."""
    _, _, text = listing.read_text(errors="replace").replace("\\\n", " ").partition(":")
    return {word.replace("\\ ", " ") for word in re.split(r"(?<!\\)\s+", text) if word}


def _within(source: Path, names: Collection[str]) -> set[str]:
    """Return the paths in the checkout that these names lead to. A link counts with its target."""
    paths = set()
    for resolve in (os.path.normpath, os.path.realpath):
        top = resolve(source) + os.sep
        for name in names:
            path = resolve(source / name)
            if path.startswith(top):
                paths.add(path.removeprefix(top))
    return paths


def _data_named_in(makefile: str, files: Collection[str]) -> set[str]:
    """Return the files that make or the linker may have read, such as lists of sources or of flags."""
    words = set(re.findall(r"[\w.+-]+", makefile))
    named = {path for path in files if PurePosixPath(path).name in words}
    return {path for path in named if not path.endswith((*_SOURCE_SUFFIXES, *_HEADER_SUFFIXES))}
