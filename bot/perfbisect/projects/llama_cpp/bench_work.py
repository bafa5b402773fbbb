"""How much work a launch of llama-bench does, and how it can do less."""

import math
import re
from collections.abc import Collection, Mapping

from perfbisect.projects.llama_cpp.bench_flags import BenchFlags

_SIZE_FLAGS = {"pp": "-p", "tg": "-n"}
_TEST = re.compile(r"(pp|tg)(\d+)( |$)")
_LEAST_REPETITIONS = 2  # the first does not count
_WORTH_SAVING = 0.25  # of a launch: the tests that are left out have to be measured afterwards


def tokens(flags: BenchFlags) -> dict[str, int]:
    sizes, depths = (
        {phase: _numbers(flags, flag) for phase, flag in _SIZE_FLAGS.items()},
        _numbers(flags, "-d"),
    )
    settings = math.prod(len(flags[flag]) or 1 for flag in flags.keys() - {"-p", "-n", "-pg", "-gp", "-d"})
    repetitions, tests = _repetitions(flags), sum(bool(size) for each in sizes.values() for size in each)
    runs = settings * (len(depths) or 1)
    # Only a prompt is warmed up in full.
    prompts = sum(sizes["pp"]) * (repetitions + 1) * runs + sum(depths) * tests * settings
    return {"pp": prompts, "tg": sum(sizes["tg"]) * repetitions * runs}


def tests(flags: BenchFlags) -> list[str]:
    """Their names, without depth and settings. Empty if a range hides some."""
    if not all(value.isdecimal() for flag in _SIZE_FLAGS.values() for value in flags[flag]):
        return []
    names = [
        f"{phase}{size}" for phase, flag in _SIZE_FLAGS.items() for size in _numbers(flags, flag) if size
    ]
    for pair in flags.get("-pg", ()):
        names += [
            "+".join(
                f"{x}{size}" for x, size in zip(_SIZE_FLAGS, pair.split(","), strict=False) if size != "0"
            )
        ]
    for pair in flags.get("-gp", ()):
        prompt, _, generated = pair.partition(",")
        names.append(f"tg{generated}@pp{prompt}")
    return [name for name in names if name]


def shorter(
    flags: BenchFlags, usual: Mapping[str, float], seconds: float, needed: Collection[str], *, roughly: bool
) -> tuple[str, ...]:
    tests = {metric: test for metric in usual if (test := _TEST.match(metric))}
    if not tests.keys() >= set(needed):
        return ()
    once = dict.fromkeys(_SIZE_FLAGS, 0.0)
    for metric, test in tests.items():
        once[test[1]] += int(test[2]) / usual[metric]
    kept, repetitions = {tests[metric][1] for metric in needed}, _repetitions(flags)
    fewer = min(repetitions, _LEAST_REPETITIONS) if roughly else repetitions
    saved = sum(time * (repetitions - fewer * (phase in kept)) for phase, time in once.items())
    args = [word for phase, flag in _SIZE_FLAGS.items() if phase not in kept for word in (flag, "0")]
    return (*args, "-r", str(fewer)) if saved >= _WORTH_SAVING * seconds else ()


def _repetitions(flags: BenchFlags) -> int:
    return max(_numbers(flags, "-r"), default=1)


def _numbers(flags: BenchFlags, flag: str) -> list[int]:
    return [int(value) for value in flags.get(flag, ()) if value.isdecimal()]
