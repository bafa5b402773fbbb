"""Where a result holds speeds, and which build each is the speed of."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from perfbisect.result import Change, Finding, Probe, TargetResult


class Trust(IntEnum):
    """Where measurements contradict each other, the first of these stands."""

    CONFIRMED = 0
    SAME_BUILD = 1
    ENDS = 2
    PAIR = 3
    PROBE = 4
    CHECK = 5  # so that --explain changes no figure of the run without it


class Key(NamedTuple):
    target: str
    source: str  # "", "compiled" beside published builds, or "upstream": these cannot be compared
    model: str | None
    setting: str | None
    build: Hashable
    metric: str


class Link(NamedTuple):
    trust: Trust
    before: Key
    after: Key
    ratio: float
    change: Change | None = None  # that shows it


@dataclass(frozen=True)
class Measured:
    """A target's result, with the ends that its `metrics` are between."""

    target: TargetResult
    good: str
    bad: str


@dataclass(frozen=True)
class Place:
    """Launches that can be compared."""

    target: str
    source: str = ""
    model: str | None = None
    setting: str | None = None

    def key(self, build: Hashable, metric: str) -> Key:
        return Key(self.target, self.source, self.model, self.setting, build, metric)

    def links(
        self, trust: Trust, before: Hashable, after: Hashable, changes: Iterable[Change | None]
    ) -> Iterator[Link]:
        """None stands for a tree that is no commit's."""
        for each in filter(None, changes):
            first = self.key(before or id(each), each.metric)._replace(
                target=each.before_target or self.target
            )
            yield Link(trust, first, self.key(after or (id(each),), each.metric), 1 + each.change, each)

    def of(self, change: Change) -> "Place":
        return replace(self, model=change.model, setting=change.setting)


def probes_of(target: TargetResult) -> Iterator[tuple[Place, Sequence[Probe]]]:
    """Those of each search, with its GOOD first."""
    yield Place(target.name), target.probes
    searches: list[list[Probe]] = [[]]
    for probe in target.releases.source_probes if target.releases else ():
        searches += [[]] if probe.position == 0 else []
        searches[-1].append(probe)
    yield from ((Place(target.name, "compiled"), each) for each in searches)


def links_of(measured: Measured) -> Iterator[Link]:
    target, good, bad = measured.target, measured.good, measured.bad
    here = Place(target.name)
    for change in target.metrics:
        yield from here.of(change).links(Trust.ENDS, good, bad, [change])
    for finding in target.findings:
        yield from _of_finding(finding, here.of(finding))
    for older in target.look_back.tried if target.look_back else ():
        yield from here.links(Trust.PAIR, older.commit, bad, older.metrics)
    if sweep := target.sweep:
        as_given = (cell for cell in sweep.cells if not (cell.model or cell.setting))
        if bisected := sweep.chosen or next(as_given, None):
            yield from here.links(Trust.CHECK, good, bad, bisected.metrics)
    yield from _of_unnamed_steps(target, here)
    for place, probes in probes_of(target):
        yield from _of_probes(probes, place)


def _of_finding(finding: Finding, here: Place) -> Iterator[Link]:
    if step := finding.releases:
        compiled = replace(here, source="compiled")
        yield from here.links(Trust.CONFIRMED, step.good, step.bad, [step.measured])
        yield from compiled.links(Trust.ENDS, step.good, step.bad, [step.in_source])
        here = compiled if step.from_source else here
    parent, commit = finding.parent, next(reversed(finding.commits), None)
    yield from here.links(Trust.CONFIRMED, parent, commit, [finding])
    yield from here.links(Trust.PAIR, parent, commit, finding.metrics)
    for name, changes in finding.other_targets.items():
        yield from replace(here, target=name).links(Trust.PAIR, parent, commit, changes)
    if found := finding.explanation:
        for check in filter(None, (found.tip, found.lines)):
            yield from here.links(Trust.CHECK, parent, check.commit, [check.measured])
        if found.revert:
            yield from here.links(Trust.CHECK, found.revert.commit, None, [found.revert.measured])
    if finding.upstream:
        yield from _of_finding(finding.upstream, replace(here, source="upstream"))


def _of_unnamed_steps(target: TargetResult, here: Place) -> Iterator[Link]:
    """Each was confirmed against the working commit before it."""
    line = sorted(
        (x for x in target.probes if x.position is not None and x.values), key=lambda x: x.position or 0
    )
    before = {second.commit: first.commit for first, second in pairwise(line)}
    steps = [(each.first_seen, each.metric, each.change) for each in target.dips]
    for commit, metric, change in steps + [(x.commit, x.metric, x.change) for x in target.dismissed]:
        if commit in before:
            yield Link(Trust.PAIR, here.key(before[commit], metric), here.key(commit, metric), 1 + change)


def _of_probes(probes: Sequence[Probe], here: Place) -> Iterator[Link]:
    first: dict[str, Probe] = {}
    for probe in sorted(probes, key=lambda each: (each.position is None, each.position or 0)):
        for metric, value in probe.values.items():
            key, base = here.key(probe.commit, metric), first.setdefault(metric, probe)
            if base.values[metric] > 0:
                yield Link(Trust.PROBE, here.key(base.commit, metric), key, value / base.values[metric])
            if probe.same_build_as:
                yield Link(Trust.SAME_BUILD, here.key(probe.same_build_as, metric), key, 1)
