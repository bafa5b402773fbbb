"""KoboldCpp's library for one backend, built with make.

Each build starts from a clean tree, since the Makefile's dependencies cannot be trusted.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from perfbisect.builds.source import BuildContext, BuildInfo, BuildSource
from perfbisect.errors import BadInput, Broken
from perfbisect.machine.targets import Target
from perfbisect.machine.toolchain import OR_RELEASES, STEADY_LAYOUT, TOOLS, compilers, required_versions
from perfbisect.models.header import Header
from perfbisect.options import BuildOptions
from perfbisect.projects.koboldcpp.makefile import LIST_INPUTS, MakePlan
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.projects.koboldcpp.startup import keep_quick_script
from perfbisect.projects.lean import LINKER_FLAGS, LeanBuild, wants_lean_builds
from perfbisect.projects.lean_kernels import likely_kernels
from perfbisect.system import host
from perfbisect.system.shell import Finished, Shell
from perfbisect.workloads.workload import Workload


class _Library(NamedTuple):
    name: str  # it is also make's target
    switch: str | None = None  # the variable without which its recipe is empty


_LIBRARIES = {
    "cpu": _Library("koboldcpp_default"),
    "metal": _Library("koboldcpp_default", "LLAMA_METAL"),
    "cuda": _Library("koboldcpp_cublas", "LLAMA_CUBLAS"),
    "hip": _Library("koboldcpp_hipblas", "LLAMA_HIPBLAS"),
    "vulkan": _Library("koboldcpp_vulkan", "LLAMA_VULKAN"),
}
_NEVER_NEEDED = ("/models/", "/media/", "*.dll", "*.exe", "*.lib", "*.embd")
_ONLY_FOR_VULKAN = ("/include/vulkan/", "/glslc-linux", "/ggml/src/ggml-vulkan-shaders.cpp")
# The web pages are not kept, so a commit that changes only those gives the same build.
_ALSO_LOADED = ("json_to_gbnf.py", "kcpp_adapters/*.json")
# These are compiled at each launch, from beside the library. v1.69 leaves the merged one among its sources.
_METAL_SOURCES = ("*.metal", "ggml-common.h", "ggml/src/ggml-metal-merged.metal")
# The Makefile starts these afresh, whatever the environment holds.
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "NVCCFLAGS")
# It includes all of llama.cpp. It is never cut down, since that would change what the compiler inlines.
_LONGEST_UNIT = "gpttype_adapter.cpp"
# A text model in GGUF may never run these: the code for images, speech, music, embeddings and older formats,
# and llama.cpp's helpers. Every load calls ggml_v2.c and ggml_v3.c. A wrong guess costs one more round.
_OPTIONAL_UNITS = re.compile(
    r"otherarch/(.+/.+|\w+_adapter\.cpp|ggml_v1\.c|ggml_v\d-.+)|(tools|examples)/.+"
    r"|common/(?!(common|log|grammar-parser)\.).+"
)
# The other kinds of model count their requests in these, which each report on a text request reads.
_COUNTER = re.compile(r"^int total_\w+ = 0;", re.MULTILINE)
_COUNTERS_OBJECT = "perfbisect-counters.o"
# Every version asks for -arch=native, which needs a GPU; not every version has a variable for another.
_NVCC_WRAPPER = """#!/bin/sh
for word do
    shift
    [ "$word" = -arch=native ] || set -- "$@" "$word"
done
exec {compiler} "$@"
"""


def library_name(target: Target, makefile: str) -> str:
    """Return the name of the library that holds the target's backend, without its suffix."""
    name = _LIBRARIES[target.backend].name
    # Before v1.44, HIP was built under CUDA's name.
    return "koboldcpp_cublas" if target.backend == "hip" and f"\n{name}:" not in makefile else name


@dataclass(frozen=True)
class _Make:
    """Runs make for one library of one checkout."""

    context: BuildContext
    library: str
    args: Sequence[str]
    flags: Mapping[str, str]  # These are added to the Makefile's own variables of the same names.
    timeout: float

    @cached_property
    def plan(self) -> MakePlan:
        """Return what make would do in the clean tree. Ask before anything is edited or made."""
        return MakePlan.read(self._run(["--dry-run", "--no-print-directory"], self.flags).stdout)

    def run(self, linker_flags: str = "") -> None:
        """Make the library, or raise `Broken`."""
        flags = dict(self.flags)
        for name in ("CFLAGS", "CXXFLAGS"):
            flags[name] = f"{STEADY_LAYOUT} {flags.get(name, '')} {LIST_INPUTS}"
        flags["LDFLAGS"] = f"{flags.get('LDFLAGS', '')} {linker_flags}"
        # make starts its goals in order, and all the rest takes less time than this one.
        first = [made for path, made in self.plan.objects.items() if path == _LONGEST_UNIT]
        done = self._run([f"-j{self.context.jobs}", *first], flags)
        if not (self.context.source / f"{self.library}.so").is_file():
            raise Broken(f"make wrote no {self.library}.so", done.log)

    def _run(self, options: Sequence[str], flags: Mapping[str, str]) -> Finished:
        additions = self.context.scratch / "flags.mk"
        additions.write_text("".join(f"{name} += $(value ADDED_{name})\n" for name in flags))
        values = [f"ADDED_{name}={value}" for name, value in flags.items()]
        command = [
            "make",
            *options,
            self.library,
            *self.args,
            "-f",
            "Makefile",
            "-f",
            str(additions),
            *values,
        ]
        return self.context.shell.run(command, self.context.source, timeout=self.timeout).checked("make")


class MakeBuild(BuildSource):
    kind = "koboldcpp"
    option_variables = (
        r"LLAMA_(?!ARG_|LOG_|API_KEY|CACHE)\w+|GGML_(NO_|HIP_)\w+|KCPP_(DEBUG|SANITIZE)"
        r"|NO_VULKAN_EXTENSIONS|USE_LLGUIDANCE|CUDA_DOCKER_ARCH"
    )
    launch_variables = r"LLAMA_ARG_\w+"

    @property
    def waits_for_one_unit(self) -> bool:
        return True  # gpttype_adapter.cpp includes all of llama.cpp.

    def likely_parts(self, header: Header) -> set[str]:
        return likely_kernels(header) if self.lacks_kernels else set()

    def settings(self) -> object:
        settings = {"backend": self.target.backend, "arch": self.target.arch, "make": self._make_args()}
        return settings | self._added_flags()

    def toolchain(self) -> Mapping[str, str]:
        if host.IS_WINDOWS:
            raise BadInput("KoboldCpp is not built from source on Windows.", f"Use WSL2.{OR_RELEASES}")
        shell = self.target.shell
        versions = dict(required_versions(shell, ["make", *compilers(self.target.backend)], OR_RELEASES))
        # glslc is optional, since a tree holds its compiled shaders, or else a glslc of its own.
        glslc = TOOLS["glslc"].version(shell) if self.target.backend == "vulkan" else None
        if glslc:
            versions["glslc"] = glslc
        return versions

    def check(self, commits: Sequence[str]) -> list[str]:
        if self.target.backend not in _LIBRARIES:
            raise BadInput(f"KoboldCpp has no {self.target.backend} backend.", "Try --backend vulkan.")
        switch = _LIBRARIES[self.target.backend].switch
        for commit in commits:
            makefile = self.repository.read(commit, "Makefile") or ""
            if re.search(r"^koboldcpp:", makefile, re.MULTILINE) and "koboldcpp_default" not in makefile:
                raise BadInput(
                    f"At {commit[:9]}, KoboldCpp cannot load GGUF models.", "Start from v1.41 or later."
                )
            if switch and switch not in makefile:
                raise BadInput(
                    f"At {commit[:9]}, KoboldCpp has no {self.target.backend} backend yet.",
                    "Start from a later version, or choose another --backend.",
                )
        return []

    def build(self, context: BuildContext) -> BuildInfo:
        source = context.source
        if not (source / "Makefile").is_file() or not (source / SCRIPT).is_file():
            raise Broken(f"the tree has no Makefile or no {SCRIPT}")
        makefile = (source / "Makefile").read_text(errors="replace")
        if self.target.backend == "cpu":
            _keep_symbols(source / "Makefile")
        variables = [f"{key}={value}" for key, value in _variables(context, self.target, makefile).items()]
        make = _Make(
            context,
            library_name(self.target, makefile),
            (*variables, *self._make_args()),
            self._added_flags(),
            self.table.build_timeout,
        )
        left_out = self._compile(make)
        kept = self._keep(context, make.library)
        inputs = make.plan.proven_inputs(source, self.repository.files(context.tree), makefile, left_out)
        # It has no identity of its own, so a change in a comment still gives the same program.
        return BuildInfo(inputs=frozenset(inputs | kept)) if inputs else BuildInfo()

    def _compile(self, make: _Make) -> set[str]:
        """Make a lean build if one is asked for and works, or else a whole one. Return what it leaves out."""
        context = make.context
        # Each round of a lean build starts from a clean tree, which is cheap only with ccache.
        if context.parts and context.ccache:
            for host_files, linker_flags in _lean_attempts(make):
                lean = LeanBuild(context, context.source, host_files, self.target.backend)
                if lean.run(configure=lambda: None, compile_and_link=partial(make.run, linker_flags)):
                    return lean.left_out
        make.run()
        return set()

    def _keep(self, context: BuildContext, library: str) -> set[str]:
        """Keep all that a launch needs, and return the paths that were copied, apart from the library."""
        shutil.copy(context.source / f"{library}.so", context.keep)
        keep_quick_script(context)
        places = {}
        for pattern in (SCRIPT, *_ALSO_LOADED):
            for file in context.source.glob(pattern):
                places[file] = context.keep / file.relative_to(context.source)
        if self.target.backend == "metal":
            for pattern in _METAL_SOURCES:
                for file in context.source.glob(pattern):
                    places[file] = context.keep / file.name
        for file, kept in places.items():
            kept.parent.mkdir(exist_ok=True)
            shutil.copy(file, kept)
        return {str(file.relative_to(context.source)) for file in places}

    def _added_flags(self) -> dict[str, str]:
        """Return the compiler's and linker's flags that the target's `env` gives."""
        env = self.target.table.env
        return {name: env[name] for name in _FLAG_VARIABLES if name in env}

    def _make_args(self) -> list[str]:
        return [*self.table.make, *self.target.table.make]


def make_build_for(workload: Workload, options: BuildOptions) -> MakeBuild:
    """Return the source of a workload's builds."""
    left_out = _NEVER_NEEDED if workload.target.backend == "vulkan" else _NEVER_NEEDED + _ONLY_FOR_VULKAN
    lean = wants_lean_builds(workload, options, ("cuda", "cpu", "vulkan"))
    return MakeBuild(workload.repository, workload.target, workload.config.project, lean, left_out)


def _lean_attempts(make: _Make) -> Iterator[tuple[list[str], str]]:
    """Yield the host files to leave out, with the linker's flags. The last leaves out only kernels."""
    source = make.context.source
    flags = f"{LINKER_FLAGS} '-Wl,-rpath,$ORIGIN'"
    optional = [path for path in make.plan.objects if _OPTIONAL_UNITS.fullmatch(path)]
    optional = [path for path in optional if (source / path).is_file()]
    if optional:
        _compile_counters(make, optional)
        # A library may lack symbols by default, and one without a placeholder would then fail each launch.
        yield optional, f"{flags} {_COUNTERS_OBJECT} -Wl,-z,defs"
    yield [], flags


def _compile_counters(make: _Make, host_files: Sequence[str]) -> None:
    """Define these files' counters, which stay at 0 without their code. A file's own definition wins."""
    context = make.context
    definitions = set()
    for path in host_files:
        definitions.update(_COUNTER.findall((context.source / path).read_text(errors="replace")))
    code = context.scratch / "counters.c"
    code.write_text("".join(f"__attribute__((weak)) {each}\n" for each in sorted(definitions)))
    command = [*TOOLS["cc"].command(context.shell).split(), "-fPIC", "-c", str(code), "-o", _COUNTERS_OBJECT]
    context.shell.run(command, context.source, timeout=make.timeout).checked("the compiler")


def _keep_symbols(makefile: Path) -> None:
    """Stop the Makefile from stripping symbols. The CPU's profile needs them, and they change no code."""
    makefile.write_bytes(re.sub(rb"(?m)^(\s*\w+FLAGS\s*\+?=.*) -s(?=\s)", rb"\1", makefile.read_bytes()))


def _variables(context: BuildContext, target: Target, makefile: str) -> dict[str, str]:
    """Return make's variables. They go into its arguments, since the Makefile overrides the environment."""
    shell = context.shell
    ccache = "ccache " if context.ccache else ""
    variables = {"CC": ccache + TOOLS["cc"].command(shell), "CXX": ccache + TOOLS["c++"].command(shell)}
    if switch := _LIBRARIES[target.backend].switch:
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
        # A distribution's ROCm has no such folder. It is run to see, since a wrapper may show other files.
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
        wrapper.write_text(_NVCC_WRAPPER.format(compiler=variables["NVCC"] + codes))
        variables["NVCC"] = f"sh {shlex.quote(str(wrapper))}"
    return variables
