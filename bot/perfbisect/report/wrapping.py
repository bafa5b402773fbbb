"""Break lines for a terminal, which would otherwise break them anywhere, even within a number."""

import re
from collections.abc import Iterator
from itertools import pairwise

from rich.cells import cell_len
from rich.text import Text

from perfbisect.system.host import IS_WINDOWS

CODE = "cyan"
# A figure keeps its unit, its arrow and the other end of its interval.
_WITHIN_FIGURE = re.compile(
    r"(?<![^ (])[-+]?\d[\d.]* (?!(?:to|and|or|of|in|at|on|by|with|from)\b|\()|→ | (?=→)"
    r"|(?<=[\d%]) (?=to [-+]?\d+\.)|(?<=[\d%] )to (?=[-+]?\d+\.)"
)
# From the best place to break a long word to the worst. Each keeps a number whole, but the last.
_PIECES = (r"[^ ]* ?", r"(?:\d[.,]\d|[^,:/_(<])*.?", r"[-+]?\d+(?:\.\d+)*%?|.", r".")
_SHELL_WORD = r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_COMMAND = re.compile(r"(perfbisect|git) ")


def wrap(text: Text, width: int, indent: str = "") -> list[Text]:
    """All lines but the first begin with `indent`."""
    if text.cell_len <= width:
        return [text]
    lines, room = [Text()], max(width - len(indent), 1)
    for word in words(text):
        if _is_command(word) and _length(word) > room:
            # On lines of its own, and without the sentence's full stop, so that it can be pasted.
            command, rest = word.divide([word.spans[0].end])
            rows = wrap_command(command.plain, room).split("\n")
            lines += [*(Text(indent + row, CODE) for row in rows), Text(indent + rest.plain.lstrip(",.;: "))]
            continue
        for piece in _fitting(word, room):
            if lines[-1].cell_len + _length(piece) > width:
                lines.append(Text(indent))
            lines[-1].append(piece)
    for line in lines:
        line.rstrip()
    return list(filter(None, lines))


def words(text: Text, *, keep_code: bool = True) -> list[Text]:
    """What is kept on one line if it fits, each with the space after it."""
    kept = {match.end() - 1 for match in _WITHIN_FIGURE.finditer(text.plain)}
    for span in text.spans if keep_code else ():
        kept.update(range(span.start, span.end) if span.style == CODE else ())
    ends = (match.end() for match in re.finditer(r"(?<=\S) +", text.plain) if match.start() not in kept)
    return list(text.divide([end for end in ends if end < len(text)]))


def wrap_command(command: str, width: int) -> str:
    """With backslashes, so that it still runs. What they might change is left for the terminal to break."""
    code, mark, comment = command.partition("  # ")
    is_plain = re.fullmatch(rf"(?>{_SHELL_WORD})(?: (?>{_SHELL_WORD}))*", code) and not re.search(
        "#|<<|\n", code
    )
    if cell_len(command) <= width or IS_WINDOWS or not is_plain:
        return command
    lines = [""]
    for word in re.findall(rf"(?:-\S+ (?!-))?{_SHELL_WORD}" if "'" not in code else _SHELL_WORD, code):
        if lines[-1] and cell_len(f"{lines[-1]} {word} \\") > width:
            lines.append(" ")
        lines[-1] += f" {word}" if lines[-1] else word
    remarks = [f"# {line.plain}" for line in wrap(Text(comment), width - 2)] if mark else []
    return "\n".join([" \\\n".join(lines), *remarks])


def _is_command(word: Text) -> bool:
    return bool(_COMMAND.match(word.plain) and word.spans and word.spans[0].style == CODE)


def _length(word: Text) -> int:
    return cell_len(word.plain.rstrip())


def _fitting(word: Text, width: int, level: int = -1) -> Iterator[Text]:
    if _length(word) <= width or level == len(_PIECES):
        yield word
        return
    if level < 0:
        pieces = words(word, keep_code=False)
    else:
        cuts = sorted({match.start() for match in re.finditer(_PIECES[level], word.plain)} | {len(word)})
        pieces = [word[start:end] for start, end in pairwise(cuts)]
    for piece in pieces:
        yield from _fitting(piece, width, level + 1)
