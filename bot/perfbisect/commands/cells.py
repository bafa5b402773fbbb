"""The models and settings that --sweep tries on a bisect, in the order that it tries them."""

from collections.abc import Sequence
from typing import NamedTuple

from perfbisect.workloads.workload import Workload

# One of each shape in the most reported quantisation, then one for each other family of kernels.
_SHAPES = tuple(f"generated:{shape}-q4_k_m" for shape in ("dense", "moe", "hybrid"))
_QUANTS = tuple(
    f"generated:{name}" for name in ("dense-q8_0", "dense-iq4_xs", "moe-mxfp4", "dense-f16", "moe-bf16")
)


class Cell(NamedTuple):
    model: str | None  # None for the run's own
    args: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return " ".join([(self.model or "").removeprefix("generated:"), *self.args]).strip() or "as given"


def stages(benchmark: Workload, ends: Sequence[str]) -> list[list[Cell]]:
    """The cells of one stage are compared with each other. A model that the user has named stays."""
    variations = benchmark.variations(ends)
    if benchmark.options.model:
        found = [[Cell(None)], [Cell(None, each.args) for each in variations]]
    else:
        found = [
            [Cell(None)],
            [Cell(model) for model in (*_SHAPES, *_QUANTS)],
            [Cell(model, each.args) for model in _SHAPES[:1] for each in variations],
            [Cell(model, each.args) for model in _SHAPES[1:] for each in variations],
            [Cell(model, each.args) for model in _QUANTS for each in variations if each.concerns_weights],
        ]
    return [stage for stage in found if stage]
