"""What `watch` keeps in the journal. Fields may be added, never renamed or removed."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from perfbisect.result import Commit, News, OpenSpan, Result, ResultModel


class SeriesPoint(ResultModel):
    """A metric on its series' own scale, which is that of the first pass, carried on by paired launches."""

    metric: str
    unit: str
    better: Literal["higher", "lower"]
    value: float
    interval: tuple[float, float]  # It is that of the last comparison in the chain.


class Pass(ResultModel):
    """One pass over the new commits of a branch, on one target and workload."""

    number: int = 0  # It is 0 until the pass is in the journal.
    target: str
    workload: str  # It is empty for the default workload.
    at: str
    start: str
    tip: str
    anchor: str  # Once the pass is finished, this is the anchor of the next.
    judged: str | None = None  # The next pass starts here. It is None until this one is finished.
    # These are some ancestors of `judged`, in case a force push takes it away.
    ancestors: list[str] = Field(default_factory=list)
    # Until the pass is finished, these are the open spans of earlier passes.
    open_spans: list[OpenSpan] = Field(default_factory=list)
    has_failed: bool = False
    is_told: bool = False
    setup: str = ""  # This is a digest of all that could change a launch. Another one begins a new series.
    facts: dict[str, str] = Field(default_factory=dict)  # They say what has changed in the set-up.
    measured: str | None = None  # `levels` are those of this commit.
    commit: Commit | None = None
    levels: list[SeriesPoint] = Field(default_factory=list)
    config_name: str = ""  # This is the file's name, without its folder.
    benchmark: str = ""  # This is a digest of the config's build and workload.
    follows: str = ""  # A first pass may start from the last commit that this other watch judged.
    run: str | None = None
    result: Result | None = None  # It is kept only while there is something to tell.

    @property
    def name(self) -> str:
        return series_name(self.target, self.workload)

    @property
    def reached(self) -> str:
        """The commit up to which the series has got, whether or not this pass is finished."""
        return self.judged or self.start

    @property
    def news(self) -> list[News]:
        if self.result and self.result.news:
            return self.result.news
        return []


def series_name(target: str, workload: str) -> str:
    return f"{target}/{workload}" if workload else target


def by_series(passes: Iterable[Pass]) -> dict[str, list[Pass]]:
    """Group passes by the name of their series, keeping their order."""
    groups: dict[str, list[Pass]] = {}
    for each in passes:
        groups.setdefault(each.name, []).append(each)
    return groups


def what_changed(before: dict[str, str], after: dict[str, str]) -> str:
    """Return how the facts of two passes differ, as a clause."""
    changes = []
    for name in before | after:
        if before.get(name) != after.get(name):
            changes.append(
                f"{name} has gone from `{before.get(name) or 'none'}` to `{after.get(name) or 'none'}`"
            )
    return ", and ".join(changes) or "the workload or the build's settings have changed"
