"""The output check by llama-perplexity."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.projects.ggml_runtime import ALL_LAYERS, program_command
from perfbisect.projects.llama_cpp.programs import program_name
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading, Workload

_SENTENCE = "A river runs down from the hills and the people of the town count {} boats on the water. "
_TEXT = "".join(_SENTENCE.format(number * number) for number in range(120))
_SIZES = ("--chunks", "2", "-c", "256", "-b", "256")


class Perplexity(Workload):
    """The output check: what a build computes, as the perplexity of a fixed text."""

    revision = 1

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        name = program_name(self.repository, build.tree, "perplexity")
        layers = 0 if self.target.backend == "cpu" else ALL_LAYERS
        shell = shell.loading_from(build.folder)
        with tempfile.TemporaryDirectory(dir=build.folder) as folder:
            text = Path(folder) / "text"
            text.write_bytes(_TEXT.encode())
            command = program_command(self, build, name)
            command += ["-f", str(text.relative_to(build.folder)), *_SIZES, "-ngl", str(layers)]
            finished = shell.run(command, build.folder, timeout=timeout).checked(name)
        # Each chunk prints the running figure, also when it is not a number and no final estimate follows.
        figures = re.findall(r"\[\d+\](-?(?:[\d.]+|nan|inf)),", finished.stdout + finished.stderr)
        if not figures:
            raise Broken(f"{name} printed no perplexity", finished.log)
        # The program may exit before its logger has printed the last one.
        return Reading(output=f"perplexity {figures[0]}")
