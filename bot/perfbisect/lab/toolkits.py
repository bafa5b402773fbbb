"""The compilers that a target's builds would use."""

import os
import re

from perfbisect.config.tables import Backend
from perfbisect.lab.ask import ask
from perfbisect.lab.shell import Shell


def ask_compiler(shell: Shell, variable: str, default: str, *args: str) -> str:
    chosen = shell.env.get(variable, os.environ.get(variable, "")).split()
    return ask(shell, *(chosen or [default]), *args)


def ask_nvcc(shell: Shell, *args: str) -> str:
    return ask_compiler(shell, "CUDACXX", "nvcc", *args)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def toolkit_version(backend: Backend, shell: Shell) -> str:
    """Of the compiler for the backend's GPU code. Empty if it is missing, or none is needed."""
    match backend:
        case "cuda":
            release = re.search(r"release (\d+\.\d+)", ask_nvcc(shell, "--version"))
            return f"CUDA {release[1]}" if release else ""
        case "hip":
            version = first_line(ask(shell, "hipconfig", "--version"))
            return version and f"HIP {version}"
        case "vulkan":
            return first_line(ask(shell, "glslc", "--version"))
        case "sycl":
            return first_line(ask(shell, "icpx", "--version"))
        case _:
            return ""
