"""One of llama.cpp's programs, built with CMake and Ninja, with proof of which files the build read.

CMake ignores an option that a tree lacks without an error, so each is named as the tree at hand declares it.

Compilers list what they read, and CMake traces it. Any other command only declares its inputs, and the
declaration may fall short: that of Vulkan's shaders lacks the files that they include.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from perfbisect.builds.source import BuildContext, BuildInfo, BuildSource
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.machine.toolchain import OR_RELEASES, compilers, required_versions
from perfbisect.options import BuildOptions
from perfbisect.projects.lean import LINKER_FLAGS, LeanBuild, wants_lean_builds
from perfbisect.projects.llama_cpp.blind_spots import uses_rpc
from perfbisect.projects.llama_cpp.programs import program_name
from perfbisect.projects.names import OPS
from perfbisect.system import host, native
from perfbisect.system.files import write_whole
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
# A program may never run these host files. A wrong guess costs a lean build one more round.
_OPTIONAL_FOR_ANY_TOOL = r"(src|tools/mtmd)/models/.*|src/llama-(quant|model-saver)"
_OPTIONAL_FOR_TOOL = {
    "bench": r"common/(?!common\.|log\.|build-info\.).*|vendor/.*|src/llama-(chat|grammar|sampler|sampling)",
    # It is linked with all of llama.cpp, and calls only ggml.
    OPS: r"(common|vendor|src)/.*|llama|unicode(-data)?",
}

_TRACE = "cmake-trace.json"  # it holds every CMake command of the last configuration, with its arguments
_CACHE = "CMakeCache.txt"
_COMPILER_FACTS = "CMakeFiles/[0-9]*/CMake*.cmake"
# This matches no entry that a tree sets, since one commit's defaults must not reach the next.
_CMAKES_OWN_ENTRY = re.compile(
    rb"^CMAKE_(?:PLATFORM_INFO_INITIALIZED:|EXECUTABLE_FORMAT:|\w+:FILEPATH).*\n", re.MULTILINE
)
_LOADED_AT_LAUNCH = ("lib*.so", "lib*.so.*", "lib*.dylib", "bin/*.dll", "*.metal", "*.metallib", "bin/*.h")

_MAY_READ_THE_TREE = re.compile(r'"cmd":"(?i:file|execute_process|add_custom_command)"')
_READS_NO_CONTENT = ("GLOB", "GLOB_RECURSE", "RELATIVE_PATH", "REAL_PATH", "TO_CMAKE_PATH", "TO_NATIVE_PATH")
# These commands compute nothing: they stamp the commit, embed the server's web page or copy the licences.
_DECORATIVE = re.compile(r"build-info[\w-]*\.cmake|scripts/(xxd|(web)?ui-\w+)\.cmake|/licenses/LICENSE")
_BACKEND_FOLDER = re.compile(r"ggml/src/ggml-[\w-]+/")


@dataclass(frozen=True)
class NinjaBuild:
    """One program of one tree, built in the scratch folder."""

    context: BuildContext
    program: str
    timeout: float
    # What CMake found out about the compilers, by file. It takes longer than all the rest of a configuration.
    detected: dict[str, bytes] = field(default_factory=dict)

    def run(self, *command: str) -> str:
        """Run a command in the scratch folder, and return its output. Raise `Broken` if it fails."""
        finished = self.context.shell.run(command, self.context.scratch, timeout=self.timeout)
        return finished.checked(command[0]).stdout

    def configure(self, options: Mapping[str, str]) -> None:
        """Run CMake. It starts from `detected`, or fills it if it is empty."""
        scratch = self.context.scratch
        if not (scratch / _CACHE).exists():
            # Another build's thread may be filling it.
            for name, content in list(self.detected.items()):
                write_whole(scratch / name, content)
        definitions = (f"-D{name}={value}" for name, value in options.items())
        trace = ("--trace-expand", "--trace-format=json-v1", f"--trace-redirect={_TRACE}")
        self.run("cmake", "-S", str(self.context.source), "-B", ".", "-G", "Ninja", *trace, *definitions)
        if not self.detected:
            found = {
                str(path.relative_to(scratch)): path.read_bytes() for path in scratch.glob(_COMPILER_FACTS)
            }
            found[_CACHE] = b"".join(_CMAKES_OWN_ENTRY.findall((scratch / _CACHE).read_bytes()))
            self.detected.update(found)

    def build(self) -> None:
        """Compile and link the program."""
        self.run("ninja", "-j", str(self.context.jobs), self.program)

    def keep(self) -> None:
        """Gather the program and its libraries in one folder, whichever folders this era builds them in."""
        program = self.context.scratch / "bin" / (self.program + native.PROGRAM_SUFFIX)
        if not program.is_file():
            raise Broken(f"the build made no bin/{self.program}")
        paths = [program]
        for pattern in _LOADED_AT_LAUNCH:
            paths += self.context.scratch.rglob(pattern)
        for path in paths:
            kept = self.context.keep / path.name
            kept.unlink(missing_ok=True)
            shutil.copy2(path, kept, follow_symlinks=False)

    def proven_inputs(self, files: Collection[str]) -> set[str] | None:
        """Return those of the tree's `files` that the build read, or None if it may have read any."""
        dependencies = self.run("ninja", "-t", "deps")
        needed = self._ask_ninja("inputs", self.program)
        read_by_cmake, commands = self._read_trace()
        named = {
            *map(str.strip, dependencies.splitlines()),
            *needed,
            *self._ask_ninja("query", "build.ninja"),
        }
        inputs = self._in_tree(named, files)
        for path in files:
            if any(self.context.source / each in read_by_cmake for each in _with_parents(path)):
                inputs.add(path)

        with_dependency_lists = set(re.findall(r"^(.+): #deps [1-9]", dependencies, re.MULTILINE))
        unlisted_objects = {name for name in needed if name.endswith(".o")} - with_dependency_lists
        outputs = sorted(unlisted_objects | self._ask_ninja("targets", "rule", "CUSTOM_COMMAND"))
        # Which of them ran is told by their commands: Ninja 1.11 lists no input behind a phony target.
        commands += self._ask_ninja("commands", "-s", *outputs) & self._ask_ninja("commands", self.program)
        commands = [command for command in commands if not _DECORATIVE.search(command)]
        if not commands:
            return inputs
        if all(map(self._stays_in_ggml, commands)):
            return inputs | _ggml_as_built(files, inputs)
        return None

    def _ask_ninja(self, *tool: str) -> set[str]:
        """Return the lines that one of Ninja's tools prints."""
        return {line.strip(" |'") for line in self.run("ninja", "-t", *tool).splitlines()}

    def _in_tree(self, names: Collection[str], files: Collection[str]) -> set[str]:
        """Return the named files of the tree. A link counts with its target, and a submodule as a whole."""
        found: set[str] = set()
        for resolve in (os.path.normpath, os.path.realpath):
            source = resolve(self.context.source) + os.sep
            for name in names:
                path = resolve(self.context.scratch / name)
                if path.startswith(source):
                    found.update(each for each in _with_parents(path.removeprefix(source)) if each in files)
        return found

    def _read_trace(self) -> tuple[set[Path], list[str]]:
        """Return the paths that the tree's CMake code read, and the commands that it ran on the tree."""
        source = str(self.context.source)
        read: set[Path] = set()
        commands = []
        with (self.context.scratch / _TRACE).open(errors="replace") as trace:
            calls = [json.loads(line) for line in trace if _MAY_READ_THE_TREE.search(line)]
        for call in calls:
            if not call["file"].startswith(source):
                continue
            name = call["cmd"].lower()
            args = ";".join(call["args"]).split(";")
            if name == "file" and args[0] not in _READS_NO_CONTENT:
                folder = Path(call["file"]).parent
                read.update(Path(os.path.normpath(folder / arg)) for arg in args[1:] if arg)
            is_run = name == "execute_process" or (name == "add_custom_command" and "TARGET" in args)
            runs_git = any(Path(arg).name == "git" for arg in args)
            command = " ".join(args)
            if is_run and not runs_git and source in command:
                commands.append(command)
        return read, commands

    def _stays_in_ggml(self, command: str) -> bool:
        """Return whether a command is ggml's. As a project of its own, ggml can count on no other file."""
        source = self.context.source
        # CMake adds this part itself, and it names the whole tree.
        command, _, _ = command.partition(" -E cmake_transform_depfile ")
        names_ggml = f"{source}/ggml/" in command or f"{self.context.scratch}/ggml/" in command
        return names_ggml and str(source) not in command.replace(f"{source}/ggml/", "")


def _with_parents(path: str) -> Iterator[str]:
    yield path
    yield from map(str, PurePosixPath(path).parents)


def _ggml_as_built(files: Collection[str], inputs: Set[str]) -> set[str]:
    """Return all of ggml's files but those of the backends of which nothing was read."""
    backend_folders = {path: _BACKEND_FOLDER.match(path) for path in files if path.startswith("ggml/")}
    built = {folder[0] for path, folder in backend_folders.items() if folder and path in inputs}
    return {path for path, folder in backend_folders.items() if not folder or folder[0] in built}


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

    def likely_parts(self, architecture: str) -> set[str]:
        parts = set()
        for name in (architecture, architecture.replace("_", "-")):
            parts |= {f"src/models/{name}.cpp", f"src/models/{name}-iswa.cpp"}
        return parts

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
        left_out = self._compile(ninja, options | users_options, _optional_files(files, self.tool))
        ninja.keep()
        # The proof compares paths as text, and Windows's tools spell one path in several ways.
        inputs = None if host.IS_WINDOWS else ninja.proven_inputs(files)
        if inputs is None:
            return BuildInfo()
        inputs -= left_out
        return BuildInfo(digest([(path, files[path]) for path in sorted(inputs)]), frozenset(inputs))

    def _compile(self, ninja: NinjaBuild, options: Mapping[str, str], host_files: Sequence[str]) -> set[str]:
        """Make a lean build if one is asked for and works, or else a whole one. Return what it leaves out."""
        context = ninja.context
        if context.parts:
            # These are the build type's own flags, which LDFLAGS and CMake's trial programs do not use.
            name = f"CMAKE_EXE_LINKER_FLAGS_{options['CMAKE_BUILD_TYPE'].upper()}"
            # A whole build after a failed lean one has to clear them in CMake's cache.
            options = {name: "", **options}
            lean_options = {**options, name: f"{options[name]} {LINKER_FLAGS}"}
            lean = LeanBuild(context, context.scratch, host_files, self.target.backend)
            if lean.run(partial(ninja.configure, lean_options), ninja.build):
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
    if target.backend == "metal":
        wanted |= {"GGML_METAL_EMBED_LIBRARY": "ON", "LLAMA_METAL_EMBED_LIBRARY": "ON"}
    options |= {name: value for name, value in wanted.items() if name in declared}
    options |= _backend_option(declared, target)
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


def _optional_files(files: Iterable[str], tool: str) -> list[str]:
    pattern = re.compile(rf"({_OPTIONAL_FOR_ANY_TOOL}|{_OPTIONAL_FOR_TOOL.get(tool, '')})\.cpp")
    return [path for path in files if pattern.fullmatch(path)]
