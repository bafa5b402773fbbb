"""A result for a terminal or a log."""

from collections.abc import Iterator
from textwrap import indent

from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text

from perfbisect.report.columns import table
from perfbisect.report.compose import compose
from perfbisect.report.document import Block, Bullets, Folded, Grid, Listing, Paragraph
from perfbisect.report.escape import lines
from perfbisect.report.markdown import table_cell
from perfbisect.report.text import Line, fragments
from perfbisect.report.wrapping import CODE, wrap, wrap_command
from perfbisect.result import Result

_UNLIMITED = 10**9  # in a log, a line can then be searched for
# A terminal cannot fold, and a long diff would push the answer out of sight.
_MOST_DIFF_LINES = 20
_INDENT = " " * 4


def print_result(result: Result, console: Console) -> None:
    blocks = compose(result)
    if console.is_terminal and result.kind != "watch":
        blocks.append(blocks[0])  # the first line has scrolled away by now
    width, rule = (
        console.width if console.is_terminal else _UNLIMITED,
        "-" if console.options.ascii_only else "─",
    )
    for index, parts in enumerate(filter(None, (list(_block(block, width, rule)) for block in blocks))):
        if index:
            console.print()
        console.print(Text("\n").join(parts), soft_wrap=True)


def _block(block: Block, width: int, rule: str) -> Iterator[Text]:
    if isinstance(block, Bullets | Grid | Listing) and (title := _text(block.title)):
        yield from wrap(title, width)
    match block:
        case Paragraph():
            yield from wrap(_text(block.line), width)
        case Bullets():
            for item in block.items:
                yield from wrap(Text.assemble("  - ", _text(item)), width, _INDENT)
        case Grid(to_paste=True) if max(map(cell_len, rows := _as_markdown(block))) <= width:
            yield from map(Text, rows)
        case Grid():
            cells = [list(map(_text, row)) for row in (block.header, *block.rows)]
            yield from table(cells, block.align, width, rule)
            if block.to_paste:
                yield from wrap(Text("report.md has this table as Markdown, to paste."), width)
        case Listing(language="sh"):
            yield Text(indent(wrap_command(lines(block.text), width - len(_INDENT)), _INDENT))
        case Listing():
            rows = indent(lines(block.text), _INDENT).expandtabs().split("\n")
            if block.language == "diff" and len(rows) > _MOST_DIFF_LINES + 1:
                rows[_MOST_DIFF_LINES:] = [f"{_INDENT}… result.json has the rest."]
            yield from (line for row in rows for line in wrap(Text(row), width, _INDENT * 2))
        case Folded():
            yield from wrap(Text(block.summary, style="bold"), width)
            for inner in block.blocks:
                yield from _block(inner, width, rule)


def _as_markdown(grid: Grid) -> list[str]:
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
    return [f"| {' | '.join(row)} |" for row in padded]


def _text(line: Line) -> Text:
    text = Text()
    for part in fragments(line):
        text.append(part.text, CODE if part.code else None)
        text.stylize(Style(bold=part.strong or None, link=part.url), len(text) - len(part.text))
    return text
