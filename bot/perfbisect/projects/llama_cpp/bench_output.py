"""Read llama-bench's JSON from any era, and check that the right thing ran."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from perfbisect.errors import Broken
from perfbisect.machine.targets import Target
from perfbisect.system.shell import Finished
from perfbisect.workloads.workload import Reading, Value

Row = Mapping[str, Any]

_NOT_A_SETTING = re.compile(
    r"(build|model|avg|stddev|samples)_.*|.*_info|test_time|n_(prompt|gen|depth)|"
    r"backends|cuda|opencl|vulkan|kompute|metal|sycl|rpc|(gpu_)?blas"
)
# What `backends` calls each one, and the boolean that stood for it before b4080.
_BACKENDS = {
    "cuda": ({"CUDA"}, "cuda"),
    "hip": ({"ROCm", "HIP", "CUDA"}, "cuda"),
    "vulkan": ({"Vulkan"}, "vulkan"),
    "metal": ({"Metal", "MTL"}, "metal"),
    "sycl": ({"SYCL"}, "sycl"),
}


def read_bench(finished: Finished, commit: str, target: Target) -> Reading:
    finished.checked("llama-bench")
    try:
        # Some backends greet on stdout before the array opens.
        start = re.search(r"^\[\s*\{", finished.stdout, re.MULTILINE)
        rows, _ = json.JSONDecoder().raw_decode(finished.stdout, start.start() if start else 0)
        for row in rows:
            if problem := _wrong_program(row, commit, target):
                raise Broken(problem, finished.log)
        settings = [_settings(row) for row in rows]
        varied = [name for name in settings[0] if len({each[name] for each in settings}) > 1]
        values = {
            " ".join([_test_name(row), *(f"{name}={own[name]}" for name in varied)]): _speed(row)
            for row, own in zip(rows, settings, strict=True)
        }
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise Broken(f"llama-bench's output could not be read ({error})", finished.log) from error
    shared = {name: value for name, value in settings[0].items() if name not in varied}
    return Reading(values, shared)


def _test_name(row: Row) -> str:
    phases = [f"{name}{row[field]}" for name, field in (("pp", "n_prompt"), ("tg", "n_gen")) if row[field]]
    return "+".join(phases) + (f" @ d{row['n_depth']}" if row.get("n_depth") else "")


def _speed(row: Row) -> Value:
    samples: Sequence[float] = row["samples_ns"]
    # The first repetition is often cold, even after the warm-up.
    speed = (row["n_prompt"] + row["n_gen"]) * 1e9 / median(samples[1:] or samples)
    if not 0 < speed < math.inf:
        raise ValueError(f"a speed of {speed}")
    return Value(speed, "t/s", "higher")


def _settings(row: Row) -> dict[str, str]:
    # Booleans became integers at different times; read both alike.
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in row.items()
        if not _NOT_A_SETTING.fullmatch(name)
    }


def _wrong_program(row: Row, commit: str, target: Target) -> str | None:
    reported = str(row["build_commit"])
    # A build that cannot reach git, as in some containers, says "unknown".
    if reported != "unknown" and not commit.startswith(reported):
        return f"llama-bench reports commit {reported}, not {commit[:9]}"
    if target.backend == "cpu":
        return None
    names, old_field = _BACKENDS[target.backend]
    if not (names & set(re.split(r",\s*", row["backends"])) if "backends" in row else row.get(old_field)):
        return f"llama-bench ran without the {target.backend} backend"
    seen = str(row["gpu_info"])
    if not seen and ("backends" in row or old_field == "cuda"):
        return f"llama-bench found no {target.backend} GPU and fell back to the CPU"
    if seen and target.gpus and target.backend in ("cuda", "hip"):
        listed = re.split(r", |/", seen)
        # AMD's tools and its runtime name one card differently, so only CUDA's names are compared.
        named = target.backend == "hip" or all(gpu.name in seen for gpu in target.gpus)
        if len(listed) != len(target.gpus) or not named:
            return f"llama-bench saw {seen}, not {', '.join(gpu.name for gpu in target.gpus)}"
    return None
