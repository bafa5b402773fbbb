"""Find a target's build tools and their versions, through its own shell, since a wrapper may hide them."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

from perfbisect.errors import BadInput
from perfbisect.options import Backend
from perfbisect.system import host
from perfbisect.system.shell import Shell

# Without this, any edit shifts the functions after it within their cache lines, which can cost 5%.
STEADY_LAYOUT = "-falign-functions=64"


@dataclass(frozen=True)
class Tool:
    """A program that a build needs."""

    program: str
    fix: str = "Install it and put it on PATH."
    variable: str = ""  # This environment variable names another program in its place.
    on_windows: tuple[str, ...] = ()  # These are other names, in the order in which CMake tries them.

    def command(self, shell: Shell) -> str:
        """Return the command that stands for this tool in a shell."""
        chosen = shell.variable(self.variable)
        if chosen:
            return chosen
        if host.IS_WINDOWS:
            for name in (self.program, *self.on_windows):
                if shutil.which(name, path=shell.variable("PATH")):
                    return name
        return self.program

    def ask(self, shell: Shell, *args: str) -> str | None:
        """Return what the tool prints with these arguments, or None if it is missing or fails."""
        command = self.command(shell)
        # A path may have spaces, and a command such as `ccache gcc` is several words.
        words = [command] if shutil.which(command) else command.split()
        return shell.ask(*words, *args)

    def version(self, shell: Shell) -> str | None:
        """Return all that the tool prints about its version, or None if it is missing or does not run."""
        if re.search(r"(^|[/\\])cl(\.exe)?$", self.command(shell), re.IGNORECASE):
            # Microsoft's compiler has no option for this, and prints its version whatever it is asked.
            return self.ask(shell, "/EP", os.devnull)
        return self.ask(shell, "--version")


_COMPILER_FIX = (
    "Run this in Visual Studio's Developer PowerShell, or put MinGW or clang on PATH."
    if host.IS_WINDOWS
    else "Install a C and C++ compiler (build-essential, or Xcode's command line tools), or set CC and CXX."
)
OR_RELEASES = " Or add --releases, which bisects the published binaries and needs no compiler."
# A GPU compiler goes by its backend's name.
TOOLS = {
    "cc": Tool("cc", _COMPILER_FIX, "CC", ("gcc", "cl", "clang")),
    "c++": Tool("c++", _COMPILER_FIX, "CXX", ("g++", "cl", "clang++")),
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
    """Return the names in `TOOLS` of the compilers that a backend needs, apart from Vulkan's glslc."""
    if backend in TOOLS:
        return ["cc", "c++", backend]
    return ["cc", "c++"]


def toolkit(backend: Backend) -> str | None:
    """Return the name in `TOOLS` of what compiles the backend's GPU code, or None if it needs nothing."""
    if backend == "vulkan":
        return "glslc"
    return backend if backend in TOOLS else None


def required_versions(shell: Shell, names: Iterable[str], otherwise: str = "") -> dict[str, str]:
    """Return the version of each tool. Raise `BadInput` for a missing one, with `otherwise` after the fix."""
    versions = {}
    for name in names:
        tool = TOOLS[name]
        version = tool.version(shell)
        if version is None:
            raise BadInput(f"{tool.command(shell)} is missing or does not run.", fix=tool.fix + otherwise)
        versions[name] = version
    return versions


def short_version(shell: Shell, name: str) -> str:
    """Return a tool's version as one line for people, or "" if the tool is missing."""
    printed = TOOLS[name].version(shell)
    if not printed:
        return ""
    if name == "cuda":
        number = re.search(r"release (\d+\.\d+)", printed)
        return f"CUDA {number[1]}" if number else ""
    first_line = printed.partition("\n")[0]
    if name == "hip":
        return f"HIP {first_line}"
    return first_line
