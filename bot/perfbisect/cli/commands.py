"""What each command does with its options."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from perfbisect.cli import model, stored
from perfbisect.cli.arguments import Invocation
from perfbisect.cli.clean import clean
from perfbisect.cli.delivery import run_and_deliver
from perfbisect.cli.demo import demo_request
from perfbisect.cli.doctor import run_doctor
from perfbisect.cli.failures import printable
from perfbisect.cli.resume import stored_invocation
from perfbisect.commands.bisect import bisect
from perfbisect.commands.change import in_own_clone
from perfbisect.commands.check import check
from perfbisect.commands.compare import compare
from perfbisect.commands.plan import ModelPlan, make_plan
from perfbisect.config import Config, find_config, find_config_of_clone, load_config
from perfbisect.errors import BadInput
from perfbisect.inputs.addresses import split_range
from perfbisect.machine.targets import resolve_targets
from perfbisect.options import Options
from perfbisect.quantities import format_duration, format_size
from perfbisect.report.document import plural
from perfbisect.request import Request
from perfbisect.system.secrets import shown_command


def _config(named: Path | None) -> Config:
    path = find_config(named)
    config = load_config(path)
    if path:
        print(f"Using the config {path}.", file=sys.stderr)
    return config


def _request(invocation: Invocation, config: Config) -> Request:
    operands, options = invocation.operands, invocation.options
    if not operands:
        raise BadInput("Give two versions, the older first, or only the slow one. See `perfbisect --help`.")
    good, bad = (split_range(operands[0]) if len(operands) == 1 else None) or (operands[0], operands[-1])
    words, resumes = invocation.words, invocation.resumes
    return Request(good, bad, config, options, words, resumes, looks_back=invocation.looks_back)


def _with_request(work: Callable[[Request], int], invocation: Invocation) -> int:
    config = _config(invocation.options.config)
    if invocation.options.from_ is None:
        return work(_request(invocation, config))
    from perfbisect.cli.from_report import invocation_from

    invocation, made = invocation_from(invocation, config)
    command = (
        f"From the report: {shown_command(['perfbisect', *invocation.words[invocation.command == 'plan' :]])}"
    )
    try:
        request = replace(_request(invocation, config), made_command=command)
        return work(replace(request, notices=tuple(made.notices), reported=tuple(made.reported)))
    except BadInput as error:
        raise BadInput("\n".join([str(error), command, *made.notices])) from error


def _plan(request: Request) -> int:
    plan = make_plan(request)
    if request.options.json:
        print(json.dumps(plan.model_dump(), indent=2))
        return 0
    print(printable("\n".join(plan.notices)))
    for each in plan.reported:
        figures = " to ".join("?" if x is None else f"{x:g}" for x in (each.before, each.after))
        print(f"Reported: {each.metric} {figures} t/s")
    counts = f"{plural(plan.candidates, 'candidate')} of {plural(plan.commits, 'commit')}"
    print(f"{plan.project} in {plan.repo}: {counts}.")
    for target in plan.targets:
        work = f"{plural(target.builds, 'build')}, {target.launches} launches"
        time = "" if target.seconds is None else f", {format_duration(target.seconds)}"
        print(f"{target.name} ({target.backend}): about {work}{time}")
        print(f"  {target.workload}")
        if target.model:
            print(f"  {_model_text(target.model)}")
        if target.sweep_cells:
            print(f"  If the ends do not differ, --sweep tries up to {target.sweep_cells} other choices.")
            print("  Their time, and the disk for their models, come on top of these figures.")
    if plan.forecast.seconds is None:
        done = "fetched a release" if request.options.releases else "built the project"
        print(f"The time can be forecast once this machine has {done}.")
    return 0


def _model_text(model: ModelPlan) -> str:
    what = "a twin, with random weights" if model.twin else "generated" if model.generated else "real weights"
    fetched = f"{format_size(model.download)} to download" if model.download else "nothing to download"
    if model.twin and model.download:
        fetched = f"only its header is downloaded, {format_size(model.download)}"
    size = f"{format_size(model.size)}; {fetched}" if model.size else "all of it to download"
    return f"Model: {model.name}, {what}, {size}" + ", still to be written" * bool(model.write) + "."


def _doctor(options: Options) -> int:
    config = _config(options.config)
    return run_doctor(
        config, resolve_targets(config, options), options.against, options.json, releases=options.releases
    )


def _of_a_branch(invocation: Invocation) -> Request:
    options = invocation.options
    path = options.config or find_config_of_clone()
    config = load_config(find_config(path)) if invocation.command == "watch" else _config(path)
    name = "".join(invocation.operands)
    if invocation.operands and not name.strip():
        raise BadInput("The version is empty. Leave it out, or give a branch.")
    return Request(options.base or "", name, config, options, invocation.words, invocation.resumes)


def _watch(invocation: Invocation) -> int:
    from perfbisect.cli.watch import run_watch

    return run_watch(_of_a_branch(invocation), with_progress=sys.stderr.isatty())


def _init(invocation: Invocation) -> int:
    from perfbisect.cli.init import run_init

    return run_init(invocation.options)


def _resume(given: Invocation) -> int:
    invocation = stored_invocation(next(iter(given.operands), None), given.options)
    return COMMANDS[invocation.command](invocation)


COMMANDS: dict[str, Callable[[Invocation], int]] = {
    "run": partial(_with_request, partial(run_and_deliver, bisect)),
    "compare": partial(_with_request, partial(run_and_deliver, compare)),
    "check": lambda given: run_and_deliver(check, in_own_clone(_of_a_branch(given))),
    "watch": _watch,
    "init": _init,
    "plan": partial(_with_request, _plan),
    "doctor": lambda given: _doctor(given.options),
    "demo": lambda given: run_and_deliver(bisect, demo_request(given.options, given.words)),
    "runs": lambda given: stored.list_runs(given.options),
    "resume": _resume,
    "report": lambda given: stored.report("".join(given.operands), given.options),
    "model": lambda given: model.write("".join(given.operands), given.options, _config(given.options.config)),
    "clean": lambda given: clean(given.options),
}
