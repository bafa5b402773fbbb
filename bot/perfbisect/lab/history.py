"""The search's `History`: what git and the builds at hand know of a line of commits."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Protocol

from perfbisect.builds.builder import Inputs
from perfbisect.builds.source import Build
from perfbisect.git.history import changes_along, mentioning, overlaps, sides
from perfbisect.git.naming import pull_request_of
from perfbisect.git.trees import Patches, reverted
from perfbisect.lab.guess import Guesser
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.search.probes import Times, choose_cuts, evenest_cuts, weigh
from perfbisect.search.records import BuildCost, Rewrite, Stage, Variant

_MOST_CUTS_LOOKED_UP = 5
_LEAST_BUILD_SECONDS = 3  # A quicker build counts as free, as its time is mostly chance.


class VariantNamer(Protocol):
    def __call__(self, commit: str, *, tree: str) -> Variant: ...


class GitHistory:
    """Each answer is worked out once. See `search.records.History` for what the methods return."""

    def __init__(
        self,
        commits: CommitRange,
        runner: Runner,
        patches: Patches,
        name_variant: VariantNamer,
        builds_are_cheap: Callable[[], bool],
        guesser: Guesser,
    ) -> None:
        self._commits = commits
        self._repository = commits.repository
        self._builder = runner.builder
        self._progress = runner.progress
        self._guesser = guesser
        self._patches = patches
        self._name_variant = name_variant
        self._builds_are_cheap = cache(builds_are_cheap)
        self._is_published = runner.builder.source.is_published
        self._changes: dict[str, dict[str, str]] = {}  # The files that each commit changes.
        self._chances: dict[tuple[str | None, Variant], float] = {}  # That a commit made a metric's step.
        self._sides: dict[tuple[Variant, Variant], Sequence[Sequence[Variant]]] = {}
        self._rewrites: dict[tuple[Variant, ...], list[Rewrite]] = {}
        self._reverts: dict[tuple[Variant, Variant, Variant, bool], Variant | None] = {}
        self._build_counts: dict[tuple[Variant, Variant], int] = {}

    def pick(self, span: Sequence[Variant], metric: str | None, launch_seconds: float) -> Sequence[Variant]:
        """Divide the commits that change an input of the ends' builds. The choice proves nothing."""
        starts = self._new_builds(span)  # The places in the span at which another program probably begins.
        if len(starts) == 1:
            # Its parent should prove to be like the low end. Without one, it should be like the high end.
            return [span[max(starts[0] - 1, 1)]]
        # A cut is made at the last commit of a run of equal builds.
        before_start = [span[start - 1] for start in starts]
        times = Times(self.build_cost(), launch_seconds)
        candidates = [span[start] for start in starts]
        if self._inputs(span[0], span[-1]):
            # A build at hand is worth a less even cut, and needs no guess.
            evenest = evenest_cuts(self._weights(candidates, metric))
            for cut in evenest[: min(_MOST_CUTS_LOOKED_UP, len(starts) // 2)]:
                if self._build_at_hand(before_start[cut]):
                    return [before_start[cut]]
        if metric and times.guess_pays(len(starts)):
            self._guess(span, metric)
        cuts = choose_cuts(self._weights(candidates, metric), times.probes_at_once)
        return [before_start[cut] for cut in cuts]

    def sides(self, parent: Variant, merge: Variant) -> Sequence[Sequence[Variant]]:
        if self._is_published:
            return []
        if (parent, merge) not in self._sides:
            self._sides[parent, merge] = sides(self._repository, parent, merge, self._commits.is_own)
        return self._sides[parent, merge]

    def rewrites(self, line: Sequence[Variant]) -> Sequence[Rewrite]:
        key = line[0], line[1], line[-1]
        if key not in self._rewrites:
            self._rewrites[key] = self._find_rewrites(line)
        return self._rewrites[key]

    def revert(
        self, before: Variant, after: Variant, onto: Variant, *, partly: bool = False
    ) -> Variant | None:
        if self._is_published:
            return None
        key = before, after, onto, partly
        if key not in self._reverts:
            self._reverts[key] = self._revert(*key)
        return self._reverts[key]

    def builds_are_cheap(self) -> bool:
        # The builds in question are reverts, which nobody has published.
        return not self._is_published and self._builds_are_cheap()

    def build_cost(self) -> BuildCost:
        seconds = self._progress.usual_build_seconds(self._builder.settings_key)
        if not _LEAST_BUILD_SECONDS < seconds < math.inf:
            seconds = 0
        return BuildCost(seconds, self._builder.side_by_side)

    def count_builds(self, stage: Stage) -> int:
        """Return how many different builds the stage's span probably holds, for the forecast."""
        key = stage.low, stage.high
        line = self._commits.line
        if key not in self._build_counts:
            if stage.low not in line or stage.high not in line:
                return stage.commits_left
            span = line[line.index(stage.low) : line.index(stage.high) + 1]
            self._build_counts[key] = len(self._new_builds(span))
        return self._build_counts[key]

    def _guess(self, span: Sequence[Variant], metric: str) -> None:
        """Weigh the span's commits by the profile. Its parts keep those weights, so a miss counts once."""
        if self._is_published or (metric, span[-1]) in self._chances:
            return
        self._read_changes(span)
        starts = self._new_builds(span)
        scores = self._guesser.scores(span, self._changes, metric)
        chances = weigh([scores[start - 1] for start in starts])
        self._chances |= {(metric, commit): min(chances) for commit in span[1:]}
        self._chances |= {
            (metric, span[start]): chance for start, chance in zip(starts, chances, strict=True)
        }

    def _weights(self, candidates: Sequence[Variant], metric: str | None) -> list[float]:
        return [self._chances.get((metric, commit), 1) for commit in candidates]

    def _read_changes(self, span: Sequence[Variant]) -> None:
        if not self._changes.keys() >= set(span[1:]):
            self._changes |= changes_along(self._repository, span)

    def _new_builds(self, span: Sequence[Variant]) -> list[int]:
        """Return the indices of the commits that probably build differently from their parents."""
        every = list(range(1, len(span)))
        inputs = self._inputs(span[0], span[-1])
        if not inputs:
            return every
        self._read_changes(span)
        touching = [index for index in every if _touches(self._changes[span[index]], inputs)]
        return touching or every

    def _find_rewrites(self, line: Sequence[Variant]) -> list[Rewrite]:
        culprit = line[1]
        inputs = self._inputs(line[0], culprit)
        changed = changes_along(self._repository, line)
        paths = _built_paths(changed.pop(culprit), inputs)
        found = overlaps(self._repository, line, changed, paths)
        pull_request = pull_request_of(self._repository.git("log", "-1", "--format=%s", culprit, "--"))
        for commit in mentioning(self._repository, changed, culprit, pull_request):
            found[commit].mentions_it = bool(_built_paths(changed[commit], inputs))
        likeliest_first = sorted(found.items(), key=lambda item: item[1], reverse=True)
        return [Rewrite(commit, overlap.kind) for commit, overlap in likeliest_first if overlap.kind]

    def _revert(self, before: Variant, after: Variant, onto: Variant, partly: bool) -> Variant | None:
        tree = reverted(self._repository, onto, before, after, partly)
        if not tree or (partly and tree == self._repository.tree(onto)):
            return None
        return self._name_variant(onto, tree=tree)

    def _build_at_hand(self, commit: str) -> Build | None:
        build = self._builder.find(self._patches.tree(commit))
        return build if isinstance(build, Build) else None

    def _inputs(self, *commits: str) -> list[Inputs]:
        """Return the files that each of these commits' builds read, where that is known."""
        found = []
        for commit in commits:
            build = self._build_at_hand(commit)
            inputs = self._builder.inputs_of(build) if build else None
            if inputs:
                found.append(inputs)
        return found


def _touches(changes: Mapping[str, str], inputs: Sequence[Inputs]) -> bool:
    return any(each.touched_by(changes) for each in inputs)


def _built_paths(changes: Mapping[str, str], inputs: Sequence[Inputs]) -> list[str]:
    """Return the changed paths that a build reads, or all of them if that is not known."""
    if not inputs:
        return list(changes)
    return [path for path, change in changes.items() if _touches({path: change}, inputs)]
