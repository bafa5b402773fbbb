"""Which commit to try next, going around those that are broken."""

from collections.abc import Sequence
from itertools import pairwise

from perfbisect.stats.protocol import Node
from perfbisect.stats.samples import Samples

# A broken stretch up to this long is tried in full before it is called a range.
SHORT_STRETCH = 16
# A longer one is sampled until no untried gap exceeds this part of it.
WIDEST_GAP = 1 / 6


def choose_probe(samples: Samples, span: Sequence[Node], metric: int) -> int | None:
    """An inner index of `span`, or None when nothing in it is left to try."""
    tried = [index for index in range(1, len(span) - 1) if samples.tried(span[index])]
    if built := [index for index in tried if samples.has(span[index])[metric]]:
        return built[len(built) // 2]  # launches are cheaper than a build
    if tried:
        return around_broken(tried, len(span) - 1)
    return span.index(samples.measurer.pick(span)) if len(span) > 2 else None


def around_broken(broken: Sequence[int], end: int) -> int | None:
    """Gallop out of the broken commits between 0 and `end`, find their edges, then look for an island."""
    first, last = broken[0], broken[-1]
    stride = last - first + 1
    if first > 1 and first >= end - last:
        return min(first - min(stride, first // 2), end // 2)
    if end - last > 1:
        return max(last + min(stride, (end - last) // 2), end // 2)
    left, right = max(pairwise([0, *broken]), key=lambda gap: gap[1] - gap[0])
    allowed = 1 if stride <= SHORT_STRETCH else stride * WIDEST_GAP
    return (left + right) // 2 if right - left > allowed else None
