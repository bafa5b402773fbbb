"""Guesses which commits made a step, from where the time moved between the profiles of the two ends.

A guess only chooses the probes, so a wrong one costs builds and cannot change the answer.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.git.history import patches_along
from perfbisect.git.trees import Patches
from perfbisect.lab.observations import Observations
from perfbisect.lab.runner import Runner
from perfbisect.profiles.choice import profiler_for
from perfbisect.profiles.moved import function_name, sources, where_it_moved
from perfbisect.profiles.profiler import NoProfiler
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Kernel
from perfbisect.search.outcome import Shift
from perfbisect.workloads.workload import RESOURCE_METRICS

# A commit scores this for changing the function that moved, only its file, or only that file's folder.
_FUNCTION_SCORE = 1.0
_FILE_SCORE = 0.1
_FOLDER_SCORE = 0.02


class _Place(NamedTuple):
    """A function or kernel whose time moved."""

    name: str
    path: str
    share: float  # Of the change, whichever way it moved.


class Guesser:
    """Profiles the ends once for each metric. `remember` stores a text, so that a resumed run keeps it."""

    def __init__(
        self,
        runner: Runner,
        commits: CommitRange,
        patches: Patches,
        seen: Observations,
        remember: Callable[[str, Callable[[], str]], str],
    ) -> None:
        self._runner = runner
        self._repository = commits.repository
        self._ends = commits.good, commits.bad
        self._patches = patches
        self._seen = seen
        self._remember = remember

    def scores(
        self, line: Sequence[str], changes: Mapping[str, Mapping[str, str]], metric: str
    ) -> list[float]:
        """Return how strongly the profile points at each commit but the first. `changes` has their files."""
        stored = json.loads(self._remember(f"moved in {metric}", partial(self._profile, metric)))
        places = [_Place(*fields) for fields in stored]
        patches = patches_along(self._repository, line, {place.path for place in places})
        scores = []
        for commit in line[1:]:
            patch = patches.get(commit, "")
            scores.append(sum(place.share * _score(place, changes[commit], patch) for place in places))
        return scores

    def _profile(self, metric: str) -> str:
        """Return the places where the time moved, as JSON. There are none if no profile shows that."""
        try:
            kernels = self._moved_kernels(metric)
        except (Broken, NoProfiler):
            kernels = []
        places = set()
        for end in self._ends:
            build = self._runner.builder.find(self._patches.tree(end))
            inputs = set(build.inputs) if isinstance(build, Build) else set()
            found = sources(self._repository, end, [kernel.name for kernel in kernels], inputs)
            for kernel in kernels:
                if kernel.name in found:
                    places.add(_Place(function_name(kernel.name), found[kernel.name].path, abs(kernel.share)))
        return json.dumps(sorted(places))

    def _moved_kernels(self, metric: str) -> list[Kernel]:
        workload = self._runner.workload
        profiler = profiler_for(workload.target.backend)
        before, after = (self._seen.cost(metric, self._seen.usual(end, metric)) for end in self._ends)
        gap = after - before
        if metric in RESOURCE_METRICS or not gap:
            return []
        change = self._seen.change(metric, Shift(before, gap, gap, gap))
        good, bad = (
            self._runner.profile(self._patches.tree(end), profiler, metric, workload.alone(end, metric))
            for end in self._ends
        )
        moved = where_it_moved(([good], [bad]), change, sampled=profiler.samples)
        return moved.kernels if moved else []


def _score(place: _Place, changed: Mapping[str, str], patch: str) -> float:
    """Return how near a commit's changes come to a place. A hunk's header names the function around it."""
    if place.path in changed:
        names_it = re.search(rf"\b{re.escape(place.name)}\b", patch)
        return _FUNCTION_SCORE if names_it else _FILE_SCORE
    folder = PurePosixPath(place.path).parent
    if any(PurePosixPath(path).parent == folder for path in changed):
        return _FOLDER_SCORE
    return 0
