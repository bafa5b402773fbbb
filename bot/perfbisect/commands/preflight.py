"""From a request as it was typed to its commits and a checked benchmark for each target.

All that can be said against a request is said here, with no compiler and no weights.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from perfbisect.commands.unseen import loadable_generated_model, notices_of_unseen, unseen_commits
from perfbisect.errors import BadInput
from perfbisect.machine.targets import Target, resolve_targets
from perfbisect.models.choice import ModelChoice, TargetMemory, check_memory, choose_model
from perfbisect.models.generated import CONVERSATION_FAMILIES, plainer_model
from perfbisect.projects.commit_range import CommitRange, open_range
from perfbisect.projects.kinds import named_backend, read_command
from perfbisect.projects.names import built_in_titles
from perfbisect.quantities import format_size
from perfbisect.request import Request
from perfbisect.sought import SYMPTOMS
from perfbisect.system import host
from perfbisect.workloads.workload import Workload, converses

# The parent is nearly free to build, and many reports name the first bad commit. Later distances only double,
# since a longer stride may land before an earlier speed-up, and so miss the fast commits.
_FIRST_DISTANCES = (1, 4, 16)

_ONLY_FROM_SOURCE = "The CMake options apply to source builds, and not to the published binaries."
_SPECULATION = (
    "Speculative decoding needs real weights. On random ones, drafts are accepted by chance, "
    "so its speed says nothing of the real model's."
)
_WEAK_OUTPUT_CHECK = (
    "The output check of --explain needs real weights to be trusted. On random ones, it shows only gross "
    "errors."
)


class Checked(NamedTuple):
    """A benchmark that both ends can run, and the model that it is to be given."""

    benchmark: Workload
    model: ModelChoice | None


# The commits


def open_request(request: Request, *, ordered: bool = True) -> tuple[Request, CommitRange]:
    """Return the request that is run, with its commits. Unless `ordered`, the ends may be any two."""
    request, commits = with_pasted_command(request, open_versions(request, ordered=ordered))
    if request.looks_back:
        commits = _usable_past(request, commits)
    return request, commits


def open_versions(request: Request, *, ordered: bool = True) -> CommitRange:
    """Return the commits between the versions. With one version, the line is all of its past."""
    if request.looks_back and request.options.sweep:
        raise BadInput("--sweep compares two versions. Give GOOD as well, or leave it out.")
    if not (request.looks_back and request.good == request.bad):
        return open_range(request, ordered=ordered)
    commits = open_range(request, ordered=False)
    line = commits.repository.git("rev-list", "--first-parent", "--reverse", commits.bad, "--").split()
    if len(line) < 2:
        problem = f"There is no commit before {commits.label(commits.bad)} to compare it with."
        if commits.repository.shallow:
            raise BadInput(problem, "Run `git fetch --unshallow` in the clone.")
        raise BadInput(problem, "Give a later one.")
    return commits.along(line)


def with_pasted_command(request: Request, commits: CommitRange) -> tuple[Request, CommitRange]:
    """Take a command that was pasted after `--` into the options, with notices of how it was read."""
    read_pasted = commits.project.read_pasted
    if not read_pasted:
        return request, commits
    pasted = read_command(request.options.args)
    options, notices = read_pasted(pasted, request.options, commits.repository, commits.bad)
    has_stand_in = options.model != request.options.model
    request = replace(request, options=options)
    commits = replace(commits, notices=commits.notices + notices)
    return _with_loadable_stand_in(request, commits) if has_stand_in else (request, commits)


def _with_loadable_stand_in(request: Request, commits: CommitRange) -> tuple[Request, CommitRange]:
    """Fall back on a plainer model where an end cannot load the family that a model's name has chosen."""
    plainer = plainer_model(request.options.model or "")
    if not plainer:
        return request, commits
    choice = choose_model(request.options.model, {}, None, TargetMemory(False, 0))
    for end in [commits.bad] if request.looks_back else [commits.good, commits.bad]:
        if problem := _why_model_is_unknown(end, choice, request, commits):
            notice = f"{problem} So {plainer} stands in instead, which has another architecture."
            options = replace(request.options, model=plainer)
            return replace(request, options=options), replace(commits, notices=[*commits.notices, notice])
    return request, commits


def look_back_distances(farthest: int) -> list[int]:
    """Return the distances from BAD at which to look for a GOOD. The last is `farthest`."""
    distances = list(_FIRST_DISTANCES)
    while distances[-1] < farthest:
        distances.append(2 * distances[-1])
    return [*(distance for distance in distances if distance < farthest), farthest]


def _usable_past(request: Request, commits: CommitRange) -> CommitRange:
    """Return as much of BAD's past as the model and the flags can work in. Its `limit` says why it ends."""
    benchmarks, _ = checked_benchmarks(request, replace(commits, line=[commits.bad, commits.bad]))
    obstacle_at = cache(partial(_obstacle, request, commits, benchmarks))
    usable = 0
    for distance in look_back_distances(len(commits.line) - 1):
        if obstacle_at(distance):
            usable += bisect_left(range(usable + 1, distance), True, key=lambda each: bool(obstacle_at(each)))
            if not usable:
                raise BadInput(f"No older commit can be compared with BAD. {obstacle_at(1)}")
            limit = _first_sentence(obstacle_at(usable + 1))
            return replace(commits.along(commits.line[-1 - usable :]), limit=limit)
        usable = distance
    if request.good != request.bad:
        return replace(commits, limit="github.max_commits allows no more.")
    if commits.repository.shallow:
        return replace(commits, limit="The clone is shallow, and ends there.")
    return replace(commits, limit="History starts there.")


def _obstacle(request: Request, commits: CommitRange, benchmarks: Sequence[Checked], distance: int) -> str:
    """Return why the commit at this distance cannot be compared with BAD, or nothing if it can."""
    commit = commits.line[-1 - distance]
    if not commits.is_own(commit):
        return f"{commit[:9]} holds no {commits.project.kind}."
    for benchmark, model in benchmarks:
        unknown = _why_model_is_unknown(commit, model, request, commits) if model else None
        if unknown:
            return unknown
        try:
            check_benchmark(benchmark, request, commits, [commit, commits.bad])
        except BadInput as error:
            return str(error)
    return ""


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0].removesuffix(".") + "."


# The benchmarks


def checked_benchmarks(request: Request, commits: CommitRange) -> tuple[list[Checked], list[str]]:
    """Return a benchmark for each target, and notices about the user's arguments, or raise `BadInput`."""
    refuse_unfit_options(request, commits)
    targets = resolve_targets(request.config, request.options)
    notices = []
    has_cmake = request.options.cmake or request.config.project.cmake
    if request.options.releases and (has_cmake or any(target.table.cmake for target in targets)):
        notices.append(_ONLY_FROM_SOURCE)

    checked = []
    for target in targets:
        benchmark = benchmark_on(target, request, commits)
        model = None
        of_model = []
        if commits.project.needs_model and benchmark.needs_model:
            model = checked_model(benchmark, request, commits)
            benchmark, unsuited = benchmark.suited_to(model)
            of_model = [*unsuited, *model.notices]
            if not request.looks_back:  # Otherwise the range is not known yet.
                unseen = unseen_commits(commits, model.architecture)
                of_model += notices_of_unseen(unseen, model.architecture)
        notices += [*check_ends(benchmark, request, commits), *_other_backend(target, request), *of_model]
        if request.options.find == "output":
            benchmark = commits.project.check_of(benchmark)
            notices += check_ends(benchmark, request, commits)
        checked.append(Checked(benchmark, model))
    return checked, list(dict.fromkeys(notices))


def benchmark_on(target: Target, request: Request, commits: CommitRange) -> Workload:
    """Return the request's workload on one target, with the target's own arguments first."""
    options = replace(request.options, args=(*target.table.args, *request.options.args))
    return commits.project.benchmark(options)(commits.repository, target, request.config, options)


def check_benchmark(
    benchmark: Workload, request: Request, commits: CommitRange, ends: Sequence[str]
) -> list[str]:
    """Return notices about these ends. Raise `BadInput` unless both can be built and run as asked."""
    source = commits.project.build_source(benchmark, request.options)
    return [*source.check(ends), *benchmark.check(ends)]


def check_ends(benchmark: Workload, request: Request, commits: CommitRange) -> list[str]:
    """Check GOOD and BAD. Where only GOOD is in the way, the refusal names a commit that is not."""

    def works(commit: str) -> bool:
        try:
            check_benchmark(benchmark, request, commits, [commit, commits.bad])
        except BadInput:
            return False
        return True

    try:
        return check_benchmark(benchmark, request, commits, [commits.good, commits.bad])
    except BadInput as error:
        if len(commits.line) < 3 or not works(commits.line[-2]):
            raise
        first = commits.label(commits.line[bisect_left(commits.line, True, key=works)])
        raise BadInput(f"{error} Or start at {first}, the first where this works.") from error


def refuse_unfit_options(request: Request, commits: CommitRange) -> None:
    """Raise `BadInput` if the options do not suit each other, the project or its config."""
    options = request.options
    if options.request is not None and options.request not in request.config.requests:
        known = ", ".join(request.config.requests) or "none"
        raise BadInput(f"The config has no [requests.{options.request}]. It has: {known}.")
    if options.find in SYMPTOMS and (options.metric or options.sweep):
        raise BadInput(f"--metric and --sweep are about speed. Leave them out of --find {options.find}.")
    if options.rounding is not None and options.find != "output" and not options.explain:
        raise BadInput("--rounding is for outputs. It goes with --find output or --explain.")
    if commits.project.needs_model:
        return
    _refuse_incomplete_workload(request)
    if options.model or options.cmake or options.layers:
        raise BadInput(
            f"--model, --layers and --cmake are for {built_in_titles('and')}. Use the config's commands."
        )
    if options.sweep:
        raise BadInput("--sweep knows no settings of this workload. Give your own after `--` instead.")


def _refuse_incomplete_workload(request: Request) -> None:
    """Raise `BadInput` unless a custom project's config has what this question needs."""
    table = request.config.workload
    find = request.options.find
    if find == "output" and not table.check:
        raise BadInput("--find output needs workload.check in the config: a command that prints a result.")
    if find != "output" and request.config.project.build and not table.command:
        raise BadInput("Except for --find output, a custom project also needs workload.command.")
    if find not in SYMPTOMS and table.command and not table.metrics:
        raise BadInput("To measure speed, a custom project also needs [[workload.metrics]] in its config.")


def _other_backend(target: Target, request: Request) -> list[str]:
    """Return a notice if the versions are named for one backend, and the target has another."""
    named = {named_backend(request.good), named_backend(request.bad)} - {None}
    if len(named) != 1 or target.backend in named:
        return []
    [backend] = named
    return [
        f"The versions name {backend} builds, and target {target.name} uses {target.backend}, so it may not "
        f"show the change. Add --backend {backend} where there is such a GPU."
    ]


# The model


def room_on(target: Target) -> TargetMemory:
    """Return the memory that a model may take on the target. That of its GPUs is 0 unless all are known."""
    sizes = [gpu.memory or 0 for gpu in target.gpus]
    return TargetMemory(target.backend != "cpu", host.memory(), sum(sizes) if all(sizes) else 0)


def checked_model(benchmark: Workload, request: Request, commits: CommitRange) -> ModelChoice:
    """Return the benchmark's model, with its notices. Raise `BadInput` unless both ends can load it."""
    room = room_on(benchmark.target)
    source = benchmark.options.model
    if not source and converses(benchmark.options):
        source = next(iter(models_for_a_conversation(commits)), None)
    choice = choose_model(source, request.config.models, benchmark.options.layers, room)
    _refuse_unknown_model(choice, request, commits)
    notices = [*choice.notices, *check_memory(choice, room, benchmark.placement)]
    if choice.weights != "trained":
        if benchmark.speculates:
            notices.append(_SPECULATION)
        if request.options.explain and request.options.find not in SYMPTOMS:
            notices.append(_WEAK_OUTPUT_CHECK)
    max_size = request.config.cache.max_size
    if not choice.is_users_file and choice.size > max_size:
        notices.append(
            f"To keep {choice.name} for later runs, raise cache.max_size from {format_size(max_size)}."
        )
    return replace(choice, notices=notices)


def models_for_a_conversation(commits: CommitRange) -> list[str]:
    """Return the generated models that suit a conversation and that both ends can load, the best first."""
    models = [loadable_generated_model(commits, family) for family in CONVERSATION_FAMILIES]
    return [model for model in models if model]


def _refuse_unknown_model(choice: ModelChoice, request: Request, commits: CommitRange) -> None:
    def why_unknown(commit: str) -> str | None:
        return _why_model_is_unknown(commit, choice, request, commits)

    problem = why_unknown(commits.bad)
    if problem:
        raise BadInput(problem, "Choose another model, or other versions.")
    problem = why_unknown(commits.good)
    if problem:
        first = commits.line[bisect_left(commits.line, True, key=lambda commit: not why_unknown(commit))]
        raise BadInput(
            problem, f"Change the model, or start at {commits.label(first)}, the first to lack nothing."
        )


def _why_model_is_unknown(
    commit: str, choice: ModelChoice, request: Request, commits: CommitRange
) -> str | None:
    """Return a sentence if the commit's source shows that it cannot load the model."""
    lacked_by = commits.project.lacked_by
    if not (lacked_by and choice.header) or request.options.patch:  # A patch may add the architecture.
        return None
    lacked = lacked_by(commits.repository, commit, choice.header)
    if not lacked:
        return None
    return f"{commits.label(commit)} does not know {lacked}, which {choice.name} needs."
