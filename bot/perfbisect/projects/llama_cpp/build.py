"""One of llama.cpp's programs, built with CMake."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from perfbisect.builds.source import BuildContext, BuildInfo, BuildSource
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.toolchain import OR_RELEASES, compilers, required_versions
from perfbisect.projects.lean.build import LeanBuild
from perfbisect.projects.lean.placeholders import LINKER_FLAGS
from perfbisect.projects.llama_cpp.build_inputs import proven_inputs
from perfbisect.projects.llama_cpp.cmake_options import (
    cmake_options,
    consulted_options,
    declared_options,
    hip_compilers,
    user_options,
)
from perfbisect.projects.llama_cpp.host_files import model_files, optional_files
from perfbisect.projects.llama_cpp.ninja import NinjaBuild
from perfbisect.projects.names import OPS
from perfbisect.system import host


def program_name(repository: Repository, tree: str, tool: str) -> str:
    """The tools other than llama-bench gained their prefix in 2024."""
    if tool == OPS:
        return tool
    lists = (repository.read(tree, f"{top}/{tool}/CMakeLists.txt") or "" for top in ("tools", "examples"))
    return f"llama-{tool}" if tool == "bench" or any(f"llama-{tool}" in text for text in lists) else tool


@dataclass(frozen=True)
class CMakeBuild(BuildSource):
    kind = "llama.cpp"
    tool: str = "bench"
    cmake: Sequence[str] = ()  # the user's options
    _detected: dict[str, bytes] = field(default_factory=dict, compare=False)

    def settings(self) -> object:
        target = self.target
        # Builds that were stored without their shaders' inputs must not stand in for other trees.
        shaders = ["whole inputs"] * (target.backend in ("vulkan", "metal"))
        return [
            target.backend,
            target.arch,
            self.cmake,
            self.tool,
            self.lacks_kernels,
            host.ARCHITECTURE,
            *shaders,
        ]

    @property
    def settings_tell_lean(self) -> bool:
        return self.target.backend in ("cuda", "hip")

    def likely_parts(self, architecture: str) -> set[str]:
        return model_files(architecture)

    def toolchain(self) -> Mapping[str, str]:
        backend = self.target.backend
        names = ["cmake", "ninja", *["glslc"] * (backend == "vulkan"), *compilers(backend)]
        return required_versions(self.target.shell, names, OR_RELEASES * (self.tool != OPS))

    def check(self, commits: Sequence[str]) -> list[str]:
        lacking: dict[str, list[str]] = {}
        for commit in commits:
            declared = declared_options(self.repository, commit)
            try:
                cmake_options(declared, self.target, ccache=False, tool=self.tool)
                for name in self._user_options(declared, commit)[1]:
                    lacking.setdefault(name, []).append(commit)
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error.reason}.") from error
        for name, where in lacking.items():
            if set(where) == set(commits):
                raise BadInput(
                    f"At {where[-1][:9]}, llama.cpp has no CMake option {name}, and would ignore it. "
                    "No end of the range has it: correct it or leave it out."
                )
        return [
            f"{where[0][:9]} has no CMake option {name}. It is applied to the commits that have it, so the "
            "one that adds or removes it may be named."
            for name, where in lacking.items()
        ]

    def build(self, context: BuildContext) -> BuildInfo:
        declared = declared_options(self.repository, context.tree)
        options = cmake_options(declared, self.target, ccache=context.ccache, tool=self.tool)
        program = program_name(self.repository, context.tree, self.tool)
        ninja = NinjaBuild(
            context, program, self.table.build_timeout, self._detected if context.parts else {}
        )
        if self.target.backend == "hip":
            options |= hip_compilers(ninja.run("hipconfig", "-l").strip())
        options |= self._user_options(declared, context.tree)[0]
        files = self.repository.files(context.tree)
        left_out = self._make(ninja, options, optional_files(files, self.tool))
        ninja.keep()
        # The proof compares paths as text, and Windows's tools spell one path in several ways.
        if host.IS_WINDOWS or (inputs := proven_inputs(ninja, files)) is None:
            return BuildInfo()
        inputs -= left_out
        return BuildInfo(digest([(path, files[path]) for path in sorted(inputs)]), frozenset(inputs))

    def _make(self, ninja: NinjaBuild, options: Mapping[str, str], host_files: Sequence[str]) -> set[str]:
        """Gives the files that were left out."""
        context = ninja.context
        if context.parts:
            # The build type's own, which LDFLAGS and CMake's trial programs do not use.
            name = f"CMAKE_EXE_LINKER_FLAGS_{options['CMAKE_BUILD_TYPE'].upper()}"
            options = {name: "", **options}
            lean = LeanBuild(context, context.scratch, host_files, self.target.backend)
            if lean.run(
                partial(ninja.configure, {**options, name: f"{options[name]} {LINKER_FLAGS}"}), ninja.build
            ):
                return lean.left_out
        ninja.configure(options)
        ninja.build()
        return set()

    def _user_options(self, declared: set[str], treeish: str) -> tuple[dict[str, str], list[str]]:
        consulted = consulted_options(self.repository, treeish) if self.cmake else set()
        return user_options(declared, consulted, self.cmake)
