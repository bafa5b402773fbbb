"""The llama-bench workload with the settings worth varying."""

import math
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, product
from typing import Self

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.flags import split_flags, words_of
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.ggml_runtime import program_command
from perfbisect.projects.llama_cpp.bench_flags import (
    LOADING_FLAGS,
    BenchFlags,
    asked_flags,
    bench_words,
    translate,
    with_stand_ins,
)
from perfbisect.projects.llama_cpp.bench_output import hides_its_cause, load_mode_of, read_bench
from perfbisect.projects.llama_cpp.blind_spots import model_blind_spots, target_blind_spots
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS
from perfbisect.projects.llama_cpp.programs import (
    BENCH_FOLDERS,
    check_row_split,
    parser_at,
    row_split_is_a_choice,
    server_at,
)
from perfbisect.system.shell import Shell
from perfbisect.workloads.timing import Clock, Timing
from perfbisect.workloads.workload import (
    RESOURCE_METRICS,
    Alternative,
    MemoryWatch,
    Reading,
    Settings,
    Smaller,
    Variation,
    Workload,
    wanted_resources,
)

# A larger model gets fewer repetitions.
_LARGE_MODEL_ON_CPU = 1 << 30
_LARGE_MODEL_ON_GPU = 8 << 30
_SIZE_FLAGS = {"pp": "-p", "tg": "-n"}  # by phase
# These flags take numbers of tokens, which are of these phases in turn.
_PHASES_OF_FLAGS = {"-p": ("pp",), "-n": ("tg",), "-d": ("d",), "-pg": ("pp", "tg"), "-gp": ("pp", "tg")}
_ONE_PHASE_TEST = re.compile(r"(pp|tg)(\d+)( |$)")
_FEWEST_REPETITIONS = 2  # the first does not count
# Tests that are left out have to be measured afterwards, so it must save this share of a launch.
_WORTH_SAVING = 0.25
_TRIED_FLAGS = {row.setting: row for row in BENCH_FLAGS.rows if row.tried is not None}


class LlamaBench(Workload):
    flag_table = BENCH_FLAGS
    source_folders = BENCH_FOLDERS

    @property
    def revision(self) -> int:
        """Return 1 where metrics once had other names: with a list for -mmp or -dio, and with -gp's fork.

        Everywhere else it has to stay 0, since it is part of what identifies a series of `watch`.
        """
        try:
            parser = parser_at(self.repository, self.repository.default_tip)
            if "-gp" in parser.names:
                return 1
            asked, _ = asked_flags(parser, self.options.args)
        except Broken:
            return 0
        return int(any(len(asked.get(flag, ())) > 1 for flag in ("-mmp", "-dio")))

    def check(self, commits: Sequence[str]) -> list[str]:
        self._refuse_server_options()
        metric = self.options.metric
        if metric in RESOURCE_METRICS:
            metric = None
        if metric and not re.match(r"(pp|tg)\d", metric):
            raise BadInput(
                f"There is no metric {metric!r}. Name a test, such as pp512 or tg128, "
                f"or one of {', '.join(RESOURCE_METRICS)}."
            )
        wanted_resources(self)
        notices = []
        for commit in commits:
            try:
                _, changes = translate(parser_at(self.repository, commit), self.options.args)
                tests = _test_names(self._flags(commit))
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error}.{self._server_hint(commit)}") from error
            if tests and metric and metric.partition(" ")[0] not in tests:
                raise BadInput(f"These flags cannot show {metric!r}. Their tests are {', '.join(tests)}.")
            notices += changes
        notices += target_blind_spots(self.target, self.options.args)
        return list(dict.fromkeys(notices))

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        return self, model_blind_spots(model, self.options.args)

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        flags = self._flags(build.tree, args)
        memory = MemoryWatch(self.target, wanted_resources(self))
        command = [*program_command(self, build, "llama-bench"), *bench_words(flags), "-o", "json"]
        shell = shell.loading_from(build.folder)
        # Only with -v does it say why it fails. A failure that is sought may not come a second time.
        verbose = ["-v"] if "-v" in parser_at(self.repository, build.tree).names else []
        if shell.expects_failures:
            finished = shell.run([*command, *verbose], build.folder, timeout=timeout, on_poll=memory)
        else:
            finished = shell.run(command, build.folder, timeout=timeout, on_poll=memory)
            if verbose and hides_its_cause(finished):
                again = shell.run([*command, *verbose], build.folder, timeout=timeout)
                if again.status:
                    finished = again
        reading = read_bench(finished, build.commit, self.target, self._asked(build.tree, args))
        return Reading({**reading.values, **memory.values()}, reading.settings)

    @property
    def timing(self) -> Timing:
        return Timing(Clock.C_LIBRARY, end_of_test=b"samples_ns")

    def describe(self, commit: str) -> str:
        return shlex.join(["llama-bench", "-m", self.model_name, *bench_words(self._flags(commit))])

    def tokens(self, commit: str) -> dict[str, int]:
        flags = self._flags(commit)
        prompts = _numbers(flags, "-p")
        generations = _numbers(flags, "-n")
        sizes = [size for size in prompts + generations if size]
        for pair in (*flags.get("-pg", ()), *flags.get("-gp", ())):
            if both := re.fullmatch(r"(\d+),(\d+)", pair):
                prompts.append(int(both[1]))
                generations.append(int(both[2]))
        depths = _numbers(flags, "-d")
        repetitions = _repetitions(flags)
        other_flags = flags.keys() - {"-p", "-n", "-pg", "-gp", "-d"}
        combinations = math.prod(len(flags[flag]) or 1 for flag in other_flags)
        runs_of_each_size = combinations * (len(depths) or 1)
        depth_tokens = sum(depths) * len(sizes) * combinations
        # Only a prompt is warmed up in full.
        return {
            "pp": sum(prompts) * (repetitions + 1) * runs_of_each_size + depth_tokens,
            "tg": sum(generations) * repetitions * runs_of_each_size,
        }

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        phases = {}
        seconds_a_repetition = dict.fromkeys(_SIZE_FLAGS, 0.0)
        for metric, speed in usual.items():
            if test := _ONE_PHASE_TEST.match(metric):
                phases[metric] = test[1]
                seconds_a_repetition[test[1]] += int(test[2]) / speed
        if not phases.keys() >= set(needed):
            return ()
        needed_phases = {phases[metric] for metric in needed}
        repetitions = _repetitions(self._flags(commit))
        fewer = repetitions
        if roughly and "-r" not in self._asked(commit):
            fewer = min(repetitions, _FEWEST_REPETITIONS)
        args = []
        saved = 0.0
        for phase, flag in _SIZE_FLAGS.items():
            if phase in needed_phases:
                saved += seconds_a_repetition[phase] * (repetitions - fewer)
            else:
                saved += seconds_a_repetition[phase] * repetitions
                args += [flag, "0"]
        return (*args, "-r", str(fewer)) if saved >= _WORTH_SAVING * seconds else ()

    def smaller(self, commit: str, divisor: int) -> Smaller | None:
        flags = self._flags(commit)
        lessened: BenchFlags = {"-r": ["1"]}
        words = {}
        for flag, phases in _PHASES_OF_FLAGS.items():
            if flag not in flags or (flag == "-pg" and flag not in self._asked(commit)):
                continue
            values = []
            for value in flags[flag]:
                sizes = []
                for phase, size in zip(cycle(phases), value.split(",")):
                    if not size.isdecimal():
                        return None  # A range hides the names of its tests.
                    sizes.append(str(self.fewer_tokens(phase, int(size), divisor)))
                    words[f"{phase}{size}"] = f"{phase}{sizes[-1]}"
                values.append(",".join(sizes))
            lessened[flag] = list(dict.fromkeys(values))

        args = self._args_without(commit, lessened)
        for flag, values in lessened.items():
            for value in values:
                args += [flag, value]
        return self.made_smaller(replace(self.options, args=tuple(args)), words)

    def alone(self, commit: str, metric: str) -> tuple[str, ...]:
        test = re.match(r"(?=pp|tg)(?:pp(\d+))?\+?(?:tg(\d+))?(?: @ d(\d+))?", metric)
        if not test:
            return ()
        given = self._flags(commit) | self._asked(commit)
        prompt, generated, depth = test.groups("0")
        wanted = {"-p": prompt, "-n": generated, "-pg": "0,0", "-gp": "0,0", "-d": depth}
        if untimed_prompt := re.match(r"tg\d+@pp(\d+)", metric):
            wanted |= {"-n": "0", "-gp": f"{untimed_prompt[1]},{generated}"}
        if "+" in metric:
            wanted |= {"-p": "0", "-n": "0", "-pg": f"{prompt},{generated}"}
        # A setting is in the name only while it varies, so its other values stay, and run first.
        for setting, value in re.findall(r" (\w+)=(\S+)", metric):
            row = _TRIED_FLAGS.get(setting)
            if row and value in given.get(row.name, ()):
                others = [other for other in given[row.name] if other != value]
                wanted[row.name] = ",".join([*others, value])
        return _as_args(wanted.items(), only=given)

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        earlier_mode = load_mode_of(before) if "load_mode" in after else None
        if earlier_mode:
            before = {**before, "load_mode": earlier_mode}  # a field that was only renamed has not moved
        found = []
        for setting, row in _TRIED_FLAGS.items():
            was = before.get(setting)
            now = after.get(setting)
            if now is None or was == now or row.name not in parser_at(self.repository, tree).names:
                continue
            values = row.tried if was is None else (was,)
            found += [Alternative(setting, was, now, (row.name, x)) for x in values or () if x != now]
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        shared = self._flags_of_all(commits)
        axes = {"-fa": ("0", "1"), "-d": ("0", self._long_context)}
        if row_split_is_a_choice(self.repository, commits, self.target):
            axes["-sm"] = ("layer", "row")
        axes["-ub" if "-ub" in shared else "-b"] = ("16", "512")
        axes = {flag: values for flag, values in axes.items() if flag in shared}
        return [_as_args(zip(axes, cell, strict=True), only=shared) for cell in product(*axes.values())]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        given, _ = translate(parser_at(self.repository, commits[-1]), self.options.args)
        # Every commit has -ub or a stand-in for it.
        free = (self._flags_of_all([commits[0], commits[-1]]) | {"-ub"}) - given.keys()
        if self.options.prompt_tokens is not None or self.options.metric:
            free.discard("-p")
        depth_flag = "-d" if "-d" in self._flags_of_all(commits) else "-p"
        deep = {depth_flag: self._long_context}
        cells = [{"-fa": "1", **deep}, {"-fa": "0", **deep}, {"-ub": "8"}]
        if self.target.backend != "cpu":
            cells += [{"-ub": "128"}, {"-ub": "2048", "-p": "2048"}]
        cells += [{"-fa": "1", "-ctk": cache, "-ctv": cache, **deep} for cache in ("q8_0", "q4_0")]
        if row_split_is_a_choice(self.repository, commits, self.target):
            cells.append({"-sm": "row"})
        distinct = dict.fromkeys(_as_args(cell.items(), only=free) for cell in cells)
        return [Variation(args, concerns_weights="-ub" in args) for args in distinct if args]

    @property
    def _long_context(self) -> str:
        return "512" if self.target.backend == "cpu" else "4096"

    def _flags_of_all(self, commits: Sequence[str]) -> set[str]:
        """Return the spellings that llama-bench takes at each of these commits."""
        return set.intersection(*(set(parser_at(self.repository, commit).names) for commit in commits))

    def _refuse_server_options(self) -> None:
        for_the_server = {
            "--request": self.request_fields,
            "--prompt-file": self.options.prompt_file,
            "--concurrency": self.options.concurrency,
            "--replay": self.options.replay,
        }
        for option, value in for_the_server.items():
            if value:
                raise BadInput(f"{option} is for the server. Add --workload server.")

    def _server_hint(self, commit: str) -> str:
        """Return a sentence of advice if some of the user's flags are only the server's, or else nothing."""
        try:
            bench = parser_at(self.repository, commit)
            server = server_at(self.repository, commit)
        except Broken:
            return ""
        names = [flag.name.replace("_", "-") for flag in split_flags(self.options.args)]
        only_servers = [name for name in names if name not in bench.names and server.offers(name)]
        if not only_servers:
            return ""
        return f" llama-server takes {', '.join(only_servers)}: to measure that, add --workload server."

    def _flags(self, tree: str, args: Sequence[str] = ()) -> BenchFlags:
        """Return all flags of a launch. Only the sizes are pinned, since a moved default may be the cause."""
        parser = parser_at(self.repository, tree)
        on_cpu = self.target.backend == "cpu"
        is_large = self.model and self.model.size > (_LARGE_MODEL_ON_CPU if on_cpu else _LARGE_MODEL_ON_GPU)
        flags: BenchFlags = {
            "-p": [self._size(self.options.prompt_tokens, "pp", 64 if on_cpu else 512)],
            "-n": [self._size(self.options.gen_tokens, "tg", 32 if on_cpu else 128)],
            "-r": ["2" if is_large else "4"],
        }
        if parser.extra_default_test:
            flags["-pg"] = ["0,0"]
        asked, _ = with_stand_ins(parser, self._asked(tree, args))
        flags |= asked
        if "row" in flags.get("-sm", ()):
            check_row_split(self.repository, tree, self.target.backend)
        return flags

    def _asked(self, tree: str, args: Sequence[str] = ()) -> BenchFlags:
        """Return the user's flags, overridden by `args`."""
        parser = parser_at(self.repository, tree)
        users, _ = asked_flags(parser, self.options.args)
        added, _ = asked_flags(parser, args)
        if "-lm" in added or ("-lm" in users and added.keys() & LOADING_FLAGS):
            users = {name: values for name, values in users.items() if name not in LOADING_FLAGS}
        return users | added

    def _args_without(self, tree: str, unwanted: Collection[str]) -> list[str]:
        """Return the user's arguments without these flags, however they were spelled."""
        parser = parser_at(self.repository, tree)
        args: list[str] = []
        for flag in split_flags(self.options.args):
            words = words_of([flag])
            spelled, _ = asked_flags(parser, words)
            if spelled.keys().isdisjoint(unwanted):
                args += words
        return args

    def _size(self, asked: int | None, phase: str, default: int) -> str:
        """Return the tokens of a phase: those of its option, or else those that --metric names."""
        if asked is not None:
            return str(asked)
        named = re.match(rf"{phase}(\d+)", self.options.metric or "")
        return named[1] if named else str(default)


def _test_names(flags: BenchFlags) -> list[str]:
    """Return the names of a launch's tests, without depth and settings. Return none if a range hides some."""
    if not all(size.isdecimal() for size in flags["-p"] + flags["-n"]):
        return []
    names = []
    for phase, flag in _SIZE_FLAGS.items():
        names += [f"{phase}{size}" for size in _numbers(flags, flag) if size]
    for pair in flags.get("-pg", ()):
        sizes = zip(_SIZE_FLAGS, pair.split(","), strict=False)
        if phases := [f"{phase}{size}" for phase, size in sizes if size != "0"]:
            names.append("+".join(phases))
    for pair in flags.get("-gp", ()):
        prompt, _, generated = pair.partition(",")
        names.append(f"tg{generated}@pp{prompt}")
    return names


def _repetitions(flags: BenchFlags) -> int:
    return max(_numbers(flags, "-r"), default=1)


def _numbers(flags: BenchFlags, flag: str) -> list[int]:
    return [int(value) for value in flags.get(flag, ()) if value.isdecimal()]


def _as_args(pairs: Iterable[tuple[str, str]], *, only: Collection[str]) -> tuple[str, ...]:
    """Return flags and their values as arguments, without the flags that are not among `only`."""
    args: list[str] = []
    for flag, value in pairs:
        if flag in only:
            args += [flag, value]
    return tuple(args)
