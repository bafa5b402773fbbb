"""The request, as a checked benchmark for each target. Needs no compiler and no weights."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from perfbisect.commands.model import checked_model
from perfbisect.errors import BadInput
from perfbisect.machine.targets import Target, resolve_targets
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.kinds import named_backend
from perfbisect.request import Request
from perfbisect.workloads.workload import Workload

_ONLY_FROM_SOURCE = "The CMake options apply to source builds, and not to the published binaries."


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
    has_cmake = options.cmake or config.project.cmake or any(x.target.table.cmake for x in benchmarks)
    checked, notices = [], [_ONLY_FROM_SOURCE] * bool(options.releases and has_cmake)
    for benchmark in benchmarks:
        model = checked_model(benchmark, request, commits) if needs_model and benchmark.needs_model else None
        benchmark, unsuited = benchmark.suited_to(model) if model else (benchmark, [])
        notices += [*check_ends(benchmark, request, commits), *_other_backend(benchmark.target, request)]
        notices += [*unsuited, *(model.notices if model else ())]
        checked.append(Checked(benchmark, model))
    return checked, list(dict.fromkeys(notices))


def benchmark_on(target: Target, request: Request, commits: CommitRange) -> Workload:
    options = replace(request.options, args=(*target.table.args, *request.options.args))
    return commits.project.benchmark(options)(commits.repository, target, request.config, options)


def check(benchmark: Workload, request: Request, commits: CommitRange, ends: Sequence[str]) -> list[str]:
    """Notices, or `BadInput` unless both ends can be built and run as asked."""
    return [*commits.project.build_source(benchmark, request.options).check(ends), *benchmark.check(ends)]


def check_ends(benchmark: Workload, request: Request, commits: CommitRange) -> list[str]:
    """Where only GOOD is in the way, the refusal names one that is not."""

    def works(commit: str) -> bool:
        with suppress(BadInput):
            check(benchmark, request, commits, [commit, commits.bad])
            return True
        return False

    try:
        return check(benchmark, request, commits, [commits.good, commits.bad])
    except BadInput as error:
        if len(commits.line) < 3 or not works(commits.line[-2]):
            raise
        first = commits.label(commits.line[bisect_left(commits.line, True, key=works)])
        raise BadInput(f"{error} Or start at {first}, the first where this works.") from error


def _other_backend(target: Target, request: Request) -> list[str]:
    named = {named_backend(request.good), named_backend(request.bad)} - {None}
    if len(named) != 1 or (backend := named.pop()) == target.backend:
        return []
    return [
        f"The versions name {backend} builds, and target {target.name} uses {target.backend}, so it may not "
        f"show the change. Add --backend {backend} where there is such a GPU."
    ]
