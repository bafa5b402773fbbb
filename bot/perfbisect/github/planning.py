"""From a maintainer's command to a plan, or to a refusal that says why."""

import math
from contextlib import closing
from dataclasses import replace

from perfbisect.commands.benchmarks import benchmark_on
from perfbisect.commands.benchmarks import check_ends as check_benchmark
from perfbisect.commands.opening import open_versions, with_pasted_command
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.bases import fork_point
from perfbisect.git.repository import Repository
from perfbisect.github.api import GitHubClient
from perfbisect.github.arguments import allowed_arguments
from perfbisect.github.command import ACCEPT, Command, choose
from perfbisect.github.plan import JobPlan
from perfbisect.github.pull_requests import accepted_commits, named_pull_request, pull_request_to_check
from perfbisect.github.trigger import Trigger
from perfbisect.github.trust import allowed_tips, check_ends, open_history
from perfbisect.machine.targets import Target
from perfbisect.models.choice import GENERATED, TWIN, plainly
from perfbisect.options import Options, read_options
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.llama_cpp.bench import LlamaBench
from perfbisect.projects.llama_cpp.ops import BackendOps
from perfbisect.projects.llama_cpp.server import LlamaServer
from perfbisect.projects.names import OPS
from perfbisect.projects.project import Project
from perfbisect.quantities import format_duration, parse_duration
from perfbisect.request import Request


def served_targets(config: Config) -> list[str]:
    return [name for name, table in config.targets.items() if table.runs_on]


def make_job_plan(command: Command, trigger: Trigger, config: Config, api: GitHubClient) -> JobPlan:
    targets = _targets(command, config)
    options = {option: value for option, value in command.options.items() if option != ACCEPT}
    if "--model" in options:
        options["--model"] = _model(options["--model"], config)
    if "--request" in options:
        options["--request"] = choose("request", options["--request"], config.requests)
    budget = _budget(options.pop("--budget", None), config)
    find_pull = pull_request_to_check if command.verb == "check" else named_pull_request
    pull, versions = find_pull(command, trigger, config, api), command.ends
    pull_head = pull.head if pull else None
    if pull_head:
        with closing(open_history(config, trigger.repository, pull_head)) as history:
            if command.verb == "check":
                command, versions = (
                    replace(command, ends=[pull_head]),
                    [_merge_base(history, config, pull_head), pull_head],
                )
    given, looks_back = read_options(options), len(versions) == 1
    request = Request(versions[0], versions[-1], config, given, looks_back=looks_back)
    commits = open_versions(request, ordered=command.verb == "run")
    with closing(commits.repository):
        if looks_back:
            commits = commits.along(commits.line[-1 - config.github.max_commits :])
        check_ends(commits.repository, config, (commits.good, commits.bad), pull_head)
        if commits.good == commits.bad:
            raise BadInput(f"Both versions are {commits.good[:9]}. Name two different ones.")
        if command.verb == "run" and not looks_back and commits.count > config.github.max_commits:
            raise BadInput(
                f"That range has {commits.count} commits, and github.max_commits allows "
                f"{config.github.max_commits}. Choose ends that are closer together."
            )
        args = allowed_arguments(command.args, _program(commits.project, given), config.github)
        request, _ = with_pasted_command(replace(request, options=replace(given, args=tuple(args))), commits)
        ends = replace(commits, line=[commits.bad] * 2) if looks_back else commits
        # Refuse here what the runner would refuse after its wait in the queue.
        for name in targets:
            table = config.targets[name]
            # Not resolve_target, which would run the target's wrapper on this machine.
            target = Target(name, table.backend or "cpu", table, table.env, (), table.arch)
            if table.backend or commits.project.kind == "custom":
                check_benchmark(benchmark_on(target, request, commits), request, ends)
        return JobPlan(
            repository=trigger.repository,
            issue=trigger.issue,
            comment=trigger.comment,
            asker=trigger.asker,
            verb=command.verb if command.verb in ("compare", "check") else "run",
            repo=commits.repository.name,
            project=commits.project.kind,
            good=commits.good,
            bad=commits.bad,
            looks_back=looks_back,
            labels=(commits.label(commits.good), commits.label(commits.bad)),
            pull_head=pull_head,
            accepted=accepted_commits(pull, command, commits, config) if pull else [],
            commits=commits.count,
            steps=math.ceil(math.log2(len(commits.line) - 1)),
            targets=targets,
            options=options,
            args=args,
            budget=budget,
            notices=commits.notices,
            resolutions=commits.resolutions,
        )


def matrix(plan: JobPlan, config: Config) -> dict[str, list[dict[str, object]]]:
    shared = {
        "false_blame": config.search.false_blame / len(plan.targets),
        "timeout_minutes": plan.timeout_minutes,
    }
    return {"include": [{"target": t, "runs_on": config.targets[t].runs_on, **shared} for t in plan.targets]}


def needed_targets(config: Config) -> list[str]:
    if served := served_targets(config):
        return served
    raise BadInput("No target has a runner. Give a [targets.NAME] table of config.toml its runs_on.")


def _merge_base(history: Repository, config: Config, head: str) -> str:
    if not history.find_commit(head):
        raise BadInput(
            f"The head, {head[:9]}, cannot be fetched without a token. The repository must be public."
        )
    if not (base := fork_point(history, head, list(allowed_tips(history, config).values()))):
        raise BadInput("This pull request has no history in common with the branches of github.branches.")
    if base == head:
        raise BadInput(
            "All of this pull request is on an allowed branch already, so there is no change to check."
        )
    return base


def _targets(command: Command, config: Config) -> list[str]:
    served = needed_targets(config)
    return list(dict.fromkeys(choose("target", name, served) for name in command.targets)) or served


def _model(typed: str, config: Config) -> str:
    """Never a path or an address: only what the config names, its twin, or a generated shape."""
    model = "" if typed in config.models else plainly(typed)
    if model.startswith(GENERATED):
        return model
    if model.startswith(TWIN):
        return TWIN + choose("model", model.removeprefix(TWIN), config.models)
    return choose("model", typed, config.models)


def _budget(text: str | None, config: Config) -> float:
    seconds = parse_duration(text) if text else config.github.budget
    if seconds > config.github.max_budget:
        raise BadInput(
            f"A budget of {format_duration(seconds)} is over github.max_budget, "
            f"{format_duration(config.github.max_budget)}. A repeated comment resumes its run."
        )
    return seconds


def _program(project: Project, options: Options) -> str:
    programs = {
        LlamaBench: "llama-bench",
        LlamaServer: "llama-server",
        KoboldServer: "koboldcpp.py",
        BackendOps: OPS,
    }
    return programs.get(project.benchmark(options), "this project's workload")
