"""Can this target build and run?"""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.lab.ask import ask
from perfbisect.lab.checks.check import Check, Status
from perfbisect.lab.gpus import nvidia
from perfbisect.lab.gpus.device import tally
from perfbisect.lab.home import home
from perfbisect.lab.shell import Shell
from perfbisect.lab.targets import Target, check_devices
from perfbisect.lab.toolkits import ask_compiler, ask_nvcc, first_line, toolkit_version

_GB = 1000**3
_LEAST_DISK = _GB  # a clone, a build and the generated model
_AMPLE_DISK = 10 * _GB  # a bisect's worth of GPU builds, and ccache
_COMPILERS = "Install GCC or Clang (build-essential on Debian, xcode-select --install on macOS)."
_TOOLKITS = {
    "cuda": ("nvcc", "Install the CUDA toolkit and put its bin folder on PATH, or set CUDACXX."),
    "hip": ("hipconfig", "Install ROCm's HIP SDK and put its bin folder on PATH."),
    "vulkan": ("glslc", "Install the Vulkan SDK, or the packages glslc and libvulkan-dev."),
    "sycl": ("icpx", "Install Intel's oneAPI Base Toolkit and source its setvars.sh."),
}


def check_building(config: Config, target: Target, shell: Shell) -> Iterator[Check]:
    # What a custom project's build command needs is its own affair.
    ours = config.project.build is None
    yield _present("git", ask(Shell(), "git", "--version"), "Install git.")
    if target.table.wrapper and not ask(shell, "sh", "-c", "echo ok"):
        fix = f"Correct the wrapper of [targets.{target.name}]: it must run the command put after it."
        yield Check("error", "wrapper", "The wrapper cannot run a command.", fix)
        return
    yield from _devices(target, strict=ours)
    if ours:
        yield from _tools(config, shell)
        yield from _toolkit(target, shell)
    ccache = first_line(ask(shell, "ccache", "--version"))
    missing = "ccache is missing, so builds share no compiled files and can take several times as long."
    yield Check("ok", "ccache", ccache) if ccache else Check("warning", "ccache", missing, "Install ccache.")
    yield _disk()


def _present(program: str, version: str, fix: str) -> Check:
    if version.strip():
        return Check("ok", program, first_line(version))
    return Check("error", program, f"{program} is missing, or does not run.", fix)


def _devices(target: Target, *, strict: bool) -> Iterator[Check]:
    try:
        check_devices(target, strict=strict)
    except BadInput as error:
        found, _, fix = str(error).rpartition(". ")
        yield Check("error", "devices", f"{found}.", fix)
    else:
        if target.gpus:
            yield Check("ok", "devices", tally(gpu.name for gpu in target.gpus))


def _tools(config: Config, shell: Shell) -> Iterator[Check]:
    yield _present("cc", ask_compiler(shell, "CC", "cc", "--version"), _COMPILERS)
    yield _present("c++", ask_compiler(shell, "CXX", "c++", "--version"), _COMPILERS)
    if config.project.kind == "koboldcpp":
        yield _present("make", ask(shell, "make", "--version"), "Install GNU make.")
        return
    for program in ("cmake", "ninja"):
        # They come as wheels, whose folder pipx and uv keep off the PATH.
        wheel = str(Path(sysconfig.get_path("scripts")) / program)
        version = ask(shell, wheel, "--version") or ask(shell, program, "--version")
        yield _present(program, version, f"Install {program} where this target builds.")


def _toolkit(target: Target, shell: Shell) -> Iterator[Check]:
    if target.backend not in _TOOLKITS:
        return
    program, fix = _TOOLKITS[target.backend]
    version = toolkit_version(target.backend, shell)
    yield _present(program, version, fix)
    if version and target.backend == "cuda":
        yield from _cuda(target, shell, version)


def _cuda(target: Target, shell: Shell, toolkit: str) -> Iterator[Check]:
    # CUDA's headers refuse a host compiler that is newer than they know.
    if not ask_nvcc(shell, "-x", "cu", "-E", os.devnull):
        fix = "`nvcc -x cu -E /dev/null` says why. Most often it needs an older GCC, named in NVCC_CCBIN."
        yield Check("error", "host compiler", f"{toolkit} cannot compile an empty file.", fix)
    known = [int(arch) for arch in re.findall(r"compute_(\d+)", ask_nvcc(shell, "--list-gpu-arch"))]
    for arch in map(int, re.findall(r"\d+", target.arch or "") if known else ()):
        if arch in known:
            yield Check("ok", "architecture", f"{toolkit} compiles for {arch}")
        else:
            older = "Use CUDA 12" if 50 <= arch < min(known) else "Use an older CUDA"
            fix = f"{older if arch < min(known) else 'Use a newer CUDA'}, with its nvcc first on PATH."
            yield Check("error", "architecture", f"{toolkit} cannot compile for architecture {arch}.", fix)
    driver = nvidia.driver_cuda_version()
    major = int(re.findall(r"\d+", toolkit)[0])
    if driver and driver[0] < major:
        found = f"The driver runs CUDA {driver[0]}.{driver[1]} at most, and the toolkit is {toolkit}."
        # A container may bring NVIDIA's forward-compatibility libraries, which we cannot see from here.
        status: Status = "warning" if target.table.wrapper else "error"
        yield Check(status, "driver", found, f"Update the driver, or use a CUDA {driver[0]} toolkit.")


def _disk() -> Check:
    folder = next(path for path in (home(), *home().parents) if os.access(path, os.F_OK))
    elsewhere = "set PERFBISECT_HOME to another folder."
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return Check("error", "disk", "perfbisect's folder is not writable.", f"Make it so, or {elsewhere}")
    free = shutil.disk_usage(folder).free
    found = f"{free / _GB:.1f} GB free for builds and models"
    if free >= _AMPLE_DISK:
        return Check("ok", "disk", found)
    fix = f"Free some space (try `perfbisect clean`), or {elsewhere}"
    return Check("error" if free < _LEAST_DISK else "warning", "disk", f"Only {found}.", fix)
