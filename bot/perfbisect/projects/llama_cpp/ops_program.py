"""Run test-backend-ops on the target's device and read its output, in a way that works at every commit.

A case is an operation with its parameters, such as `ADD(type=f32,ne=[4096,1,1,1])`. Its text changes over
time, as parameters are added, dropped and renamed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.ggml_runtime import FIRST_DEVICE, backend_of, emulated_gpu
from perfbisect.projects.names import OPS
from perfbisect.system import native
from perfbisect.system.shell import PidCallback, Shell
from perfbisect.workloads.numbers import Printed
from perfbisect.workloads.workload import Timed, Value

OPS_SOURCE = f"tests/{OPS}.cpp"

# It prints `Backend 1/2 (CUDA0)` before b3868, and `Backend 1/2: CUDA0` since.
_DEVICE_HEADING = re.compile(r"^Backend \d+/\d+(?: \(|: )(\S.*?)\)? *$", re.MULTILINE)
_CASE_START = re.compile(r"(?:^|  )([A-Z][A-Z\d_]*\(.*?\)): ", re.MULTILINE)
_SUMMARY = re.compile(r"^ *\d+/\d+ tests passed", re.MULTILINE)
_TIME = re.compile(r"(?P<runs>\d+) runs - +(?P<time>\d+(?:\.\d+)?) us/run")
_PARAMETER = re.compile(r"(\w+)=(.*?)(?=,\w+=|$)")
# In the cases that were there before it, a new parameter is off, one, unquantised or unpermuted.
_NEUTRAL_VALUE = re.compile(r"[01.,\[\]]*|\[0,1,2,3\]|false|f16|f32")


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
