"""Turn a maintainer's command into a plan for the runners' jobs, or refuse it with the reason."""

import base64
import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from perfbisect.commands.preflight import (
    benchmark_on,
    open_versions,
    refuse_unfit_options,
    with_pasted_command,
)
from perfbisect.commands.preflight import check_ends as check_benchmark
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.bases import fork_point
from perfbisect.git.repository import Repository
from perfbisect.github.command import ACCEPT, Command, Trigger, choose
from perfbisect.github.trust import (
    PullRequest,
    accepted_commits,
    allowed_tips,
    check_ends_allowed,
    named_pull_request,
    open_history,
    pull_request_to_check,
    unmerged_commits,
)
from perfbisect.github_client import GitHubClient
from perfbisect.inputs.replay_file import read_replay
from perfbisect.machine.targets import Target
from perfbisect.models.choice import TWIN, canonical_source
from perfbisect.models.generated import GENERATED
from perfbisect.options import read_options
from perfbisect.projects.commit_range import CommitRange
from perfbisect.quantities import format_duration, parse_duration
from perfbisect.request import Request
from perfbisect.result import Result, TargetResult
from perfbisect.sought import SYMPTOMS, Find, with_implied_end
from perfbisect.system.secrets import shown_command

# A job needs this time for the checkout, the installation and the upload, and to wind down after its budget.
_SPARE_MINUTES = 30


class JobPlan(BaseModel):
    """What the gate has accepted, which is all that the later jobs know of the comment."""

    # These say where the comment is, and who wrote it.
    repository: str
    issue: int
    comment: int
    asker: str

    verb: Literal["run", "compare", "check"]
    repo: str  # This repository is bisected.
    project: str
    good: str
    bad: str
    looks_back: bool  # If so, `good` is only the oldest commit that may be tried.
    labels: tuple[str, str]
    pull_head: str | None  # This end may be on no allowed branch.
    accepted: list[str]  # So may these commits, which the asker has been shown.
    commit_count: int
    halvings: int  # A bisection that skips nothing needs this many.
    targets: list[str]
    options: dict[str, str]
    args: list[str]
    budget: float
    notices: list[str]
    # These repeat what was typed, so only the gate's own comment gets them.
    resolutions: list[str] = Field(default_factory=list, exclude=True)

    @property
    def find(self) -> Find:
        return read_options({"--find": self.options.get("--find", "slower")}).find

    def argv(self, targets: Iterable[str]) -> list[str]:
        """Return the words after `perfbisect` that do the same on the command line."""
        words: list[str] = [self.verb]
        if self.verb == "check":
            words += [self.bad, f"--base={self.good}"]
        elif self.looks_back:
            words.append(self.bad)
        else:
            words += [self.good, self.bad]
        words += [f"--target={name}" for name in targets]
        for option, value in self.options.items():
            words.append(f"{option}={value}" if value else option)
        if self.args:
            words += ["--", *self.args]
        return words

    def command(self) -> str:
        """Return the command that reproduces the run on all its targets."""
        return shown_command(["perfbisect", *self.argv(self.targets)])

    def next_comment(self, suggested: str, target: str) -> str | None:
        """Return the comment that asks what a runner's command does. Only its --find is taken on trust."""
        find = re.search(rf"--find[ =]({'|'.join(SYMPTOMS)})\b", suggested)
        if not find:
            return None
        ends = [self.good[:12], self.bad[:12]]
        if self.looks_back:
            ends = ends[1:]
        elif find[1] == self.find:
            ends = ends[:1]  # GOOD has the symptom too, so the search looks back from there.
        options = {name: value for name, value in self.options.items() if name not in ("--metric", "--sweep")}
        return Command("run", ends, [target], options, self.args).as_comment({"--find": find[1]})

    def result(self, targets: list[TargetResult]) -> Result:
        """Return a result that answers the plan's question with these targets."""
        return Result(
            run=f"comment-{self.comment}",
            repo=self.repo,
            kind="bisect" if self.verb == "run" else self.verb,
            project=self.project,
            find=self.find,
            good=self.good,
            bad=self.bad,
            commit_count=self.commit_count,
            command=self.command(),
            targets=targets,
        )

    def encode(self) -> str:
        """Return the plan as one word that no expression or shell can misread."""
        return base64.b64encode(self.model_dump_json().encode()).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(base64.b64decode(text))
        except ValueError as error:
            raise BadInput(
                "PERFBISECT_PLAN does not hold the plan output of the gate job. "
                "Check that all jobs have the same version of perfbisect."
            ) from error


def served_targets(config: Config) -> list[str]:
    """Return the names of the targets that have a runner."""
    return [name for name, table in config.targets.items() if table.runs_on]


def require_served_targets(config: Config) -> list[str]:
    """Return the names of the targets that have a runner, or raise `BadInput` if none has."""
    if served := served_targets(config):
        return served
    raise BadInput("No target has a runner. Give a [targets.NAME] table of config.toml its runs_on.")


def timeout_minutes(budget: float) -> int:
    """Return the time limit of a job that may measure for `budget` seconds."""
    return math.ceil(budget / 60) + _SPARE_MINUTES


def job_matrix(targets: list[str], config: Config, budget: float, **shared: float) -> str:
    """Return the JSON from which a workflow makes a job for each target. Each job also gets `shared`."""
    jobs = [
        {
            "target": name,
            "runs_on": config.targets[name].runs_on,
            "timeout_minutes": timeout_minutes(budget),
            **shared,
        }
        for name in targets
    ]
    return json.dumps({"include": jobs})


def make_job_plan(command: Command, trigger: Trigger, config: Config, api: GitHubClient) -> JobPlan:
    """Check a command and resolve its names. Raise `BadInput` or `NotAccepted` if it may not run."""
    targets = _choose_targets(command, config)
    options = _choose_options(command, config)
    budget = _choose_budget(command, config)
    pull: PullRequest | None
    if command.verb == "check":
        pull = pull_request_to_check(command, trigger, config, api)
    else:
        pull = named_pull_request(command, trigger, config, api)

    versions = list(with_implied_end(command.ends, options.get("--find")))
    pull_head = pull.head if pull else None
    if pull_head:
        # Opening the history fetches the head, so that every verb can resolve it.
        with closing(open_history(config, trigger.repository, pull_head)) as history:
            if command.verb == "check":
                command = replace(command, ends=[pull_head])
                versions = [_merge_base(history, config, pull_head), pull_head]

    request = Request(versions[0], versions[-1], config, read_options(options), looks_back=len(versions) == 1)
    commits = open_versions(request, ordered=command.verb == "run")
    with closing(commits.repository):
        if request.looks_back:
            commits = commits.along(commits.line[-1 - config.github.max_commits :])
        check_ends_allowed(commits.repository, config, (commits.good, commits.bad), pull_head)
        _check_length(commits, config, is_limited=command.verb == "run" and not request.looks_back)
        flag_table = commits.project.benchmark(request.options).flag_table
        args = flag_table.check_comment(command.args, config.github.args, config.github.max_tests)
        _check_workloads(
            replace(request, options=replace(request.options, args=tuple(args))), commits, targets
        )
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
            looks_back=request.looks_back,
            labels=(commits.label(commits.good), commits.label(commits.bad)),
            pull_head=pull_head,
            accepted=accepted_commits(pull, command, commits, config) if pull else [],
            commit_count=commits.count,
            halvings=math.ceil(math.log2(len(commits.line) - 1)),
            targets=targets,
            options=options,
            args=args,
            budget=budget,
            notices=commits.notices,
            resolutions=commits.resolutions,
        )


def check_plan(plan: JobPlan, config: Config) -> None:
    """Check again, on the runner, every commit that the plan might build, and any file that it sends."""
    name = plan.options.get("--replay")
    if name is not None and name not in config.replays:  # It would pass for a path.
        raise BadInput(f"The runner's config has no {name!r} under [replays]. Comment again.")
    with closing(open_history(config, plan.repository, plan.pull_head)) as history:
        check_ends_allowed(history, config, (plan.good, plan.bad), plan.pull_head)
        if plan.verb != "run":
            return
        for sha in unmerged_commits(history, config, [plan.bad]):
            if sha != plan.pull_head and sha not in plan.accepted:
                raise BadInput(f"{sha[:9]} is on no allowed branch, and was not accepted. Comment again.")


def _choose_targets(command: Command, config: Config) -> list[str]:
    served = require_served_targets(config)
    if not command.targets:
        return served
    return list(dict.fromkeys(choose("target", name, served) for name in command.targets))


def _choose_options(command: Command, config: Config) -> dict[str, str]:
    """Return the options that the runners get, with names spelled as in the config."""
    options = {name: value for name, value in command.options.items() if name not in (ACCEPT, "--budget")}
    if "--model" in options:
        options["--model"] = _choose_model(options["--model"], config)
    if "--request" in options:
        options["--request"] = choose("request", options["--request"], config.requests)
    if "--replay" in options:
        options["--replay"] = choose("replay file", options["--replay"], config.replays)
    return options


def _choose_model(typed: str, config: Config) -> str:
    """Return a model that the config names, its twin, or a generated one, but never a path or an address."""
    if typed in config.models:
        return typed
    model = canonical_source(typed)
    if model.startswith(GENERATED):
        return model
    if model.startswith(TWIN):
        return TWIN + choose("model", model.removeprefix(TWIN), config.models)
    return choose("model", typed, config.models)


def _choose_budget(command: Command, config: Config) -> float:
    seconds = config.github.budget
    if "--budget" in command.options:
        seconds = parse_duration(command.options["--budget"])
    if seconds > config.github.max_budget:
        raise BadInput(
            f"A budget of {format_duration(seconds)} is over github.max_budget, "
            f"{format_duration(config.github.max_budget)}. A repeated comment resumes its run."
        )
    return seconds


def _merge_base(history: Repository, config: Config, head: str) -> str:
    if not history.find_commit(head):
        raise BadInput(
            f"The head, {head[:9]}, cannot be fetched without a token. The repository must be public."
        )
    base = fork_point(history, head, list(allowed_tips(history, config).values()))
    if not base:
        raise BadInput("This pull request has no history in common with the branches of github.branches.")
    if base == head:
        raise BadInput(
            "All of this pull request is on an allowed branch already, so there is no change to check."
        )
    return base


def _check_length(commits: CommitRange, config: Config, *, is_limited: bool) -> None:
    if commits.good == commits.bad:
        raise BadInput(f"Both versions are {commits.good[:9]}. Name two different ones.")
    if is_limited and commits.count > config.github.max_commits:
        raise BadInput(
            f"That range has {commits.count} commits, and github.max_commits allows "
            f"{config.github.max_commits}. Choose ends that are closer together."
        )


def _check_workloads(request: Request, commits: CommitRange, targets: list[str]) -> None:
    """Refuse here what a runner would refuse only after its wait in the queue."""
    if replay := request.options.replay:
        if not os.path.lexists(replay) and not replay.is_relative_to(Path.cwd()):
            return  # The file is outside the checkout, so only the runners can have it.
        read_replay(replay)
    request, _ = with_pasted_command(request, commits)
    if request.options.find in SYMPTOMS:
        refuse_unfit_options(request, commits)
    known_ends = commits
    if request.looks_back:
        known_ends = replace(commits, line=[commits.bad, commits.bad])
    for name in targets:
        table = request.config.targets[name]
        if not table.backend and commits.project.kind != "custom":
            continue  # Only the runner can detect its backend.
        # Resolving the target would run its wrapper on this machine.
        target = Target(name, table.backend or "cpu", table, table.env, (), table.arch)
        check_benchmark(benchmark_on(target, request, commits), request, known_ends)
