"""Where the next pass of a series starts, whatever has become of the branch since the last."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from perfbisect.git.repository import Repository
from perfbisect.result import OpenSpan
from perfbisect.series import Pass

_FARTHEST_ANCESTOR = 10  # as a power of two


@dataclass
class Start:
    commit: str  # the last one of the tip's past that a pass has got to
    anchor: str
    open_spans: list[OpenSpan] = field(default_factory=list)  # before `commit`, and to be tried again
    remarks: list[str] = field(default_factory=list)
    follows: str = ""  # the other watch that got there


def is_on(repository: Repository, commit: str, tip: str) -> bool:
    is_known = repository.find_commit(commit) and repository.find_commit(tip)
    return bool(is_known) and repository.is_ancestor(commit, tip)


def some_ancestors(repository: Repository, commit: str) -> list[str]:
    """Return those 1, 2, 4 and so on commits back. One of them outlives any likely force push."""
    past = repository.git("rev-list", "--first-parent", f"-{2**_FARTHEST_ANCESTOR + 1}", commit, "--").split()
    return [past[2**power] for power in range(_FARTHEST_ANCESTOR + 1) if 2**power < len(past)]


def start_of(repository: Repository, earlier: Sequence[Pass], tip: str, accepted: str) -> Start:
    """Go on from the passes so far. What is open up to the commit `accepted`, if any, is given up."""
    last = earlier[-1]
    reached = last.judged or last.start
    # After a force push the old tip may be gone, but an earlier commit is not.
    tips = [each.judged or each.start for each in reversed(earlier)]
    ancestors = next((each.ancestors for each in reversed(earlier) if each.ancestors), [])
    shared = [_first_shared(repository, commits, tip) for commits in (tips, ancestors)]
    if commit := max(filter(None, shared), key=repository.count, default=None):
        anchor = last.anchor if is_on(repository, last.anchor, commit) else commit
        start = Start(commit, anchor, _spans_before(repository, last.open_spans, commit))
        if commit != reached:
            start.remarks.append(f"The branch was rewritten, so it is judged again from {commit[:9]}.")
    else:
        start = Start(tip, tip, _spans_without_history(repository, last, tip))
    if accepted:
        start.open_spans = [span for span in start.open_spans if not is_on(repository, span.bad, accepted)]
        if reached != last.tip and is_on(repository, start.commit, accepted):
            start.commit = start.anchor = accepted
    return start


def _first_shared(repository: Repository, commits: Iterable[str], tip: str) -> str | None:
    known = filter(repository.find_commit, commits)
    return next(filter(None, (repository.merge_base(commit, tip) for commit in known)), None)


def _spans_before(repository: Repository, spans: Sequence[OpenSpan], start: str) -> list[OpenSpan]:
    """The pass covers all that follows its start anyway. A span that reaches past that is cut there."""
    kept = []
    for span in spans:
        is_out_of_sight = repository.shallow and not repository.find_commit(span.bad)
        if is_out_of_sight or is_on(repository, span.bad, start):
            kept.append(span)
        elif span.kind == "history" or (span.good != start and is_on(repository, span.good, start)):
            kept.append(span.model_copy(update={"bad": start}))
    return kept


def _spans_without_history(repository: Repository, last: Pass, tip: str) -> list[OpenSpan]:
    """Nothing links the tip to what was watched. One span stands for all the nights for which that holds."""
    reached = last.judged or last.start
    earlier = [span for span in last.open_spans if span.good != reached]
    if earlier and earlier[-1].kind == "history" and earlier[-1].bad == reached:
        reached = earlier.pop().good
    if repository.shallow:
        summary = (
            "The clone is shallow, and the rest of its history cannot be fetched. "
            "Run `git fetch --unshallow` in it."
        )
    else:
        summary = "The branch shares no commit with the one that was watched."
    return [*earlier, OpenSpan(good=reached, bad=tip, kind="history", summary=summary)]
