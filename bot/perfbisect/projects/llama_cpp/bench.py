"""The llama-bench workload."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import Self

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.flags import split_flags
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.llama_cpp import bench_work, blind_spots
from perfbisect.projects.llama_cpp.bench_flags import (
    LOADING_FLAGS,
    BenchFlags,
    asked_flags,
    translate,
    with_stand_ins,
    words,
)
from perfbisect.projects.llama_cpp.bench_output import read_bench
from perfbisect.projects.llama_cpp.bench_parser import SOURCE_FOLDERS, parser_at
from perfbisect.projects.llama_cpp.bench_rows import load_mode_of
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS
from perfbisect.projects.llama_cpp.row_split import check_row_split, rows_are_a_choice
from perfbisect.projects.llama_cpp.server_parser import server_at
from perfbisect.system.shell import Shell
from perfbisect.workloads.resources import RESOURCE_METRICS, MemoryWatch, wanted_resources
from perfbisect.workloads.workload import Alternative, Reading, Settings, Variation, Workload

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


class LlamaBench(Workload):
    flag_table = BENCH_FLAGS
    source_folders = SOURCE_FOLDERS

    @property
    def revision(self) -> int:
        """Metrics were named otherwise with a list for -mmp or -dio, and in the fork that has -gp."""
        with suppress(Broken):
            parser = parser_at(self.repository, self.repository.default_tip)
            if "-gp" in parser.names:
                return 1
            asked = asked_flags(parser, self.options.args)[0]
            return int(any(len(asked.get(flag, ())) > 1 for flag in ("-mmp", "-dio")))
        return 0

    def check(self, commits: Sequence[str]) -> list[str]:
        asked = self.options
        for_server = {"--request": self.request_fields, "--prompt-file": asked.prompt_file}
        for option, value in (for_server | {"--concurrency": asked.concurrency}).items():
            if value:
                raise BadInput(f"{option} is for the server. Add --workload server.")
        metric = self.options.metric
        if metric and metric not in RESOURCE_METRICS and not re.match(r"(pp|tg)\d", metric):
            raise BadInput(
                f"There is no metric {metric!r}. Name a test, such as pp512 or tg128, "
                f"or one of {', '.join(RESOURCE_METRICS)}."
            )
        wanted_resources(self)
        notices = []
        for commit in commits:
            try:
                notices += translate(parser_at(self.repository, commit), self.options.args)[1]
                tests = bench_work.tests(self._flags(commit))
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error}.{self._server_hint(commit)}") from error
            if tests and metric and metric not in RESOURCE_METRICS and metric.partition(" ")[0] not in tests:
                raise BadInput(f"These flags cannot show {metric!r}. Their tests are {', '.join(tests)}.")
        return list(dict.fromkeys([*notices, *blind_spots.of_target(self.target, asked.args)]))

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        return self, blind_spots.of_model(model, self.options.args)

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        flags = self._flags(build.tree, args)
        watch = MemoryWatch(self.target, wanted_resources(self))
        command = [*self.command_on(build, "llama-bench"), *words(flags), "-o", "json"]
        finished = shell.loading_from(build.folder).run(command, build.folder, timeout=timeout, watch=watch)
        if "failed to load model" in finished.stderr and "-v" in parser_at(self.repository, build.tree).names:
            # Only then does it say why.
            finished = shell.loading_from(build.folder).run([*command, "-v"], build.folder, timeout=timeout)
            cause = re.search(r"error loading model\b.*?: (.{1,200})", finished.stderr)
            raise Broken(f"it cannot load the model{f' ({cause[1]})' if cause else ''}", finished.log)
        reading = read_bench(finished, build.commit, self.target, self._asked(build.tree, args))
        return Reading({**reading.values, **watch.values()}, reading.settings)

    def describe(self, commit: str) -> str:
        return shlex.join(["llama-bench", "-m", self.model_name, *words(self._flags(commit))])

    def tokens(self, commit: str) -> dict[str, int]:
        return bench_work.tokens(self._flags(commit))

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        chosen = "-r" in translate(parser_at(self.repository, commit), self.options.args)[0]
        return bench_work.shorter(self._flags(commit), usual, seconds, needed, roughly=roughly and not chosen)

    def alone(self, commit: str, metric: str) -> tuple[str, ...]:
        if not (test := re.match(r"(?=pp|tg)(?:pp(\d+))?\+?(?:tg(\d+))?(?: @ d(\d+))?", metric)):
            return ()
        given = self._flags(commit) | self._asked(commit)
        prompt, generated, depth = test.groups("0")
        sizes = {"-p": prompt, "-n": generated, "-pg": "0,0", "-gp": "0,0", "-d": depth}
        if after := re.match(r"tg\d+@pp(\d+)", metric):
            sizes |= {"-n": "0", "-gp": f"{after[1]},{generated}"}
        if "+" in metric:
            sizes |= {"-p": "0", "-n": "0", "-pg": f"{prompt},{generated}"}
        # A setting is in the name only while it varies, so its other values stay, and run first.
        for setting, value in re.findall(r" (\w+)=(\S+)", metric):
            if setting in _SETTINGS and value in given.get(flag := _SETTINGS[setting][0], ()):
                sizes[flag] = ",".join(sorted(given[flag], key=value.__eq__))
        return tuple(word for pair in sizes.items() if pair[0] in given for word in pair)

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        found = []
        if "load_mode" in after and (mode := load_mode_of(before)):
            before = {**before, "load_mode": mode}  # a field that was only renamed has not moved
        for setting, (flag, choices) in _SETTINGS.items():
            was, now = before.get(setting), after.get(setting)
            if now is not None and was != now and flag in parser_at(self.repository, tree).names:
                values = [was] if was is not None else [choice for choice in choices if choice != now]
                found += [Alternative(setting, was, now, (flag, value)) for value in values]
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        axes = {"-fa": ("0", "1"), "-d": ("0", "512" if self.target.backend == "cpu" else "4096")}
        if rows_are_a_choice(self, commits):
            axes["-sm"] = ("layer", "row")
        parsers = [parser_at(self.repository, commit) for commit in commits]
        axes["-ub" if all("-ub" in parser.names for parser in parsers) else "-b"] = ("16", "512")
        known = {flag: axis for flag, axis in axes.items() if all(flag in each.names for each in parsers)}
        cells = product(*([(flag, value) for value in axis] for flag, axis in known.items()))
        return [tuple(chain(*cell)) for cell in cells]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        parsers = [parser_at(self.repository, commit) for commit in commits]
        on_cpu, given = self.target.backend == "cpu", translate(parsers[-1], self.options.args)[0]
        known = set.intersection({"-ub", *parsers[0].names}, {"-ub", *parsers[-1].names}) - given.keys()
        if self.options.prompt_tokens is not None or self.options.metric:
            known.discard("-p")
        deep = {"-d" if all("-d" in each.names for each in parsers) else "-p": "512" if on_cpu else "4096"}
        batches = [{"-ub": "8"}, *([] if on_cpu else [{"-ub": "128"}, {"-ub": "2048", "-p": "2048"}])]
        cells = [{"-fa": "1", **deep}, {"-fa": "0", **deep}, *batches]
        cells += [{"-fa": "1", "-ctk": cache, "-ctv": cache, **deep} for cache in ("q8_0", "q4_0")]
        cells += [{"-sm": "row"}] * rows_are_a_choice(self, commits)
        found = (tuple(chain(*(pair for pair in cell.items() if pair[0] in known))) for cell in cells)
        return [Variation(args, "-ub" in args) for args in dict.fromkeys(found) if args]

    def _server_hint(self, commit: str) -> str:
        with suppress(Broken):
            known, server = parser_at(self.repository, commit).names, server_at(self.repository, commit)
            names = (flag.name.replace("_", "-") for flag in split_flags(self.options.args))
            if theirs := [name for name in names if name not in known and server.offers(name)]:
                return f" llama-server takes {', '.join(theirs)}: to measure that, add --workload server."
        return ""

    def _flags(self, treeish: str, args: Sequence[str] = ()) -> BenchFlags:
        """Nothing but the test sizes is pinned: a default that moved may be the cause."""
        parser, on_cpu = parser_at(self.repository, treeish), self.target.backend == "cpu"
        large = self.model and self.model.size > _LARGE_MODEL_BYTES[on_cpu]
        ours: BenchFlags = {
            "-p": [self._size(self.options.prompt_tokens, "pp", 64 if on_cpu else 512)],
            "-n": [self._size(self.options.gen_tokens, "tg", 32 if on_cpu else 128)],
            "-r": ["2" if large else "4"],
        }
        if parser.extra_default_test:
            ours["-pg"] = ["0,0"]
        flags = ours | with_stand_ins(parser, self._asked(treeish, args))[0]
        if "row" in flags.get("-sm", ()):
            check_row_split(self.repository, treeish, self.target.backend)
        return flags

    def _asked(self, treeish: str, args: Sequence[str] = ()) -> BenchFlags:
        """Return the user's flags, overridden by `args`."""
        parser = parser_at(self.repository, treeish)
        users, added = (asked_flags(parser, each)[0] for each in (self.options.args, args))
        if "-lm" in added or ("-lm" in users and added.keys() & LOADING_FLAGS):
            users = {name: values for name, values in users.items() if name not in LOADING_FLAGS}
        return users | added

    def _size(self, asked: int | None, phase: str, default: int) -> str:
        named = re.match(rf"{phase}(\d+)", self.options.metric or "")
        return str(asked if asked is not None else named[1] if named else default)
