"""Read llama-bench's JSON from any era, and check that the right thing ran.

A commit that lacks a flag is given others for it, and echoes those. Its metrics must still have the names
that they have at every other commit, so each row is first put in the terms of the flags that the user gave.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from statistics import median
from typing import Any, NamedTuple

from perfbisect.errors import Broken
from perfbisect.machine.targets import Target
from perfbisect.projects.ggml_runtime import emulated_gpu
from perfbisect.projects.llama_cpp.bench_flags import BenchFlags, load_mode
from perfbisect.system.shell import Finished
from perfbisect.workloads.workload import Reading, Timed, Value

_Row = Mapping[str, Any]

_ROW_START = re.compile(r'(?:^|[\[,])\s*(?=\{\s*")', re.MULTILINE)
_NOT_A_SETTING = re.compile(
    r"(build|model|avg|stddev|samples)_.*|.*_info|test(_time)?|n_(prompt|gen|depth)|"
    r"backends|cuda|opencl|vulkan|kompute|metal|sycl|rpc|(gpu_)?blas"
)
_FAILED_IN_LIBRARY = re.compile(
    r"failed to (load model|create context|decode|run )|(CUDA|ROCm|MUSA) error\W*$"
    r"|GGML_ASSERT.{0,200}(buf|res == 0)",
    re.MULTILINE,
)
_LOADING_FIELDS = ("use_mmap", "use_direct_io", "load_mode")
# These are the names that llama-bench has had for each backend, in lower case.
_BACKEND_NAMES = {
    "cuda": {"cuda"},
    "hip": {"rocm", "hip", "cuda"},
    "vulkan": {"vulkan"},
    "metal": {"metal", "mtl"},
    "sycl": {"sycl"},
}
_BACKEND_FIELDS = ("cuda", "opencl", "vulkan", "kompute", "metal", "sycl", "rpc")


class _Test(NamedTuple):
    name: str  # such as pp512, without any setting
    settings: dict[str, str]
    speed: Value


def read_bench(finished: Finished, commit: str, target: Target, asked: BenchFlags | None = None) -> Reading:
    """Read one launch. Its metrics are named in the terms of the flags that were `asked` for."""
    if finished.status == 1 and "failed to load model" in finished.stderr:
        cause = re.search(r"error loading model\b.{0,40}?: (.{1,200})", finished.stderr)
        reason = f"it cannot load the model ({cause[1]})" if cause else "it cannot load the model"
        raise Broken(reason, finished.log)
    finished.checked("llama-bench")
    try:
        rows = list(_rows(finished.stdout))
        if not rows:
            raise ValueError("it holds no test")
        for row in rows:
            if problem := _wrong_program(row, commit, target, finished.stderr):
                raise Broken(problem, finished.log)
        return Reading(_speeds(rows, asked or {}), _shared_settings(rows))
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise Broken(f"llama-bench's output could not be read ({error})", finished.log) from error


def hides_its_cause(finished: Finished) -> bool:
    """Tell whether a launch failed for a reason that is in the library's log, which takes -v."""
    return bool(finished.status and _FAILED_IN_LIBRARY.search(finished.stderr))


def load_mode_of(settings: _Row) -> str | None:
    """Return how the model was loaded, which took two fields to say before b10105."""
    if "load_mode" in settings:
        return str(settings["load_mode"])
    if "use_mmap" not in settings:
        return None
    return load_mode(str(int(settings["use_mmap"])), str(int(settings.get("use_direct_io", 0))))


def _rows(stdout: str) -> Iterator[_Row]:
    """Yield the rows one by one, since backends and forks print lines of their own among them."""
    position = 0
    while start := _ROW_START.search(stdout, position):
        row, position = json.JSONDecoder().raw_decode(stdout, start.end())
        if "samples_ns" in row:
            yield row


def _speeds(rows: Sequence[_Row], asked: BenchFlags) -> dict[str, Value]:
    """Return each test's speed, under a name that has the settings which tell it from the others."""
    tests = []
    for row in rows:
        for restated in _as_asked(row, asked):
            tests.append(_Test(_test_name(row), _settings(restated), _speed(row, is_last=row is rows[-1])))
    # A fork may set something by test, such as the threads. That does not tell two rows apart.
    varied: set[str] = set()
    for name in {test.name for test in tests}:
        varied |= _varied([test.settings for test in tests if test.name == name])
    speeds = {}
    for test in tests:
        telling = [f"{name}={value}" for name, value in test.settings.items() if name in varied]
        speeds[" ".join([test.name, *telling])] = test.speed
    return speeds


def _shared_settings(rows: Sequence[_Row]) -> dict[str, str]:
    echoed = [_settings(row) for row in rows]
    varied = _varied(echoed)
    return {name: value for name, value in echoed[0].items() if name not in varied}


def _settings(row: _Row) -> dict[str, str]:
    # Booleans became integers at different times, so both are read alike.
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in row.items()
        if not _NOT_A_SETTING.fullmatch(name)
    }


def _varied(settings: Sequence[Mapping[str, str]]) -> set[str]:
    return {name for name in settings[0] if len({each.get(name) for each in settings}) > 1}


def _test_name(row: _Row) -> str:
    if _has_untimed_prompt(row):
        return f"tg{row['n_gen']}@pp{row['n_prompt']}"
    phases = []
    if row["n_prompt"]:
        phases.append(f"pp{row['n_prompt']}")
    if row["n_gen"]:
        phases.append(f"tg{row['n_gen']}")
    name = "+".join(phases)
    return f"{name} @ d{row['n_depth']}" if row.get("n_depth") else name


def _has_untimed_prompt(row: _Row) -> bool:
    """Return whether the row is of ik_llama.cpp's -gp, which echoes the sizes as -pg does."""
    if not (row["n_prompt"] and row["n_gen"] and row.get("samples_ts")):
        return False
    # The row's own rate tells which tokens were timed.
    timed_tokens: float = row["samples_ts"][0] * row["samples_ns"][0] / 1e9
    return bool(timed_tokens < row["n_gen"] + row["n_prompt"] / 2)


def _speed(row: _Row, *, is_last: bool) -> Value:
    samples: Sequence[float] = row["samples_ns"]
    # The first repetition is often cold, even after the warm-up.
    warm = samples[1:] or samples
    tokens = row["n_gen"] if _has_untimed_prompt(row) else row["n_prompt"] + row["n_gen"]
    speed = tokens * 1e9 / median(warm)
    if not 0 < speed < math.inf:
        raise ValueError(f"a speed of {speed}")
    # A depth or an untimed prompt is filled again before each repetition.
    unbroken = warm[-1:] if row.get("n_depth") or _has_untimed_prompt(row) else warm
    timed = Timed(sum(unbroken) / 1e9, tokens * len(unbroken)) if is_last else None
    return Value(speed, "t/s", "higher", timed=timed)


def _as_asked(row: _Row, asked: BenchFlags) -> Iterator[_Row]:
    """Yield a copy of the row for each test that was asked for and that it stands for."""
    for with_batches in _with_asked_batches(row, asked):
        yield from _with_asked_loading(with_batches, asked)


def _with_asked_batches(row: _Row, asked: BenchFlags) -> list[_Row]:
    if "-ub" not in asked or "n_ubatch" in row or "n_batch" not in row:
        return [row]
    physical = [int(size) for size in asked["-ub"]]
    logical = [int(size) for size in asked.get("-b", ())] or [max(physical)]
    return [
        _with_fields_replaced(row, ("n_batch",), {"n_batch": batch, "n_ubatch": ubatch})
        for batch, ubatch in product(logical, physical)
        if min(batch, ubatch) == row["n_batch"]
    ]


def _with_asked_loading(row: _Row, asked: BenchFlags) -> list[_Row]:
    mode = load_mode_of(row)
    if "-lm" in asked and mode and "load_mode" not in row:
        # -mmp and -dio are run in every combination, which may be more than was asked for.
        is_asked = mode in asked["-lm"] or "-mmp" in asked or "-dio" in asked
        return [_with_fields_replaced(row, _LOADING_FIELDS, {"load_mode": mode})] if is_asked else []
    if "-lm" not in asked and "load_mode" in row:
        restated = [
            _with_fields_replaced(row, _LOADING_FIELDS, {"use_mmap": mapped, "use_direct_io": direct})
            for mapped, direct in product(asked.get("-mmp", ["1"]), asked.get("-dio", ["0"]))
            if load_mode(mapped, direct) == mode
        ]
        return restated or [row]
    return [row]


def _with_fields_replaced(row: _Row, old: tuple[str, ...], new: _Row) -> _Row:
    """Put the new fields in the place of the old, since a metric's name lists settings in the row's order."""
    fields: dict[str, Any] = {}
    for name, value in row.items():
        if name in old:
            fields.update(new)
        else:
            fields[name] = value
    return fields


def _wrong_program(row: _Row, commit: str, target: Target, stderr: str) -> str | None:
    """Return the reason to fail if the row is of another commit, backend or GPU than was meant."""
    reported = str(row["build_commit"])
    # A build that cannot reach git, as in some containers, says "unknown".
    if reported != "unknown" and not commit.startswith(reported):
        return f"llama-bench reports commit {reported}, not {commit[:9]}"
    if target.backend == "cpu":
        return None
    backends = _backends(row)
    seen = str(row["gpu_info"])
    if not backends & _BACKEND_NAMES[target.backend]:
        return f"llama-bench ran without the {target.backend} backend"
    lists_gpus = "backends" in row or "cuda" in backends  # at first, only CUDA and HIP listed theirs
    if lists_gpus and not seen and not _has_nameless_gpu(target, stderr):
        return f"llama-bench found no {target.backend} GPU and fell back to the CPU"
    if target.gpus and (lists_gpus or target.backend != "vulkan") and not _lists_the_gpus(row, target):
        return f"llama-bench saw {seen or 'one GPU'}, not {', '.join(gpu.name for gpu in target.gpus)}"
    return emulated_gpu(f'{stderr}\n"gpu_info": "{seen}"', target)


def _backends(row: _Row) -> set[str]:
    if "backends" in row:
        return set(re.split(r",\s*", row["backends"].lower()))
    # Before b4080 each has a boolean. SYCL got its own in b2042, and until then shows only as gpu_blas.
    backends = {name for name in _BACKEND_FIELDS if row.get(name)}
    if not backends and row.get("gpu_blas") and "sycl" not in row:
        return {"sycl"}
    return backends


def _has_nameless_gpu(target: Target, stderr: str) -> bool:
    """Return whether ROCm found a card that it has no name for, as it is newer than its list."""
    if target.backend != "hip":
        return False
    if re.search(r"found [1-9]\d* ROCm devices", stderr):
        return True
    return any(gpu.name == gpu.arch for gpu in target.gpus) and "failed to initialize" not in stderr


def _lists_the_gpus(row: _Row, target: Target) -> bool:
    """Return whether gpu_info can be a list of the target's GPUs."""
    seen = str(row["gpu_info"])
    names = {gpu.name.partition(" (")[0] for gpu in target.gpus}  # NVML calls a Jetson "Orin (nvgpu)"
    if target.backend == "vulkan":  # which others it lists has changed from version to version
        return any(name in seen for name in names)
    # AMD's tools and its runtime may name one card differently, so only CUDA's names must match.
    if target.backend == "cuda" and not all(name in seen for name in names):
        return False
    # Names are joined with a comma, or before b3990 with a slash, which AMD's names also contain.
    any_name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    without_names, recognised = re.subn(any_name, "GPU", seen)
    most = without_names.count(", ") + 1
    fewest = max(most, recognised)
    if "backends" not in row:
        most += len(re.findall(r"(?<! )/", without_names))
    # Remote and virtual devices, and those of a second backend, are listed beside the target's.
    other_backends = _backends(row) - _BACKEND_NAMES[target.backend] - {"blas"}
    if other_backends or "virtual device" in seen:
        fewest = 0
    return fewest <= len(target.gpus) <= most
