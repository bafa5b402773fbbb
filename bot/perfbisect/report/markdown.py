"""A result as a GitHub comment."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from perfbisect.report import mermaid
from perfbisect.report.compose import compose
from perfbisect.report.document import Block, Bullets, Folded, Grid, Listing, Paragraph, Plot
from perfbisect.report.escape import cell, code, fence, joined, prose
from perfbisect.report.text import Fragment, Line, fragments
from perfbisect.result import Result

CUT = "Some detail is left out to fit; report.html has it."


def render_markdown(
    result: Result, *, limit: int = 60_000, chart: bool = False, pending: Mapping[str, str] = {}
) -> str:
    """At most `limit` bytes, and so characters. `pending` has the state of each target with no result."""
    blocks = [b for b in compose(result, pending) if not isinstance(b, Plot) or (chart and b.leading)]
    texts = [_block(block) for block in blocks]
    whole = "\n\n".join(texts) + "\n"
    if _size(whole) <= limit:
        return whole

    room = limit - len(CUT) - 1
    if _size(texts[0]) + 2 > room:
        return _shortened(blocks[0], limit)
    kept = set()
    for index in sorted(range(len(blocks)), key=lambda index: blocks[index].rank):
        if (cost := _size(texts[index]) + 2) <= room:
            kept.add(index)
            room -= cost
    return "\n\n".join([*(texts[index] for index in sorted(kept)), CUT]) + "\n"


def _size(text: str) -> int:
    return len(text.encode())


def _shortened(answer: Block, limit: int) -> str:
    """As much of the first line as fits, cut between fragments so that no span is left open."""
    parts = list(fragments(answer.line)) if isinstance(answer, Paragraph) else []
    while _size(text := _line(parts)) > limit and parts:
        parts.pop()
    return text


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _line(block.line)
        case Bullets():
            return _titled(block.title, "\n".join(f"- {_line(item)}" for item in block.items))
        case Grid():
            rule = "|" + "|".join("--:" if side == "r" else "---" for side in block.align) + "|"
            return _titled(block.title, "\n".join([_row(block.header), rule, *map(_row, block.rows)]))
        case Listing():
            return _titled(block.title, fence(block.text, block.language))
        case Plot():
            return mermaid.chart(block)
        case Folded():
            inner = "\n\n".join(_block(part) for part in block.blocks if not isinstance(part, Plot))
            return f"<details><summary>{block.summary}</summary>\n\n{inner}\n\n</details>"


def _titled(title: Line, body: str) -> str:
    return f"{_line(title)}\n\n{body}".lstrip("\n")


def _row(cells: Sequence[Line]) -> str:
    return "| " + " | ".join(map(table_cell, cells)) + " |"


def render_line(line: Line) -> str:
    return _line(line)


def table_cell(line: Line) -> str:
    return _line(line, in_table=True)


def _line(line: Line, *, in_table: bool = False) -> str:
    pieces = []
    # Plain fragments are escaped together: two harmless halves can make one link.
    for plain, group in groupby(fragments(line), key=lambda part: part == Fragment(part.text)):
        if plain:
            pieces.append(prose("".join(part.text for part in group).replace("`", "'"), in_table=in_table))
        else:
            pieces += [_styled(part, in_table) for part in group]
    return joined(pieces).strip()


def _styled(part: Fragment, in_table: bool) -> str:
    text = (cell if in_table else code)(part.text) if part.code else part.text
    if part.url:
        return f"[{text}]({part.url})"
    return f"**{text}**" if part.strong else text
