"""perfbisect resume: the command of a stored run, in its folder and at the commits that it had then."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from perfbisect.cli.arguments import Invocation, parse
from perfbisect.cli.run_summary import stored_result
from perfbisect.cli.stored import find_run
from perfbisect.errors import BadInput
from perfbisect.options import Options


def stored_invocation(name: str | None, given: Options) -> Invocation:
    """Changes to the run's folder. The options that are `given` replace the run's own."""
    run = find_run(name)
    if not run.command:
        raise BadInput(f"The release that began run {run.id} did not keep its command. Give that again.")
    if not run.folder:  # the first release kept only the command of its report, which names no local path
        result = stored_result(run)
        if result and result.exit_code() == 0:
            return replace(parse(["report", run.id]), options=given)
        if not (result and _finds_its_repository(run.command, result.repo)):
            raise BadInput(
                f"The release that began run {run.id} did not keep its command whole, nor its folder. "
                f"Give it again. Without local paths, it was: {run.command}"
            )
    where = f" in {run.folder}" if run.folder else ""
    if "***" in run.command:
        raise BadInput(
            f"Run {run.id} had a secret, which was not kept. Put it in place of ***{where}: {run.command}"
        )
    stored, out = parse(shlex.split(run.command)[1:]), given.out and given.out.absolute()
    if run.folder and not Path(run.folder).is_dir():
        raise BadInput(f"The folder of run {run.id}, {run.folder}, is gone. Its command was: {run.command}")
    os.chdir(run.folder or ".")
    changes = {
        name: value
        for name, value in vars(replace(given, out=out)).items()
        if value != getattr(Options(), name)
    }
    ends = (run.good, run.bad) if run.good and run.bad else ()
    operands = ends[stored.looks_back :] or stored.operands
    options = replace(stored.options, fresh=False, **changes)
    if stored.command == "check":
        operands, options = ends[1:], replace(options, base=run.good)
    elif stored.command == "watch":  # which goes on by itself
        operands = stored.operands
    return replace(stored, operands=operands, options=options, resumes=run.id)


def _finds_its_repository(command: str, name: str) -> bool:
    """Tell whether the command has the repository's URL, or we are in a clone of that name."""
    folders = (Path.cwd(), *Path.cwd().parents)
    is_in_the_clone = any(folder.name == name and (folder / ".git").exists() for folder in folders)
    return is_in_the_clone or "--repo" in shlex.split(command)
