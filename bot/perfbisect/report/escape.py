"""Keep other people's text as text: on one line, in Markdown, and in a spreadsheet."""

import re
from collections.abc import Iterator

MAX_LINE = 1500
MAX_LISTING = 8000

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_SPAN = re.compile(r"`([^`]+)`")
# Words that GitHub or Gitea would turn into a mention, a backlink, a link or an emoji.
_LIVE_WORD = re.compile(
    r"@|[#!]\d|gh-\d|://|www\.|/(?:issues|pulls?|discussions)/\d|:[\w+-]+:", re.IGNORECASE
)
_MARKUP = re.compile(r"[\\`*\[\]~|$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|!$")


def one_line(text: str, limit: int = MAX_LINE) -> str:
    """No line breaks, terminal codes or invisible characters, and at most `limit` characters."""
    spaced = re.sub(r"\s+", " ", _TERMINAL_CODE.sub("", text[: limit * 4]))
    return _clipped("".join(filter(str.isprintable, spaced)), limit)


def lines(text: str) -> str:
    """The same, but keeping line breaks and tabs."""
    bare = _TERMINAL_CODE.sub("", text[: MAX_LISTING * 2])
    return _clipped("".join(c for c in bare if c.isprintable() or c in "\n\t").strip("\n"), MAX_LISTING)


def spans(text: str) -> Iterator[tuple[str, bool]]:
    """A sentence in pieces, each with whether it stood in backticks."""
    for index, piece in enumerate(_SPAN.split(one_line(text))):
        if piece:
            yield piece, index % 2 == 1


def code(text: str) -> str:
    """A code span that nothing in `text` can close."""
    inner = one_line(text).strip() or " "
    ticks = _longer_run(inner, 1)
    return f"{ticks} {inner} {ticks}" if "`" in inner else f"`{inner}`"


def cell(text: str) -> str:
    """A code span for a table, where a bar ends the cell even inside a span."""
    return code(text).replace("|", r"\|")


def fence(text: str, language: str = "text") -> str:
    inner = lines(text)
    ticks = _longer_run(inner, 3)
    return f"{ticks}{language}\n{inner}\n{ticks}"


def prose(text: str, *, in_table: bool = False) -> str:
    """A sentence. What it has in backticks stays code, and so becomes any word that would link or notify."""
    quote = cell if in_table else code
    pieces = []
    for piece, quoted in spans(text):
        if quoted:
            pieces.append(quote(piece))
        else:
            pieces += [quote(w) if _LIVE_WORD.search(w) else _escaped(w) for w in re.split("( )", piece) if w]
    return re.sub(r"^( ?\d+)([.)])(?= |$)", r"\1\\\2", joined(pieces))


def joined(pieces: list[str]) -> str:
    """Markdown side by side. Backticks that touched would pair up differently, and let text out."""
    text = ""
    for piece in pieces:
        text += " " * (text.endswith("`") and piece.startswith("`")) + piece
    return text


def safe_label(text: str) -> str:
    """For places that have no way to quote, such as a chart's axis or a fold's summary."""
    return re.sub(r"[^A-Za-z0-9 ._=,/-]+|(?i:(?<=gh)-|(?<=www)\.)|/(?=\d)", " ", text[:80]).strip()


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    line = one_line(text)
    return "'" + line if line.lstrip().startswith(("=", "+", "-", "@")) else line


def _escaped(word: str) -> str:
    if re.fullmatch(r"\(?[-+]\d[\d.,]*%?[).,;:]*|--?[a-z][a-z-]*[).,;:]*", word):
        return word  # a signed figure or a flag is no list marker, and mail shows the source
    text = _MARKUP.sub(r"\\\g<0>", word).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace("\\`", "&grave;")


def _longer_run(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
