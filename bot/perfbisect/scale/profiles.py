"""A profile adds up to its finding's speeds, so it moves with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from perfbisect.result import Finding, Time, with_upstream

T = TypeVar("T", bound=Time)


@contextmanager
def moving_along(findings: Sequence[Finding]) -> Iterator[None]:
    """Around a change to the figures of these findings."""
    every = list(with_upstream(findings))
    earlier = {_step(each, each.metric): (each, each.before) for each in every}
    yield
    for finding in every:
        found = finding.explanation
        if not (found and (profile := found.profile) and profile.work):
            continue
        own, before = earlier.get(_step(finding, profile.metric), (finding, 0))
        if before and own.before and own.before != before:
            factor = before / own.before if own.better == "higher" else own.before / before
            rest = {
                name: _scaled(x, factor) for name in ("others", "outside") if (x := getattr(profile, name))
            }
            kernels = [_scaled(kernel, factor) for kernel in found.kernels]
            finding.explanation = found.model_copy(
                update={"profile": profile.model_copy(update=rest), "kernels": kernels}
            )


def _step(finding: Finding, metric: str) -> tuple[object, ...]:
    return *finding.commits, finding.model, finding.setting, metric


def _scaled(time: T, factor: float) -> T:
    return time.model_copy(update={"before": time.before * factor, "after": time.after * factor})
