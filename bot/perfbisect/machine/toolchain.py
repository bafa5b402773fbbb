"""The build tools of a target, asked through its own shell, since a wrapper may hide them."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

from perfbisect.errors import BadInput
from perfbisect.options import Backend
from perfbisect.system import host
from perfbisect.system.shell import Shell


@dataclass(frozen=True)
class Tool:
    program: str
    fix: str = "Install it and put it on PATH."
    variable: str = ""  # names another program in its place
    on_windows: tuple[str, ...] = ()  # other names, in the order in which CMake tries them

    def command(self, shell: Shell) -> str:
        names = (self.program, *self.on_windows) if host.IS_WINDOWS else ()
        found = (name for name in names if shutil.which(name, path=shell.variable("PATH")))
        return shell.variable(self.variable) or next(found, self.program)

    def ask(self, shell: Shell, *args: str) -> str | None:
        command = self.command(shell)
        # A path may have spaces, and a command such as `ccache gcc` is several words.
        words = [command] if shutil.which(command) else command.split()
        return shell.ask(*words, *args)

    def version(self, shell: Shell) -> str | None:
        """None if the tool is missing or does not run."""
        if re.search(r"(^|[/\\])cl(\.exe)?$", self.command(shell), re.IGNORECASE):
            return self.ask(shell, "/EP", os.devnull)  # Microsoft's has no such option, and always says it
        return self.ask(shell, "--version")


_HOST = (
    "Run this in Visual Studio's Developer PowerShell, or put MinGW or clang on PATH."
    if host.IS_WINDOWS
    else "Install a C and C++ compiler (build-essential, or Xcode's command line tools), or set CC and CXX."
)
OR_RELEASES = " Or add --releases, which bisects the published binaries and needs no compiler."
# A GPU compiler goes by its backend's name.
TOOLS = {
    "cc": Tool("cc", _HOST, "CC", ("gcc", "cl", "clang")),
    "c++": Tool("c++", _HOST, "CXX", ("g++", "cl", "clang++")),
    "cuda": Tool("nvcc", "Install the CUDA toolkit with its bin on PATH, or pass --backend cpu.", "CUDACXX"),
    "hip": Tool("hipconfig", "Install ROCm's HIP SDK and put its bin on PATH, or pass --backend cpu."),
    "sycl": Tool(
        "icx" if host.IS_WINDOWS else "icpx",
        "Install Intel's oneAPI and load its setvars script, or pass --backend cpu.",
    ),
    "glslc": Tool(
        "glslc", "Install the Vulkan SDK, or the packages glslc and libvulkan-dev, or pass --backend cpu."
    ),
    **{name: Tool(name) for name in ("cmake", "ninja", "make", "ccache", "git")},
}


def compilers(backend: Backend) -> list[str]:
    return ["cc", "c++", *[backend] * (backend in TOOLS)]


def required_versions(shell: Shell, names: Iterable[str], otherwise: str = "") -> dict[str, str]:
    versions = {}
    for name in names:
        if (version := TOOLS[name].version(shell)) is None:
            raise BadInput(
                f"{TOOLS[name].command(shell)} is missing or does not run. {TOOLS[name].fix}{otherwise}"
            )
        versions[name] = version
    return versions


def toolkit(backend: Backend) -> str | None:
    """The tool that compiles the backend's GPU code, if it needs one."""
    return "glslc" if backend == "vulkan" else backend if backend in TOOLS else None


def short_version(shell: Shell, name: str | None) -> str:
    """One line for people. Empty if the tool is missing."""
    printed = (name and TOOLS[name].version(shell)) or ""
    if name == "cuda":
        release = re.search(r"release (\d+\.\d+)", printed)
        return f"CUDA {release[1]}" if release else ""
    line = printed.partition("\n")[0]
    return f"HIP {line}" if line and name == "hip" else line
