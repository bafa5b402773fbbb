"""How far back from BAD the model and the flags can work, as far as the source tells."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from perfbisect.commands.benchmarks import check, checked_benchmarks
from perfbisect.commands.model import lacked_at
from perfbisect.errors import BadInput
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request

# The parent is nearly free to build, and many reports name the first bad commit. Later strides only double,
# since a longer one may land before an earlier speed-up, and so miss the fast commits.
_FIRST_STRIDES = (1, 4, 16)


def strides(reach: int) -> Iterator[int]:
    """Distances from BAD, which end at `reach`."""
    doubled = (_FIRST_STRIDES[-1] << times for times in range(1, reach.bit_length()))
    yield from (distance for distance in (*_FIRST_STRIDES, *doubled) if distance < reach)
    yield reach


def _cause(obstacle: str | None) -> str:
    """Without the advice that follows it in a refusal."""
    return (obstacle or "").partition(". ")[0].removesuffix(".") + "."


def within_reach(request: Request, commits: CommitRange) -> CommitRange:
    """Its `limit` says why it starts where it does."""
    benchmarks, _ = checked_benchmarks(request, replace(commits, line=[commits.bad] * 2))

    @cache
    def obstacle(distance: int) -> str | None:
        commit = commits.line[-1 - distance]
        if not commits.is_own(commit):
            return f"{commit[:9]} holds no {commits.project.kind}."
        for benchmark, model in benchmarks:
            if model and (what := lacked_at(commit, model, request, commits)):
                return f"{commits.label(commit)} does not know {what}, which {model.name} needs."
            try:
                check(benchmark, request, commits, [commit, commits.bad])
            except BadInput as error:
                return str(error)
        return None

    works = 0
    for distance in strides(len(commits.line) - 1):
        if obstacle(distance):
            works += bisect_left(range(works + 1, distance), True, key=lambda each: bool(obstacle(each)))
            if not works:
                raise BadInput(f"No older commit can be compared with BAD. {obstacle(1)}")
            return replace(commits.along(commits.line[-1 - works :]), limit=_cause(obstacle(works + 1)))
        works = distance
    if request.good != request.bad:
        return replace(commits, limit="github.max_commits allows no more.")
    is_cut = commits.repository.shallow
    return replace(
        commits, limit="The clone is shallow, and ends there." if is_cut else "History starts there."
    )
