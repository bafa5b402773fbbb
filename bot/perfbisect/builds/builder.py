"""Get the build of a tree: from the store, from a build that is provably the same, or from its source."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from perfbisect.builds import kept, slots
from perfbisect.builds.inputs import Inputs
from perfbisect.builds.keys import build_keys, build_surroundings, compiler_options, settings_key
from perfbisect.builds.parts import Parts
from perfbisect.builds.source import Build, BuildContext, BuildInfo, BuildSource, BuildWatcher
from perfbisect.builds.store import SHARED, Stamp, Store, read_stamp, write_stamp
from perfbisect.digest import digest, file_hash
from perfbisect.errors import Broken, PerfbisectError
from perfbisect.git.checkout import checkout
from perfbisect.git.process import GitFailed
from perfbisect.journal.journal import Journal
from perfbisect.journal.records import BuildOutcome
from perfbisect.machine import faults
from perfbisect.machine.toolchain import TOOLS
from perfbisect.request import Request
from perfbisect.system import host
from perfbisect.system.files import remove
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder_like, owned
from perfbisect.system.receipts import CCACHE_FILES
from perfbisect.system.secrets import hide
from perfbisect.system.shell import Shell

# With fewer, one build keeps every core busy anyway.
_CORES_TO_SHARE = 8


class Builder:
    def __init__(
        self,
        source: BuildSource,
        request: Request,
        shell: Shell,
        store: Store,
        journal: Journal,
        watcher: BuildWatcher,
    ) -> None:
        self._watcher = watcher
        self.source, self._request, self._shell = source, request, shell
        self._store, self._journal = store, journal
        self.settings_key = settings_key(source, journal)
        self.surroundings = build_surroundings(source, journal)
        self._key, self.clone_key = build_keys(source, self.surroundings)
        store.rename_key(self.clone_key, self._key)
        journal.rename_key(self.clone_key, self._key)
        self._slots = home() / "work" / source.repository.key
        if source.is_arbitrary:
            self._adopt_older_builds()
        # How often it turned out that launches of these builds may have run other builds' code.
        self.doubts = journal.generation(self._key, advance=False)
        self._ccache = TOOLS["ccache"].version(source.target.shell) is not None
        asked = shell.variable("CMAKE_BUILD_PARALLEL_LEVEL") or ""
        self._jobs = int(asked) if asked.isdecimal() and int(asked) else host.cpu_threads()
        self._has_idle_cores = source.lean and self._jobs >= _CORES_TO_SHARE
        self._known: dict[str, Build | Broken] = {}
        self._inputs: dict[str, Inputs] = {}

    def find(self, tree: str, *, retry_failure: bool = False) -> Build | Broken | None:
        """What is known of the tree without compiling."""
        if tree not in self._known:
            known: Build | Broken | None = self._stored(tree) or self._equivalent(tree)
            if not (known or retry_failure or self._request.options.fresh):
                known = self._journal.last_failure(self._key, self.clone_key, tree)
            if known:
                self._known[tree] = known
        return self._known.get(tree)

    def compile(self, commits: Mapping[str, str], parts: Parts | None, run_id: str, *, anew: bool) -> None:
        """Build each tree at its commit, for `find` to give. `anew`: do not settle for an equivalent."""

        def compile_missing(tree: str) -> bool:
            if is_missing := anew or not self.find(tree, retry_failure=True):
                self._known[tree] = self._compile(tree, commits[tree], parts, run_id)
            return is_missing

        with ThreadPoolExecutor(None if self._has_idle_cores else 1) as pool:
            try:
                compiled = list(pool.map(compile_missing, commits))
            except BaseException:
                with self._shell.budget.share(0):
                    pool.shutdown()
                raise
        if any(compiled):
            self._store.trim()

    def discard(self, build: Build) -> None:
        self._store.retire(build.folder)
        self._known = {tree: known for tree, known in self._known.items() if known != build}

    @contextlib.contextmanager
    def launching(self, build: Build) -> Iterator[Build]:
        """The build to launch. Nothing that it reaches is another build's or another launch's."""
        stamp = read_stamp(build.folder) if self.source.is_arbitrary else None
        if not (stamp and stamp.slot):
            yield build
            return
        for name, stored in stamp.outside.items():
            if not os.access(name, os.R_OK) or file_hash(Path(name)) != stored:
                raise PerfbisectError(
                    f"The build of {build.commit[:9]} wrote {name}, outside its checkout, and that file has "
                    "changed since. Have project.build write inside the checkout, and keep that file."
                )
        copy = self._store.copies.of(build.folder)
        with slots.standing_in(copy, Path(stamp.slot), lambda _: self._shell.budget.check()):
            yield replace(build, folder=copy)

    def inputs_of(self, build: Build | Stamp) -> Inputs | None:
        if build.inputs and build.tree not in self._inputs:
            self._inputs[build.tree] = Inputs(self.source.repository, build.tree, build.inputs)
        return self._inputs.get(build.tree)

    def _adopt_older_builds(self) -> None:
        """Those of the first release, or of a home that has moved, do not know a slot to stand in."""
        for stamp in self._store.stamps(self._key):
            is_placed = stamp.slot and Path(stamp.slot).is_relative_to(home())
            if is_placed or not (build := self._store.take(self._key, stamp.tree)):
                continue
            ours = (path for path in owned(build.folder.parent) if build.folder in path.parents)
            for path in ours:
                if not path.is_dir() and str(path.relative_to(build.folder)) not in stamp.sizes:
                    path.unlink(missing_ok=True)  # a launch left it
            if kept.names_a_slot(build.folder):
                self._journal.generation(self._key, advance=not stamp.slot)
                self._store.retire(build.folder)
            else:
                write_stamp(build.folder, stamp.model_copy(update={"slot": str(self._slots / "0")}))

    def _stored(self, tree: str) -> Build | None:
        build = self._store.take(self._key, tree)
        if build and self.source.is_outdated(build, fresh=self._request.options.fresh):
            self._store.retire(build.folder)
            return None
        return build

    def _equivalent(self, tree: str) -> Build | None:
        for stamp in (stamp for stamp in self._store.stamps(self._key) if stamp.inputs):
            # The build may come from another clone, with a tree that this one lacks.
            with contextlib.suppress(GitFailed):
                changes = self.source.repository.changed(stamp.tree, tree)
                inputs = changes.keys().isdisjoint(stamp.inputs) and self.inputs_of(stamp)
                is_same = inputs and not inputs.touched_by(changes)
                if is_same and (build := self._store.take(self._key, stamp.tree)):
                    return build
        return None

    def _compile(self, tree: str, commit: str, parts: Parts | None, run_id: str) -> Build | Broken:
        source, started = self.source, time.perf_counter()
        outcome = partial(BuildOutcome, run_id, self.settings_key)
        self._shell.budget.check()
        with slots.building_in(self._slots) as slot:
            context = self._context(slot, tree, commit, parts)
            began_ns = context.keep.stat().st_ctime_ns  # by the clock that stamps files
            try:
                if not source.is_published:
                    checkout(source.repository, tree, commit, context.source, source.left_out)
                info = source.build(context)
            except Broken as error:
                faults.check_build_failure(error)
                failure = Broken(hide(error.reason), hide(error.log))
                # Held against this clone alone: another may have what it lacked. A release may yet appear.
                if not source.is_published:
                    self._journal.add_build(
                        outcome(self.clone_key, tree, commit, 0, failure.reason, failure.log)
                    )
                return failure
            faults.check_room()
            self._store.put(self._key, context.keep.parent, self._stamp(context, commit, info, began_ns))
            (context.scratch / digest(self._key, tree, commit)).touch()
        self._journal.add_build(outcome(self._key, tree, commit, time.perf_counter() - started))
        return self._store.take(self._key, tree) or Broken("the build vanished from the store")

    def _stamp(self, context: BuildContext, commit: str, info: BuildInfo, began_ns: int) -> Stamp:
        keep, slot, outside = context.keep, context.source.parent, {}
        kept.copy_outward_links(keep)
        if self.source.is_arbitrary:
            written = kept.written_outside(keep, self._request.config.workload.command or "", slot, began_ns)
            outside = {str(path): file_hash(path) for path in written}
        identity = info.identity or digest(kept.content_hash(keep), outside)
        facts = {"inputs": sorted(info.inputs), "slot": str(slot), "outside": outside}
        facts |= {"libraries": info.libraries or "", "asset": info.asset, "origin": info.origin}
        return Stamp.model_validate({"tree": context.tree, "commit": commit, "identity": identity, **facts})

    def _context(self, slot: Path, tree: str, commit: str, parts: Parts | None) -> BuildContext:
        scratch, keep = slot / slots.SCRATCH, slot / "staging" / "files"
        # Incremental only to add parts: CMake's cache would carry one commit's defaults into the next.
        finished = scratch / digest(self._key, tree, commit)
        if parts is None or not finished.exists():
            remove(scratch)
        finished.unlink(missing_ok=True)
        scratch.mkdir(exist_ok=True)
        keep.mkdir(parents=True)
        options = compiler_options(self.source.target)
        ccache = {
            "CCACHE_DIR": self._shell.variable("CCACHE_DIR") or self._own_ccache(),
            "CCACHE_BASEDIR": str(slot),
            "CCACHE_NOHASHDIR": "1",
            # ccache cannot see what -march=native means, and remote storage is shared between machines.
            # Nor does it see options that a compiler takes from the environment.
            "CCACHE_NAMESPACE": digest(host.cpu_name(), *sorted(options.items())),
        }
        if remote := self._request.config.cache.remote_storage:
            ccache |= {"CCACHE_REMOTE_STORAGE": remote, "CCACHE_COMPILERCHECK": "content"}
        shell = self._shell.with_variables(**{**ccache, **self._shell.env})
        tools = shell, self._ccache, self._jobs
        share = partial(self._share, slot / "shared")
        return BuildContext(
            slot / slots.SOURCE, scratch, keep, tree, *tools, commit, self._watcher, share, parts
        )

    def _own_ccache(self) -> str:
        """ccache evicts from its folder, so one that the user has at this place is not used."""
        return str(own_folder_like(home() / "ccache", CCACHE_FILES))

    def _share(self, staging: Path, name: str, fill: Callable[[Path], None]) -> str | None:
        entry = digest(name)
        if not self._store.take(SHARED, entry):
            (files := staging / "files").mkdir(parents=True)
            fill(files)
            if not any(files.iterdir()):
                return None
            self._store.put(SHARED, staging, Stamp(tree=entry, commit="", identity=name))
        return entry if self._store.take(SHARED, entry) else None
