"""What `watch` keeps in the journal. Fields may be added, never renamed or removed."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from perfbisect.result import Commit, OpenSpan, Result, ResultModel


class Level(ResultModel):
    """A metric on its series' own scale: that of the first pass, carried on by paired launches."""

    metric: str
    unit: str
    better: Literal["higher", "lower"]
    value: float
    interval: tuple[float, float]  # of the last comparison in the chain


class Pass(ResultModel):
    """Over the new commits of a branch, on one target and workload."""

    number: int = 0  # in the journal; 0 until it is there
    target: str
    workload: str  # empty for the default one
    at: str
    start: str
    tip: str
    anchor: str  # once it is finished, that of the next pass
    judged: str | None = None  # where the next pass starts. None until this one is finished
    ancestors: list[str] = Field(default_factory=list)  # some of `judged`, in case a force push takes it away
    open_spans: list[OpenSpan] = Field(default_factory=list)  # Until it is finished, those of earlier passes.
    has_failed: bool = False
    is_told: bool = False
    setup: str = ""  # a digest of all that could change a launch. Another one is another series
    facts: dict[str, str] = Field(default_factory=dict)  # that say what has changed in it
    measured: str | None = None  # the commit that `levels` are of
    commit: Commit | None = None
    levels: list[Level] = Field(default_factory=list)
    config_name: str = ""  # of the file, without its folder
    benchmark: str = ""  # a digest of the config's build and workload
    follows: str = ""  # the other watch from whose last judged commit this first pass starts
    run: str | None = None
    result: Result | None = None  # only if there is something to tell

    @property
    def name(self) -> str:
        return series_name(self.target, self.workload)


def series_name(target: str, workload: str) -> str:
    return f"{target}/{workload}" if workload else target


def by_series(passes: Iterable[Pass]) -> dict[str, list[Pass]]:
    found: dict[str, list[Pass]] = {}
    for each in passes:
        found.setdefault(each.name, []).append(each)
    return found


def what_changed(before: dict[str, str], after: dict[str, str]) -> str:
    names = [name for name in before | after if before.get(name) != after.get(name)]
    changes = (
        f"{name} has gone from `{before.get(name) or 'none'}` to `{after.get(name) or 'none'}`"
        for name in names
    )
    return ", and ".join(changes) or "the workload or the build's settings have changed"
