"""Guesses which commits made a step, from where the time moved between the profiles of the two ends.

A guess only chooses the probes, so a wrong one costs builds and cannot change the answer.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from heapq import nlargest
from pathlib import PurePosixPath
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.git.history import patches_along
from perfbisect.git.trees import Patches
from perfbisect.lab.runner import Runner
from perfbisect.profiles.choice import profiler_for
from perfbisect.profiles.moved import function_name, sources
from perfbisect.profiles.profiler import NoProfiler, Recording, only_waits, without_parameters
from perfbisect.projects.commit_range import CommitRange
from perfbisect.workloads.workload import RESOURCE_METRICS

# The commits that change the function that moved share this score, and so do those that change its file, and
# that file's folder.
_SCORES = (1.0, 0.2, 0.1)
_MOST_NAMES = 6


class _Place(NamedTuple):
    """A function or kernel whose time moved."""

    name: str
    path: str
    weight: float


class Guesser:
    """Profiles the ends once for each metric. `remember` stores a text, so that a resumed run keeps it."""

    def __init__(
        self,
        runner: Runner,
        commits: CommitRange,
        patches: Patches,
        remember: Callable[[str, Callable[[], str]], str],
        counters: Container[str],
    ) -> None:
        self._runner = runner
        self._repository = commits.repository
        self._ends = commits.good, commits.bad
        self._patches = patches
        self._remember = remember
        self._counters = counters

    def scores(
        self, line: Sequence[str], changes: Mapping[str, Mapping[str, str]], metric: str
    ) -> list[float]:
        """Return how strongly the profile points at each commit but the first. `changes` has their files."""
        stored = json.loads(self._remember(f"moved in {metric}", partial(self._profile, metric)))
        places = [_Place(*fields) for fields in stored]
        patches = patches_along(self._repository, line, {place.path for place in places})
        scores = dict.fromkeys(line[1:], 0.0)
        for place in places:
            circles = _commits_near(place, {commit: changes[commit] for commit in scores}, patches)
            for score, commits in zip(_SCORES, circles, strict=True):
                for commit in commits:
                    scores[commit] += place.weight * score / len(commits)
        return list(scores.values())

    def _profile(self, metric: str) -> str:
        """Return the places where the time moved, as JSON. There are none if there is no profile."""
        try:
            moves = _moves(*(self._record(end, metric) for end in self._ends))
        except (Broken, NoProfiler):
            moves = {}
        places = set()
        for end in self._ends:
            build = self._runner.builder.find(self._patches.tree(end))
            inputs = set(build.inputs) if isinstance(build, Build) else set()
            for name, source in sources(self._repository, end, list(moves), inputs).items():
                places.add(_Place(function_name(name), source.path, moves[name]))
        return json.dumps(sorted(places))

    def _record(self, end: str, metric: str) -> Recording:
        if metric in RESOURCE_METRICS or metric in self._counters:
            raise NoProfiler("a profile shows only the time of the work")
        workload = self._runner.workload
        profiler = profiler_for(workload.target.backend)
        return self._runner.profile(self._patches.tree(end), profiler, metric, workload.alone(end, metric))


def _moves(before: Recording, after: Recording) -> dict[str, float]:
    """Return the names whose time changed most, each with that change times its part of the name's time.

    One launch of each is noisy, so a function that appeared counts for more than a large one that wavered.
    """
    seconds: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for side, recording in enumerate((before, after)):
        for name, amount in recording.seconds.items():
            if not only_waits(name):
                seconds[without_parameters(name)][side] += amount / (recording.work or 1)
    moves = {name: (now - was) ** 2 / max(was, now) for name, (was, now) in seconds.items() if was != now}
    return {name: moves[name] for name in nlargest(_MOST_NAMES, moves, key=moves.__getitem__)}


def _commits_near(
    place: _Place, changes: Mapping[str, Mapping[str, str]], patches: Mapping[str, str]
) -> tuple[list[str], list[str], list[str]]:
    """Return the commits that change a place's function, its file, and its folder."""
    folder = PurePosixPath(place.path).parent
    in_folder = []
    for commit, paths in changes.items():
        if any(PurePosixPath(path).parent == folder for path in paths):
            in_folder.append(commit)
    in_file = [commit for commit in in_folder if place.path in changes[commit]]
    # A hunk's header names the function around it.
    name = re.compile(rf"\b{re.escape(place.name)}\b")
    in_function = [commit for commit in in_file if name.search(patches.get(commit, ""))]
    return in_function, in_file, in_folder
