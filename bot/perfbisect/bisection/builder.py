"""Get the build of a tree: from the store, from a build that is provably the same, or by compiling."""

import contextlib
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from perfbisect.bisection.inputs import Inputs
from perfbisect.bisection.setups import recipe
from perfbisect.bisection.workshop import Workshop
from perfbisect.errors import BadInput, Broken
from perfbisect.history.checkout import checkout
from perfbisect.history.process import GitFailed
from perfbisect.lab import faults, host
from perfbisect.lab.home import digest, home
from perfbisect.lab.journal import BuildOutcome
from perfbisect.lab.locks import free_slot
from perfbisect.lab.store import Stamp
from perfbisect.projects.base import Build, Incomplete, Project, Site
from perfbisect.projects.tools import variable, version_of

# With fewer, one build keeps every core busy anyway.
_CORES_TO_SHARE = 8
_BUILD_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "HIPFLAGS", "LDFLAGS", "SOURCE_DATE_EPOCH")


class Builder:
    def __init__(self, workshop: Workshop, project: Project) -> None:
        self._workshop, self._project = workshop, project
        self._repository = workshop.scope.repository
        target = project.setup.target
        shell = replace(workshop.shell(target), deadline=None)
        flags = [variable(shell, name) for name in _BUILD_VARIABLES]
        self.recipe = recipe(project)
        self.family = digest(
            self.recipe, project.toolchain(shell), flags, target.table.wrapper, host.cpu_name()
        )
        self._ccache = None
        with contextlib.suppress(BadInput):
            self._ccache = version_of(shell, "ccache", fix="") and "ccache"
        asked = variable(shell, "CMAKE_BUILD_PARALLEL_LEVEL") or ""
        self._jobs = int(asked) if asked.isdecimal() and int(asked) else host.cpu_threads()
        self.has_idle_cores = project.leaves_cores_idle() and self._jobs >= _CORES_TO_SHARE
        self._known: dict[str, Build | Broken] = {}
        self._inputs: dict[str, Inputs] = {}
        self._lacking: dict[str, list[Incomplete]] = {}

    def find(self, tree: str, *, retry_failure: bool = False) -> Build | Broken | None:
        """What is known of the tree without compiling."""
        if tree not in self._known:
            if build := self._stored(tree) or self._equivalent(tree):
                self._known[tree] = build
            elif not (retry_failure or self._workshop.request.fresh):
                last = self._workshop.journal.last_build(self.family, tree)
                if last and last.failure:
                    self._known[tree] = Broken(last.failure, last.log)
        return self._known.get(tree)

    def compile(self, commits: Mapping[str, str], owner: str) -> None:
        """Build these trees, each at its commit. `find` then has the outcome."""
        workshop = self._workshop
        with workshop.machine(measuring=False), ThreadPoolExecutor() as pool:
            try:
                pending = []
                room = threading.Event()
                for tree, commit in commits.items():
                    if not self.find(tree, retry_failure=True):
                        pending.append(pool.submit(self._compile_one, tree, commit, owner, room.set))
                        pending[-1].add_done_callback(lambda _: room.set())
                        # The first goes alone: the rest then find its objects in ccache.
                        room.wait()
                        if not self.has_idle_cores or pending[0].done():
                            pending[0 if self.has_idle_cores else -1].result()
                for future in pending:
                    future.result()
            except BaseException:
                workshop.cancelled.set()
                pool.shutdown()
                workshop.cancelled.clear()
                raise
        workshop.store.trim()

    def complete(self, build: Build, lack: Incomplete, owner: str) -> None:
        """Build a lean build again, in the same place, with what it lacked."""
        self._lacking.setdefault(build.tree, []).append(lack)
        self._workshop.store.discard(self.family, build.tree)
        self._known = {tree: known for tree, known in self._known.items() if known != build}
        with self._workshop.machine(measuring=False):
            self._compile_one(build.tree, build.commit, owner, lambda: None)

    def inputs_of(self, build: Build | Stamp) -> Inputs | None:
        if build.inputs and build.tree not in self._inputs:
            self._inputs[build.tree] = Inputs(self._repository, build.tree, build.inputs)
        return self._inputs.get(build.tree)

    def _stored(self, tree: str) -> Build | None:
        store = self._workshop.store
        if not (stamp := store.take(self.family, tree)):
            return None
        inputs = frozenset(stamp.inputs) if stamp.inputs else None
        return Build(store.files(self.family, tree), tree, stamp.commit, stamp.identity, inputs)

    def _equivalent(self, tree: str) -> Build | None:
        for stamp in self._workshop.store.stamps(self.family):
            # The clone may have been made anew since, without the trees that perfbisect wrote.
            with contextlib.suppress(GitFailed):
                changes = self._repository.changed(stamp.tree, tree) if stamp.inputs else {}
                inputs = (
                    self.inputs_of(stamp)
                    if stamp.inputs and changes.keys().isdisjoint(stamp.inputs)
                    else None
                )
                if inputs and not inputs.touched_by(changes) and (build := self._stored(stamp.tree)):
                    return build
        return None

    def _compile_one(self, tree: str, commit: str, owner: str, make_room: Callable[[], None]) -> None:
        workshop, started = self._workshop, time.monotonic()
        outcome = BuildOutcome(owner, self.recipe, self.family, tree, commit, 0)
        with free_slot(home() / "work" / self._repository.key) as slot:
            site = self._site(slot, tree, commit, self._lacking.get(tree, ()), make_room)
            try:
                site.shell.check_budget()
                checkout(self._repository, tree, commit, site.source, self._project.left_out)
                made = self._project.build(site)
            except Broken as failure:
                faults.check_build_failure(failure)
                self._known[tree] = failure
                outcome = replace(outcome, failure=failure.reason, log=failure.log)
            else:
                identity = made.identity or _content_hash(site.keep)
                stamp = Stamp(tree=tree, commit=commit, identity=identity, inputs=sorted(made.inputs or ()))
                workshop.store.put(self.family, site.keep.parent, stamp)
                self._known[tree] = self._stored(tree) or Broken("the build vanished from the store")
        workshop.journal.add_build(replace(outcome, seconds=time.monotonic() - started))

    def _site(
        self, slot: Path, tree: str, commit: str, lacking: Sequence[Incomplete], make_room: Callable[[], None]
    ) -> Site:
        # Never incremental: CMake's cache would carry one commit's defaults into the next.
        scratch, staging = slot / "build", slot / "staging"
        for folder in (scratch, staging):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        (staging / "files").mkdir()
        shell = self._workshop.shell(self._project.setup.target)
        ccache = {
            "CCACHE_DIR": os.environ.get("CCACHE_DIR") or str(home() / "ccache"),
            "CCACHE_BASEDIR": str(slot),
            "CCACHE_NOHASHDIR": "1",
            # ccache cannot see what -march=native means, and remote storage is shared between machines.
            "CCACHE_NAMESPACE": digest(host.cpu_name()),
        }
        if remote := self._workshop.request.config.cache.remote_storage:
            ccache |= {"CCACHE_REMOTE_STORAGE": remote, "CCACHE_COMPILERCHECK": "content"}
        shell = replace(shell, env={**ccache, **shell.env})
        keep = staging / "files"
        return Site(
            slot / "source", scratch, keep, tree, commit, shell, self._ccache, self._jobs, lacking, make_room
        )


def _content_hash(folder: Path) -> str:
    hashes = []
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            hashes.append((path.relative_to(folder), hashlib.file_digest(file, "sha256").hexdigest()))
    return digest(hashes)
