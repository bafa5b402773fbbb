"""The llama-bench workload."""

import re
import shlex
from collections.abc import Sequence
from itertools import product

from perfbisect.errors import BadInput, Broken
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Alternative, Build, Setup
from perfbisect.projects.llama_cpp.bench_flags import Dialect, FlagError, Flags, words
from perfbisect.workloads.bench import read_bench
from perfbisect.workloads.reading import Reading
from perfbisect.workloads.resources import RESOURCE_METRICS, MemoryWatch, wanted_resources

SOURCE_FOLDERS = ("tools/llama-bench/", "examples/llama-bench/")
_LARGE_MODEL_BYTES = {True: 1 << 30, False: 8 << 30}  # by whether the target is the CPU
# A setting that llama-bench echoes: its flag, and the values to try when it is new.
_SETTINGS: dict[str, tuple[str, tuple[str, ...]]] = {
    "split_mode": ("-sm", ("row", "layer", "none")),
    "flash_attn": ("-fa", ("0", "1")),
    "use_mmap": ("-mmp", ("0", "1")),
    "use_direct_io": ("-dio", ("0", "1")),
    "load_mode": ("-lm", ("mmap", "none")),
    "mul_mat_q": ("-mmq", ("0", "1")),
    "no_kv_offload": ("-nkvo", ("0", "1")),
    "no_op_offload": ("-nopo", ("0", "1")),
    "no_host": ("--no-host", ("0", "1")),
    "poll": ("--poll", ("0", "100")),
    "n_batch": ("-b", ()),
    "n_ubatch": ("-ub", ("128", "512", "2048")),
    "n_threads": ("-t", ()),
    "n_gpu_layers": ("-ngl", ()),
    "type_k": ("-ctk", ("f16", "f32")),
    "type_v": ("-ctv", ("f16", "f32")),
}


class BenchWorkload:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._on_cpu = setup.target.backend == "cpu"
        self._dialects: dict[str, Dialect] = {}

    def cmake_target(self, tree: str) -> str:
        return "llama-bench"

    def check_workload(self, commits: Sequence[str]) -> list[str]:
        setup = self._setup
        if setup.request:
            raise BadInput("--request is for the server. Add --workload server.")
        if setup.metric and setup.metric not in RESOURCE_METRICS and not re.match(r"(pp|tg)\d", setup.metric):
            raise BadInput(
                f"There is no metric {setup.metric!r}. Name a test, such as pp512 or tg128, "
                f"or one of {', '.join(RESOURCE_METRICS)}."
            )
        wanted_resources(setup.target, setup.metric, setup.all_metrics)
        notices = []
        for commit in commits:
            try:
                notices += self._dialect(commit).translate(setup.args)[1]
            except FlagError as error:
                raise BadInput(f"At {commit[:9]}, {error}.") from error
        return list(dict.fromkeys(notices))

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        setup = self._setup
        assert setup.model
        try:
            flags = self._flags(build.tree, args)
        except FlagError as error:
            raise Broken(str(error)) from error
        wanted = wanted_resources(setup.target, setup.metric, setup.all_metrics)
        watch = MemoryWatch(setup.target, wanted) if wanted else None
        command = [
            str(build.folder / "llama-bench"),
            "-m",
            str(setup.model.path),
            *words(flags),
            "-o",
            "json",
        ]
        finished = shell.run(command, build.folder, timeout=timeout, watch=watch)
        reading = read_bench(finished, build.commit, setup.target)
        return Reading({**reading.values, **(watch.values() if watch else {})}, reading.settings, reading.log)

    def describe(self, commit: str) -> str:
        model = self._setup.model.path.name if self._setup.model else "MODEL"
        return shlex.join(["llama-bench", "-m", model, *words(self._flags(commit))])

    def alternatives(self, before: Reading, after: Reading, build: Build) -> list[Alternative]:
        found = []
        for setting, (flag, choices) in _SETTINGS.items():
            was, now = before.settings.get(setting), after.settings.get(setting)
            if now is not None and was != now and flag in self._dialect(build.tree).names:
                values = [was] if was is not None else [choice for choice in choices if choice != now]
                found += [Alternative(setting, was, now, (flag, value)) for value in values]
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        axes = {"-fa": ("0", "1"), "-d": ("0", "512" if self._on_cpu else "4096")}
        if len(self._setup.target.gpus) > 1:
            axes["-sm"] = ("layer", "row")
        dialects = [self._dialect(commit) for commit in commits]
        axes["-ub" if all("-ub" in dialect.names for dialect in dialects) else "-b"] = ("16", "512")
        known = {flag: axis for flag, axis in axes.items() if all(flag in each.names for each in dialects)}
        return [tuple(words(dict(zip(known, cell, strict=True)))) for cell in product(*known.values())]

    def _dialect(self, treeish: str) -> Dialect:
        if treeish not in self._dialects:
            paths = (f"{folder}llama-bench.cpp" for folder in SOURCE_FOLDERS)
            source = next(filter(None, (self._setup.repository.read(treeish, path) for path in paths)), None)
            if source is None:
                raise FlagError("there is no llama-bench; it arrived in b1003, so choose a later commit")
            self._dialects[treeish] = Dialect.of(source)
        return self._dialects[treeish]

    def _flags(self, treeish: str, args: Sequence[str] = ()) -> Flags:
        """Nothing but the test sizes is pinned: a default that moved may be the cause."""
        setup, dialect = self._setup, self._dialect(treeish)
        large = setup.model and setup.model.size > _LARGE_MODEL_BYTES[self._on_cpu]
        ours: Flags = {
            "-p": self._size(setup.prompt_tokens, "pp", 64 if self._on_cpu else 512),
            "-n": self._size(setup.gen_tokens, "tg", 32 if self._on_cpu else 128),
            "-r": "2" if large else "4",
        }
        if dialect.extra_default_test:
            ours["-pg"] = "0,0"
        return ours | dialect.translate(setup.args)[0] | dialect.translate(args)[0]

    def _size(self, asked: int | None, phase: str, default: int) -> str:
        named = re.match(rf"{phase}(\d+)", self._setup.metric or "")
        return str(asked if asked is not None else named[1] if named else default)
