"""What a build computes, as the perplexity of a fixed text."""

import re
import tempfile
from pathlib import Path

from perfbisect.errors import Broken
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Build, Setup

_SENTENCE = "A river runs down from the hills and the people of the town count {} boats on the water. "
_TEXT = "".join(_SENTENCE.format(number * number) for number in range(120))


def perplexity_program(setup: Setup, tree: str) -> str:
    renamed = any(
        "llama-perplexity" in (setup.repository.read(tree, f"{folder}/perplexity/CMakeLists.txt") or "")
        for folder in ("tools", "examples")
    )
    return "llama-perplexity" if renamed else "perplexity"


def perplexity(setup: Setup, build: Build, shell: Shell) -> str:
    assert setup.model
    program = build.folder / perplexity_program(setup, build.tree)
    with tempfile.TemporaryDirectory(dir=build.folder) as folder:
        text = Path(folder) / "text"
        text.write_text(_TEXT)
        command = [str(program), "-m", str(setup.model.path), "-f", str(text), "-c", "256", "-b", "256"]
        command += ["--chunks", "2", "-ngl", "0" if setup.target.backend == "cpu" else "999"]
        finished = shell.run(command, build.folder, timeout=setup.config.workload.timeout).checked(
            program.name
        )
    # Each chunk prints the running figure, also when it is not a number and no final estimate follows.
    figures = re.findall(r"\[\d+\](-?(?:[\d.]+|nan|inf)),", finished.stdout + finished.stderr)
    if not figures:
        raise Broken(f"{program.name} printed no perplexity", finished.log)
    return f"perplexity {figures[-1]}"
