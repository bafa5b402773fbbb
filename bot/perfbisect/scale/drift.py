"""How a result says that the machine's own speed moved."""

from collections.abc import Mapping

_OPENING = "The machine drifted"


def drift_notice(drift: Mapping[str, float], min_effect: float) -> list[str]:
    """`drift` has, for each metric, how far one build's highest reading lay above its lowest."""
    metric, size = max(drift.items(), key=lambda item: item[1], default=("", 0))
    name = metric[:200].replace("`", "'")
    return [
        f"{_OPENING} by {size:.0%} in `{name}` while this was measured. Builds were compared side by side, "
        "and all figures are on one scale, so a single launch may read higher or lower."
    ] * (size > max(min_effect, 0.01))


def tells_of_drift(notice: str) -> bool:
    return notice.startswith(_OPENING)
