"""The build tools of a target, asked through its own shell, since a wrapper may hide them."""

import os
from pathlib import Path

from perfbisect.config.tables import Backend
from perfbisect.errors import BadInput, Broken, MachineFailure
from perfbisect.lab.shell import Shell

_HOST = "Install a C and C++ compiler (build-essential, or Xcode's command line tools), or set CC and CXX."


def variable(shell: Shell, name: str) -> str | None:
    return shell.env.get(name, os.environ.get(name))


def version_of(shell: Shell, program: str, *, fix: str) -> str:
    try:
        finished = shell.run([*program.split(), "--version"], Path.cwd(), timeout=120).checked(program)
    except (Broken, MachineFailure) as error:
        raise BadInput(f"{program} is missing or does not run. {fix}") from error
    return (finished.stdout or finished.stderr).strip()


def compilers(shell: Shell, backend: Backend) -> dict[str, str]:
    found = {
        "cc": version_of(shell, variable(shell, "CC") or "cc", fix=_HOST),
        "c++": version_of(shell, variable(shell, "CXX") or "c++", fix=_HOST),
    }
    device_compiler = {
        "cuda": (variable(shell, "CUDACXX") or "nvcc", "Install the CUDA toolkit and put its bin on PATH"),
        "hip": ("hipconfig", "Install ROCm and put its bin on PATH"),
        "sycl": ("icpx", "Install oneAPI and source its setvars.sh"),
    }.get(backend)
    if device_compiler:
        program, fix = device_compiler
        found[backend] = version_of(shell, program, fix=f"{fix}, or pass --backend cpu.")
    return found
