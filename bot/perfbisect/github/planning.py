"""From a maintainer's command to a plan, or to a refusal that says why."""

import math
import re
from contextlib import closing

from perfbisect.bisection.request import Request
from perfbisect.bisection.scope import Scope, open_scope
from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.github.api import Api
from perfbisect.github.arguments import allowed_arguments
from perfbisect.github.command import Command, choose
from perfbisect.github.plan import Plan
from perfbisect.github.trigger import Trigger
from perfbisect.github.trust import check_ends, open_history
from perfbisect.lab.targets import Target
from perfbisect.projects.base import Setup
from perfbisect.quantities import format_duration, parse_duration


def served_targets(config: Config) -> list[str]:
    return [name for name, table in config.targets.items() if table.runs_on]


def make_plan(command: Command, trigger: Trigger, config: Config, api: Api) -> Plan:
    targets = _targets(command, config)
    options = dict(command.options)
    for option, names in (("--model", config.models), ("--request", config.requests)):
        if option in options:
            options[option] = choose(option.removeprefix("--"), options[option], names)
    budget = _budget(options.pop("--budget", None), config)
    pull_head = _pull_head(command, trigger, config, api)
    if pull_head:
        open_history(config, trigger.repository, pull_head).close()
    first, second = command.ends
    scope = open_scope(Request(first, second, config), ordered=command.verb == "run")
    with closing(scope.repository):
        check_ends(scope.repository, config, (scope.good, scope.bad), pull_head)
        if scope.good == scope.bad:
            raise BadInput(f"Both versions are {scope.good[:9]}. Name two different ones.")
        if command.verb == "run" and scope.commits > config.github.max_commits:
            raise BadInput(
                f"That range has {scope.commits} commits, and github.max_commits allows "
                f"{config.github.max_commits}. Choose ends that are closer together."
            )
        args = allowed_arguments(command.args, _program(scope, options), config.github)
        for name in targets:
            _check_workload(scope, config, name, options, args)
        return Plan(
            repository=trigger.repository,
            issue=trigger.issue,
            comment=trigger.comment,
            asker=trigger.asker,
            verb="compare" if command.verb == "compare" else "run",
            repo=scope.repository.name,
            project=scope.project.kind,
            good=scope.good,
            bad=scope.bad,
            labels=(scope.label(scope.good), scope.label(scope.bad)),
            pull_head=pull_head,
            commits=scope.commits,
            steps=math.ceil(math.log2(len(scope.line) - 1)),
            targets=targets,
            options=options,
            args=args,
            budget=budget,
            notices=scope.notices,
            resolutions=scope.resolutions,
        )


def matrix(plan: Plan, config: Config) -> dict[str, list[dict[str, object]]]:
    shared = {
        "false_blame": config.search.false_blame / len(plan.targets),
        "timeout_minutes": plan.timeout_minutes,
    }
    return {"include": [{"target": t, "runs_on": config.targets[t].runs_on, **shared} for t in plan.targets]}


def _targets(command: Command, config: Config) -> list[str]:
    served = served_targets(config)
    if not served:
        raise BadInput("No target has a runner. Give a [targets.NAME] table of config.toml its runs_on.")
    return list(dict.fromkeys(choose("target", name, served) for name in command.targets)) or served


def _budget(text: str | None, config: Config) -> float:
    seconds = parse_duration(text) if text else config.github.budget
    if seconds > config.github.max_budget:
        raise BadInput(
            f"A budget of {format_duration(seconds)} is over github.max_budget, "
            f"{format_duration(config.github.max_budget)}. A repeated comment resumes its run."
        )
    return seconds


def _pull_head(command: Command, trigger: Trigger, config: Config, api: Api) -> str | None:
    """Only the full hash will do: a name could move after the maintainer has read the code."""
    hashes = [end.lower() for end in command.ends if re.fullmatch(r"[0-9a-fA-F]{40}", end)]
    if not (config.github.pull_requests and hashes):
        return None
    repository = api.github.get_repo(trigger.repository)
    if not api.call(lambda: repository.get_issue(trigger.issue).raw_data.get("pull_request")):
        return None
    head = api.call(lambda: repository.get_pull(trigger.issue).head.sha)
    return head if head in hashes else None


def _program(scope: Scope, options: dict[str, str]) -> str:
    if scope.project.kind == "llama.cpp":
        server = options.get("--workload") == "server" or options.get("--metric") == "load_time"
        return "llama-server" if server else "llama-bench"
    return "koboldcpp.py" if scope.project.kind == "koboldcpp" else "this project's workload"


def _check_workload(
    scope: Scope, config: Config, name: str, options: dict[str, str], args: list[str]
) -> None:
    """Refuse here what the runner would refuse after its wait in the queue."""
    table = config.targets[name]
    prompt, gen = (options.get(f"--{phase}-tokens") for phase in ("prompt", "gen"))
    setup = Setup(
        config,
        scope.repository,
        # Not resolve_target, which would run the target's wrapper on this machine.
        Target(name, table.backend or "cpu", table, table.env, (), table.arch),
        model=None,
        args=(*table.args, *args),
        workload=options.get("--workload"),
        prompt_tokens=int(prompt) if prompt else None,
        gen_tokens=int(gen) if gen else None,
        request=config.requests.get(options.get("--request", ""), {}),
        metric=options.get("--metric"),
    )
    if table.backend or scope.project.kind == "custom":
        scope.project(setup).check_workload([scope.good, scope.bad])
