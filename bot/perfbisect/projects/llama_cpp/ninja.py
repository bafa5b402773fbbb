"""Configure and build one tree with CMake and Ninja."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from perfbisect.builds.source import BuildContext
from perfbisect.errors import Broken
from perfbisect.system import native
from perfbisect.system.files import write_whole

TRACE = "cmake-trace.json"  # every CMake command of the last configuration, with its arguments
_CACHE, _DETECTED = "CMakeCache.txt", "CMakeFiles/[0-9]*/CMake*.cmake"
# No entry that a tree sets, since one commit's defaults must not reach the next.
_OWN_ENTRY = re.compile(
    rb"^CMAKE_(?:PLATFORM_INFO_INITIALIZED:|EXECUTABLE_FORMAT:|\w+:FILEPATH).*\n", re.MULTILINE
)


@dataclass(frozen=True)
class NinjaBuild:
    context: BuildContext
    program: str
    timeout: float
    # What CMake found out about the compilers, by file. It takes longer than all the rest of a configuration.
    detected: dict[str, bytes] = field(default_factory=dict)

    def run(self, *command: str) -> str:
        context = self.context
        return context.shell.run(command, context.scratch, timeout=self.timeout).checked(command[0]).stdout

    def configure(self, options: Mapping[str, str]) -> None:
        scratch = self.context.scratch
        for name, content in () if (scratch / _CACHE).exists() else list(self.detected.items()):
            write_whole(scratch / name, content)
        definitions = (f"-D{name}={value}" for name, value in options.items())
        trace = ("--trace-expand", "--trace-format=json-v1", f"--trace-redirect={TRACE}")
        self.run("cmake", "-S", str(self.context.source), "-B", ".", "-G", "Ninja", *trace, *definitions)
        if not self.detected:
            found = {str(path.relative_to(scratch)): path.read_bytes() for path in scratch.glob(_DETECTED)}
            self.detected.update(
                {**found, _CACHE: b"".join(_OWN_ENTRY.findall((scratch / _CACHE).read_bytes()))}
            )

    def build(self) -> None:
        self.run("ninja", "-j", str(self.context.jobs), self.program)

    def keep(self) -> None:
        """Gather the program and its libraries in one folder, whichever folders this era builds them in."""
        scratch, keep = self.context.scratch, self.context.keep
        program = scratch / "bin" / (self.program + native.PROGRAM_SUFFIX)
        if not program.is_file():
            raise Broken(f"the build made no bin/{self.program}")
        patterns = ("lib*.so", "lib*.so.*", "lib*.dylib", "bin/*.dll", "*.metal", "*.metallib", "bin/*.h")
        for path in [program, *(path for pattern in patterns for path in scratch.rglob(pattern))]:
            (keep / path.name).unlink(missing_ok=True)
            shutil.copy2(path, keep / path.name, follow_symlinks=False)
