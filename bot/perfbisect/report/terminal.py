"""Print a result to a terminal or a log.

rich wraps the lines and lays out the tables. It breaks at every space and, within a long word, anywhere.
So text is first marked with two characters that no report can hold: one stands for a space that must not
break, and the other is an invisible place where a long word may.
"""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Span, Text

from perfbisect.report.compose import compose
from perfbisect.report.document import (
    Block,
    Bullets,
    Folded,
    Grid,
    Listing,
    Paragraph,
    TextLine,
    fragments,
    printable_lines,
)
from perfbisect.report.markdown import render_line
from perfbisect.result import Result
from perfbisect.system.host import IS_WINDOWS

CODE = "cyan"

_LOG_WIDTH = 10**6  # A log keeps its lines whole, so that they can be searched for.
_MAX_DIFF_LINES = 20  # A terminal cannot fold, and a long diff would push the answer out of sight.
_INDENT = " " * 4
_COLUMN_GAP = 2
_LONGEST_WORDS_IN_A_TIGHT_TABLE = (14, 9)  # These are tried in turn. A short hash has nine letters.

_UNBREAKABLE_SPACE = "\ue000"  # rich takes the usual no-break space for a place to break.
_INVISIBLE_BREAK = "\x1f"  # This counts as white space, and has no width.

_FIGURE = re.compile(
    r"(?<![^ (])[-+]?\d[\d.]* (?!(?:to|and|or|of|in|at|on|by|with|from)\b|\()"  # It keeps its unit,
    r"|→ | (?=→)"  # its arrow,
    r"|(?<=[\d%]) to (?=[-+]?\d+\.)"  # and the other end of its interval.
)
# The first splits a word after its punctuation, and the second anywhere. Both keep a number whole.
_WORD_PARTS = (re.compile(r"(?:\d[.,]\d|[^,:/_(<])*.?"), re.compile(r"[-+]?\d+(?:\.\d+)*%?|."))
_SHELL_WORD = r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_PLAIN_COMMAND = re.compile(rf"(?>{_SHELL_WORD})(?: (?>{_SHELL_WORD}))*")


def print_result(result: Result, console: Console) -> None:
    """Print a report, within the terminal's width if the console is one."""
    blocks = compose(result)
    if console.is_terminal and result.kind != "watch":
        blocks.append(blocks[0])  # The answer has scrolled away by then.
    width = console.width if console.is_terminal else _LOG_WIDTH
    sections = []
    for block in blocks:
        lines = list(_block_lines(block, console, width))
        if lines:
            sections.append(Text("\n").join(lines))
    console.print(Text("\n\n").join(sections), soft_wrap=True)


def _block_lines(block: Block, console: Console, width: int) -> Iterator[Text]:
    if isinstance(block, Bullets | Grid | Listing):
        title = _styled(block.title)
        if title:
            yield from wrap(title, width)
    match block:
        case Paragraph():
            yield from wrap(_styled(block.line), width)
        case Bullets():
            for item in block.items:
                yield from wrap(Text.assemble("  - ", _styled(item)), width, _INDENT)
        case Grid(to_paste=True):
            yield from _table_to_paste(block, console, width)
        case Grid():
            yield from _table_lines(block, console, width)
        case Listing(language="sh"):
            command = _wrap_command(printable_lines(block.text), width - len(_INDENT))
            yield Text(textwrap.indent(command, _INDENT))
        case Listing():
            lines = textwrap.indent(printable_lines(block.text), _INDENT).expandtabs().split("\n")
            if block.language == "diff" and len(lines) > _MAX_DIFF_LINES + 1:
                lines[_MAX_DIFF_LINES:] = [f"{_INDENT}… result.json has the rest."]
            for line in lines:
                yield from wrap(Text(line), width, _INDENT * 2)
        case Folded():
            yield from wrap(Text(block.summary, style="bold"), width)
            for inner in block.blocks:
                yield from _block_lines(inner, console, width)


def _styled(line: TextLine) -> Text:
    """Return a line as rich's `Text`, in which no markup and no emoji code is interpreted."""
    text = Text()
    for part in fragments(line):
        start = len(text)
        text.append(part.text, CODE if part.code else None)
        text.stylize(Style(bold=part.strong or None, link=part.url), start)
    return text


def wrap(text: Text, width: int, indent: str = "") -> list[Text]:
    """Break a line to fit `width`, keeping figures whole. All lines but the first begin with `indent`."""
    if text.cell_len <= width:
        return [text]
    room = max(width - len(indent), 1)
    command = _overlong_command(text, room)
    if command:
        # It gets lines of its own, without the sentence's punctuation, so that it can be pasted.
        before = text[: command.start]
        before.rstrip()
        rest = text[len(text) - len(text.plain[command.end :].lstrip(",.;: ")) :]
        lines = wrap(before, width, indent)
        for line in _wrap_command(text.plain[command.start : command.end], room).split("\n"):
            lines.append(Text(indent + line, CODE))
        lines += wrap(Text.assemble(indent, rest), width, indent)
        return [line for line in lines if line.plain.strip()]

    # The first line has no indent, so that much of its start stands outside the wrapped block.
    marked = _with_break_marks(text, room)
    start = marked[: len(indent)]
    room = max(min(room, width - start.cell_len), 1)
    first, *others = marked[len(indent) :].wrap(Console(file=io.StringIO()), room)
    lines = [Text.assemble(start, first), *(Text.assemble(indent, line) for line in others)]
    return [_without_break_marks(line) for line in lines]


def _overlong_command(text: Text, room: int) -> Span | None:
    for span in text.spans:
        shown = text.plain[span.start : span.end]
        if span.style == CODE and shown.startswith(("perfbisect ", "git ")) and cell_len(shown) > room:
            return span
    return None


def _wrap_command(command: str, width: int) -> str:
    """Break a command with backslashes, so that it still runs. Where that is not sure, it stays whole."""
    code, _, comment = command.partition("  # ")
    is_plain = _PLAIN_COMMAND.fullmatch(code) and not re.search("#|<<|\n", code)
    if cell_len(command) <= width or IS_WINDOWS or not is_plain:
        return command

    # A flag keeps its value, unless a quoted word could be mistaken for a flag.
    piece = _SHELL_WORD if "'" in code else rf"(?:-\S+ (?!-))?{_SHELL_WORD}"
    first, *others = re.findall(piece, code)
    lines = [first]
    for word in others:
        if cell_len(f"{lines[-1]} {word} \\") > width:
            lines[-1] += " \\"
            lines.append(f"  {word}")
        else:
            lines[-1] += f" {word}"
    if comment:
        lines += [f"# {line.plain}" for line in wrap(Text(comment), width - 2)]
    return "\n".join(lines)


def _with_break_marks(text: Text, longest_word: int, *, keep_code: bool = True) -> Text:
    """Keep each figure and each short piece of code in one word, and let longer words break sensibly."""
    kept = [figure.span() for figure in _FIGURE.finditer(text.plain)]
    for span in text.spans:
        is_short = cell_len(text.plain[span.start : span.end]) < longest_word
        if keep_code and span.style == CODE and is_short:
            kept.append((span.start, span.end))
    plain = text.plain
    for start, end in kept:
        plain = plain[:start] + plain[start:end].replace(" ", _UNBREAKABLE_SPACE) + plain[end:]
    marked = Text(plain, text.style, spans=list(text.spans))

    for part_pattern in _WORD_PARTS:
        breaks = []
        for word in re.finditer(r"\S+", marked.plain):
            if cell_len(word[0]) > longest_word and not _is_figure_with_unit(word[0]):
                parts = part_pattern.finditer(marked.plain, word.start(), word.end())
                breaks += [part.end() for part in parts if part.end() < word.end()]
        marked = Text(_INVISIBLE_BREAK).join(marked.divide(breaks))
    return marked


def _is_figure_with_unit(word: str) -> bool:
    return _UNBREAKABLE_SPACE in word and bool(re.match(r"\(?[-+]?\d", word))


def _without_break_marks(marked: Text) -> Text:
    text = Text("").join(marked.split(_INVISIBLE_BREAK))
    text.plain = text.plain.replace(_UNBREAKABLE_SPACE, " ")
    text.rstrip()
    return text


def _table_lines(grid: Grid, console: Console, width: int) -> Iterator[Text]:
    """Yield a table, or a list of its cells if the columns cannot stand side by side."""
    rows = [[_styled(cell) for cell in row] for row in (grid.header, *grid.rows)]
    for longest_word in (width, *_LONGEST_WORDS_IN_A_TIGHT_TABLE):
        marked = [[_with_break_marks(cell, longest_word, keep_code=False) for cell in row] for row in rows]
        widths = _column_widths(marked, width)
        if widths:
            yield from _laid_out(marked, grid.align, widths, console)
            return
    header, *body = rows
    for row in body:
        bullet = "  - "
        for title, cell in zip(header, row, strict=True):
            if cell:
                yield from wrap(Text.assemble(bullet, title, ": ", cell), width, _INDENT + "  ")
                bullet = _INDENT


def _column_widths(rows: Sequence[Sequence[Text]], width: int) -> list[int] | None:
    """Return widths that fit a terminal and hold each column's longest word, or None if there are none.

    By itself, rich would narrow the widest columns even if that splits their figures.
    """
    widths = []
    least_widths = []
    for column in zip(*rows, strict=True):
        words = [word for cell in column for word in cell.plain.split()]
        least_widths.append(max(map(cell_len, words), default=1))
        widths.append(max(1, *(cell.cell_len for cell in column)))
    room = width - _COLUMN_GAP * len(widths) + 1
    if sum(least_widths) > room:
        return None
    while sum(widths) > room:
        slackest = max(range(len(widths)), key=lambda index: widths[index] - least_widths[index])
        widths[slackest] -= 1
    return widths


def _laid_out(
    rows: Sequence[Sequence[Text]], align: str, widths: Sequence[int], console: Console
) -> Iterator[Text]:
    header, *body = rows
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for title, side, width in zip(header, align, widths, strict=True):
        table.add_column(title, justify="right" if side == "r" else "left", width=width, overflow="fold")
    for row in body:
        table.add_row(*row)
    for segments in console.render_lines(table, console.options.update_width(_LOG_WIDTH), pad=False):
        line = Text()
        for segment in segments:
            line.append(segment.text, segment.style)
        yield _without_break_marks(line)


def _table_to_paste(grid: Grid, console: Console, width: int) -> Iterator[Text]:
    """Yield a table as aligned Markdown if that fits, since a wrapped row could not be pasted."""
    columns = []
    for side, *cells in zip(grid.align, grid.header, *grid.rows, strict=True):
        texts = [render_line(cell, in_table=True) for cell in cells]
        size = max(3, *map(len, texts))
        if side == "r":
            column = [text.rjust(size) for text in texts]
            column.insert(1, ":".rjust(size, "-"))
        else:
            column = [text.ljust(size) for text in texts]
            column.insert(1, "".ljust(size, "-"))
        columns.append(column)
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    if max(map(cell_len, lines)) <= width:
        yield from map(Text, lines)
    else:
        yield from _table_lines(grid, console, width)
        yield from wrap(Text("report.md has this table as Markdown, to paste."), width)
