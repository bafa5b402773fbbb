"""A result for a terminal or a log."""

from collections.abc import Iterator
from textwrap import indent

from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from perfbisect.report.compose import compose
from perfbisect.report.document import Block, Bullets, Folded, Grid, Listing, Paragraph
from perfbisect.report.escape import lines
from perfbisect.report.markdown import table_cell
from perfbisect.report.text import Line, fragments
from perfbisect.result import Result

LOG_WIDTH = 200
# A terminal cannot fold, and a long diff would push the answer out of sight.
_MOST_DIFF_LINES = 20


def print_result(result: Result, console: Console) -> None:
    blocks = compose(result)
    if console.is_terminal and result.kind != "watch":
        blocks.append(blocks[0])  # the first line has scrolled away by now
    for index, parts in enumerate(filter(None, (list(_block(block)) for block in blocks))):
        if index:
            console.print()
        for part in parts:
            if isinstance(part, Table) and not console.is_terminal:
                wide = console.render(part, console.options.update_width(LOG_WIDTH))
                console.print(Segments(wide), crop=False)
            else:  # unwrapped, a command can be copied and a line can be searched for
                console.print(part, soft_wrap=isinstance(part, Text))


def _block(block: Block) -> Iterator[Text | Table]:
    if isinstance(block, Bullets | Grid | Listing) and (title := _text(block.title)):
        yield title
    match block:
        case Paragraph():
            yield _text(block.line)
        case Bullets():
            yield from (Text.assemble("  - ", _text(item)) for item in block.items)
        case Grid(to_paste=True):
            yield Text(_as_markdown(block))
        case Grid():
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
            for title_line, side in zip(block.header, block.align, strict=True):
                table.add_column(
                    _text(title_line), justify="right" if side == "r" else "left", overflow="fold"
                )
            for row in block.rows:
                table.add_row(*map(_text, row))
            yield table
        case Listing():
            rows = lines(block.text).split("\n")
            if block.language == "diff" and len(rows) > _MOST_DIFF_LINES + 1:
                rows[_MOST_DIFF_LINES:] = ["… result.json has the rest."]
            yield Text(indent("\n".join(rows), "    "))
        case Folded():
            yield Text(block.summary, style="bold")
            for inner in block.blocks:
                yield from _block(inner)


def _as_markdown(grid: Grid) -> str:
    cells = [[table_cell(line) for line in row] for row in (grid.header, *grid.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = [
        "-" * (width - 1) + (":" if side == "r" else "-")
        for width, side in zip(widths, grid.align, strict=True)
    ]
    padded = (
        (
            f"{x:{'>' if side == 'r' else '<'}{width}}"
            for x, side, width in zip(row, grid.align, widths, strict=True)
        )
        for row in (cells[0], rule, *cells[1:])
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _text(line: Line) -> Text:
    text = Text()
    for part in fragments(line):
        text.append(
            part.text, Style(bold=part.strong or None, color="cyan" if part.code else None, link=part.url)
        )
    return text
