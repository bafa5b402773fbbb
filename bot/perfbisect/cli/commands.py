"""What each command does with its options."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from perfbisect.bisection.compare import compare
from perfbisect.bisection.plan import make_plan
from perfbisect.bisection.request import Request
from perfbisect.bisection.run import bisect
from perfbisect.bisection.setups import resolve_targets
from perfbisect.cli import stored
from perfbisect.cli.delivery import run_and_deliver
from perfbisect.cli.demo import demo_request
from perfbisect.cli.doctor import run_doctor
from perfbisect.config.load import find_config, load_config
from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.history.versions import split_range
from perfbisect.quantities import format_duration


def _config(options: Namespace) -> Config:
    path = find_config(options.config)
    config = load_config(path)
    if path:
        print(f"Using the config {path}.", file=sys.stderr)
    return config


def _request(options: Namespace) -> Request:
    operands = options.operands
    ends = (split_range(operands[0]) if len(operands) == 1 else None) or operands
    if len(ends) == 1 and options.command == "compare":
        ends = ends * 2
    if len(ends) != 2:
        raise BadInput("Give two versions, the older first: perfbisect GOOD BAD. See `perfbisect --help`.")
    if options.prompt_tokens == 0 and options.gen_tokens == 0:
        raise BadInput("With --prompt-tokens 0 and --gen-tokens 0 there is nothing to measure.")
    return Request(
        good=ends[0],
        bad=ends[1],
        config=_config(options),
        repo=options.repo,
        project=options.project,
        targets=tuple(options.target),
        backend=options.backend,
        devices=options.devices,
        model=options.model,
        workload=options.workload,
        prompt_tokens=options.prompt_tokens,
        gen_tokens=options.gen_tokens,
        request=options.request,
        metric=options.metric,
        find=options.find,
        patches=tuple(options.patch),
        cmake=tuple(options.cmake),
        args=tuple(options.args),
        budget=options.budget,
        false_blame=options.false_blame,
        fresh=options.fresh,
        explain=bool(options.explain),
        sweep=bool(options.sweep),
        full_builds=options.full_builds,
        allow_huge_gap=bool(options.allow_huge_gap),
        config_name=options.config and Path(options.config).name,
    )


def _plan(options: Namespace) -> int:
    plan = make_plan(_request(options))
    if options.json:
        print(plan.model_dump_json(indent=2))
        return 0
    print(*plan.notices, sep="\n")
    print(f"{plan.project} in {plan.repo}: {plan.candidates} candidates of {plan.commits} commits.")
    for target in plan.targets:
        work = f"{target.builds} builds, {target.launches} launches"
        time = "" if target.seconds is None else f", {format_duration(target.seconds)}"
        print(f"{target.name} ({target.backend}): about {work}{time}")
        print(f"  {target.workload}")
    if plan.forecast.seconds is None:
        print("The time can be forecast once this machine has built the project.")
    return 0


def _doctor(options: Namespace) -> int:
    config = _config(options)
    targets = resolve_targets(
        config, options.target, {"backend": options.backend, "devices": list(options.devices)}
    )
    return run_doctor(config, targets, options.against, options.json)


def _demo(options: Namespace) -> int:
    request = replace(demo_request(), budget=options.budget, fresh=options.fresh, explain=options.explain)
    return run_and_deliver(bisect, request, options)


def _version(_options: Namespace) -> int:
    print(f"perfbisect {version('perfbisect')}")
    return 0


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "run": lambda options: run_and_deliver(bisect, _request(options), options),
    "compare": lambda options: run_and_deliver(compare, _request(options), options),
    "plan": _plan,
    "doctor": _doctor,
    "demo": _demo,
    "runs": stored.list_runs,
    "report": stored.report,
    "clean": stored.clean,
    "version": _version,
}
