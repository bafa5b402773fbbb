"""The one place that runs a workload on a build, and that completes a lean build which lacks code for it."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypeVar

from perfbisect.builds.builder import Builder
from perfbisect.builds.keys import KEY_VERSION, ExternalInputs
from perfbisect.builds.source import Build, BuildSource, Parts, is_kernel, lacked_in
from perfbisect.digest import digest
from perfbisect.errors import Broken, CannotStart
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import Journal
from perfbisect.lab.progress import TargetProgress
from perfbisect.machine import faults
from perfbisect.machine.facts import fingerprint, machine_key
from perfbisect.models.file_names import part_names
from perfbisect.models.header import header_of
from perfbisect.profiles.profiler import NoProfiler, Profiler, Recording
from perfbisect.profiles.stacks import StackRecorder
from perfbisect.search.failures import STACK_HEADING
from perfbisect.system.home import home
from perfbisect.system.ledger import write_own
from perfbisect.system.locks import MachineLock
from perfbisect.system.secrets import hide, hide_within
from perfbisect.system.shell import OpenedFiles, Shell, temporary_folder, tracing
from perfbisect.workloads.workload import Reading, Workload

T = TypeVar("T")
AdaptShell = Callable[[Shell], Shell]

# Each completion finds at least one part more. A tree that still lacks some after this many falls back.
_MOST_COMPLETIONS = 8
# A placeholder could make a program fail in these ways without having reported itself.
_LACKS_A_SYMBOL = re.compile("undefined symbol")
_MAY_BE_LEANNESS = re.compile(
    f"{_LACKS_A_SYMBOL.pattern}|Segmentation fault|"
    "CUDA error: (an illegal|misaligned|unspecified|invalid|too many)"
)
_LIBRARY_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


def unchanged(shell: Shell) -> Shell:
    return shell


class Runner:
    """One workload on one target, with the builder that makes its builds."""

    def __init__(
        self,
        workload: Workload,
        builder: Builder,
        shell: Shell,
        lock: MachineLock,
        progress: TargetProgress,
        journal: Journal,
    ) -> None:
        self.workload = workload
        self.builder = builder
        self.lock = lock
        self.progress = progress
        # A symptom is sought, so a launch that fails is an answer, and is not tried again.
        self.expects_failures = False
        self._stack_recorder: StackRecorder | None = None
        self._shell = shell
        self._needed = _NeededParts(workload, builder.source)
        self._have_run: set[tuple[str, tuple[str, ...]]] = set()  # Builds' identities, with the arguments.
        self._completions: Counter[str] = Counter()  # The keys are trees.

        target = workload.target
        self._fingerprint = fingerprint(target)
        self.machine = machine_key(self._fingerprint)
        texts = [workload.config.workload.command, workload.options.args, target.table.wrapper, target.env]
        libraries = {name: os.environ[name] for name in _LIBRARY_PATHS if name in os.environ}
        self._external_inputs = ExternalInputs(texts, libraries, target, journal)

    def varied(self, workload: Workload) -> "Runner":
        """Return a runner of the same builds, with another model or more arguments."""
        runner = copy(self)
        runner.workload = workload
        runner._have_run = set()
        runner._completions = Counter()
        return runner

    def for_symptoms(self) -> "Runner":
        """Return a runner of the same builds and workload, whose launches may fail."""
        runner = copy(self)
        runner.expects_failures = True
        runner._shell = replace(self._shell, expects_failures=True)
        return runner

    @contextmanager
    def taking_stacks(self) -> Iterator["Runner"]:
        """Give a runner that adds the stack of each crash to its log. Raises `NoProfiler`."""
        with temporary_folder() as folder:
            runner = self.for_symptoms()
            runner._stack_recorder = StackRecorder(self.workload.target.shell, folder)
            runner._stack_recorder.prepare()
            yield runner

    def for_sweep(self) -> "Runner":
        """Return a runner whose variations pool the parts that they need, apart from those of a plain run."""
        runner = self.varied(self.workload)
        runner._needed = _NeededParts(self.workload, self.builder.source, "sweep")
        return runner

    def launch_key(self, patches: Patches) -> str:
        """Return a digest of all that could change a launch. Stored runs are found by it."""
        launch = self.workload.identity(patches.texts)
        return digest(self.builder.setup_digest, self._fingerprint, *launch, *self._external_inputs.key)

    # Builds

    def obtain(self, commits: Mapping[str, str], *, retry_failure: bool = False) -> list[Build | Broken]:
        """Return the build of each tree. One that is missing is made at the commit that its tree maps to."""
        missing = {
            tree: commit
            for tree, commit in commits.items()
            if not self.builder.find(tree, retry_failure=retry_failure)
        }
        if missing:
            activity = "downloading" if self.builder.source.is_published else "building"
            with self.lock.hold(measuring=False), self.progress.spending(activity), self._noting_outputs():
                self._build_missing(missing)
        return [self.builder.find(tree) or Broken("it was not built") for tree in commits]

    def build_again(self, build: Build) -> Build | Broken:
        self.builder.discard(build)
        return self.obtain({build.tree: build.commit}, retry_failure=True)[0]

    # Launches

    def launch(
        self, build: Build, timeout: float, args: Sequence[str] = (), adapt: AdaptShell = unchanged
    ) -> Reading:
        """Launch the workload once, or raise `Broken`. Call it inside `completing`, holding the lock."""
        held = Parts.read(build.folder)
        lacked: set[str] = set()
        try:
            reading = self._launch(build, timeout, args, lacked, adapt)
            while not reading.is_settled:
                reading = self._launch(build, timeout, args, lacked, adapt)
        except Broken as failure:
            # Where a crash is what is sought, whole builds have the last word on it anyway.
            signs = _LACKS_A_SYMBOL if self.expects_failures else _MAY_BE_LEANNESS
            has_signs = bool(signs.search(failure.reason + failure.log))
            if held and (lacked or (has_signs and self.may_lack_code(build, args))):
                raise _Incomplete(partial(self._complete, build, held, lacked)) from failure
            stack = self._stack_recorder.crash() if self._stack_recorder else ""
            log = f"{failure.log}{STACK_HEADING}{stack}" if stack else failure.log
            raise Broken(hide(failure.reason), hide(log), failure.kind) from failure
        if held and lacked:
            raise _Incomplete(partial(self._complete, build, held, lacked))
        faults.check_room()
        self._have_run.add((build.identity, tuple(args)))
        return replace(reading, **hide_within(vars(reading)))

    def output(self, tree: str, commit: str, args: Sequence[str] = ()) -> str:
        """Return the output of one launch that is not measured, or raise `Broken`."""

        def launch() -> Reading:
            [build] = self.obtain({tree: commit})
            if isinstance(build, Broken):
                raise build
            with self.lock.hold(measuring=False):
                return self.launch(build, self._time_limit, args)

        return completing(launch).output

    def profile(self, tree: str, kind: type[Profiler], metric: str, args: Sequence[str]) -> Recording:
        """Record one launch of a stored build. That is never worth a build, so a lean one stays as it is."""
        build = self.builder.find(tree)
        if not isinstance(build, Build):
            raise NoProfiler("its builds are no longer stored")
        self.progress.say("profiling")
        lacked: set[str] = set()
        with temporary_folder() as folder:
            with self.progress.spending("profiling"):
                profiler = kind(self._shell, folder)
                profiler.prepare(build)
            try:
                with (
                    self.lock.hold(measuring=True),
                    self.progress.spending("profiling"),
                    self._ready_to_launch(build, lacked) as (ready, shell),
                ):
                    launch = partial(self.workload.launch, ready, timeout=self._time_limit, args=args)
                    recording = profiler.record(metric, ready, launch, shell)
            except Broken as failure:
                raise Broken(f"under the profiler {hide(failure.reason)}", kind=failure.kind) from failure
        if lacked:
            raise Broken("the profiled launch needs code that the lean build lacks")
        return recording

    def traced(self, build: Build) -> tuple[Path, OpenedFiles]:
        """Return the folder that one unmeasured launch ran in, and the files that it opened."""
        self.progress.say("finding the files that a launch reads")
        opened = OpenedFiles()
        with (
            self.lock.hold(measuring=True),
            self._ready_to_launch(build, set()) as (ready, shell),
            tracing(shell, opened) as traced_shell,
            suppress(Broken),  # Some programs fail under a tracer, and have opened their files by then.
        ):
            self.workload.launch(ready, traced_shell, self._time_limit)
        return ready.folder.resolve(), opened

    @property
    def _time_limit(self) -> float:
        return self.workload.config.workload.timeout

    def _launch(
        self, build: Build, timeout: float, args: Sequence[str], lacked: set[str], adapt: AdaptShell
    ) -> Reading:
        with self._ready_to_launch(build, lacked, adapt) as (ready, shell):
            recorded = self._stack_recorder.loaded_into(shell) if self._stack_recorder else shell
            return self.workload.launch(ready, recorded, timeout, args)

    @contextmanager
    def _ready_to_launch(
        self, build: Build, lacked: set[str], adapt: AdaptShell = unchanged
    ) -> Iterator[tuple[Build, Shell]]:
        """Yield the build to launch, and a shell that adds each placeholder reached to `lacked`."""

        def note_lacked(lines: str) -> None:
            lacked.update(lacked_in(lines))

        shell = self._shell.loading_from(build.libraries) if build.libraries else self._shell
        shell = adapt(replace(shell, on_lines=note_lacked if Parts.read(build.folder) else None))
        try:
            with self.builder.launching(build, shell.turn) as ready, self._noting_outputs():
                yield ready, shell
        except CannotStart as error:
            # A published program that cannot start is that release's fault, and not the machine's.
            program = Path(error.program)
            if not (build.asset and program.parent == build.folder):
                raise
            raise Broken(f"{program.name} of {build.asset} cannot be started ({error.cause})") from error

    @contextmanager
    def _noting_outputs(self) -> Iterator[None]:
        with self._external_inputs.noting_outputs(), self.builder.external_inputs.noting_outputs():
            yield

    # Lean builds

    def may_lack_code(self, build: Build, args: Sequence[str]) -> bool:
        """Return whether it is lean and has not run yet. Its identity may then leave out files that count."""
        return bool(Parts.read(build.folder)) and (build.identity, tuple(args)) not in self._have_run

    def rehearse(self, variations: Sequence["Runner"], commits: Mapping[str, str]) -> None:
        """Add the kernels of all variations at once, as each alone would take several builds."""
        if self.builder.source.lacks_kernels:
            with self.lock.hold(measuring=False), self.progress.spending("building"), self._noting_outputs():
                self._build_to_learn(variations, commits)

    def _build_missing(self, commits: Mapping[str, str]) -> None:
        if self.builder.source.lacks_kernels and not self._needed.is_known:
            self._build_to_learn([self], commits)
        rest = {
            tree: commit
            for tree, commit in commits.items()
            if not self.builder.find(tree, retry_failure=True)
        }
        if rest:
            self._build(rest)

    def _build_to_learn(self, variations: Sequence["Runner"], commits: Mapping[str, str]) -> None:
        """Build the trees side by side and launch them, until the parts that they need are known.

        A build that lacks some is dropped.
        """
        unsure = list(product(commits, variations))
        for _ in range(_MOST_COMPLETIONS):
            self._build(commits)
            incomplete = {}
            still_unsure = []
            for tree, variation in unsure:
                build = self.builder.find(tree)
                if not (isinstance(build, Build) and Parts.read(build.folder)):
                    continue
                lacked = variation._find_lacked(build)
                if lacked.parts:
                    incomplete[build.folder] = build
                if lacked.may_hide_more:
                    still_unsure.append((tree, variation))
            for build in incomplete.values():
                self.builder.discard(build)
            unsure = still_unsure
            if not unsure:
                return

    def _find_lacked(self, build: Build) -> "_Lacked":
        """Return the parts that one unmeasured launch lacks, and note them as needed."""
        self.progress.say("finding the kernels that run")
        lacked: set[str] = set()
        # One repetition at the same sizes runs the same kernels.
        smaller = self.workload.smaller(build.commit, 1)
        workload = smaller.workload if smaller else self.workload
        has_failed = True
        with suppress(Broken), self._ready_to_launch(build, lacked) as (ready, shell):
            workload.launch(ready, shell, self._time_limit)
            has_failed = False
        self._needed.add(lacked)
        held = Parts.read(build.folder)
        return _Lacked(lacked - held.compiled if held else lacked, has_failed)

    def _build(self, commits: Mapping[str, str]) -> None:
        names = ", ".join(self.progress.name_of(tree, commit) for tree, commit in commits.items())
        if self.builder.source.is_published:
            self.progress.say(f"downloading {names}", is_downloading=True)
        else:
            self.progress.say(f"building {names}", is_building=True)
        parts = self._needed.parts() if self.builder.source.lean else None
        self._compile(commits, parts, anew=False)
        if not parts:
            return
        # A build may have had to add parts in order to link, and the next will need those too.
        for tree in commits:
            build = self.builder.find(tree)
            held = Parts.read(build.folder) if isinstance(build, Build) else None
            if held and not held.compiled <= parts.compiled:
                self._needed.add(held.compiled)

    def _complete(self, build: Build, held: Parts, lacked: Set[str]) -> None:
        """Build it again with what it lacked. If that is no help, add whole files, and then everything."""
        self._completions[build.tree] += 1
        self._needed.add(lacked)
        compiled = held.compiled | self._needed.parts().compiled
        is_stuck = lacked <= held.compiled or self._completions[build.tree] > _MOST_COMPLETIONS
        if not is_stuck:
            parts = Parts(compiled, held.edits_files)
        elif held.edits_files:
            parts = Parts(compiled, edits_files=False)
        else:
            parts = None
        self.progress.say(f"adding code to {self.progress.name_of(build.tree, build.commit)}")
        with self.lock.hold(measuring=False), self.progress.spending("building"):
            self.builder.discard(build)
            self._compile({build.tree: build.commit}, parts, anew=True)

    def _compile(self, commits: Mapping[str, str], parts: Parts | None, *, anew: bool) -> None:
        self.builder.compile(commits, parts, self.progress.target_run_id, anew=anew)
        self.progress.note_builds(self.builder.settings_key, are_lean=self.builder.source.lean)


def completing(launches: Callable[[], T]) -> T:
    """Call `launches`, and start it over whenever a build had to be completed, which must not overlap it."""
    while True:
        try:
            return launches()
        except _Incomplete as incomplete:
            incomplete.complete()


class _Incomplete(Exception):
    """A lean build lacks code that a launch needs. It is completed, never skipped."""

    def __init__(self, complete: Callable[[], None]) -> None:
        self.complete = complete


class _NeededParts:
    """The parts of a lean build that a workload has turned out to need, kept in a file for later builds."""

    def __init__(self, workload: Workload, source: BuildSource, *purpose: str) -> None:
        asked = workload.options
        model = workload.model
        use = [model.sha256 if model else None, asked.args, asked.prompt_tokens, asked.gen_tokens]
        self._file = home() / "kernels" / digest(KEY_VERSION, source.settings(), use, *purpose)
        self._model = model
        self._source = source

    @cached_property
    def _likely(self) -> set[str]:
        if not self._model:
            return set()
        files = [self._model.path.with_name(name) for name in part_names(self._model.path.name)]
        return self._source.likely_parts(header_of(files, with_weights=False))

    @property
    def is_known(self) -> bool:
        return self._file.exists()

    def parts(self) -> Parts:
        remembered = self._file.read_text("utf-8").split() if self.is_known else ()
        return Parts(frozenset(self._likely.union(remembered)), edits_files=True)

    def add(self, more: Set[str]) -> None:
        write_own(self._file, "\n".join(sorted(self.parts().compiled | more)).encode())


class _Lacked(NamedTuple):
    """The parts that one launch lacked."""

    parts: Set[str]
    launch_failed: bool

    @property
    def may_hide_more(self) -> bool:
        """A file may need further parts. A kernel cannot, but a launch may end early without it."""
        return any(self.launch_failed or not is_kernel(part) for part in self.parts)
