"""Render a result as a comment for GitHub or Gitea, and quote other people's text so that it stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from perfbisect.report.compose import compose
from perfbisect.report.document import (
    Block,
    Bullets,
    Folded,
    Fragment,
    Grid,
    Listing,
    Paragraph,
    Plot,
    Point,
    TextLine,
    fragments,
    one_line,
    printable_lines,
    safe_label,
)
from perfbisect.report.plots import axis_ticks, thinned
from perfbisect.result import Result

_CUT_NOTICE = "Some detail is left out to fit; report.html has it."
_MAX_CHART_POINTS = 30
_MAX_UPRIGHT_LETTERS = 70  # Longer labels would overlap side by side.

# GitHub or Gitea would turn such a word into a mention, a backlink, a link or an emoji.
_LIVE_WORD = re.compile(
    r"@|[#!]\d|gh-\d|://|www\.|/(?:issues|pulls?|discussions)/\d|:[\w+-]+:", re.IGNORECASE
)
_MARKUP = re.compile(r"[\\`*\[\]~|$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|!$")
_SIGNED_FIGURE_OR_FLAG = re.compile(r"\(?[-+]\d[\d.,]*%?[).,;:]*|--?[a-z][a-z-]*[).,;:]*")
_LIST_NUMBER = re.compile(r"^( ?\d+)([.)])(?= |$)")


def render_markdown(
    result: Result, *, limit: int = 60_000, chart: bool = False, pending: Mapping[str, str] = {}
) -> str:
    """Return a report of at most `limit` bytes. `pending` gives the state of each target with no result."""
    blocks = []
    for block in compose(result, pending):
        if not isinstance(block, Plot) or (chart and block.is_first):
            blocks.append(block)
    texts = [_render_block(block) for block in blocks]
    whole = "\n\n".join(texts) + "\n"
    if _size(whole) <= limit:
        return whole

    room = limit - len(_CUT_NOTICE) - 1
    if _size(texts[0]) + 2 > room:
        return _shortened(blocks[0], limit)
    kept = []
    for index in sorted(range(len(blocks)), key=lambda index: blocks[index].rank):
        cost = _size(texts[index]) + 2
        if cost <= room:
            kept.append(index)
            room -= cost
    return "\n\n".join([*(texts[index] for index in sorted(kept)), _CUT_NOTICE]) + "\n"


def _size(text: str) -> int:
    return len(text.encode())


def _shortened(answer: Block, limit: int) -> str:
    """Return as much of the first line as fits. It is cut between fragments, so no quoting is left open."""
    if not isinstance(answer, Paragraph):
        return ""
    parts = list(fragments(answer.line))
    while parts and _size(render_line(parts)) > limit:
        parts.pop()
    return render_line(parts)


def _render_block(block: Block) -> str:
    match block:
        case Paragraph():
            return render_line(block.line)
        case Bullets():
            return _titled(block.title, "\n".join(f"- {render_line(item)}" for item in block.items))
        case Grid():
            rule = "|" + "|".join("--:" if side == "r" else "---" for side in block.align) + "|"
            rows = [_table_row(block.header), rule, *map(_table_row, block.rows)]
            return _titled(block.title, "\n".join(rows))
        case Listing():
            return _titled(block.title, fence(block.text, block.language))
        case Plot():
            return _mermaid_chart(block)
        case Folded():
            inner = "\n\n".join(_render_block(part) for part in block.blocks if not isinstance(part, Plot))
            return f"<details><summary>{block.summary}</summary>\n\n{inner}\n\n</details>"


def _titled(title: TextLine, body: str) -> str:
    return f"{render_line(title)}\n\n{body}".lstrip("\n")


def _table_row(cells: Sequence[TextLine]) -> str:
    return "| " + " | ".join(render_line(each, in_table=True) for each in cells) + " |"


def render_line(line: TextLine, *, in_table: bool = False) -> str:
    """Return one line as Markdown."""
    pieces = []
    for is_plain, parts in groupby(fragments(line), key=lambda part: part == Fragment(part.text)):
        if is_plain:
            # Plain fragments are escaped together, since two harmless halves can make one link.
            text = "".join(part.text for part in parts)
            pieces.append(prose(text.replace("`", "'"), in_table=in_table))
        else:
            pieces += [_styled(part, in_table=in_table) for part in parts]
    return _joined(pieces).strip()


def _styled(part: Fragment, *, in_table: bool) -> str:
    text = part.text
    if part.code:
        text = cell(text) if in_table else code(text)
    if part.url:
        return f"[{text}]({part.url})"
    if part.strong:
        return f"**{text}**"
    return text


def _mermaid_chart(plot: Plot) -> str:
    """Return a plot as a bar chart, since a line would draw a step as a slope.

    Quoted labels, a set range and bars are what every version of Mermaid's xychart draws.
    """
    points = thinned(plot.points, _MAX_CHART_POINTS)
    bottom, *_, top = axis_ticks(plot)
    lows = []
    values = []
    highs = []
    for point in points:
        value = bottom if point.value is None else point.value
        low, high = point.interval or (value, value)
        lows.append(low)
        values.append(value)
        highs.append(high)

    # Each row of bars is drawn over the one before, which leaves the interval as two bands around the value.
    bars = []
    for heights in (highs, values, lows):
        bars.append(", ".join(_decimal(min(max(height, bottom), top)) for height in heights))
    title = f"{safe_label(plot.metric)} at each probe"
    if len(set(bars)) > 1:
        title += ", with its interval"
    else:
        bars = bars[:1]

    labels = [_chart_label(point) for point in points]
    kind = "xychart-beta"
    if len(labels) * max(map(len, labels)) > _MAX_UPRIGHT_LETTERS:
        kind += " horizontal"
    quoted_labels = ", ".join(f'"{label}"' for label in labels)
    lines = [
        kind,
        f'  title "{title}"',
        f"  x-axis [{quoted_labels}]",
        f'  y-axis "{safe_label(plot.unit) or "value"}" {_decimal(bottom)} --> {_decimal(top)}',
        *(f"  bar [{heights}]" for heights in bars),
    ]
    return fence("\n".join(lines), "mermaid")


def _chart_label(point: Point) -> str:
    name = safe_label(point.name) or str(point.position)
    if point.value is None:
        return f"{name} broken"
    if point.step is not None:
        return f"{name} step"
    return name


def _decimal(value: float) -> str:
    """Format a value with four significant digits and no exponent, which Mermaid cannot read."""
    rounded = float(f"{value:.4g}")
    return f"{rounded:.12f}".rstrip("0").rstrip(".")


def code(text: str) -> str:
    """Return the text as inline code that nothing in it can close."""
    inner = one_line(text).strip() or " "
    if "`" not in inner:
        return f"`{inner}`"
    backticks = _backticks_around(inner, at_least=1)
    return f"{backticks} {inner} {backticks}"


def cell(text: str) -> str:
    """Return the text as inline code for a table, where a bar would end the cell even within code."""
    return code(text).replace("|", r"\|")


def fence(text: str, language: str = "text") -> str:
    """Return the text as a code block that nothing in it can close."""
    inner = printable_lines(text)
    backticks = _backticks_around(inner, at_least=3)
    return f"{backticks}{language}\n{inner}\n{backticks}"


def prose(text: str, *, in_table: bool = False) -> str:
    """Escape a sentence. What it has in backticks stays code, and any word that would link becomes code."""
    quote = cell if in_table else code
    pieces = []
    for part in fragments(text):
        if part.code:
            pieces.append(quote(part.text))
            continue
        for word in re.findall(r" |[^ ]+", part.text):
            pieces.append(quote(word) if _LIVE_WORD.search(word) else _escaped(word))
    return _LIST_NUMBER.sub(r"\1\\\2", _joined(pieces))


def _escaped(word: str) -> str:
    if _SIGNED_FIGURE_OR_FLAG.fullmatch(word):
        return word  # It is no list marker, and mail would show the backslash.
    text = _MARKUP.sub(r"\\\g<0>", word)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace("\\`", "&grave;")


def _joined(pieces: Iterable[str]) -> str:
    """Put pieces of Markdown side by side. Backticks that touched would pair up anew, and let text out."""
    text = ""
    for piece in pieces:
        if text.endswith("`") and piece.startswith("`"):
            text += " "
        text += piece
    return text


def _backticks_around(text: str, at_least: int) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(at_least, longest + 1)
