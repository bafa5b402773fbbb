"""Check whether a target can build and run, and what would spoil its timings. No check changes anything."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.machine import nvidia
from perfbisect.machine.faults import is_occupied, settled_activity
from perfbisect.machine.gpus import Activity, Gpu, tally
from perfbisect.machine.targets import Target, check_devices
from perfbisect.machine.toolchain import OR_RELEASES, TOOLS, short_version, toolkit
from perfbisect.projects.names import DEFAULT_KIND, facts_of
from perfbisect.system import host, native
from perfbisect.system.home import home
from perfbisect.system.shell import Shell

Status = Literal["ok", "warning", "error"]  # With an error, the target cannot build or run.

_GB = 1000**3
_LEAST_DISK = _GB  # This holds a clone, a build and the default model.
_AMPLE_DISK = 10 * _GB  # This holds a bisect's GPU builds, and ccache's files.
_OLDEST_ARCH_OF_CUDA_12 = 50
_SAVING_GOVERNORS = {"powersave", "conservative"}
_SAMPLE_SECONDS = 0.3
_BUSY_THREADS = 0.75  # Most of one thread is too much: ggml's threads all wait for the slowest.
# This finds the folder in a unit of systemd or of launchd.
_SERVICE_FOLDER = re.compile(r"WorkingDirectory(?:=|</key>\s*<string>)([^<\n]+)")


@dataclass(frozen=True)
class Diagnosis:
    """The outcome of one check."""

    status: Status
    topic: str
    found: str
    fix: str | None = None  # This says what to do about a warning or an error.


def check_building(config: Config, target: Target, *, compiles: bool = True) -> Iterator[Diagnosis]:
    """Check that a target has the devices, tools and disk space to build and run."""
    yield _check_tool(Shell(), "git")
    if target.table.wrapper and not target.shell.ask(*native.shell_words("echo ok")):
        fix = f"Correct the wrapper of [targets.{target.name}]: it must run the command put after it."
        yield Diagnosis("error", "wrapper", "The wrapper cannot run a command.", fix)
        return
    # What a custom project's build command needs is its own affair.
    is_built_in = config.project.build is None
    yield from _check_devices(target, strict=is_built_in)
    if compiles:
        tools = _build_tools(config, target)
        if is_built_in:
            for name in tools:
                yield _check_tool(target.shell, name, OR_RELEASES)
            if target.backend == "cuda":
                yield from _check_cuda(target)
        for folder in _runner_folders():
            yield _check_runner(folder, target, ["git", *tools, "ccache"])
        yield _check_ccache(target.shell)
    yield _check_disk()


def check_timing(target: Target) -> Iterator[Diagnosis]:
    """Check for whatever would make a target's timings noisy, or unlike those of other machines."""
    activities, _ = settled_activity(target.gpus)
    for index, gpu in enumerate(target.gpus):
        yield from _check_gpu(f"GPU {index} ({gpu.name})", gpu, activities[index])
    yield from _check_cpu()


def _build_tools(config: Config, target: Target) -> list[str]:
    # A project that is not named, or names no tools, is likeliest to need those of the default one.
    project_tools = facts_of(config.project.kind).build_tools or facts_of(DEFAULT_KIND).build_tools
    tools = ["cc", "c++", *project_tools]
    gpu_compiler = toolkit(target.backend)
    if gpu_compiler:
        tools.append(gpu_compiler)
    return tools


def _check_tool(shell: Shell, name: str, otherwise: str = "") -> Diagnosis:
    tool = TOOLS[name]
    version = short_version(shell, name)
    if version:
        return Diagnosis("ok", tool.program, version)
    found = f"{tool.program} is missing, or does not run."
    return Diagnosis("error", tool.program, found, tool.fix + otherwise)


def _check_ccache(shell: Shell) -> Diagnosis:
    version = short_version(shell, "ccache")
    if version:
        return Diagnosis("ok", "ccache", version)
    found = "ccache is missing, so builds share no compiled files and can take several times as long."
    return Diagnosis("warning", "ccache", found, "Install ccache.")


def _check_devices(target: Target, *, strict: bool) -> Iterator[Diagnosis]:
    try:
        check_devices(target, strict=strict)
    except BadInput as error:
        yield Diagnosis("error", "devices", error.problem, error.fix)
        return
    if target.gpus:
        yield Diagnosis("ok", "devices", tally(gpu.name for gpu in target.gpus))
    elif target.backend == "vulkan":
        fix = (
            "Install the GPU's Vulkan driver, and vulkaninfo (vulkan-tools) if it is missing. "
            "A software driver such as llvmpipe is no GPU."
        )
        yield Diagnosis(
            "warning", "devices", "vulkaninfo lists no GPU, so none is recorded or monitored.", fix
        )


def _check_cuda(target: Target) -> Iterator[Diagnosis]:
    """Check that the CUDA toolkit suits the host compiler, the GPUs and the driver."""
    shell = target.shell
    version = short_version(shell, "cuda")
    if not version:
        return
    # CUDA's headers refuse a host compiler that is newer than they know.
    if not TOOLS["cuda"].ask(shell, "-x", "cu", "-E", os.devnull):
        fix = "`nvcc -x cu -E /dev/null` says why. Most often it needs an older GCC, named in NVCC_CCBIN."
        yield Diagnosis("error", "host compiler", f"{version} cannot compile an empty file.", fix)

    listed = TOOLS["cuda"].ask(shell, "--list-gpu-arch") or ""
    supported = [int(arch) for arch in re.findall(r"compute_(\d+)", listed)]
    if supported and target.arch:
        for arch in re.findall(r"\d+", target.arch):
            yield _check_architecture(int(arch), supported, version)

    driver = nvidia.driver_cuda_version()
    toolkit_major = int(re.findall(r"\d+", version)[0])
    if driver and driver[0] < toolkit_major:
        found = f"The driver runs CUDA {driver[0]}.{driver[1]} at most, and the toolkit is {version}."
        # A container may bring NVIDIA's forward-compatibility libraries, which we cannot see from here.
        status: Status = "warning" if target.table.wrapper else "error"
        yield Diagnosis(status, "driver", found, f"Update the driver, or use a CUDA {driver[0]} toolkit.")


def _check_architecture(arch: int, supported: Sequence[int], version: str) -> Diagnosis:
    if arch in supported:
        return Diagnosis("ok", "architecture", f"{version} compiles for {arch}")
    if arch > min(supported):
        needed = "a newer CUDA"
    elif arch >= _OLDEST_ARCH_OF_CUDA_12:
        needed = "CUDA 12"
    else:
        needed = "an older CUDA"
    found = f"{version} cannot compile for architecture {arch}."
    return Diagnosis("error", "architecture", found, f"Use {needed}, with its nvcc first on PATH.")


def _check_disk() -> Diagnosis:
    folder = next(path for path in (home(), *home().parents) if os.access(path, os.F_OK))
    elsewhere = "set PERFBISECT_HOME to another folder."
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return Diagnosis("error", "disk", "The home is not writable.", f"Make it so, or {elsewhere}")
    free = shutil.disk_usage(folder).free
    found = f"{free / _GB:.1f} GB free for builds and models"
    if free >= _AMPLE_DISK:
        return Diagnosis("ok", "disk", found)
    fix = f"Free some space (try `perfbisect clean`), or {elsewhere}"
    return Diagnosis("error" if free < _LEAST_DISK else "warning", "disk", f"Only {found}.", fix)


def _runner_folders() -> list[Path]:
    """Return the folders of the GitHub runners that are services, or may be about to become one."""
    services = [
        *(host.ROOT / "etc/systemd/system").glob("actions.runner.*.service"),
        *(Path.home() / "Library/LaunchAgents").glob("actions.runner.*.plist"),
    ]
    installed = []
    for service in services:
        installed += [Path(folder) for folder in _SERVICE_FOLDER.findall(host.read(service))]
    candidates = dict.fromkeys([*sorted(installed), Path.cwd(), Path.home() / "actions-runner"])
    return [folder for folder in candidates if host.read(folder / ".path")]


def _check_runner(folder: Path, target: Target, tools: Sequence[str]) -> Diagnosis:
    """Check that a job on the runner in this folder would find the tools that we find."""
    job_shell = replace(target, env={**_job_variables(folder), **target.env}).shell
    differences = []
    for name in tools:
        here = short_version(target.shell, name)
        there = short_version(job_shell, name)
        if not here or there == here:
            continue
        if there:
            differences.append(f"has another {TOOLS[name].program} ({there})")
        else:
            differences.append(f"lacks {TOOLS[name].program}")
    subject = f"A job of the runner service in {folder.name}"
    if not differences:
        return Diagnosis("ok", "runner", f"{subject} has the same tools")
    fix = (
        "In that folder, run `echo $PATH > .path`, add any CC, CXX or CUDACXX to .env, "
        "and restart the service."
    )
    return Diagnosis("warning", "runner", f"{subject} {' and '.join(differences)}.", fix)


def _job_variables(folder: Path) -> dict[str, str]:
    """Return the variables that a runner's service gives its jobs, in place of ours.

    It takes PATH from `.path`, which was written when it was configured, and the others from `.env`.
    """
    variables = {tool.variable: "" for tool in TOOLS.values() if tool.variable}
    variables["PATH"] = host.read(folder / ".path")
    variables.update(re.findall(r"^(\w+)=(.*)$", host.read(folder / ".env"), re.MULTILINE))
    return variables


def _check_gpu(label: str, gpu: Gpu, activity: Activity) -> Iterator[Diagnosis]:
    if is_occupied(gpu, activity):
        held = f", holding {activity.memory_used >> 20} MiB" if activity.memory_used else ""
        fix = "Stop it for the run, or choose a free GPU with --devices."
        yield Diagnosis("warning", "gpu use", f"Another process is on {label}{held}.", fix)
    elif activity.memory_used is not None:
        yield Diagnosis("ok", "gpu use", f"{label} is free")

    if activity.slowdown:
        fix = "Check its cooling and its power cables."
        yield Diagnosis("warning", "throttling", f"{label} is being slowed by {activity.slowdown}.", fix)

    if isinstance(gpu, nvidia.NvidiaGpu):
        limit = gpu.power_limit()
        default = gpu.default_power_limit()
        if limit and default and limit < default:
            found = f"{label} is limited to {limit:.0f} W, below its default of {default:.0f} W."
            fix = f"To compare with other machines, restore it: sudo nvidia-smi -pl {default:.0f}"
            yield Diagnosis("warning", "power limit", found, fix)


def _check_cpu() -> Iterator[Diagnosis]:
    governors = host.governors()
    saving = [governor for governor in governors if governor in _SAVING_GOVERNORS]
    if saving:
        fix = "For the run: sudo cpupower frequency-set -g performance"
        yield Diagnosis("warning", "governor", f"The CPU governor is {saving[0]}, so clocks vary.", fix)
    elif governors:
        yield Diagnosis("ok", "governor", ", ".join(governors))

    quota = host.cpu_quota()
    threads = host.cpu_threads()
    if quota and quota < threads:
        found = f"The container sees {threads} CPU threads but is paused once it has used {quota:g}."
        usable = max(1, int(quota))
        fix = f"Give it whole CPUs (--cpuset-cpus), or the workload fewer threads (-- -t {usable})."
        yield Diagnosis("warning", "cpu quota", found, fix)

    busy = host.busy_threads(_SAMPLE_SECONDS)
    if busy >= _BUSY_THREADS:
        fix = "Stop them for the run: noise makes it longer."
        yield Diagnosis("warning", "cpu use", f"Other programs keep {busy:.1f} CPU threads busy.", fix)
    else:
        yield Diagnosis("ok", "cpu use", "The CPU is idle")

    if host.on_battery():
        yield Diagnosis("warning", "battery", "On battery, the machine lowers its clocks.", "Plug it in.")
