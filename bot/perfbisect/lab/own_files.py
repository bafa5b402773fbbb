"""Refuses a result without a finding if the launches read files from elsewhere, in place of their own.

Two builds that read alike prove nothing if they ran the same files.
"""

import filecmp
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from perfbisect.builds.isolation import is_code
from perfbisect.builds.keys import named_paths
from perfbisect.builds.source import Build
from perfbisect.builds.store import FILES_FOLDER, read_stamp
from perfbisect.digest import file_hash
from perfbisect.errors import BadInput
from perfbisect.git.process import Git
from perfbisect.git.repository import Repository
from perfbisect.journal.journal import Journal
from perfbisect.lab.runner import Runner
from perfbisect.system.shell import CAN_TRACE
from perfbisect.workloads.workload import Workload

_INSTALL_INSIDE = (
    "Have project.build write inside the checkout, as `pip install --target out .` and "
    "`make install PREFIX=$PWD/out` do, keep those files, and have workload.command use them."
)
_IMPORT_KEPT_FILES = (
    "Put that file's folder in project.keep, and first on Python's path in workload.command, as "
    "`PYTHONPATH=. python ...` or `PYTHONPATH=src python ...` does."
)
_USE_KEPT_FILES = (
    "Put that file in project.keep, and have workload.command reach it by a relative path: not through "
    "a variable, a `cd` or an installed copy."
)

_CLOCK_TICK = 0.01  # The times of files are no finer than this many seconds.
_SOURCE_FOLDERS = ("src", "lib", "python")  # Installing a Python project drops such a folder from its paths.


def written_since(files: Collection[Path], builds: Collection[Build], journal: Journal) -> dict[Path, str]:
    """Return the files that changed while the last of `builds` or a later one was made, with its tree."""
    # A build's files are kept as soon as its command has ended, so their folder's time is its end.
    last_folder = max((build.folder for build in builds), key=lambda folder: folder.stat().st_mtime)
    key_folder = last_folder.parent.parent
    end_by_tree = {}
    for folder in key_folder.glob(f"*/{FILES_FOLDER}"):
        stamp = read_stamp(folder)
        if stamp and folder.stat().st_mtime >= last_folder.stat().st_mtime:
            end_by_tree[stamp.tree] = folder.stat().st_mtime

    seconds_by_tree = journal.build_seconds(key_folder.name)
    changed_at = {file: file.stat().st_ctime for file in files}
    written = {}
    # Where the times of two builds overlap, the earlier one counts.
    for tree, end in sorted(end_by_tree.items(), key=lambda item: item[1], reverse=True):
        start = end - seconds_by_tree.get(tree, 0) - _CLOCK_TICK
        for file, moment in changed_at.items():
            if start <= moment <= end:
                written[file] = tree
    return written


class Differences:
    """The files in which two builds differ, in their trees or among their kept files.

    A `path` is relative to the checkout, and a `file` is anywhere on the machine. A path that the first
    build lacks does not count, since only a file that differs can lead to it.
    """

    def __init__(self, repository: Repository, first: Build, second: Build) -> None:
        self._repository = repository
        self._first = first
        self._second = second
        changes = repository.changed(first.tree, second.tree)
        self._changed = {Path(path) for path, status in changes.items() if status != "A"}
        kept = [file.relative_to(first.folder) for file in first.folder.rglob("*")]
        self._paths_by_name: dict[str, set[Path]] = defaultdict(set)
        for path in (*self._changed, *kept):
            self._paths_by_name[path.name].add(path)
        self._is_checkout = cache(self._holds_the_project)
        self._earlier_blobs = cache(self._list_earlier_blobs)

    def has(self, path: Path) -> bool:
        """Return whether the builds differ in this path."""
        if not self._changed.isdisjoint((path, *path.parents)):  # A submodule changes as a whole.
            return True
        first_file = self._first.folder / path
        return first_file.is_file() and not _is_copy(first_file, self._second.folder / path)

    def paths(self) -> set[Path]:
        """Return every path in which the builds differ."""
        differing = set()
        for name in self._paths_by_name:
            differing.update(self._differing_named(name))
        return differing

    def exists(self, path: Path) -> bool:
        """Return whether the first build has this path, in its tree or among its kept files."""
        if (self._first.folder / path).exists():
            return True
        return self._repository.exists(self._first.tree, path.as_posix())

    def in_a_checkout(self, file: Path) -> Path | None:
        """Return the path that differs, if `file` is that one in a working copy of the project."""
        return next(filter(self.has, self._paths_in_checkouts(file)), None)

    def is_within(self, place: Path) -> bool:
        """Return whether `place` is a file or folder of a working copy, and holds a file that differs."""
        for path in self._paths_in_checkouts(place):
            if self.has(path) or any(path in changed.parents for changed in self._changed):
                return True
        return False

    def copied_to(self, file: Path) -> Path | None:
        """Return the path that differs, if `file` has its name and one of its two contents."""
        for path in self._differing_named(file.name):
            if file.stat().st_size and self._has_a_builds_content(file, path):
                return path
        return None

    def released_as(self, file: Path) -> Path | None:
        """Return the path that differs, if `file` has its name and a content that it had earlier."""
        for path in self._changed.intersection(self._paths_by_name.get(file.name, ())):
            if file.stat().st_size and _blob_sha(file) in self._earlier_blobs(path):
                return path
        return None

    def replaced_by(self, file: Path) -> Path | None:
        """Return the kept program or library that differs, if `file` is another of that name."""
        if is_code(file):
            for path in self._differing_named(file.name):
                if is_code(self._first.folder / path):
                    return path
        return None

    def _differing_named(self, name: str) -> list[Path]:
        return sorted(filter(self.has, self._paths_by_name.get(name, ())))

    def _has_a_builds_content(self, file: Path, path: Path) -> bool:
        for build in (self._first, self._second):
            if _is_copy(file, build.folder / path):
                return True
            entry = self._repository.entry(build.tree, path.as_posix())
            blob = self._repository.blob(entry.sha) if entry else None
            if blob and len(blob) == file.stat().st_size and blob == file.read_bytes():
                return True
        return False

    def _list_earlier_blobs(self, path: Path) -> set[str]:
        options = ("--format=", "--raw", "--no-abbrev", "--no-renames", "--root")
        log = self._repository.git("log", *options, self._first.commit, "--", f":(literal){path.as_posix()}")
        return {row.split()[3] for row in log.splitlines() if row.startswith(":")}

    def _paths_in_checkouts(self, place: Path) -> list[Path]:
        """Return the place's path within each working copy of the project that holds it."""
        return [place.relative_to(top) for top in (place, *place.parents) if self._is_checkout(top)]

    def _holds_the_project(self, folder: Path) -> bool:
        if not os.path.exists(folder / ".git"):  # noqa: PTH110 - pathlib raises where it may not look
            return False
        head = Git(folder, bare=False, as_user=True).ask("rev-parse", "--verify", "--quiet", "HEAD")
        return bool(head and self._repository.find_commit(head))


def _is_copy(file: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(file, other, shallow=False)


def _blob_sha(file: Path) -> str:
    """Return the SHA that git would give the file."""
    with_header = hashlib.sha1(f"blob {file.stat().st_size}\0".encode(), usedforsecurity=False)
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: with_header).hexdigest()


def imported_instead(
    differences: Differences, foreign: Collection[Path], own: Collection[Path]
) -> tuple[Path, Path] | None:
    """Return a Python module from elsewhere, and a path that differs and goes unread because of it.

    Python imports by name, so any installed release of a project can stand in for each build's own code.
    `foreign` are the files that a launch read outside its build, and `own` the paths that it read within.
    """
    module_by_package: dict[str, Path] = {}
    loose_modules = []
    for file in sorted(foreign):
        if file.suffix != ".py":
            continue
        if package := _outermost_package(file, os.path.exists):
            module_by_package.setdefault(package, file)
        elif file.stem not in sys.stdlib_module_names:
            loose_modules.append(file)
    # A launch may import both copies of a package, to measure a build beside a release.
    own_packages = {
        _outermost_package(path, differences.exists) for path in own if path.name == "__init__.py"
    }
    shadowed = module_by_package.keys() - own_packages - sys.stdlib_module_names
    own_names = {path.name for path in own}

    for path in sorted(differences.paths().difference(own)):
        package = _outermost_package(path, differences.exists)
        if package in shadowed:
            return module_by_package[package], path
        if package or path.name in own_names:
            continue
        ending = _parts_when_installed(path)
        for file in loose_modules:
            if file.parts[-len(ending) :] == ending:
                return file, path
    return None


def _outermost_package(file: Path, exists: Callable[[Path], bool]) -> str:
    """Return the name of the outermost Python package that holds the file, or an empty string."""
    for folder in reversed(file.parents):
        if folder.name and exists(folder / "__init__.py"):
            return folder.name
    return ""


def _parts_when_installed(path: Path) -> tuple[str, ...]:
    if len(path.parts) > 1 and path.parts[0] in _SOURCE_FOLDERS:
        return path.parts[1:]
    return path.parts


@dataclass(frozen=True)
class _Files:
    """The files that one launch opened."""

    own: set[Path]  # The kept files that it read, relative to their folder.
    foreign: set[Path]  # The other files that it read.
    written: set[Path]


def refuse_foreign_files(runner: Runner, good: Build, bad: Build, journal: Journal) -> None:
    """Raise `BadInput` if a launch takes what the two differ in from outside its build.

    This costs one launch, and a build only if that launch reads something that a build wrote elsewhere.
    """
    files = _trace(runner, good)
    _refuse_overwritten(runner, written_since(files.foreign, (good, bad), journal), good, bad)

    differences = Differences(runner.builder.source.repository, good, bad)
    reads_a_difference = any(differences.has(path) for path in files.own)
    workload = runner.workload
    command = [workload.config.workload.command or "", *workload.options.args]
    named = named_paths(command, workload.target) - files.written
    _refuse_copies(differences, files, named, reads_a_difference)
    _refuse_installed(differences, files, named)
    if not reads_a_difference:
        _refuse_build_of_working_copy(differences, workload)


def _refuse_copies(
    differences: Differences, files: _Files, named: set[Path], reads_a_difference: bool
) -> None:
    """Refuse a launch that reads a changed file from another checkout, or a copy of that file."""
    if reads_a_difference:
        # A script or a data file that the command applies to each build is meant to be the same for both.
        suspects = files.foreign - named
    else:
        suspects = files.foreign | {path for path in named if path.is_file()}
    for file in sorted(suspects):
        path = differences.in_a_checkout(file)
        if not path and file in files.foreign:
            path = differences.copied_to(file)
            if not path and not reads_a_difference:
                path = differences.replaced_by(file)
        if path and path not in files.own:
            raise _read_instead(file, path)


def _refuse_installed(differences: Differences, files: _Files, named: set[Path]) -> None:
    """Refuse a launch that uses an installed version of the project."""
    # What lies beside a script that the command names belongs to that script.
    beside_named = {file.parent for file in named if file.is_file()}
    unnamed = {file for file in files.foreign if file.parent not in beside_named}
    imported = imported_instead(differences, unnamed, files.own)
    if imported:
        file, own_path = imported
        raise BadInput(
            f"The workload imports {file}, an installed copy, and never reads each build's own "
            f"{own_path.as_posix()}, so it cannot show what changed in that file. {_IMPORT_KEPT_FILES}"
        )
    own_names = {path.name for path in files.own}
    for file in sorted(unnamed):
        if file.name in own_names:
            continue
        path = differences.released_as(file)
        if path:
            raise _read_instead(file, path)


def _refuse_build_of_working_copy(differences: Differences, workload: Workload) -> None:
    for place in sorted(named_paths([workload.config.project.build or ""], workload.target)):
        if differences.is_within(place):
            raise BadInput(
                f"project.build uses {place}, of a working copy, so every commit is built from the same "
                "files. It runs in a checkout of each commit: give it relative paths."
            )


def _read_instead(file: Path, path: Path) -> BadInput:
    return BadInput(
        f"The workload reads {file} in place of each build's own {path.as_posix()}, so it cannot "
        f"show what changed in that file. {_USE_KEPT_FILES}"
    )


def _refuse_overwritten(runner: Runner, written: Mapping[Path, str], good: Build, bad: Build) -> None:
    """Refuse a build that changes what another build's launch reads. It may well fetch data or tools."""
    contents = {file: file_hash(file) for file in written}
    for build in (good, bad):
        if all(writer == build.tree for writer in written.values()):
            continue
        rebuilt = runner.build_again(build)
        if not isinstance(rebuilt, Build):
            continue
        read = _trace(runner, rebuilt).foreign
        for file, content in sorted(contents.items()):
            if file not in read or file_hash(file) != content:
                raise BadInput(
                    f"The workload reads {file}, which project.build writes outside its checkout, so every "
                    f"commit runs whichever was built last. {_INSTALL_INSIDE}"
                )


def _trace(runner: Runner, build: Build) -> _Files:
    if not CAN_TRACE:
        return _Files(set(), set(), set())
    folder, opened = runner.traced(build)
    inside = {file for file in opened.read if file.is_relative_to(folder)}
    return _Files({file.relative_to(folder) for file in inside}, opened.read - inside, opened.written)
