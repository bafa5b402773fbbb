"""One library and its script, from a clean tree: the Makefile's dependencies cannot be trusted."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from perfbisect.builds.source import BuildContext, BuildInfo, BuildSource
from perfbisect.errors import BadInput, Broken
from perfbisect.machine.targets import Target
from perfbisect.machine.toolchain import OR_RELEASES, TOOLS, compilers, required_versions
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.projects.lean.build import LeanBuild
from perfbisect.projects.lean.placeholders import LINKER_FLAGS
from perfbisect.system import host
from perfbisect.system.shell import Shell

# The make target, and the variable without which its recipe is empty.
LIBRARIES = {
    "cpu": ("koboldcpp_default", None),
    "metal": ("koboldcpp_default", "LLAMA_METAL"),
    "cuda": ("koboldcpp_cublas", "LLAMA_CUBLAS"),
    "hip": ("koboldcpp_hipblas", "LLAMA_HIPBLAS"),
    "vulkan": ("koboldcpp_vulkan", "LLAMA_VULKAN"),
}
# Not the web pages: a commit that changes only those gives the same build.
_ALSO_LOADED = ("json_to_gbnf.py", "kcpp_adapters/*.json")
# Compiled at each launch, from beside the library. v1.69 leaves the merged one among its sources.
_METAL_SOURCES = ("*.metal", "ggml-common.h", "ggml/src/ggml-metal-merged.metal")
# The Makefile starts these afresh, whatever the environment holds.
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "NVCCFLAGS")
# Every version asks for -arch=native, which needs a GPU; not every version has a variable for another.
_NVCC = """#!/bin/sh
for word do
    shift
    [ "$word" = -arch=native ] || set -- "$@" "$word"
done
exec {compiler} "$@"
"""


def library_name(target: Target, makefile: str) -> str:
    name, _ = LIBRARIES[target.backend]
    # Before v1.44, HIP was built under CUDA's name.
    return "koboldcpp_cublas" if target.backend == "hip" and f"\n{name}:" not in makefile else name


class MakeBuild(BuildSource):
    kind = "koboldcpp"

    def settings(self) -> object:
        settings = {"backend": self.target.backend, "arch": self.target.arch, "make": self._make_args()}
        return settings | self._added_flags()

    def toolchain(self) -> Mapping[str, str]:
        if host.IS_WINDOWS:
            raise BadInput(f"KoboldCpp is not built from source on Windows. Use WSL2.{OR_RELEASES}")
        shell = self.target.shell
        versions = required_versions(shell, ["make", *compilers(self.target.backend)], OR_RELEASES)
        # Optional: a tree holds its compiled shaders, or else a glslc of its own.
        glslc = self.target.backend == "vulkan" and TOOLS["glslc"].version(shell)
        return versions | ({"glslc": glslc} if glslc else {})

    def check(self, commits: Sequence[str]) -> list[str]:
        if self.target.backend not in LIBRARIES:
            raise BadInput(f"KoboldCpp has no {self.target.backend} backend. Try --backend vulkan.")
        _, switch = LIBRARIES[self.target.backend]
        for commit in commits:
            makefile = self.repository.read(commit, "Makefile") or ""
            if re.search(r"^koboldcpp:", makefile, re.MULTILINE) and "koboldcpp_default" not in makefile:
                raise BadInput(
                    f"At {commit[:9]}, KoboldCpp cannot load GGUF models. Start from v1.41 or later."
                )
            if switch and switch not in makefile:
                raise BadInput(
                    f"At {commit[:9]}, KoboldCpp has no {self.target.backend} backend yet. "
                    "Start from a later version, or choose another --backend."
                )
        return []

    def build(self, context: BuildContext) -> BuildInfo:
        source = context.source
        if not (source / "Makefile").is_file() or not (source / SCRIPT).is_file():
            raise Broken(f"the tree has no Makefile or no {SCRIPT}")
        makefile = (source / "Makefile").read_text(errors="replace")
        if self.target.backend == "cpu":
            _keep_symbols(source / "Makefile")
        name = library_name(self.target, makefile)
        variables = [f"{key}={value}" for key, value in _variables(context, self.target, makefile).items()]
        command = ["make", name, f"-j{context.jobs}", *variables, *self._make_args()]
        flags = self._added_flags()
        with_placeholders = {"LDFLAGS": f"{flags.get('LDFLAGS', '')} {LINKER_FLAGS} '-Wl,-rpath,$ORIGIN'"}
        # Only kernels: the Makefile compiles llama.cpp's host files as one unit. Each step of a lean build
        # starts from a clean tree, which is cheap only with ccache.
        lean = context.parts and context.ccache and LeanBuild(context, source, (), self.target.backend)
        if not (
            lean and lean.run(lambda: None, partial(self._make, context, command, flags | with_placeholders))
        ):
            self._make(context, command, flags)
        for pattern in (SCRIPT, f"{name}.so", *_ALSO_LOADED):
            for file in source.glob(pattern):
                kept = context.keep / file.relative_to(source)
                kept.parent.mkdir(exist_ok=True)
                shutil.copy(file, kept)
        for pattern in _METAL_SOURCES * (self.target.backend == "metal"):
            for file in source.glob(pattern):
                shutil.copy(file, context.keep)
        # The Makefile's list of inputs is not whole, so only equal kept files make two builds one.
        return BuildInfo()

    def _make(self, context: BuildContext, command: Sequence[str], flags: Mapping[str, str]) -> None:
        if flags:
            additions = context.scratch / "flags.mk"
            additions.write_text("".join(f"{key} += $(value ADDED_{key})\n" for key in flags))
            command = [
                *command,
                "-f",
                "Makefile",
                "-f",
                str(additions),
                *(f"ADDED_{k}={v}" for k, v in flags.items()),
            ]
        done = context.shell.run(command, context.source, timeout=self.table.build_timeout).checked("make")
        if not (context.source / f"{command[1]}.so").is_file():
            raise Broken(f"make wrote no {command[1]}.so", done.log)

    def _added_flags(self) -> dict[str, str]:
        env = self.target.table.env
        return {name: env[name] for name in _FLAG_VARIABLES if name in env}

    def _make_args(self) -> list[str]:
        return [*self.table.make, *self.target.table.make]


def _keep_symbols(makefile: Path) -> None:
    """The CPU's profile needs them, and they change no code."""
    makefile.write_bytes(re.sub(rb"(?m)^(\s*\w+FLAGS\s*\+?=.*) -s(?=\s)", rb"\1", makefile.read_bytes()))


def _variables(context: BuildContext, target: Target, makefile: str) -> dict[str, str]:
    """As make's arguments: the Makefile assigns some of them, so the environment would lose."""
    shell, ccache = context.shell, "ccache " * context.ccache
    variables = {"CC": ccache + TOOLS["cc"].command(shell), "CXX": ccache + TOOLS["c++"].command(shell)}
    if switch := LIBRARIES[target.backend][1]:
        variables[switch] = "1"
    architectures = re.findall(r"[\w:+-]+", target.arch or "")
    if target.backend == "cuda":
        variables |= _cuda_variables(context, ccache, architectures)
    if target.backend == "hip":
        variables |= _hip_variables(shell, ccache, architectures, makefile)
    return variables


def _hip_variables(shell: Shell, ccache: str, architectures: Sequence[str], makefile: str) -> dict[str, str]:
    rocm = shell.variable("ROCM_PATH") or shell.ask("hipconfig", "--rocmpath") or "/opt/rocm"
    variables = {"ROCM_PATH": rocm}
    # Before v1.48.1, the kernels have no compiler of their own, so ROCm's compiles everything.
    names = ("HCC", "HCXX") if "HCXX" in makefile else ("CC", "CXX")
    for name, clang in zip(names, ("clang", "clang++"), strict=True):
        compiler = f"{rocm}/llvm/bin/{clang}"
        # A distribution's ROCm has no such folder. Asked, since a wrapper may show other files.
        variables[name] = ccache + (shlex.quote(compiler) if shell.ask(compiler, "--version") else "hipcc")
    if architectures:
        variables["GPU_TARGETS"] = " ".join(architectures)
    return variables


def _cuda_variables(context: BuildContext, ccache: str, architectures: Sequence[str]) -> dict[str, str]:
    nvcc = shutil.which(TOOLS["cuda"].command(context.shell), path=context.shell.variable("PATH")) or "nvcc"
    # nvcc knows its toolkit even when it is reached through a link or a script.
    plan = context.shell.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], context.scratch, timeout=60)
    top = re.search(r"^#\$ TOP=(.+)", plan.stderr, re.MULTILINE)
    toolkit = Path(top[1]).resolve() if top else Path("/usr/local/cuda")
    # The driver's library is needed to link, and is often only among the toolkit's stubs.
    stubs = [str(folder) for folder in sorted(toolkit.glob("targets/*/lib/stubs"))]
    variables = {
        "CUDA_PATH": str(toolkit),
        "LIBRARY_PATH": os.pathsep.join(filter(None, [context.shell.variable("LIBRARY_PATH"), *stubs])),
        "LD_RUN_PATH": os.pathsep.join(str(folder) for folder in sorted(toolkit.glob("targets/*/lib"))),
        "NVCC": ccache + shlex.quote(nvcc),
    }
    if architectures:
        numbers = [re.sub(r"^sm_|-real$|-virtual$", "", name) for name in architectures]
        codes = "".join(f" -gencode=arch=compute_{number},code=sm_{number}" for number in numbers)
        wrapper = context.scratch / "nvcc"
        wrapper.write_text(_NVCC.format(compiler=variables["NVCC"] + codes))
        variables["NVCC"] = f"sh {shlex.quote(str(wrapper))}"
    return variables
