"""Which commit to build next."""

from collections.abc import Sequence

from perfbisect.builds.builder import Builder
from perfbisect.builds.patches import Patches
from perfbisect.builds.source import Build
from perfbisect.history.line import changes_along


class ProbePicker:
    def __init__(self, builder: Builder, patches: Patches) -> None:
        self._builder, self._patches = builder, patches
        self._changes: dict[str, dict[str, str]] = {}

    def pick(self, span: Sequence[str]) -> str:
        """Halve the commits that change an input of the ends' builds. This is a guess; `identical` proves."""
        builder, tree = self._builder, self._patches.tree
        ends = (builder.find(tree(end)) for end in (span[0], span[-1]))
        inputs = [found for end in ends if isinstance(end, Build) and (found := builder.inputs_of(end))]
        starts = list(range(1, len(span)))
        if inputs:
            if not self._changes.keys() >= set(span[1:]):
                self._changes |= changes_along(builder.source.repository, span)
            touching = [i for i in starts if any(each.touched_by(self._changes[span[i]]) for each in inputs)]
            starts = touching or starts
        if len(starts) == 1:
            return span[starts[0] - 1 if starts[0] > 1 else 1]
        # The last commit of each run of equal builds; a build at hand is worth a less even cut.
        cuts = [span[start - 1] for start in starts[1:]]
        middle = (len(cuts) - 1) / 2
        central = sorted(range(len(cuts)), key=lambda i: abs(i - middle))[: min(5, (len(cuts) + 1) // 2)]
        at_hand = (cuts[i] for i in central if inputs and isinstance(builder.find(tree(cuts[i])), Build))
        return next(at_hand, cuts[central[0]])
