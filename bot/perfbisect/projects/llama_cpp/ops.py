"""The ops workload: `test-backend-ops perf` with a metric for each case, its flags, and its output check.

A case is an operation with its parameters, such as `ADD(type=f32,ne=[4096,1,1,1])`. Its text changes over
time, as parameters are added, dropped and renamed.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import median
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand
from perfbisect.machine.targets import Target
from perfbisect.options import Options
from perfbisect.projects.ggml_runtime import FIRST_DEVICE, backend_of, emulated_gpu
from perfbisect.projects.llama_cpp.flag_tables import OPS_FLAGS
from perfbisect.projects.names import OPS
from perfbisect.projects.pasted import with_environment
from perfbisect.system import native
from perfbisect.system.shell import PidCallback, Shell
from perfbisect.workloads.numbers import Printed
from perfbisect.workloads.row_notes import RowNotes
from perfbisect.workloads.workload import (
    MEMORY_METRICS,
    MemoryWatch,
    Reading,
    Timed,
    Value,
    Workload,
    wanted_resources,
)

_CASE = re.compile(r"[A-Z][A-Z\d_]*\([^()]*\)")
_OPERATION_OR_CASE = re.compile(r"(\w+)(\([^()]*\))?")
_OTHER_MODES = ("test", "grad", "support")
_MOST_NEEDED = 20  # more cases make too long a pattern for a command line on Windows
_LARGEST_KEPT_SHARE = 0.75  # the cases that are left out have to be measured afterwards

OPS_SOURCE = f"tests/{OPS}.cpp"

# It prints `Backend 1/2 (CUDA0)` before b3868, and `Backend 1/2: CUDA0` since.
_DEVICE_HEADING = re.compile(r"^Backend \d+/\d+(?: \(|: )(\S.*?)\)? *$", re.MULTILINE)
_CASE_START = re.compile(r"(?:^|  )([A-Z][A-Z\d_]*\(.*?\)): ", re.MULTILINE)
_SUMMARY = re.compile(r"^ *\d+/\d+ tests passed", re.MULTILINE)
_TIME = re.compile(r"(?P<runs>\d+) runs - +(?P<time>\d+(?:\.\d+)?) us/run")
_PARAMETER = re.compile(r"(\w+)=(.*?)(?=,\w+=|$)")
# In the cases that were there before it, a new parameter is off, one, unquantised or unpermuted.
_NEUTRAL_VALUE = re.compile(r"[01.,\[\]]*|\[0,1,2,3\]|false|f16|f32")
_NO_REFERENCE = f"`{OPS} test` would compare the CPU with itself"


@dataclass(frozen=True)
class OpsFlags:
    """The cases and the device that are asked for."""

    selected: tuple[str, ...] = ()  # -o: operations and whole cases; empty for all
    pattern: str = ""  # -p
    device: str = ""  # -b

    def words(self) -> list[str]:
        """Return the program's arguments."""
        words = []
        for flag, value in (("-o", ",".join(self.selected)), ("-p", self.pattern), ("-b", self.device)):
            if value:
                words += [flag, value]
        return words


class CaseResult(NamedTuple):
    case: str
    outcome: str  # all up to the next case, since a backend may print lines of its own before the figures


class _Listing(NamedTuple):
    devices: list[str]  # all that the build has, in its order
    description: str  # of the chosen one
    results: list[CaseResult]


def takes_pattern(repository: Repository, tree: str) -> bool:
    """Return whether the tree's program has -p, which came in b4805."""
    return '"-p"' in (repository.read(tree, OPS_SOURCE) or "")


@dataclass
class OpsProgram:
    """One launch, which starts the program once for each operation: -o takes no list before b6018."""

    repository: Repository
    target: Target
    build: Build
    shell: Shell
    timeout: float
    on_poll: PidCallback | None = None
    log: str = ""

    def results(self, mode: str, flags: OpsFlags) -> list[CaseResult]:
        """Run the cases that the flags select, in the mode "perf" or "test"."""
        results = []
        for name in dict.fromkeys(map(operation, flags.selected or [""])):
            cases = [selected for selected in flags.selected if operation(selected) == name]
            if name in cases:
                cases = []  # the whole operation is asked for
            results += self._run_operation(mode, flags, name, cases)
        return results

    def _run_operation(self, mode: str, flags: OpsFlags, name: str, cases: list[str]) -> list[CaseResult]:
        pattern = flags.pattern
        if cases:
            pattern = _pattern_for(cases)
            if flags.pattern:
                pattern += f".*(?:{flags.pattern})"
        if takes_pattern(self.repository, self.build.tree):
            results = self._run(mode, OpsFlags((name,), pattern, flags.device))
        else:
            unfiltered = self._run(mode, OpsFlags((name,), device=flags.device))
            results = [result for result in unfiltered if re.search(pattern, _parameter_text(result.case))]
        if cases:
            results = [result for result in results if any(_fits(result.case, case) for case in cases)]
        return results

    def _run(self, mode: str, flags: OpsFlags) -> list[CaseResult]:
        backend = self.target.backend
        folder = self.build.folder
        # Without -b, the CPU is run beside the GPUs before b2412, and skipped since.
        device = flags.device or FIRST_DEVICE[backend]
        program = folder / (OPS + native.PROGRAM_SUFFIX)
        command = [str(program), mode, *replace(flags, device=device).words()]
        shell = self.shell.loading_from(folder)
        finished = shell.run(command, folder, timeout=self.timeout, on_poll=self.on_poll)
        self.log += finished.log
        listing = _read_listing(finished.stdout, device)
        some_cases_failed = mode == "test" and finished.status == 1 and listing.results
        if not some_cases_failed:
            finished.checked(OPS)
        # A name that it does not know makes it skip every device, and succeed.
        if device not in (listing.devices or ["CPU"]):
            own = [listed for listed in listing.devices if backend_of(listed) == backend]
            if own and (not flags.device or (backend == "metal" and flags.device != own[0])):
                return self._run(mode, replace(flags, device=own[0]))
            wanted = f"device {device}" if flags.device else f"{backend} device"
            found = ", ".join(listing.devices) or "none"
            raise Broken(f"{OPS} found no {wanted}, only {found}", self.log)
        if problem := emulated_gpu(f"{finished.log}\n{device}: {listing.description}", self.target):
            raise Broken(problem, self.log)
        return listing.results


def _read_listing(stdout: str, device: str) -> _Listing:
    _, *sections = _DEVICE_HEADING.split(stdout)
    devices = sections[::2]
    own_section = stdout
    if sections:
        own_section = dict(zip(devices, sections[1::2], strict=True)).get(device, "")
    head, *cases = _CASE_START.split(_SUMMARY.split(own_section)[0])
    description = "".join(re.findall(r"Device description: (.*)", head))
    return _Listing(devices, description, list(map(CaseResult, cases[::2], cases[1::2])))


def case_times(results: Iterable[CaseResult]) -> dict[str, Value]:
    """Return each case's time. One that is listed twice gives its median."""
    repetitions = defaultdict(list)
    for case, outcome in results:
        found = _TIME.search(outcome)
        if not found:
            continue
        time = Printed(found["time"])
        if time:  # a case that only makes a view takes none
            runs = int(found["runs"])
            timed = Timed(runs * time / 1e6, runs, "run")
            repetitions[case].append(Value(float(time), "us/run", "lower", time.last_digit, timed))
    return {
        case: replace(values[-1], amount=median(value.amount for value in values))
        for case, values in repetitions.items()
    }


def operation(case: str) -> str:
    """Return a case without its parameters."""
    return case.partition("(")[0]


def counterparts(cases: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Map each case that is among `others`, as it is or in another commit's words, to its text there."""
    found = {case: case for case in cases if case in others}
    free = [other for other in others if other not in found]
    pairs = []
    partners: Counter[str] = Counter()
    for case in cases:
        if case in found:
            continue
        for other in free:
            extra = _extra_values(case, other)
            if extra is not None:
                pairs.append((extra, case, other))
                partners.update((case, other))
    for extra, case, other in sorted(pairs, key=lambda pair: (len(pair[0]), pair)):
        is_clear = partners[case] == partners[other] == 1 or all(map(_NEUTRAL_VALUE.fullmatch, extra))
        if is_clear and case not in found and other not in found.values():
            found[case] = other
    return found


def _parameter_text(case: str) -> str:
    """Return the part of a case that -p is matched against."""
    return case.partition("(")[2].removesuffix(")")


@lru_cache(maxsize=1 << 14)
def _parameters(case: str) -> Mapping[str, str]:
    return dict(_PARAMETER.findall(_parameter_text(case)))


def _pattern_for(cases: Iterable[str]) -> str:
    """Return a -p that only rules out other values, so that it serves commits with other parameters."""
    alternatives = []
    for case in cases:
        others = [f"{name}=(?!{_escaped(value)}(?:,|$))" for name, value in _parameters(case).items()]
        alternatives.append(f"(?!(?:.*,)?(?:{'|'.join(others)}))" if others else "")
    return f"^(?:{'|'.join(alternatives)})"


def _escaped(text: str) -> str:
    # re.escape also escapes characters that some C++ libraries then refuse.
    return re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", text)


def _fits(case: str, asked: str) -> bool:
    """Return whether a case that ran can be the one that was asked for."""
    if case == asked:
        return True
    # A commit that lacks a parameter has only the plain form of a case, and none of its later variants.
    lacked = set(_parameters(asked).values()) - set(_parameters(case).values())
    return _extra_values(case, asked) is not None and all(map(_NEUTRAL_VALUE.fullmatch, lacked))


def _extra_values(case: str, other: str) -> list[str] | None:
    """Return the values that only one of two cases has.

    Return None unless they differ merely by parameters that were added, dropped or renamed.
    """
    first = _parameters(case)
    second = _parameters(other)
    if operation(case) != operation(other) or first.keys() == second.keys():
        return None
    if any(second.get(name, value) != value for name, value in first.items()):
        return None
    only_first = {value for name, value in first.items() if name not in second}
    only_second = {value for name, value in second.items() if name not in first}
    if only_first <= only_second or only_second <= only_first:
        return sorted(only_first ^ only_second)
    return None


class BackendOps(Workload):
    flag_table = OPS_FLAGS
    source_folders = (OPS_SOURCE,)
    needs_model = False
    _mode = "perf"

    def check(self, commits: Sequence[str]) -> list[str]:
        flags = self._flags()
        for metric in self._named_case:
            self._check_metric(metric)
        wanted_resources(self)
        backend = backend_of(flags.device)
        if backend not in (None, self.target.backend):
            raise BadInput(
                f"-b {flags.device} is no device of target {self.target.name}, which uses "
                f"{self.target.backend}. Leave out -b, or add --backend {backend}."
            )
        self._check_operations(commits, set(map(operation, flags.selected)))
        return self._notices(commits, flags)

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        flags = self._flags(args)
        memory = MemoryWatch(self.target, wanted_resources(self))
        program = OpsProgram(self.repository, self.target, build, shell, timeout, memory)
        results = program.results(self._mode, flags)
        if times := case_times(results):
            names = counterparts(times, _read_flags(args).selected or self._named_case)
            return Reading({names.get(case, case): time for case, time in times.items()} | memory.values())
        asked = shlex.join(replace(flags, device="").words()) or "perf"
        if not results:
            raise Broken(f"{OPS} has no case to time for `{asked}`", program.log)
        if all("not supported" in result.outcome for result in results):
            raise Broken(f"its {self.target.backend} backend supports no case of `{asked}`", program.log)
        raise Broken(f"{OPS} printed no time for `{asked}`", program.log)

    def describe(self, commit: str) -> str:
        flags = self._flags()
        device = flags.device or FIRST_DEVICE[self.target.backend]
        return shlex.join([OPS, self._mode, *replace(flags, device=device).words()])

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        is_worth_it = len(needed) <= min(_MOST_NEEDED, _LARGEST_KEPT_SHARE * len(usual))
        if not is_worth_it or not all(map(_CASE.fullmatch, needed)):
            return ()
        return ("-o", ",".join(text for text, name in self._first_texts.items() if name in needed))

    def alone(self, commit: str, metric: str) -> tuple[str, ...]:
        return ("-o", metric) if _CASE.fullmatch(metric) else ()

    def known_names(self, metrics: Collection[str], notes: RowNotes) -> Mapping[str, str]:
        """Name each case by the text that it first had in this run."""
        first_texts = self._first_texts
        taken = {first_texts[name] for name in metrics if name in first_texts}
        new = [name for name in metrics if name not in first_texts]
        found = counterparts(new, set(first_texts.values()) - taken)
        first_texts.update({name: found.get(name, name) for name in new})
        # A commit that has both texts has two cases.
        return {name: first_texts[name] for name in metrics if first_texts[name] not in metrics}

    def _flags(self, args: Sequence[str] = ()) -> OpsFlags:
        """Return the user's flags, overridden by --metric and then by `args`."""
        added = _read_flags(args)
        return OpsFlags(
            added.selected or self._named_case or self._asked.selected,
            added.pattern or self._asked.pattern,
            added.device or self._asked.device,
        )

    @property
    def _named_case(self) -> tuple[str, ...]:
        """The case that --metric names, if it names one."""
        metric = self.options.metric
        return (metric,) if metric and metric not in MEMORY_METRICS else ()

    @cached_property
    def _first_texts(self) -> dict[str, str]:
        """The text that each case first had in this run, by each text that it has had."""
        return {}

    @cached_property
    def _asked(self) -> OpsFlags:
        return _read_flags(self.options.args[len(self._foreign_args) :])

    @cached_property
    def _foreign_args(self) -> Sequence[str]:
        """The target's `args`, if they are meant for another of its workloads."""
        args = self.target.table.args
        try:
            flags = _read_flags(args)
        except BadInput:
            return args
        # With a number, -p and -b are llama-bench's.
        return args if flags.pattern[:1].isdecimal() or flags.device[:1].isdecimal() else ()

    def _check_metric(self, metric: str) -> None:
        if not _CASE.fullmatch(metric):
            raise BadInput(
                f"There is no metric {metric!r}. Name a whole case as {OPS} prints it, such as "
                "'ADD(type=f32,ne=[4096,1,1,1],nr=[1,1,1,1])', or peak_ram or peak_vram. "
                "To choose several cases, give -o and -p after `--`."
            )
        if self._asked.selected and operation(metric) not in map(operation, self._asked.selected):
            raise BadInput(f"These flags cannot show {metric!r}: -o lacks {operation(metric)}.")

    def _check_operations(self, commits: Sequence[str], names: set[str]) -> None:
        """Refuse a misspelt operation before any build. Only the program can say which ones have cases."""
        lacked_everywhere = set(names)
        for commit in commits:
            self._check_program(commit)
            lacked = self._lacked_operations(commit, names)
            if lacked and lacked == names:
                raise BadInput(f"At {commit[:9]}, ggml has no operation {' or '.join(sorted(lacked))}.")
            lacked_everywhere &= lacked
        if lacked_everywhere:
            raise BadInput(f"ggml has no operation {' or '.join(sorted(lacked_everywhere))}. Correct -o.")

    def _check_program(self, commit: str) -> None:
        cmake = self.repository.read(commit, "tests/CMakeLists.txt") or ""
        if not self.repository.read(commit, OPS_SOURCE) and OPS not in cmake:
            raise BadInput(f"At {commit[:9]}, llama.cpp has no {OPS} yet. It came in b1620.")
        if cmake and OPS not in re.sub("#.*", "", cmake):
            raise BadInput(f"At {commit[:9]}, tests/CMakeLists.txt does not build {OPS}.")

    def _lacked_operations(self, commit: str, names: set[str]) -> set[str]:
        paths = (OPS_SOURCE, "ggml/include/ggml.h", "ggml.h")
        text = "".join(self.repository.read(commit, path) or "" for path in paths)
        if "GGML_OP_COUNT" not in text:
            return set()  # without the list of operations, a missing word proves nothing
        # The names of fused operations are put together as it runs.
        words = set(re.findall(r"[A-Z\d]+", text))
        return {name for name in names if not words.issuperset(name.split("_"))}

    def _notices(self, commits: Sequence[str], flags: OpsFlags) -> list[str]:
        notices = []
        if not (flags.selected or flags.pattern):
            notices.append(
                f"Without -o, each launch times every case of {OPS}. llama.cpp has hundreds, at about "
                "a second each. To choose some, add for example `-- -o MUL_MAT -p type_a=q4_0`."
            )
        is_narrowed = flags.pattern or any("(" in selected for selected in flags.selected)
        if is_narrowed and not all(takes_pattern(self.repository, commit) for commit in commits):
            notices.append(
                f"Before b4805, {OPS} has no -p. There a launch takes longer: it runs all of an "
                "operation's cases, and only the chosen ones count."
            )
        if self._foreign_args:
            notices.append(f"The `args` of target {self.target.name} are left out: they are not for {OPS}.")
        if len(self.target.gpus) > 1 and not flags.device:
            notices.append(
                f"Only the first GPU of target {self.target.name} is timed. --devices chooses another."
            )
        return notices


class OpsCheck(BackendOps):
    """Checks the timed operations with `test-backend-ops test`, which compares them with the CPU's."""

    _mode = "test"

    def check(self, commits: Sequence[str]) -> list[str]:
        for commit in commits:
            if self._lacks_reference(commit):
                raise BadInput(f"At {commit[:9]}, {_NO_REFERENCE}. Choose a GPU with --backend.")
        return []

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        if self._lacks_reference(build.tree):
            raise Broken(f"at this commit, {_NO_REFERENCE}")
        flags = self._flags()
        program = OpsProgram(self.repository, self.target, build, shell, timeout)
        results = program.results(self._mode, flags)
        tested = [result for result in results if re.search(r"\b(OK|FAIL)\b", result.outcome)]
        if not tested:
            raise Broken(f"`{OPS} test` has other cases than `perf`, and the flags choose none", program.log)
        failed = sorted({operation(result.case) for result in tested if "FAIL" in result.outcome})
        return Reading(output=f"FAIL in {', '.join(failed)}" if failed else "OK")

    def identity(self, patch_texts: Sequence[bytes]) -> list[object]:
        return [*super().identity(patch_texts), {"mode": self._mode}]

    def agreement(self, output: str) -> str | None:
        return f"both get {output} from `{OPS} test`"

    def _flags(self, args: Sequence[str] = ()) -> OpsFlags:
        # It tests other cases than it times, so a whole case stands for its operation.
        timed = super()._flags(args)
        return replace(timed, selected=tuple(map(operation, timed.selected)))

    def _lacks_reference(self, tree: str) -> bool:
        source = self.repository.read(tree, OPS_SOURCE) or ""
        return self.target.backend == "cpu" and "use_ref" not in source


def ops_options(command: PastedCommand, options: Options) -> tuple[Options, list[str]]:
    """Return the options that run a pasted command, and notices.

    Options that mean nothing here are refused now, before a model or a binary is fetched for them.
    """
    for_models = {
        "--model": options.model,
        "--layers": options.layers,
        "--prompt-tokens": options.prompt_tokens,
        "--gen-tokens": options.gen_tokens,
        "--prompt-file": options.prompt_file,
        "--concurrency": options.concurrency,
        "--replay": options.replay,
        "--request": options.request,
        "--sweep": options.sweep,
    }
    if given := [name for name, value in for_models.items() if value is not None and value is not False]:
        raise BadInput(
            f"--workload ops times single operations and runs no model. Leave out {', '.join(given)}, "
            "and choose its cases with -o and -p after `--`."
        )
    if options.releases:
        raise BadInput(f"Most published binaries lack {OPS}, so it is always built. Leave out --releases.")
    notices = [
        f"Left out {row.name}, which changes no time."
        for row in OPS_FLAGS.rows
        if row.in_comment is None and row.name in command.args
    ]
    options = with_environment(options, command, notices)
    return replace(options, args=tuple(_read_flags(command.args).words())), notices


def _read_flags(words: Sequence[str]) -> OpsFlags:
    """Read the user's arguments. Each flag takes exactly one word, and the mode may stand anywhere."""
    flags = OpsFlags()
    rest = iter(words)
    for word in rest:
        if word == "perf":
            continue
        if word in _OTHER_MODES:
            raise BadInput(f"Only `{OPS} perf` times anything. Leave out `{word}`.")
        flag, equals_sign, value = word.partition("=")
        if flag not in OPS_FLAGS:
            raise BadInput(
                f"--workload ops does not take {word!r}. After `--` come -o OPERATION, such as MUL_MAT, "
                "-p REGEX for its parameters, and -b DEVICE."
            )
        if not equals_sign:
            value = next(rest, "")
        value = value.strip()
        if not value or value in OPS_FLAGS:
            raise BadInput(f"{flag} needs a value.")
        if flag == "-o":
            flags = replace(flags, selected=tuple(dict.fromkeys([*flags.selected, *_read_selection(value)])))
        elif flag == "-p":
            _check_pattern(value)
            flags = replace(flags, pattern=value)
        elif flag == "-b":
            flags = replace(flags, device=value)
    return flags


def _read_selection(text: str) -> list[str]:
    found = _OPERATION_OR_CASE.findall(text)
    if not found or _OPERATION_OR_CASE.sub("", text).strip(", "):
        raise BadInput(f"-o takes operations, such as ADD,MUL_MAT, or whole cases, and not {text!r}.")
    return [name.upper() + parameters for name, parameters in found]


def _check_pattern(text: str) -> None:
    """Refuse a pattern unless it serves both the program and, for commits that lack -p, Python."""
    if only_pythons := re.search(r"(?<!\\)\(\?[^:=!]", text):
        raise BadInput(f"-p takes a regular expression of C++, which has no `{only_pythons[0]}`.")
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise BadInput(f"-p takes a regular expression, and {text!r} is none: {error}.") from error
