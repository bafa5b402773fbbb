"""What one launch yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Value:
    amount: float
    unit: str
    better: Literal["higher", "lower"]


@dataclass(frozen=True)
class Reading:
    values: Mapping[str, Value]
    # The settings that the program says it ran with. A moved default shows here.
    settings: Mapping[str, str] = field(default_factory=dict)
    log: str = ""
