"""Find the JSON in a benchmark's output."""

import json
import re
from collections.abc import Iterator

from perfbisect.workloads.numbers import Printed

_NO_COMMA = r"[\[ ]++[-+\d.eE]++ ++[^\s,\]]"  # as numpy prints arrays; passed over faster than decoded
_DOCUMENT_START = re.compile(
    rf'^[ \t]*(?!{_NO_COMMA})(?=\{{\s*"|\[\s*[\[{{"]|\[[-+\d.eE,\s]+\]$)', re.MULTILINE
)
_DECODER = json.JSONDecoder(parse_int=Printed, parse_float=Printed, parse_constant=Printed)


def documents(text: str) -> Iterator[object]:
    """Each JSON value that starts a line: benchmarks print banners around theirs, or one value a line."""
    position = 0
    while start := _DOCUMENT_START.search(text, position):
        decoded, position = _decode(text, start.end())
        yield from decoded


def _decode(text: str, start: int) -> tuple[list[object], int]:
    """The value at `start` if there is one, and where to go on.

    The decoder gets ever more whole lines, as each of its errors costs a pass over all the text before it.
    """
    end = start
    while True:
        read, end = end, text.find("\n", 2 * end - start) + 1 or len(text)
        try:
            document, length = _DECODER.raw_decode(text[start:end])
            return [document], start + length
        except json.JSONDecodeError as error:
            if start + error.pos < end or end == len(text):
                return [], max(start + 1, text.rfind("\n", start, start + error.pos))
        except RecursionError:
            return [], max(start + 1, read)
