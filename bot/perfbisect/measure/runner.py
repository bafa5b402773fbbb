"""The one place that runs a workload on a build, and completes a lean build that needs it."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from perfbisect.builds.builder import Builder
from perfbisect.builds.keys import ExternalInputs
from perfbisect.builds.source import Build, Parts, is_kernel, lacked_in
from perfbisect.digest import digest
from perfbisect.errors import Broken, CannotStart
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import Journal
from perfbisect.machine import faults
from perfbisect.machine.facts import fingerprint, machine_key
from perfbisect.measure.needed import NeededParts
from perfbisect.measure.progress import TargetProgress
from perfbisect.profiles.profiler import NoProfiler, Profiler, Recording
from perfbisect.system.locks import MachineLock
from perfbisect.system.secrets import hide, hide_within
from perfbisect.system.shell import OpenedFiles, Shell, temporary_folder, tracing
from perfbisect.workloads.workload import Reading, Workload

T = TypeVar("T")

# Each finds at least one part more. A tree that still lacks some after this many falls back.
_MOST_COMPLETIONS = 8
# Ways to fail that a placeholder could cause without having reported itself.
_MAY_BE_LEANNESS = re.compile(
    "undefined symbol|Segmentation fault|CUDA error: (an illegal|misaligned|unspecified|invalid|too many)"
)
_LIBRARY_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


class _Incomplete(Exception):
    """A lean build lacks code that a launch needs. It is completed, never skipped."""

    def __init__(self, complete: Callable[[], None]) -> None:
        self.complete = complete


def completing(launches: Callable[[], T]) -> T:
    """Start `launches` over whenever a build had to be completed, which must not overlap a measurement."""
    while True:
        try:
            return launches()
        except _Incomplete as incomplete:
            incomplete.complete()


class Runner:
    def __init__(
        self,
        workload: Workload,
        builder: Builder,
        shell: Shell,
        lock: MachineLock,
        progress: TargetProgress,
        journal: Journal,
    ) -> None:
        self.workload, self.builder, self.progress = workload, builder, progress
        self._shell, self._lock = shell, lock
        self._needed = NeededParts(workload, builder.source)
        self._obtaining = "downloading" if builder.source.is_published else "building"
        self._ran: set[tuple[str, tuple[str, ...]]] = set()
        self._completions: Counter[str] = Counter()
        self._fingerprint = fingerprint(workload.target)
        self.machine = machine_key(self._fingerprint)
        target = workload.target
        texts = [workload.config.workload.command, workload.options.args, target.table.wrapper, target.env]
        libraries = {name: os.environ[name] for name in _LIBRARY_PATHS if name in os.environ}
        self._external_inputs = ExternalInputs(texts, libraries, target, journal)

    def for_sweep(self) -> "Runner":
        """Its variations pool the parts that they need, apart from those of a plain run."""
        runner = self.varied(self.workload)
        runner._needed = NeededParts(self.workload, self.builder.source, "sweep")
        return runner

    def varied(self, workload: Workload) -> "Runner":
        """The same builds, with another model or more arguments."""
        runner = copy(self)
        runner.workload, runner._ran, runner._completions = workload, set(), Counter()
        return runner

    def rehearse(self, variations: Sequence["Runner"], commits: Mapping[str, str]) -> None:
        """Add the kernels of all at once. Left to itself, each would take several builds to find its own."""
        for tree in commits if self.builder.source.lacks_kernels else ():
            unsure = variations
            for _ in range(2 * _MOST_COMPLETIONS):
                [build] = self.obtain({tree: commits[tree]})
                if not (isinstance(build, Build) and (held := Parts.read(build.folder))):
                    break
                if lacked := self._needed.parts().compiled - held.compiled:
                    self._completions.clear()
                    self._complete(build, held, lacked)
                elif not unsure:
                    break
                else:
                    with self.progress.spending("building"), self._lock.hold(measuring=False):
                        unsure = [each for each in unsure if not all(map(is_kernel, each._learn(build)))]

    def launch_key(self, patches: Patches) -> str:
        """All that could change a launch."""
        workload, asked = self.workload, self.workload.options
        return digest(
            self.builder.setup_digest,
            self._fingerprint,
            workload.target.env,
            workload.config.workload.model_dump(exclude={"check", "timeout"}, exclude_defaults=True),
            workload.model and workload.model.sha256,
            [asked.args, workload.expanded_args(), asked.workload, asked.prompt_tokens, asked.gen_tokens],
            [workload.request_fields, asked.metric, workload.all_metrics],
            patches.texts,
            # Only where there are any, so that other launches keep the keys of earlier releases.
            *[{"concurrency": asked.concurrency}] * bool(asked.concurrency),
            *[{"prompt": workload.prompt_text}] * bool(asked.prompt_file),
            *[{"revision": workload.revision}] * bool(workload.revision),
            *[{"doubts": self.builder.doubts}] * bool(self.builder.doubts),
            *self._external_inputs.key,
        )

    def obtain(self, commits: Mapping[str, str], *, retry_failure: bool = False) -> list[Build | Broken]:
        """The build of each tree, made at its commit where there is none yet."""
        find = self.builder.find
        missing = {tree: sha for tree, sha in commits.items() if not find(tree, retry_failure=retry_failure)}
        if missing:
            with self.progress.spending(self._obtaining), self._lock.hold(measuring=False), self._watching():
                self._compile(missing)
            self.progress.note_builds(self.builder.settings_key)
        return [find(tree) or Broken("it was not built") for tree in commits]

    def launch(self, build: Build, timeout: float, args: Sequence[str] = ()) -> Reading:
        """Call it inside `completing`, holding the machine's lock. Raises `Broken`."""
        held, lacked = Parts.read(build.folder), set[str]()
        try:
            reading = self._launch(build, timeout, args, lacked)
            while not reading.is_settled:
                reading = self._launch(build, timeout, args, lacked)
        except Broken as failure:
            is_suspect = self.may_lack_code(build, args) and _MAY_BE_LEANNESS.search(
                failure.reason + failure.log
            )
            if held and (lacked or is_suspect):
                raise _Incomplete(partial(self._complete, build, held, lacked)) from failure
            raise Broken(hide(failure.reason), hide(failure.log)) from failure
        if held and lacked:
            raise _Incomplete(partial(self._complete, build, held, lacked))
        faults.check_room()
        self._ran.add((build.identity, tuple(args)))
        return replace(reading, **hide_within(vars(reading)))

    def may_lack_code(self, build: Build, args: Sequence[str]) -> bool:
        """Until it has run, its identity may leave out files that count."""
        return bool(Parts.read(build.folder)) and (build.identity, tuple(args)) not in self._ran

    def output(self, tree: str, commit: str, args: Sequence[str] = ()) -> str:
        """Of one unmeasured launch. Raises `Broken`."""

        def launch() -> Reading:
            [build] = self.obtain({tree: commit})
            if isinstance(build, Broken):
                raise build
            with self._lock.hold(measuring=False):
                return self.launch(build, self.workload.config.workload.timeout, args)

        return completing(launch).output

    def profile(self, tree: str, kind: type[Profiler], metric: str, args: Sequence[str]) -> Recording:
        """One launch of a stored build. It is never worth a build, so a lean one is not completed."""
        if not isinstance(build := self.builder.find(tree), Build):
            raise NoProfiler("its builds are no longer stored")
        self.progress.say("profiling")
        lacked, timeout = set[str](), self.workload.config.workload.timeout
        with self.progress.spending("profiling"), temporary_folder() as folder:
            profiler = kind(self._shell, folder)
            profiler.prepare(build)
            try:
                with self._lock.hold(measuring=True), self._launching(build, lacked) as (ready, shell):
                    launch = partial(self.workload.launch, ready, timeout=timeout, args=args)
                    recording = profiler.record(metric, ready, launch, shell)
            except Broken as failure:
                raise Broken(f"under the profiler {hide(failure.reason)}") from failure
        if lacked:
            raise Broken("the profiled launch needs code that the lean build lacks")
        return recording

    def traced(self, build: Build) -> tuple[Path, OpenedFiles]:
        """Return the folder that one unmeasured launch ran in, and the files that it opened."""
        self.progress.say("finding the files that a launch reads")
        opened = OpenedFiles()
        with (
            self._lock.hold(measuring=True),
            self._launching(build, set()) as (ready, shell),
            tracing(shell, opened) as traced,
            suppress(Broken),  # some programs fail under a tracer, and have opened their files by then
        ):
            self.workload.launch(ready, traced, self.workload.config.workload.timeout)
        return ready.folder.resolve(), opened

    def build_again(self, build: Build) -> Build | Broken:
        self.builder.discard(build)
        return self.obtain({build.tree: build.commit}, retry_failure=True)[0]

    def _launch(self, build: Build, timeout: float, args: Sequence[str], lacked: set[str]) -> Reading:
        with self._launching(build, lacked) as (ready, shell):
            return self.workload.launch(ready, shell, timeout, args)

    @contextmanager
    def _launching(self, build: Build, lacked: set[str]) -> Iterator[tuple[Build, Shell]]:
        """Adds to `lacked` each part whose placeholder is reached."""
        on_lines = (lambda lines: lacked.update(lacked_in(lines))) if Parts.read(build.folder) else None
        shell = self._shell.loading_from(build.libraries) if build.libraries else self._shell
        try:
            with self.builder.launching(build) as ready, self._watching():
                yield ready, replace(shell, on_lines=on_lines)
        except CannotStart as error:
            program = Path(error.program)
            if not (build.asset and program.parent == build.folder):
                raise
            raise Broken(f"{program.name} of {build.asset} cannot be started ({error.cause})") from error

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with self._external_inputs.watching(), self.builder.external_inputs.watching():
            yield

    def _compile(self, commits: Mapping[str, str]) -> None:
        # The first goes alone: the rest then find its objects in ccache, and know which kernels run.
        first, learning = next(iter(commits)), self.builder.source.lacks_kernels and not self._needed.known
        for _ in range(_MOST_COMPLETIONS):
            self._build({first: commits[first]})
            if not (learning and isinstance(build := self.builder.find(first), Build)):
                break
            if lacked := self._learn(build):
                self.builder.discard(build)
            if all(map(is_kernel, lacked)):
                break
        self._build(
            {tree: sha for tree, sha in commits.items() if tree != first or not self.builder.find(tree)}
        )

    def _learn(self, build: Build) -> set[str]:
        """The parts that one unmeasured launch lacks."""
        self.progress.say("finding the kernels that run")
        lacked: set[str] = set()
        with suppress(Broken):
            self._launch(build, self.workload.config.workload.timeout, (), lacked)
        self._needed.add(lacked)
        return lacked - (Parts.read(build.folder) or Parts()).compiled

    def _build(self, commits: Mapping[str, str]) -> None:
        if not commits:
            return
        self.progress.say(
            f"{self._obtaining} {', '.join(map(self.progress.name_of, commits, commits.values()))}"
        )
        parts = self._needed.parts() if self.builder.source.lean else None
        self.builder.compile(commits, parts, self.progress.target_run_id, anew=False)
        for build in map(self.builder.find, commits) if parts else ():
            held = isinstance(build, Build) and Parts.read(build.folder)
            if parts and held and not held.compiled <= parts.compiled:
                self._needed.add(held.compiled)

    def _complete(self, build: Build, held: Parts, lacked: Set[str]) -> None:
        """With what it lacked. If that is no help, with whole files, and then whole."""
        self._completions[build.tree] += 1
        self._needed.add(lacked)
        parts: Parts | None = Parts(held.compiled | self._needed.parts().compiled, held.by_instance)
        if lacked <= held.compiled or self._completions[build.tree] > _MOST_COMPLETIONS:
            parts = replace(parts, by_instance=False) if parts and held.by_instance else None
        self.progress.say(f"adding code to {self.progress.name_of(build.tree, build.commit)}")
        with self.progress.spending("building"), self._lock.hold(measuring=False):
            self.builder.discard(build)
            self.builder.compile({build.tree: build.commit}, parts, self.progress.target_run_id, anew=True)
