"""Can this target build and run?"""

import os
import re
import shutil
from collections.abc import Iterator

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.machine.doctor.diagnosis import Diagnosis, Status
from perfbisect.machine.doctor.runners import check_runners
from perfbisect.machine.gpus import nvidia
from perfbisect.machine.gpus.device import tally
from perfbisect.machine.targets import Target, check_devices
from perfbisect.machine.toolchain import OR_RELEASES, TOOLS, short_version, toolkit
from perfbisect.system import native
from perfbisect.system.home import home
from perfbisect.system.shell import Shell

_GB = 1000**3
_LEAST_DISK = _GB  # a clone, a build and the generated model
_AMPLE_DISK = 10 * _GB  # a bisect's worth of GPU builds, and ccache


def check_building(config: Config, target: Target, *, compiles: bool = True) -> Iterator[Diagnosis]:
    shell = target.shell
    # What a custom project's build command needs is its own affair.
    ours = config.project.build is None
    yield _present(Shell(), "git")
    if target.table.wrapper and not shell.ask(*native.shell_words("echo ok")):
        fix = f"Correct the wrapper of [targets.{target.name}]: it must run the command put after it."
        yield Diagnosis("error", "wrapper", "The wrapper cannot run a command.", fix)
        return
    yield from _devices(target, strict=ours)
    if not compiles:
        yield _disk()
        return
    drivers = ["make"] if config.project.kind == "koboldcpp" else ["cmake", "ninja"]
    names = list(filter(None, ["cc", "c++", *drivers, toolkit(target.backend)]))
    if ours:
        yield from (_present(shell, name, OR_RELEASES) for name in names)
        if target.backend == "cuda" and (version := short_version(shell, "cuda")):
            yield from _cuda(target, shell, version)
    yield from check_runners(target, ["git", *names, "ccache"])
    if ccache := short_version(shell, "ccache"):
        yield Diagnosis("ok", "ccache", ccache)
    else:
        missing = "ccache is missing, so builds share no compiled files and can take several times as long."
        yield Diagnosis("warning", "ccache", missing, "Install ccache.")
    yield _disk()


def _present(shell: Shell, name: str, otherwise: str = "") -> Diagnosis:
    tool = TOOLS[name]
    if version := short_version(shell, name):
        return Diagnosis("ok", tool.program, version)
    return Diagnosis(
        "error", tool.program, f"{tool.program} is missing, or does not run.", tool.fix + otherwise
    )


def _devices(target: Target, *, strict: bool) -> Iterator[Diagnosis]:
    try:
        check_devices(target, strict=strict)
    except BadInput as error:
        found, _, fix = str(error).rpartition(". ")
        yield Diagnosis("error", "devices", f"{found}.", fix)
    else:
        if target.gpus:
            yield Diagnosis("ok", "devices", tally(gpu.name for gpu in target.gpus))
        elif target.backend == "vulkan":
            fix = "Install the GPU's Vulkan driver, and vulkaninfo (vulkan-tools) if it is missing."
            fix += " A software driver such as llvmpipe is no GPU."
            yield Diagnosis(
                "warning", "devices", "vulkaninfo lists no GPU, so none is recorded or watched.", fix
            )


def _cuda(target: Target, shell: Shell, version: str) -> Iterator[Diagnosis]:
    # CUDA's headers refuse a host compiler that is newer than they know.
    if not TOOLS["cuda"].ask(shell, "-x", "cu", "-E", os.devnull):
        fix = "`nvcc -x cu -E /dev/null` says why. Most often it needs an older GCC, named in NVCC_CCBIN."
        yield Diagnosis("error", "host compiler", f"{version} cannot compile an empty file.", fix)
    listed = TOOLS["cuda"].ask(shell, "--list-gpu-arch") or ""
    known = [int(arch) for arch in re.findall(r"compute_(\d+)", listed)]
    for arch in map(int, re.findall(r"\d+", target.arch or "") if known else ()):
        if arch in known:
            yield Diagnosis("ok", "architecture", f"{version} compiles for {arch}")
        else:
            older = "Use CUDA 12" if 50 <= arch < min(known) else "Use an older CUDA"
            fix = f"{older if arch < min(known) else 'Use a newer CUDA'}, with its nvcc first on PATH."
            found = f"{version} cannot compile for architecture {arch}."
            yield Diagnosis("error", "architecture", found, fix)
    driver = nvidia.driver_cuda_version()
    major = int(re.findall(r"\d+", version)[0])
    if driver and driver[0] < major:
        found = f"The driver runs CUDA {driver[0]}.{driver[1]} at most, and the toolkit is {version}."
        # A container may bring NVIDIA's forward-compatibility libraries, which we cannot see from here.
        status: Status = "warning" if target.table.wrapper else "error"
        yield Diagnosis(status, "driver", found, f"Update the driver, or use a CUDA {driver[0]} toolkit.")


def _disk() -> Diagnosis:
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
