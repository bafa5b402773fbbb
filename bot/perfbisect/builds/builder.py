"""Get the build of a tree: from the store, from a build that is provably the same, or by compiling."""

import contextlib
import hashlib
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from perfbisect.builds.inputs import Inputs
from perfbisect.builds.keys import BuildKeys
from perfbisect.builds.source import Build, BuildContext, BuildSource
from perfbisect.builds.store import Stamp, Store
from perfbisect.digest import digest
from perfbisect.errors import Broken
from perfbisect.history.checkout import checkout
from perfbisect.history.process import GitFailed
from perfbisect.journal.journal import Journal
from perfbisect.journal.records import BuildOutcome
from perfbisect.machine import faults
from perfbisect.machine.toolchain import TOOLS
from perfbisect.request import Request
from perfbisect.system import host
from perfbisect.system.home import home
from perfbisect.system.locks import free_slot
from perfbisect.system.shell import Shell

# With fewer, one build keeps every core busy anyway.
_CORES_TO_SHARE = 8


class Builder:
    def __init__(
        self,
        source: BuildSource,
        keys: BuildKeys,
        shell: Shell,
        store: Store,
        journal: Journal,
        request: Request,
    ) -> None:
        self.source, self.keys, self._fresh = source, keys, request.options.fresh
        self._shell, self._store, self._journal = shell, store, journal
        self._remote_ccache = request.config.cache.remote_storage
        self._ccache = TOOLS["ccache"].version(source.target.shell) is not None
        asked = shell.variable("CMAKE_BUILD_PARALLEL_LEVEL") or ""
        self._jobs = int(asked) if asked.isdecimal() and int(asked) else host.cpu_threads()
        self.has_idle_cores = source.lean and self._jobs >= _CORES_TO_SHARE
        self._known: dict[str, Build | Broken] = {}
        self._inputs: dict[str, Inputs] = {}
        store.rename_key(keys.clone_build_key, keys.build_key)
        journal.rename_key(keys.clone_build_key, keys.build_key)
        journal.rename_key(keys.clone_settings_key, keys.settings_key)

    def find(self, tree: str, *, retry_failure: bool = False) -> Build | Broken | None:
        """What is known of the tree without compiling."""
        if tree not in self._known:
            if build := self._stored(tree) or self._equivalent(tree):
                self._known[tree] = build
            elif not (retry_failure or self._fresh):
                last = self._journal.last_build(self.keys.build_key, tree)
                if last and last.failure:
                    self._known[tree] = Broken(last.failure, last.log)
        return self._known.get(tree)

    def compile(
        self,
        commits: Mapping[str, str],
        kernels: frozenset[str] | None,
        target_run_id: str,
        *,
        anew: bool = False,
    ) -> None:
        """Build each tree at its commit, for `find` to give. `anew`: do not settle for an equivalent."""

        def compile_missing(tree: str) -> None:
            if anew or not self.find(tree, retry_failure=True):
                self._known[tree] = self._compile(tree, commits[tree], kernels, target_run_id)

        with ThreadPoolExecutor(None if self.has_idle_cores else 1) as pool:
            try:
                list(pool.map(compile_missing, commits))
            except BaseException:
                with self._shell.budget.share(0):
                    pool.shutdown()
                raise
        self._store.trim()

    def discard(self, build: Build) -> None:
        self._store.discard(self.keys.build_key, build.tree)
        self._known = {tree: known for tree, known in self._known.items() if known != build}

    def inputs_of(self, build: Build | Stamp) -> Inputs | None:
        if build.inputs and build.tree not in self._inputs:
            self._inputs[build.tree] = Inputs(self.source.repository, build.tree, build.inputs)
        return self._inputs.get(build.tree)

    def _stored(self, tree: str) -> Build | None:
        if not (stamp := self._store.take(self.keys.build_key, tree)):
            return None
        return Build(
            self._store.files(self.keys.build_key, tree), tree, stamp.commit, stamp.identity, stamp.inputs
        )

    def _equivalent(self, tree: str) -> Build | None:
        for stamp in (stamp for stamp in self._store.stamps(self.keys.build_key) if stamp.inputs):
            # The build may come from another clone, with a tree that this one lacks.
            with contextlib.suppress(GitFailed):
                changes = self.source.repository.changed(stamp.tree, tree)
                inputs = changes.keys().isdisjoint(stamp.inputs) and self.inputs_of(stamp)
                if inputs and not inputs.touched_by(changes) and (build := self._stored(stamp.tree)):
                    return build
        return None

    def _compile(
        self, tree: str, commit: str, kernels: frozenset[str] | None, target_run_id: str
    ) -> Build | Broken:
        source, keys, started = self.source, self.keys, time.monotonic()

        def journal(failure: str | None = None, log: str = "") -> None:
            spent = time.monotonic() - started
            names = target_run_id, keys.settings_key, keys.build_key
            self._journal.add_build(BuildOutcome(*names, tree, commit, spent, failure, log))

        self._shell.budget.check()
        with free_slot(home() / "work" / source.repository.key) as slot:
            context, checked_out = self._context(slot, tree, commit, kernels), False
            try:
                checkout(source.repository, tree, commit, context.source, source.left_out)
                checked_out = True
                info = source.build(context)
            except Broken as failure:
                faults.check_build_failure(failure)
                if checked_out:  # what this clone lacks, another may have
                    journal(failure.reason, failure.log)
                return failure
            identity = info.identity or _content_hash(context.keep)
            stamp = Stamp(tree=tree, commit=commit, identity=identity, inputs=sorted(info.inputs))
            self._store.put(keys.build_key, context.keep.parent, stamp)
            (context.scratch / digest(keys.build_key, tree, commit)).touch()
        journal()
        return self._stored(tree) or Broken("the build vanished from the store")

    def _context(self, slot: Path, tree: str, commit: str, kernels: frozenset[str] | None) -> BuildContext:
        scratch, keep = slot / "build", slot / "staging" / "files"
        # Incremental only to add kernels: CMake's cache would carry one commit's defaults into the next.
        finished = scratch / digest(self.keys.build_key, tree, commit)
        if kernels is None or not finished.exists():
            shutil.rmtree(scratch, ignore_errors=True)
        finished.unlink(missing_ok=True)
        shutil.rmtree(keep.parent, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        keep.mkdir(parents=True)
        ccache = {
            "CCACHE_DIR": self._shell.variable("CCACHE_DIR") or str(home() / "ccache"),
            "CCACHE_BASEDIR": str(slot),
            "CCACHE_NOHASHDIR": "1",
            # ccache cannot see what -march=native means, and remote storage is shared between machines.
            "CCACHE_NAMESPACE": digest(host.cpu_name()),
        }
        if self._remote_ccache:
            ccache |= {"CCACHE_REMOTE_STORAGE": self._remote_ccache, "CCACHE_COMPILERCHECK": "content"}
        shell = self._shell.with_variables(**{**ccache, **self._shell.env})
        return BuildContext(slot / "source", scratch, keep, tree, shell, self._ccache, self._jobs, kernels)


def _content_hash(folder: Path) -> str:
    hashes = []
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            hashes.append((path.relative_to(folder), hashlib.file_digest(file, "sha256").hexdigest()))
    return digest(hashes)
