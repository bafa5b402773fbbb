"""What a lean build holds and lacks.

Its library is linked with the missing functions undefined and bound lazily. What does run is compiled
exactly as in a full build, and calling a missing function stops the program with a symbol error.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# A line is a compiled file, or a missing symbol and the files that define it.
_FILE = "lean-kernels.txt"


@dataclass(frozen=True)
class KernelList:
    compiled: Set[str]
    missing: Mapping[str, Collection[str]]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a whole build."""
        if not (folder / _FILE).exists():
            return None
        rows = [line.split() for line in (folder / _FILE).read_text().splitlines()]
        missing = {symbol: files for symbol, *files in rows if files}
        return cls(frozenset(row[0] for row in rows if len(row) == 1), missing)

    def write(self, folder: Path) -> None:
        missing = (" ".join([symbol, *files]) for symbol, files in self.missing.items())
        (folder / _FILE).write_text("\n".join([*sorted(self.compiled), *missing]))
