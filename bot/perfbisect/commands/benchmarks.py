"""The request, as a checked benchmark for each target. Needs no compiler and no weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perfbisect.commands.model import checked_model
from perfbisect.errors import BadInput
from perfbisect.machine.targets import Target, resolve_targets
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.workloads.workload import Workload


class Checked(NamedTuple):
    benchmark: Workload
    model: ModelChoice | None


def checked_benchmarks(request: Request, commits: CommitRange) -> tuple[list[Checked], list[str]]:
    """Also gives notices about the user's arguments."""
    config, options = request.config, request.options
    if options.request is not None and options.request not in config.requests:
        known = ", ".join(config.requests) or "none"
        raise BadInput(f"The config has no [requests.{options.request}]. It has: {known}.")
    if not (needs_model := commits.project.needs_model) and (
        options.model or options.cmake or options.layers
    ):
        raise BadInput(
            "--model, --layers and --cmake are for llama.cpp and KoboldCpp. Use the config's commands."
        )
    if options.sweep and not needs_model:
        raise BadInput("--sweep knows no settings of this workload. Give your own after `--` instead.")
    benchmarks = [benchmark_on(target, request, commits) for target in resolve_targets(config, options)]
    notices = [notice for benchmark in benchmarks for notice in check(benchmark, request, commits)]
    checked = [Checked(x, checked_model(x, request, commits) if needs_model else None) for x in benchmarks]
    notices += [notice for _, model in checked if model for notice in model.notices]
    return checked, list(dict.fromkeys(notices))


def benchmark_on(target: Target, request: Request, commits: CommitRange) -> Workload:
    options = replace(request.options, args=(*target.table.args, *request.options.args))
    return commits.project.benchmark(options)(commits.repository, target, request.config, options)


def check(benchmark: Workload, request: Request, commits: CommitRange) -> Sequence[str]:
    """Notices, or `BadInput` unless both ends can be built and run as asked."""
    commits.project.build_source(benchmark, request.options).check([commits.good, commits.bad])
    return benchmark.check([commits.good, commits.bad])
