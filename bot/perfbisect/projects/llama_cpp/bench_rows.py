"""llama-bench's rows, with their settings in the terms of the flags that the user gave.

A commit that lacks a flag is given others for it, and echoes those. Its metrics must still have the names
that they have at every other commit.
"""

from collections.abc import Mapping
from itertools import product
from typing import Any

from perfbisect.projects.llama_cpp.bench_flags import BenchFlags, load_mode

Row = Mapping[str, Any]

_LOADING_FIELDS = ("use_mmap", "use_direct_io", "load_mode")


def as_asked(row: Row, asked: BenchFlags) -> list[Row]:
    """Return a copy of the row for each test that was asked for and that it stands for."""
    return [loaded for batched in _batches(row, asked) for loaded in _ways_to_load(batched, asked)]


def load_mode_of(settings: Row) -> str | None:
    """Return how the model was loaded, which took two fields to say before b10105."""
    if "load_mode" in settings:
        return str(settings["load_mode"])
    if "use_mmap" not in settings:
        return None
    return load_mode(str(int(settings["use_mmap"])), str(int(settings.get("use_direct_io", 0))))


def _batches(row: Row, asked: BenchFlags) -> list[Row]:
    if "-ub" not in asked or "n_ubatch" in row or "n_batch" not in row:
        return [row]
    physical = [int(size) for size in asked["-ub"]]
    logical = [int(size) for size in asked.get("-b", ())] or [max(physical)]
    return [
        _replaced(row, ("n_batch",), {"n_batch": batch, "n_ubatch": ubatch})
        for batch, ubatch in product(logical, physical)
        if min(batch, ubatch) == row["n_batch"]
    ]


def _ways_to_load(row: Row, asked: BenchFlags) -> list[Row]:
    mode = load_mode_of(row)
    if "-lm" in asked and mode and "load_mode" not in row:
        # -mmp and -dio are run in every combination, which may be more than was asked for.
        is_asked = mode in asked["-lm"] or "-mmp" in asked or "-dio" in asked
        return [_replaced(row, _LOADING_FIELDS, {"load_mode": mode})] if is_asked else []
    if "-lm" not in asked and "load_mode" in row:
        pairs = product(asked.get("-mmp", ["1"]), asked.get("-dio", ["0"]))
        fields = [
            {"use_mmap": mapped, "use_direct_io": direct}
            for mapped, direct in pairs
            if load_mode(mapped, direct) == mode
        ]
        return [_replaced(row, _LOADING_FIELDS, each) for each in fields] or [row]
    return [row]


def _replaced(row: Row, old: tuple[str, ...], new: Row) -> Row:
    """The new fields take the place of the old, since a metric's name lists settings in the row's order."""
    fields: dict[str, Any] = {}
    for name, value in row.items():
        fields |= new if name in old else {name: value}
    return fields
