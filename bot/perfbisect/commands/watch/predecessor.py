"""A watch gets a new name when its branch, origin or config does. The commits in between are still due."""

from collections.abc import Iterable
from dataclasses import dataclass

from perfbisect.commands.watch.start import Start, is_on, start_of
from perfbisect.git.repository import Repository
from perfbisect.series import Pass, by_series


@dataclass(frozen=True)
class _Candidate:
    watch: str
    passes: list[Pass]  # of one series


def start_after_another(
    repository: Repository, first: Pass, others: Iterable[tuple[str, list[Pass]]], accepted: str
) -> Start | None:
    """Return where the series that is most like that of `first` has got to in the past of its tip."""
    candidates = [
        _Candidate(watch, passes)
        for watch, stored in others
        for passes in by_series(stored).values()
        if any(each.judged for each in passes)
    ]
    candidates.sort(key=lambda candidate: _likeness(candidate.passes[-1], first), reverse=True)
    for candidate in candidates:
        last = candidate.passes[-1]
        if is_on(repository, last.judged or last.start, first.tip):
            start = start_of(repository, candidate.passes, first.tip, accepted)
            start.follows = candidate.watch
            if last.name != first.name or not _may_share_a_config(last, first):
                start.open_spans = []  # They are another benchmark's.
            return start
    return None


def _likeness(last: Pass, first: Pass) -> tuple[bool, bool, bool, int]:
    """Another benchmark's watch may have judged tonight's commits already, so the newest is not enough."""
    has_same_benchmark = last.benchmark == first.benchmark
    return last.name == first.name, has_same_benchmark, _may_share_a_config(last, first), last.number


def _may_share_a_config(last: Pass, first: Pass) -> bool:
    return last.benchmark == first.benchmark or last.config_name in ("", first.config_name)
