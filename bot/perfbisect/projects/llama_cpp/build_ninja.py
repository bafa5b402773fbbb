"""Runs CMake and Ninja on one tree, and proves which files the build read.

Compilers list what they read, and CMake traces it. Any other command only declares its inputs, and the
declaration may fall short: that of Vulkan's shaders lacks the files that they include.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.builds.source import BuildContext
from perfbisect.errors import Broken
from perfbisect.system import native
from perfbisect.system.files import write_whole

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

    def compile_and_link(self) -> None:
        """Do as `build` does, but start the objects in the order in which the manifest has them."""
        # Asked for the program, Ninja starts with the objects that have the most links after them.
        objects = [name for name in self._ask_ninja("inputs", self.program) if name.endswith(".o")]
        if objects:
            self.run("ninja", "-j", str(self.context.jobs), *sorted(objects))
        self.build()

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
        source = self.context.source
        read_in_tree = {
            str(path.relative_to(source)) for path in read_by_cmake if path.is_relative_to(source)
        }
        inputs.update(path for path in files if not read_in_tree.isdisjoint(_with_parents(path)))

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
    while path:
        yield path
        path = path.rpartition("/")[0]
    yield "."


def _ggml_as_built(files: Collection[str], inputs: Set[str]) -> set[str]:
    """Return all of ggml's files but those of the backends of which nothing was read."""
    backend_folders = {path: _BACKEND_FOLDER.match(path) for path in files if path.startswith("ggml/")}
    built = {folder[0] for path, folder in backend_folders.items() if folder and path in inputs}
    return {path for path, folder in backend_folders.items() if not folder or folder[0] in built}
