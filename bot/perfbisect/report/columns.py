"""A table in plain text, as wide as it likes or within a terminal."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.text import Text

from perfbisect.report.wrapping import words, wrap

_GAP = 2
_LONG_TITLE = 14  # a column under a longer name gets a number instead, where room is short


def table(cells: Sequence[Sequence[Text]], align: str, width: int, rule: str) -> Iterator[Text]:
    """The first row is the header. A column that cannot fit beside the others goes above them in each row."""
    header, *rows = map(list, cells)
    columns, lifted = list(range(len(align))), list[int]()

    def least(column: int) -> int:
        own = (word for row in (header, *rows) for word in words(row[column], keep_code=False))
        return max(cell_len(word.plain.rstrip()) for word in own)

    def excess(widths: dict[int, int]) -> int:
        return sum(widths[column] + _GAP for column in columns) - 1 - width

    def natural() -> dict[int, int]:
        return {column: max(row[column].cell_len for row in (header, *rows)) for column in columns}

    if excess(widths := natural()) > 0:
        if excess({column: least(column) for column in columns}) > 0:
            for number, column in enumerate((x for x in columns if _has_long_word(header[x])), 1):
                yield from wrap(Text.assemble(f" [{number}] ", header[column]), width, " " * 5)
                header[column] = Text(f"[{number}]")
        widths, floors = natural(), {column: least(column) for column in columns}
        while len(columns) > 1 and excess(floors) > 0:
            lifted.append(max(columns, key=lambda column: (align[column] == "l", floors[column])))
            columns.remove(lifted[-1])
        for _ in range(excess(widths)):
            widths[max(columns, key=lambda column: widths[column] - floors[column])] -= 1

    def lines(row: Sequence[Text]) -> Iterator[Text]:
        for column in sorted(lifted):
            title = Text.assemble(header[column], ": ") if align[column] == "r" else ""
            if row[column] and not (title and row is header):
                yield from wrap(Text.assemble(" ", title, row[column]), width, "   ")
        for parts in zip_longest(
            *(wrap(row[column], widths[column]) for column in columns), fillvalue=Text()
        ):
            padded = (_padded(part, widths[x], align[x]) for part, x in zip(parts, columns, strict=True))
            line = Text.assemble(" ", Text(" " * _GAP).join(padded))
            line.rstrip()
            yield line

    for line in lines(header):
        line.stylize("bold")
        yield line
    yield Text(rule * min(width + excess(widths) + 1, width))
    for row in rows:
        yield from lines(row)


def _has_long_word(title: Text) -> bool:
    return any(cell_len(word) > _LONG_TITLE for word in title.plain.split())


def _padded(text: Text, width: int, side: str) -> Text:
    padding = " " * (width - text.cell_len)
    return Text.assemble(padding, text) if side == "r" else Text.assemble(text, padding)
