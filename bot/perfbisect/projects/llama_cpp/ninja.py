"""Configure and build one tree with CMake and Ninja, and read back what the build depended on."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from perfbisect.builds.source import BuildContext
from perfbisect.errors import Broken


@dataclass(frozen=True)
class NinjaBuild:
    context: BuildContext
    program: str
    timeout: float

    def run(self, *command: str) -> str:
        context = self.context
        return context.shell.run(command, context.scratch, timeout=self.timeout).checked(command[0]).stdout

    def build(self, options: Mapping[str, str]) -> None:
        definitions = (f"-D{name}={value}" for name, value in options.items())
        self.run("cmake", "-S", str(self.context.source), "-B", ".", "-G", "Ninja", *definitions)
        self.run("ninja", "-j", str(self.context.jobs), self.program)
        self._keep()

    def _keep(self) -> None:
        """Gather the program and its libraries in one folder, whichever folders this era builds them in."""
        scratch, keep = self.context.scratch, self.context.keep
        program = scratch / "bin" / self.program
        if not program.is_file():
            raise Broken(f"the build made no bin/{self.program}")
        patterns = ("lib*.so", "lib*.so.*", "lib*.dylib", "*.metal", "*.metallib", "bin/*.h")
        for path in [program, *(path for pattern in patterns for path in scratch.rglob(pattern))]:
            (keep / path.name).unlink(missing_ok=True)
            shutil.copy2(path, keep / path.name, follow_symlinks=False)

    def inputs(self) -> frozenset[str]:
        """Paths in the tree that the compiler, the build's own commands or CMake read."""
        listings = (
            self.run("ninja", "-t", "deps"),
            self.run("ninja", "-t", "inputs", self.program),
            self.run("ninja", "-t", "query", "build.ninja"),
        )
        named = {line.strip(" |'") for listing in listings for line in listing.splitlines()}
        paths = (Path(os.path.normpath(self.context.scratch / name)) for name in named)
        source = self.context.source
        return frozenset(str(path.relative_to(source)) for path in paths if path.is_relative_to(source))
