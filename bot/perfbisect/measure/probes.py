"""Which commit to build next."""

from collections.abc import Mapping, Sequence

from perfbisect.builds.builder import Builder, Inputs
from perfbisect.builds.source import Build
from perfbisect.git.history import changes_along, mentioning, overlaps
from perfbisect.git.naming import pull_request_of
from perfbisect.git.trees import Patches
from perfbisect.stats.protocol import Rewrite


class ProbePicker:
    def __init__(self, builder: Builder, patches: Patches) -> None:
        self._builder, self._patches = builder, patches
        self._changes: dict[str, dict[str, str]] = {}

    def pick(self, span: Sequence[str]) -> str:
        """Halve the commits that change an input of the ends' builds. This is a guess; `identical` proves."""
        builder, tree = self._builder, self._patches.tree
        inputs, starts = self._inputs(span[0], span[-1]), self.new_builds(span)
        if len(starts) == 1:
            return span[starts[0] - 1 if starts[0] > 1 else 1]
        # The last commit of each run of equal builds; a build at hand is worth a less even cut.
        cuts = [span[start - 1] for start in starts[1:]]
        middle = (len(cuts) - 1) / 2
        central = sorted(range(len(cuts)), key=lambda i: abs(i - middle))[: min(5, (len(cuts) + 1) // 2)]
        at_hand = (cuts[i] for i in central if inputs and isinstance(builder.find(tree(cuts[i])), Build))
        return next(at_hand, cuts[central[0]])

    def new_builds(self, span: Sequence[str]) -> list[int]:
        """The indices of the commits that probably build differently from their parents."""
        inputs, starts = self._inputs(span[0], span[-1]), list(range(1, len(span)))
        if not inputs:
            return starts
        if not self._changes.keys() >= set(span[1:]):
            self._changes |= changes_along(self._builder.source.repository, span)
        return [
            i for i in starts if any(each.touched_by(self._changes[span[i]]) for each in inputs)
        ] or starts

    def rewrites(self, line: Sequence[str]) -> list[Rewrite]:
        """The later commits that may undo the step from `line[0]` to `line[1]`, likeliest first."""
        repository, inputs = self._builder.source.repository, self._inputs(*line[:2])

        def built(changes: Mapping[str, str]) -> list[str]:
            read = (
                path for path in changes if any(each.touched_by({path: changes[path]}) for each in inputs)
            )
            return list(read if inputs else changes)

        changed = changes_along(repository, line)
        paths = built(changed.pop(line[1]))
        found = overlaps(repository, line, changed, paths)
        pull_request = pull_request_of(repository.git("log", "-1", "--format=%s", line[1], "--"))
        for commit in mentioning(repository, changed, line[1], pull_request):
            found[commit].mentions_it = bool(built(changed[commit]))
        likeliest = sorted(found.items(), key=lambda item: item[1], reverse=True)
        return [Rewrite(commit, kind) for commit, overlap in likeliest if (kind := overlap.kind)]

    def _inputs(self, *commits: str) -> list[Inputs]:
        builds = (self._builder.find(self._patches.tree(commit)) for commit in commits)
        return [
            found for each in builds if isinstance(each, Build) and (found := self._builder.inputs_of(each))
        ]
