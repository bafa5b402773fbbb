"""The model for a benchmark, and all that can be said against it before any build."""

from bisect import bisect_left
from dataclasses import replace

from perfbisect.errors import BadInput
from perfbisect.machine.targets import Target
from perfbisect.models.choice import ModelChoice, TargetMemory, check_memory, choose_model
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.llama_cpp.model_support import lacked_by
from perfbisect.quantities import format_size
from perfbisect.request import Request
from perfbisect.system import host
from perfbisect.workloads.workload import Workload

_SPECULATION = (
    "Speculative decoding needs real weights. On random ones, drafts are accepted by chance, "
    "so its speed says nothing of the real model's."
)
_NO_OUTPUT_CHECK = "The output check of --explain needs real weights, and is left out for random ones."
_WEAK_OUTPUT_CHECK = (
    "The output check of --explain needs real weights to be trusted. On the default model's random ones, "
    "it shows only gross errors."
)


def room_on(target: Target) -> TargetMemory:
    sizes = [gpu.memory or 0 for gpu in target.gpus]
    return TargetMemory(target.backend != "cpu", host.memory(), sum(sizes) * all(sizes))


def checked_model(benchmark: Workload, request: Request, commits: CommitRange) -> ModelChoice:
    """With notices. Raises `BadInput` if it cannot run at both ends."""
    room, asked = room_on(benchmark.target), benchmark.options
    choice = choose_model(asked.model, request.config.models, asked.layers, room)
    _check_ends(choice, request, commits)
    notices = [*choice.notices, *check_memory(choice, room)]
    if choice.weights != "trained":
        notices += [_SPECULATION] * benchmark.speculates
        check = _WEAK_OUTPUT_CHECK if choice.weights == "default" else _NO_OUTPUT_CHECK
        notices += [check] * request.options.explain
    if choice.maker and choice.size > (cap := request.config.cache.max_size):
        notices.append(f"To keep {choice.name} for later runs, raise cache.max_size from {format_size(cap)}.")
    return replace(choice, notices=notices)


def lacked_at(commit: str, choice: ModelChoice, request: Request, commits: CommitRange) -> str | None:
    if not choice.header or request.options.patch:  # one may add the architecture
        return None
    return lacked_by(commits.repository, commit, choice.header)


def _check_ends(choice: ModelChoice, request: Request, commits: CommitRange) -> None:
    def lacked(commit: str) -> str | None:
        return lacked_at(commit, choice, request, commits)

    for end in (commits.bad, commits.good):
        if what := lacked(end):
            advice = "Choose another model, or other versions."
            if end != commits.bad and commits.line[0] == commits.good:
                first = commits.line[bisect_left(commits.line, True, key=lambda commit: not lacked(commit))]
                advice = f"Change the model, or start at {commits.label(first)}, the first to lack nothing."
            raise BadInput(f"{commits.label(end)} does not know {what}, which {choice.name} needs. {advice}")
