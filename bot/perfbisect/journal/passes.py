"""The passes of one watch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from perfbisect.errors import MachineFailure
from perfbisect.journal.journal import Journal
from perfbisect.series import Pass
from perfbisect.system.secrets import hide_within


@dataclass(frozen=True)
class Passes:
    journal: Journal
    watch: str

    def read(self) -> list[Pass]:
        """Oldest first."""
        rows = self.journal.sql("SELECT id, record FROM passes WHERE watch = ? ORDER BY id", self.watch)
        try:
            return [Pass.model_validate_json(text).model_copy(update={"number": row}) for row, text in rows]
        except ValueError as error:
            raise MachineFailure(
                f"The journal's record of this watch is damaged. `perfbisect clean --run {self.watch}` "
                "forgets it, and --base then says where to start again."
            ) from error

    def of_other_watches(self) -> Iterator[tuple[str, list[Pass]]]:
        for (name,) in self.journal.sql("SELECT DISTINCT watch FROM passes WHERE watch != ?", self.watch):
            with suppress(MachineFailure):  # A damaged record stops only its own watch.
                yield name, Passes(self.journal, name).read()

    def write(self, record: Pass) -> None:
        values = record.number or None, self.watch, hide_within(record).model_dump_json()
        self.journal.sql("INSERT OR REPLACE INTO passes VALUES (?, ?, ?)", *values)
        record.number = record.number or self.journal.sql("SELECT last_insert_rowid()")[0][0]
