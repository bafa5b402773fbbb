"""Read llama-bench's JSON from any era, and check that the right thing ran."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from perfbisect.errors import Broken
from perfbisect.machine.targets import Target
from perfbisect.projects.llama_cpp.bench_flags import BenchFlags
from perfbisect.projects.llama_cpp.bench_rows import Row, as_asked
from perfbisect.system.shell import Finished
from perfbisect.workloads.server_log import emulated_gpu
from perfbisect.workloads.workload import Reading, Timed, Value

_ROW_START = re.compile(r'(?:^|[\[,])\s*(?=\{\s*")', re.MULTILINE)
_NOT_A_SETTING = re.compile(
    r"(build|model|avg|stddev|samples)_.*|.*_info|test(_time)?|n_(prompt|gen|depth)|"
    r"backends|cuda|opencl|vulkan|kompute|metal|sycl|rpc|(gpu_)?blas"
)
# What llama-bench has called each one, in lower case.
_BACKENDS = {
    "cuda": {"cuda"},
    "hip": {"rocm", "hip", "cuda"},
    "vulkan": {"vulkan"},
    "metal": {"metal", "mtl"},
    "sycl": {"sycl"},
}
_OLD_BACKENDS = ("cuda", "opencl", "vulkan", "kompute", "metal", "sycl", "rpc")


def read_bench(finished: Finished, commit: str, target: Target, asked: BenchFlags | None = None) -> Reading:
    """Read one launch. Its metrics are named in the terms of the flags that were `asked` for."""
    finished.checked("llama-bench")
    try:
        rows = list(_rows(finished.stdout))
        if not rows:
            raise ValueError("it holds no test")
        for row in rows:
            if problem := _wrong_program(row, commit, target, finished.stderr):
                raise Broken(problem, finished.log)
        tests = [
            (_test_name(row), _settings(each), _speed(row, is_last=row is rows[-1]))
            for row in rows
            for each in as_asked(row, asked or {})
        ]
        # A fork may set something by test, such as the threads. That does not tell two rows apart.
        varied = {
            name
            for test, _, _ in tests
            for name in _varied([settings for other, settings, _ in tests if other == test])
        }
        values = {
            " ".join([test, *(f"{name}={value}" for name, value in own.items() if name in varied)]): speed
            for test, own, speed in tests
        }
        echoed = [_settings(row) for row in rows]
        shared = {name: value for name, value in echoed[0].items() if name not in _varied(echoed)}
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise Broken(f"llama-bench's output could not be read ({error})", finished.log) from error
    return Reading(values, shared)


def _rows(stdout: str) -> Iterator[Row]:
    """Backends and forks print lines of their own before the array, and between its rows."""
    position = 0
    while start := _ROW_START.search(stdout, position):
        row, position = json.JSONDecoder().raw_decode(stdout, start.end())
        if "samples_ns" in row:
            yield row


def _varied(settings: Sequence[Mapping[str, str]]) -> set[str]:
    return {name for name in settings[0] if len({each.get(name) for each in settings}) > 1}


def _test_name(row: Row) -> str:
    if _has_untimed_prompt(row):
        return f"tg{row['n_gen']}@pp{row['n_prompt']}"
    phases = [f"{name}{row[field]}" for name, field in (("pp", "n_prompt"), ("tg", "n_gen")) if row[field]]
    return "+".join(phases) + (f" @ d{row['n_depth']}" if row.get("n_depth") else "")


def _has_untimed_prompt(row: Row) -> bool:
    """ik_llama.cpp's -gp echoes the sizes as -pg does. The row's own rate tells which tokens were timed."""
    if not (row["n_prompt"] and row["n_gen"] and row.get("samples_ts")):
        return False
    counted: float = row["samples_ts"][0] * row["samples_ns"][0] / 1e9
    return bool(counted < row["n_gen"] + row["n_prompt"] / 2)


def _speed(row: Row, *, is_last: bool) -> Value:
    samples: Sequence[float] = row["samples_ns"]
    # The first repetition is often cold, even after the warm-up.
    warm = samples[1:] or samples
    tokens = row["n_gen"] if _has_untimed_prompt(row) else row["n_prompt"] + row["n_gen"]
    speed = tokens * 1e9 / median(warm)
    if not 0 < speed < math.inf:
        raise ValueError(f"a speed of {speed}")
    # A depth or an untimed prompt is filled again before each.
    unbroken = warm[-1:] if row.get("n_depth") or _has_untimed_prompt(row) else warm
    timed = Timed(sum(unbroken) / 1e9, tokens * len(unbroken)) if is_last else None
    return Value(speed, "t/s", "higher", timed=timed)


def _settings(row: Row) -> dict[str, str]:
    # Booleans became integers at different times; read both alike.
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in row.items()
        if not _NOT_A_SETTING.fullmatch(name)
    }


def _wrong_program(row: Row, commit: str, target: Target, stderr: str) -> str | None:
    reported = str(row["build_commit"])
    # A build that cannot reach git, as in some containers, says "unknown".
    if reported != "unknown" and not commit.startswith(reported):
        return f"llama-bench reports commit {reported}, not {commit[:9]}"
    if target.backend == "cpu":
        return None
    backends, seen = _backends(row), str(row["gpu_info"])
    if not backends & _BACKENDS[target.backend]:
        return f"llama-bench ran without the {target.backend} backend"
    listed = "backends" in row or "cuda" in backends  # at first, only CUDA and HIP listed their GPUs
    if listed and not seen and not _has_nameless_gpu(target, stderr):
        return f"llama-bench found no {target.backend} GPU and fell back to the CPU"
    if target.gpus and (listed or target.backend != "vulkan") and not _are_the_gpus(row, target):
        return f"llama-bench saw {seen or 'one GPU'}, not {', '.join(gpu.name for gpu in target.gpus)}"
    return emulated_gpu(f'{stderr}\n"gpu_info": "{seen}"', target)


def _backends(row: Row) -> set[str]:
    if "backends" in row:
        return set(re.split(r",\s*", row["backends"].lower()))
    # Before b4080 each has a boolean. SYCL got its own in b2042, and until then shows only as gpu_blas.
    flagged = {name for name in _OLD_BACKENDS if row.get(name)}
    return flagged or ({"sycl"} if row.get("gpu_blas") and "sycl" not in row else set())


def _has_nameless_gpu(target: Target, stderr: str) -> bool:
    """ROCm has no name for a card that is newer than its list."""
    nameless = any(gpu.name == gpu.arch for gpu in target.gpus) and "failed to initialize" not in stderr
    return target.backend == "hip" and (nameless or bool(re.search(r"found [1-9]\d* ROCm devices", stderr)))


def _are_the_gpus(row: Row, target: Target) -> bool:
    """gpu_info joins names with a comma, or before b3990 with a slash, which AMD's names also contain."""
    seen = str(row["gpu_info"])
    names = {gpu.name.partition(" (")[0] for gpu in target.gpus}  # NVML calls a Jetson "Orin (nvgpu)"
    if target.backend == "vulkan":  # which others it lists has changed from version to version
        return any(name in seen for name in names)
    # AMD's tools and its runtime may name one card differently, so only CUDA's names must match.
    if target.backend == "cuda" and not all(name in seen for name in names):
        return False
    rest, known = re.subn("|".join(map(re.escape, sorted(names, key=len, reverse=True))), "GPU", seen)
    by_commas = rest.count(", ") + 1
    most = by_commas + (0 if "backends" in row else len(re.findall(r"(?<! )/", rest)))
    # Remote and virtual devices, and those of a second backend, are listed beside the target's.
    has_others = _backends(row) - _BACKENDS[target.backend] - {"blas"} or "virtual device" in seen
    return len(target.gpus) <= most and (bool(has_others) or len(target.gpus) >= max(by_commas, known))
