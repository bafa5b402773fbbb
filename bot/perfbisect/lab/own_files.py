"""Two builds that read alike prove nothing if their launches ran the same files from somewhere else."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from perfbisect.builds.foreign_files import Differences, imported_instead, written_since
from perfbisect.builds.keys import named_paths
from perfbisect.builds.source import Build
from perfbisect.digest import file_hash
from perfbisect.errors import BadInput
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
