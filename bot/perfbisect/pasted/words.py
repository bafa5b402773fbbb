"""A command's text as words, by the rules of sh, cmd or PowerShell.

shlex knows only the first, and gives up on the stray quotes that reports have.
"""

import re

LINE_END, COMMAND_END = "\n", "\0"
_OPERATOR, _SEMICOLON = re.compile(r"(&&?|\|[|&]?|[;<])(?!\S)|[12&*]?>"), re.compile(r";(?!\S)")
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\xa0\u202f", " ")
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("\0\r\u200b\ufeff", "")
)
_ON_WINDOWS = re.compile(r"\.exe\b|[\^`][ \t]*\n|\$env:|^\s*set \"?\w+=|\b[a-z]:\\|\.\\\w", re.I | re.M)
_COMMENT_LINE = re.compile(r"^[ \t]*(#(?! \S*[/.]\w*llama)|::|rem ).*\n?", re.I | re.M)
_CONTINUATION = re.compile(r"(?:\\|(?<!\S)\^|(?<![\w`])`)[ \t]*\n\s*")
_PIECES = {
    False: re.compile(r""""((?:\\.|[^"\\])*)"|'([^']*)'|\\(\S)|(\S)""", re.DOTALL),
    # There a backslash parts folders, and escapes only a quote.
    True: re.compile(r""""((?:[\\`"]"(?=.*")|[^"])*)"|(?<![^\s=])'([^']*)'|[\\`^](")|(\S)""", re.DOTALL),
}
_ESCAPED = {False: re.compile(r'\\(["\\$`])'), True: re.compile(r'[\\`"](")')}


def split_words(text: str) -> list[str]:
    """A line that is not continued is followed by `LINE_END`, and an operator becomes `COMMAND_END`."""
    text = re.sub(r"(?<!\S)[—–](?=[a-z])", "--", text.translate(_TYPOGRAPHY))
    on_windows = bool(_ON_WINDOWS.search(text))
    text = _CONTINUATION.sub(" ", _COMMENT_LINE.sub("", text))
    words: list[str] = []
    end, in_comment = -1, False
    for piece in _PIECES[on_windows].finditer(text):
        double, single, escaped, plain = piece.groups()
        if words and LINE_END in text[end : piece.start()]:
            words.append(LINE_END)
            in_comment = False
        starts_word, end = piece.start() != end, piece.end()
        follows_text = bool(words) and words[-1] != LINE_END
        if in_comment := in_comment or (starts_word and follows_text and plain == "#"):
            continue
        if plain and (_OPERATOR if starts_word else _SEMICOLON).match(text, piece.start()):
            words.append(COMMAND_END)
        elif starts_word or words[-1] != COMMAND_END:
            words += [""] * starts_word
            words[-1] += (
                _ESCAPED[on_windows].sub(r"\1", double) if double else single or escaped or plain or ""
            )
    return words
