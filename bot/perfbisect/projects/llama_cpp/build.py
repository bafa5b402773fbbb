"""One of llama.cpp's programs, built with CMake and Ninja.

CMake ignores an option that a tree lacks without an error, so each is named as the tree at hand declares it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from perfbisect.builds.source import BuildContext, BuildInfo, BuildSource
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.machine.toolchain import OR_RELEASES, STEADY_LAYOUT, compilers, required_versions
from perfbisect.models.header import Header
from perfbisect.options import BuildOptions
from perfbisect.projects.lean import LINKER_FLAGS, LeanBuild, wants_lean_builds
from perfbisect.projects.llama_cpp.blind_spots import uses_rpc
from perfbisect.projects.llama_cpp.build_ninja import NinjaBuild
from perfbisect.projects.llama_cpp.build_parts import host_edits, likely_parts, optional_files, untimed_files
from perfbisect.projects.llama_cpp.build_units import arrange_units
from perfbisect.projects.llama_cpp.programs import program_name
from perfbisect.projects.names import OPS
from perfbisect.system import host
from perfbisect.workloads.workload import Workload

# The newest name comes first, since old ones linger as deprecated.
_BACKEND_OPTIONS = {
    "cuda": ("GGML_CUDA", "LLAMA_CUDA", "LLAMA_CUBLAS"),
    "hip": ("GGML_HIP", "GGML_HIPBLAS", "LLAMA_HIPBLAS"),
    "vulkan": ("GGML_VULKAN", "LLAMA_VULKAN"),
    "metal": ("GGML_METAL", "LLAMA_METAL"),
    "sycl": ("GGML_SYCL", "LLAMA_SYCL"),
}
_ALWAYS_OFF = (
    # CMake's own launchers cover every era and language.
    "LLAMA_CCACHE",
    "GGML_CCACHE",
    "LLAMA_CURL",
    "LLAMA_OPENSSL",
    "LLAMA_BUILD_APP",
    "LLAMA_BUILD_WEBUI",
    "LLAMA_BUILD_UI",
    "LLAMA_USE_PREBUILT_WEBUI",
    "LLAMA_USE_PREBUILT_UI",
)
_ONLY_FOR_TOOL = {"LLAMA_BUILD_SERVER": "server", "LLAMA_BUILD_TESTS": OPS}
_DECLARATION = re.compile(
    r"^\s*(?:option\s*\(\s*(\w+)|set\s*\(\s*(\w+)\s[^)\n]*\bCACHE\b)", re.MULTILINE | re.IGNORECASE
)
_NEVER_NEEDED = ("/models/", "/media/", "/docs/", "/benches/", "kompute")


@dataclass(frozen=True)
class CMakeBuild(BuildSource):
    kind = "llama.cpp"
    launch_variables = r"LLAMA_ARG_\w+"
    tool: str = "bench"
    cmake: Sequence[str] = ()  # the user's options
    _detected: dict[str, bytes] = field(default_factory=dict, compare=False)

    def settings(self) -> object:
        backend = self.target.backend
        settings = [backend, self.target.arch, self.cmake, self.tool, self.lacks_kernels, host.ARCHITECTURE]
        if backend in ("vulkan", "metal"):
            # Builds that were stored without their shaders' inputs must not stand in for other trees.
            settings.append("whole inputs")
        return settings

    @property
    def settings_tell_lean(self) -> bool:
        return self.target.backend in ("cuda", "hip")

    @property
    def leaves_cores_idle(self) -> bool:
        # A lean build waits for CMake and for its longest unit, and two compile what they share only once.
        return self.lean

    def likely_parts(self, header: Header) -> set[str]:
        return likely_parts(header)

    def toolchain(self) -> Mapping[str, str]:
        names = ["cmake", "ninja"]
        if self.target.backend == "vulkan":
            names.append("glslc")
        names += compilers(self.target.backend)
        advice = "" if self.tool == OPS else OR_RELEASES
        return required_versions(self.target.shell, names, advice)

    def check(self, commits: Sequence[str]) -> list[str]:
        commits_lacking: dict[str, list[str]] = {}
        for commit in commits:
            declared = _declared_options(self.repository, commit)
            try:
                cmake_options(declared, self.target, ccache=False, tool=self.tool)
                _, lacked = self._user_options(declared, commit)
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error.reason}.") from error
            for name in lacked:
                commits_lacking.setdefault(name, []).append(commit)
        notices = []
        for name, lacking in commits_lacking.items():
            if set(lacking) == set(commits):
                raise BadInput(
                    f"At {lacking[-1][:9]}, llama.cpp has no CMake option {name}, and would ignore it.",
                    "No end of the range has it: correct it or leave it out.",
                )
            notices.append(
                f"{lacking[0][:9]} has no CMake option {name}. It is applied to the commits that have it, so "
                "the one that adds or removes it may be named."
            )
        return notices

    def build(self, context: BuildContext) -> BuildInfo:
        declared = _declared_options(self.repository, context.tree)
        options = cmake_options(declared, self.target, ccache=context.ccache, tool=self.tool)
        program = program_name(self.repository, context.tree, self.tool)
        detected = self._detected if context.parts else {}
        ninja = NinjaBuild(context, program, self.table.build_timeout, detected)
        if self.target.backend == "hip":
            options |= hip_compilers(ninja.run("hipconfig", "-l").strip())
        users_options, _ = self._user_options(declared, context.tree)
        files = self.repository.files(context.tree)
        left_out = self._compile(ninja, options | users_options, files)
        ninja.keep()
        # The proof compares paths as text, and Windows's tools spell one path in several ways.
        inputs = None if host.IS_WINDOWS else ninja.proven_inputs(files)
        if inputs is None:
            return BuildInfo()
        inputs -= left_out
        return BuildInfo(digest([(path, files[path]) for path in sorted(inputs)]), frozenset(inputs))

    def _compile(self, ninja: NinjaBuild, options: Mapping[str, str], files: Collection[str]) -> set[str]:
        """Make a lean build if one is asked for and works, or else a whole one. Return what it leaves out."""
        context = ninja.context
        if context.parts:
            # These are the build type's own flags, which LDFLAGS and CMake's trial programs do not use.
            name = f"CMAKE_EXE_LINKER_FLAGS_{options['CMAKE_BUILD_TYPE'].upper()}"
            # A whole build after a failed lean one has to clear them in CMake's cache.
            options = {name: "", **options}
            lean_options = {**options, name: f"{options[name]} {LINKER_FLAGS}"}
            wanted = context.parts.compiled
            backend = self.target.backend
            optional = optional_files(context, files, self.tool, backend)
            untimed = untimed_files(context, files, self.tool)
            lean = LeanBuild(context, context.scratch, optional, backend, host_edits(files, untimed))

            def configure() -> None:
                ninja.configure(lean_options)
                # Only an edited file reports that it is timed.
                arrange_units(context, (untimed & lean.edits.keys()) - wanted)

            if lean.run(configure, ninja.compile_and_link):
                return lean.left_out
        ninja.configure(options)
        ninja.build()
        return set()

    def _user_options(self, declared: set[str], tree: str) -> tuple[dict[str, str], list[str]]:
        consulted = _consulted_options(self.repository, tree) if self.cmake else set()
        return user_options(declared, consulted, self.cmake)


def cmake_build_for(workload: Workload, options: BuildOptions, tool: str) -> CMakeBuild:
    """Return the source of a workload's builds. `tool` is "bench", "server", "perplexity" or OPS."""
    target = workload.target
    table = workload.config.project
    left_out = list(_NEVER_NEEDED)
    if target.backend != "vulkan":
        left_out.append("ggml-vulkan-shaders.hpp")
    if tool != "server":
        left_out.append("/tools/server/public/bundle.js")
    cmake = (*table.cmake, *options.cmake, *target.table.cmake)
    if uses_rpc(workload.options.args):
        # Without this option, --rpc is refused from b3905, and ignored before.
        cmake = ("GGML_RPC=ON", *cmake)
    lean = wants_lean_builds(workload, options, ("cuda", "cpu", "vulkan"))
    return CMakeBuild(workload.repository, target, table, lean, tuple(left_out), tool, cmake)


def cmake_options(declared: set[str], target: Target, *, ccache: bool, tool: str) -> dict[str, str]:
    """Return perfbisect's own options for a tree that declares these. Raise `Broken` without the backend."""
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # A stored build must load the libraries beside it, not the ones last built in the scratch folder.
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": "$ORIGIN;@loader_path",
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
    }
    wanted = dict.fromkeys(_ALWAYS_OFF, "OFF")
    wanted |= {name: "ON" if tool == needing else "OFF" for name, needing in _ONLY_FOR_TOOL.items()}
    if "LLAMA_BUILD_TOOLS" in declared:  # The programs have moved out of the examples.
        wanted["LLAMA_BUILD_EXAMPLES"] = "OFF"
    if target.backend == "metal":
        wanted |= {"GGML_METAL_EMBED_LIBRARY": "ON", "LLAMA_METAL_EMBED_LIBRARY": "ON"}
    options |= {name: value for name, value in wanted.items() if name in declared}
    options |= _backend_option(declared, target)
    if not host.IS_WINDOWS:
        # CMake adds these to CFLAGS and CXXFLAGS, and a tree's own flags come after them.
        options |= dict.fromkeys(("CMAKE_C_FLAGS_INIT", "CMAKE_CXX_FLAGS_INIT"), STEADY_LAYOUT)
    if ccache:
        for language in ("C", "CXX", "CUDA", "HIP"):
            options[f"CMAKE_{language}_COMPILER_LAUNCHER"] = "ccache"
    if target.backend == "cuda":
        # The CUB in CUDA 13 needs C++17, which trees before b4265 do not ask for.
        options |= {"CMAKE_CUDA_ARCHITECTURES": target.arch or "native", "CMAKE_CUDA_STANDARD": "17"}
    if target.backend == "hip" and target.arch:
        options |= dict.fromkeys(("AMDGPU_TARGETS", "GPU_TARGETS", "CMAKE_HIP_ARCHITECTURES"), target.arch)
    if target.backend == "sycl":
        # On Windows, CMake passes Microsoft's options, which icpx does not take.
        options["CMAKE_C_COMPILER"] = "cl" if host.IS_WINDOWS else "icx"
        options["CMAKE_CXX_COMPILER"] = "icx" if host.IS_WINDOWS else "icpx"
    return options


def hip_compilers(folder: str) -> dict[str, str]:
    """Return the options that choose ROCm's clang, which is in `folder`, for every language.

    Trees before b2917, and all trees on Windows, compile HIP as C++. CMake takes a full path as it is, and
    adds no `.exe` to it.
    """
    suffix = ".exe" if host.IS_WINDOWS else ""
    names = {"C": "clang", "CXX": "clang++", "HIP": "clang++"}
    return {f"CMAKE_{language}_COMPILER": f"{folder}/{name}{suffix}" for language, name in names.items()}


def user_options(
    declared: set[str], consulted: set[str], given: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return `-DNAME=VALUE` words under the names that a tree has for them, and the names that it lacks."""
    options = {}
    lacked = []
    for word in given:
        match = re.fullmatch(r"(?:-D)?(\w+)(?::\w+)?=(.*)", word)
        if not match:
            raise Broken(f"{word!r} is not a CMake option; write -DNAME=VALUE")
        name, value = match.groups()
        if own_name := _trees_name(name, declared, consulted):
            options[own_name] = value
        else:
            lacked.append(name)
    return options, lacked


def _trees_name(name: str, declared: set[str], consulted: set[str]) -> str | None:
    """Return what a tree calls an option, or None if it lacks it. CMake's own options keep their names."""
    stem = re.fullmatch(r"(?:GGML|LLAMA)_(\w+)", name)
    if not stem:
        return name
    spellings: Sequence[str] = (name, f"GGML_{stem[1]}", f"LLAMA_{stem[1]}")
    for names in _BACKEND_OPTIONS.values():
        if name in names:
            spellings = names
    for known in (declared, consulted):
        for spelling in spellings:
            if spelling in known:
                return spelling
    return None


def _backend_option(declared: set[str], target: Target) -> dict[str, str]:
    if target.backend == "cpu":
        return {name: "OFF" for name in _BACKEND_OPTIONS["metal"] if name in declared}
    for name in _BACKEND_OPTIONS[target.backend]:
        if name in declared:
            return {name: "ON"}
    raise Broken(f"llama.cpp has no {target.backend} backend yet")


def _declared_options(repository: Repository, tree: str) -> set[str]:
    texts = (repository.read(tree, path) or "" for path in ("CMakeLists.txt", "ggml/CMakeLists.txt"))
    return _declared_in("\n".join(texts))


def _consulted_options(repository: Repository, tree: str) -> set[str]:
    """Return every name that the tree's CMake files declare, test or expand. Some are never declared."""
    paths = (path for path in repository.files(tree) if path.endswith(("CMakeLists.txt", ".cmake")))
    text = re.sub(r"(?m)^\s*#.*", "", "\n".join(repository.read(tree, path) or "" for path in paths))
    uses = re.findall(r"\b(?:else)?if\s*\([^)]*|\$\{\w+", text, re.IGNORECASE)
    return _declared_in(text) | set(re.findall(r"\w+", " ".join(uses)))


def _declared_in(cmake_code: str) -> set[str]:
    return {option or cached for option, cached in _DECLARATION.findall(cmake_code)}
