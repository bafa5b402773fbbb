"""Values that follow from ratios. A ratio that contradicts earlier ones is left out."""

import math
from collections.abc import Hashable

_ONE = object()  # a plain value is a ratio to this


class Levels:
    """A union-find in which each key knows its ratio to its parent."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, tuple[Hashable, float]] = {}

    def tie(self, before: Hashable, after: Hashable, ratio: float) -> None:
        (first, above), (second, below) = self._root(before), self._root(after)
        if first == second or not (below and 0 < (factor := above * ratio / below) < math.inf):
            return
        if second is _ONE:
            self._parents[first] = second, 1 / factor
        else:
            self._parents[second] = first, factor

    def fix(self, key: Hashable, value: float) -> None:
        self.tie(_ONE, key, value)

    def value(self, key: Hashable, measured: float) -> float:
        """`measured` itself if nothing else follows, or if only a float's last digits would change."""
        root, value = self._root(key)
        is_other = root is _ONE and measured > 0 and not math.isclose(value, measured, rel_tol=1e-12)
        return value if is_other and 1e-9 < value / measured < 1e9 else measured

    def _root(self, key: Hashable) -> tuple[Hashable, float]:
        root, ratio = key, 1.0
        while root in self._parents:
            root, factor = self._parents[root]
            ratio *= factor
        if root != key:
            self._parents[key] = root, ratio
        return root, ratio
