"""What would spoil this target's timings?"""

from collections.abc import Iterator

import psutil

from perfbisect.lab import host
from perfbisect.lab.checks.check import Check
from perfbisect.lab.disturbance import is_occupied, settled
from perfbisect.lab.gpus import nvidia
from perfbisect.lab.targets import Target

_SAVING_GOVERNORS = {"powersave", "conservative"}
_SAMPLE_SECONDS = 0.3
_BUSY_THREADS = 0.75  # most of one thread: ggml's threads all wait for the slowest


def check_timing(target: Target) -> Iterator[Check]:
    yield from _gpus(target)
    yield from _cpu()


def _gpus(target: Target) -> Iterator[Check]:
    activities, _ = settled(target.gpus)
    for index, (gpu, now) in enumerate(zip(target.gpus, activities, strict=True)):
        card = f"GPU {index} ({gpu.name})"
        if is_occupied(now):
            held = f", holding {now.memory_used >> 20} MiB" if now.memory_used else ""
            fix = "Stop it for the run, or choose a free GPU with --devices."
            yield Check("warning", "gpu use", f"Another process is on {card}{held}.", fix)
        elif now.memory_used is not None:
            yield Check("ok", "gpu use", f"{card} is free")
        if now.slowdown:
            fix = "Check its cooling and its power cables."
            yield Check("warning", "throttling", f"{card} is being slowed by {now.slowdown}.", fix)
        limits = nvidia.power_limits(gpu) if gpu.vendor == "nvidia" else None
        if limits and limits[0] < limits[1]:
            found = f"{card} is limited to {limits[0]:.0f} W, below its default of {limits[1]:.0f} W."
            fix = f"To compare with other machines, restore it: sudo nvidia-smi -pl {limits[1]:.0f}"
            yield Check("warning", "power limit", found, fix)


def _cpu() -> Iterator[Check]:
    governors = host.governors()
    if saving := sorted(_SAVING_GOVERNORS.intersection(governors)):
        fix = "For the run: sudo cpupower frequency-set -g performance"
        yield Check("warning", "governor", f"The CPU governor is {saving[0]}, so clocks vary.", fix)
    elif governors:
        yield Check("ok", "governor", ", ".join(governors))
    quota, threads = host.cpu_quota(), host.cpu_threads()
    if quota and quota < threads:
        found = f"The container sees {threads} CPU threads but is paused once it has used {quota:g}."
        fix = (
            f"Give it whole CPUs (--cpuset-cpus), or the workload fewer threads (-- -t {max(1, int(quota))})."
        )
        yield Check("warning", "cpu quota", found, fix)
    busy = sum(psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)) / 100
    if busy >= _BUSY_THREADS:
        fix = "Stop them for the run: noise makes it longer."
        yield Check("warning", "cpu use", f"Other programs keep {busy:.1f} CPU threads busy.", fix)
    else:
        yield Check("ok", "cpu use", "The CPU is idle")
    battery = psutil.sensors_battery()
    if battery and battery.power_plugged is False:
        yield Check(
            "warning", "battery", "The machine is on battery, which lowers its clocks.", "Plug it in."
        )
