"""Gets the build of a tree: from the store, from a build that is provably the same, or from its source."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from perfbisect.builds.isolation import (
    CHECKOUT_FOLDER,
    SCRATCH_FOLDER,
    building_in,
    content_hash,
    copy_outward_links,
    standing_in,
    written_outside,
)
from perfbisect.builds.keys import build_keys, compiler_options, external_build_inputs, settings_key
from perfbisect.builds.source import Build, BuildContext, BuildInfo, BuildSource, BuildWatcher, Parts
from perfbisect.builds.store import FILES_FOLDER, SHARED, Stamp, Store, read_stamp
from perfbisect.digest import digest, file_hash
from perfbisect.errors import Broken, PerfbisectError
from perfbisect.git.checkout import checkout
from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository
from perfbisect.journal.journal import BuildOutcome, Journal
from perfbisect.machine import faults
from perfbisect.machine.toolchain import TOOLS
from perfbisect.request import Request
from perfbisect.system import host
from perfbisect.system.files import remove
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder_like
from perfbisect.system.receipts import CCACHE_FILES
from perfbisect.system.secrets import hide
from perfbisect.system.shell import Shell, temporary_folder
from perfbisect.system.turn import Turn

_CORES_OF_A_NEARBY_BUILD = 8  # It compiles only the units that changed, which keep about this many busy.
_MOST_SIDE_BY_SIDE = 4
# CMake does not record the files that it reads this way.
_READ_BY_CMAKE = re.compile(r"file\s*\(\s*(?:READ|STRINGS)\s+\"?[^\s\")]*?([\w.-]+)[\"\s]", re.IGNORECASE)


class Inputs:
    """The files of a tree that its build read. They can prove that a change does not reach the build."""

    def __init__(self, repository: Repository, tree: str, paths: Collection[str]) -> None:
        self._paths = frozenset(paths)
        files = [PurePosixPath(path) for path in paths]
        self._names = {file.name for file in files}
        self._possible_globs = {(file.parent, file.suffix) for file in files}
        self._read_by_cmake: set[str] = set()
        for path in paths:
            if path.endswith(("CMakeLists.txt", ".cmake")):
                self._read_by_cmake.update(_READ_BY_CMAKE.findall(repository.read(tree, path) or ""))

    def touched_by(self, changes: Mapping[str, str]) -> bool:
        """Return whether a change may reach the build. `changes` holds git's status letter by path."""
        return any(self._is_touched(path, status) for path, status in changes.items())

    def _is_touched(self, path: str, status: str) -> bool:
        file = PurePosixPath(path)
        if path in self._paths or file.name in self._read_by_cmake or status == "T":
            return True
        if status != "A":
            return False
        # A new file may match a glob, or hide a header of the same name.
        return (file.parent, file.suffix) in self._possible_globs or file.name in self._names


class Builder:
    """Finds and makes one source's builds, for one run."""

    def __init__(
        self,
        source: BuildSource,
        request: Request,
        shell: Shell,
        store: Store,
        journal: Journal,
        watcher: BuildWatcher,
    ) -> None:
        self.source = source
        self._request = request
        self._shell = shell
        self._store = store
        self._journal = journal
        self._watcher = watcher
        self.settings_key = settings_key(source, journal)
        self.external_inputs = external_build_inputs(source, journal)
        self._keys = build_keys(source, self.external_inputs)
        self.setup_digest = self._keys.setup
        self._has_ccache = TOOLS["ccache"].version(source.target.shell) is not None
        self._jobs = _job_count(shell)
        self._known: dict[str, Build | Broken] = {}
        self._inputs: dict[str, Inputs] = {}

    @property
    def side_by_side(self) -> int:
        """Return how many builds of nearby commits this machine makes in about the time of one."""
        if not self.source.lean:
            return 1
        count = min(1 + self._jobs // _CORES_OF_A_NEARBY_BUILD, _MOST_SIDE_BY_SIDE)
        if self.source.waits_for_one_unit and self._jobs > 1:
            return max(count, 2)  # Not one for each core, since such a unit takes gigabytes.
        return count

    @property
    def lacks_ccache(self) -> bool:
        """Return whether ccache is missing, where the builds would use it."""
        return not (self._has_ccache or self.source.is_arbitrary or self.source.is_published)

    def find(self, tree: str, *, retry_failure: bool = False) -> Build | Broken | None:
        """Return the tree's build, or why it does not build, or None if only compiling it can tell.

        With `retry_failure`, a failure in an earlier run does not count.
        """
        if tree in self._known:
            return self._known[tree]
        found: Build | Broken | None = self._stored(tree)
        if not found:
            found = self._equivalent(tree)
        if not (found or retry_failure or self._request.options.fresh):
            found = self._journal.last_failure(self._keys.builds, self._keys.failures, tree)
        if found:
            self._known[tree] = found
        return found

    def compile(self, commits: Mapping[str, str], parts: Parts | None, run_id: str, *, anew: bool) -> None:
        """Build each tree at its commit, for `find` to return. With `anew`, no build at hand will do."""

        def compile_if_needed(tree: str) -> bool:
            if not anew and self.find(tree, retry_failure=True):
                return False
            self._known[tree] = self._compile(tree, commits[tree], parts, run_id, locks)
            return True

        at_once = self.side_by_side
        if self.source.leaves_cores_idle and self._jobs > 1:
            at_once = max(at_once, 2)
        with temporary_folder() as locks, ThreadPoolExecutor(max_workers=at_once) as pool:
            try:
                compiled = list(pool.map(compile_if_needed, commits))
            except BaseException:
                with self._shell.budget.share(0):  # Without any time, the other builds stop at once.
                    pool.shutdown()
                raise
        if any(compiled):
            self._store.trim()

    def discard(self, build: Build) -> None:
        """Retire a build, so that `find` no longer returns it for any tree."""
        self._store.retire(build.folder)
        self._known = {tree: known for tree, known in self._known.items() if known != build}

    @contextmanager
    def launching(self, build: Build, turn: Turn) -> Iterator[Build]:
        """Yield the build to launch. Nothing that it reaches is another build's or another launch's."""
        stamp = read_stamp(build.folder) if self.source.is_arbitrary else None
        if not stamp:
            yield build
            return
        for name, stored_hash in stamp.outside.items():
            if not os.access(name, os.R_OK) or file_hash(Path(name)) != stored_hash:
                raise PerfbisectError(
                    f"The build of {build.commit[:9]} wrote {name}, outside its checkout, and that file has "
                    "changed since. Have project.build write inside the checkout, and keep that file."
                )
        copy = self._store.copies.of(build.folder)
        standing = partial(standing_in, copy, Path(stamp.slot), waiting=lambda _: self._shell.budget.check())
        with turn.keeping(standing):
            yield replace(build, folder=copy)

    def inputs_of(self, build: Build | Stamp) -> Inputs | None:
        """Return the files that the build read, or None if they are not known."""
        if build.inputs and build.tree not in self._inputs:
            self._inputs[build.tree] = Inputs(self.source.repository, build.tree, build.inputs)
        return self._inputs.get(build.tree)

    def _stored(self, tree: str) -> Build | None:
        build = self._store.take(self._keys.builds, tree)
        if not build:
            return None
        if self._is_from_moved_home(build) or self.source.is_outdated(
            build, fresh=self._request.options.fresh
        ):
            self._store.retire(build.folder)
            return None
        return build

    def _is_from_moved_home(self, build: Build) -> bool:
        """Return whether the build may name a slot that lies outside this home, and so is not ours."""
        if not self.source.is_arbitrary:
            return False
        stamp = read_stamp(build.folder)
        return not (stamp and Path(stamp.slot).is_relative_to(home()))

    def _equivalent(self, tree: str) -> Build | None:
        """Return the stored build of another tree, which read none of the files in which the two differ."""
        for stamp in self._store.stamps(self._keys.builds):
            # The build may come from another clone, with a tree that this one lacks.
            with suppress(GitFailed):
                if self._serves_for(stamp, tree):
                    build = self._store.take(self._keys.builds, stamp.tree)
                    if build:
                        return build
        return None

    def _serves_for(self, stamp: Stamp, tree: str) -> bool:
        if not stamp.inputs:
            return False
        changes = self.source.repository.changed(stamp.tree, tree)
        if not changes.keys().isdisjoint(stamp.inputs):  # This is the usual case, and needs no file read.
            return False
        inputs = self.inputs_of(stamp)
        return inputs is not None and not inputs.touched_by(changes)

    def _compile(
        self, tree: str, commit: str, parts: Parts | None, run_id: str, locks: Path
    ) -> Build | Broken:
        source = self.source
        started = time.perf_counter()
        outcome = partial(BuildOutcome, run_id, self.settings_key)
        self._shell.budget.check()
        mark = digest(self._keys.builds, tree, commit)
        with building_in(home() / "work" / source.repository.key, mark) as slot:
            # The scratch folder is reused only to add parts to the same build, because CMake's cache would
            # carry one commit's defaults into the next.
            finished_mark = slot / SCRATCH_FOLDER / mark
            if parts is None or not finished_mark.exists():
                remove(slot / SCRATCH_FOLDER)
            finished_mark.unlink(missing_ok=True)
            context = self._context(slot, tree, commit, parts, locks)
            started_ns = context.keep.stat().st_ctime_ns  # This is by the clock that stamps files.
            try:
                if not source.is_published:
                    checkout(source.repository, tree, commit, context.source, source.left_out)
                info = source.build(context)
            except Broken as error:
                faults.check_build_failure(error)
                failure = Broken(hide(error.reason), hide(error.log), error.kind)
                if not source.is_published:  # A release that is missing now may yet appear.
                    self._journal.add_build(
                        outcome(self._keys.failures, tree, commit, 0, failure.reason, failure.log)
                    )
                return failure
            faults.check_room()
            copy_outward_links(context.keep)
            stamp = self._stamp(slot, context, info, started_ns)
            self._store.put(self._keys.builds, context.keep.parent, stamp)
            finished_mark.touch()
        self._journal.add_build(outcome(self._keys.builds, tree, commit, time.perf_counter() - started))
        return self._store.take(self._keys.builds, tree) or Broken("the build vanished from the store")

    def _context(self, slot: Path, tree: str, commit: str, parts: Parts | None, locks: Path) -> BuildContext:
        scratch = slot / SCRATCH_FOLDER
        scratch.mkdir(exist_ok=True)
        keep = slot / "staging" / FILES_FOLDER
        keep.mkdir(parents=True)
        variables = {**self._ccache_variables(slot), **self._shell.env}
        return BuildContext(
            source=slot / CHECKOUT_FOLDER,
            scratch=scratch,
            keep=keep,
            tree=tree,
            shell=self._shell.with_variables(**variables),
            ccache=self._has_ccache,
            jobs=self._jobs,
            commit=commit,
            watcher=self._watcher,
            share=partial(self._share, slot / "shared"),
            locks=locks,
            parts=parts,
        )

    def _ccache_variables(self, slot: Path) -> dict[str, str]:
        folder = self._shell.variable("CCACHE_DIR")
        if not folder:
            # ccache evicts from its folder, so one that the user has at this place is not used.
            folder = str(own_folder_like(home() / "ccache", CCACHE_FILES))
        options = compiler_options(self.source.target)
        variables = {
            "CCACHE_DIR": folder,
            "CCACHE_BASEDIR": str(slot),
            "CCACHE_NOHASHDIR": "1",
            # ccache cannot see what -march=native means, and remote storage is shared between machines.
            # Nor does it see the options that a compiler takes from the environment.
            "CCACHE_NAMESPACE": digest(host.cpu_name(), *sorted(options.items())),
        }
        if remote := self._request.config.cache.remote_storage:
            variables["CCACHE_REMOTE_STORAGE"] = remote
            variables["CCACHE_COMPILERCHECK"] = "content"
        return variables

    def _stamp(self, slot: Path, context: BuildContext, info: BuildInfo, started_ns: int) -> Stamp:
        outside = {}
        if self.source.is_arbitrary:
            command = self._request.config.workload.command or ""
            for path in written_outside(context.keep, command, slot, started_ns):
                outside[str(path)] = file_hash(path)
        return Stamp(
            tree=context.tree,
            commit=context.commit,
            identity=info.identity or digest(content_hash(context.keep), outside),
            inputs=sorted(info.inputs),
            libraries=info.libraries,
            asset=info.asset,
            origin=info.origin,
            slot=str(slot),
            outside=outside,
        )

    def _share(self, staging: Path, name: str, fill: Callable[[Path], None]) -> str | None:
        """Store shared libraries unless they are stored. Return their entry, or None if there are none."""
        entry = digest(name)
        if self._store.take(SHARED, entry):
            return entry
        files = staging / FILES_FOLDER
        files.mkdir(parents=True)
        fill(files)
        if not any(files.iterdir()):
            return None
        self._store.put(SHARED, staging, Stamp(tree=entry, commit="", identity=name))
        return entry if self._store.take(SHARED, entry) else None


def _job_count(shell: Shell) -> int:
    """Return how many compilers one build may run at once."""
    asked = shell.variable("CMAKE_BUILD_PARALLEL_LEVEL") or ""
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return host.cpu_threads()
