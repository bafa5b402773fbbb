"""A trimmed mean with its error, for many metrics at once."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Mask = NDArray[np.bool_]

TRIM = 6  # a sixth is cut from each tail: enough for stalls on either side of a pair, and cheap without any
BORROWED = 6  # the most degrees of freedom that noise seen elsewhere counts for, as builds differ in noise
Z_LIKELY = 2.0  # the usual 95% bound, for choices that name no commit
Z_REPORTED = 2.25  # covers 95% in calibration; over 1.96, as sampling stops when the data looks decisive
Z_SURE = 2.5  # stricter, for a bound that settles an answer


@dataclass(frozen=True)
class Estimate:
    """One entry per metric. A metric without samples is NaN, so every comparison with it is false."""

    change: Vector
    variance: Vector  # of one sample, such that the squared error is variance / count
    count: Vector
    freedom: Vector
    _margins: dict[float, Vector] = field(default_factory=dict, compare=False)

    @cached_property
    def error(self) -> Vector:
        return np.sqrt(self.variance / np.maximum(self.count, 1))

    def margin(self, z: float) -> Vector:
        """Student's margin with the tail of the normal quantile `z`."""
        if z not in self._margins:
            self._margins[z] = np.where(
                self.freedom > 0, _student(self.freedom.tobytes(), z) * self.error, np.inf
            )
        return self._margins[z]

    def low(self, z: float) -> Vector:
        return self.change - self.margin(z)

    def high(self, z: float) -> Vector:
        return self.change + self.margin(z)

    def steadied(self, variance: Vector, freedom: Vector, floor: float) -> "Estimate":
        """Lean on better known noise while there are too few samples to show their own."""
        borrowed = np.minimum(np.maximum(freedom - self.freedom, 0), BORROWED)
        total = self.freedom + borrowed
        pooled = (self.variance * self.freedom + variance * borrowed) / np.maximum(total, 1)
        return Estimate(self.change, np.maximum(pooled, floor**2), self.count, total)


@lru_cache(maxsize=512)
def _student(packed_freedom: bytes, z: float) -> Vector:
    """Wallace's approximation."""
    freedom = np.maximum(np.frombuffer(packed_freedom), 1)
    return np.asarray(np.sqrt(freedom * np.expm1((z * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom)))


def trimmed_mean(samples: Vector) -> Estimate:
    """Tukey and McLaughlin's estimate for each column of `samples`, in which NaN marks a gap."""
    ordered = np.sort(samples, axis=0)  # NaN sorts last
    present = ~np.isnan(ordered)
    count = present.sum(axis=0)
    cut = count // TRIM
    kept = np.maximum(count - 2 * cut, 1)
    columns = np.arange(samples.shape[1])
    least, most = ordered[cut, columns], ordered[count - cut - 1, columns]
    winsorized = np.minimum(np.maximum(ordered, least), most)
    total = winsorized.sum(axis=0, where=present)
    squares = ((winsorized - total / np.maximum(count, 1)) ** 2).sum(axis=0, where=present)
    return Estimate(
        change=(total - cut * (least + most)) / kept,
        variance=squares * count / (kept * np.maximum(kept - 1, 1)),
        count=count.astype(float),
        freedom=kept - 1.0,
    )
