"""Prompts of a given size that a server has never seen."""

import bisect
import random
from collections.abc import Callable
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.models.generated import WORDS

Count = Callable[[str], int]  # by the server's own tokenizer

MAX_FILE = 4 << 20
_MOST_FILLERS = 8


def read_prompt(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE:
            raise BadInput(f"The prompt file {path.name} is over {MAX_FILE >> 20} MiB. Shorten it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read the prompt file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path.name} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    if not text.strip():
        raise BadInput(f"The prompt file {path.name} is empty.")
    return text


def words_text(words: int, serial: int) -> str:
    """Each serial starts with another word, so that a server can reuse nothing."""
    return " ".join([_opening(serial), *random.Random(serial).choices(WORDS, k=words - 1)])


def fitted_prompt(count: Count, tokens: int, serial: int) -> str:
    """Text that the server's tokenizer makes `tokens` tokens of."""
    # Every word is a token in the generated model, and nearly so in a real one.
    if count(text := words_text(tokens - 1, serial)) == tokens:
        return text
    words = bisect.bisect_right(range(1, tokens + 1), tokens, key=lambda n: count(words_text(n, serial)))
    text = words_text(words, serial)
    for filler in ".7" * _MOST_FILLERS:
        if count(text) >= tokens:
            break
        text += filler
    return text


def own_prompt(count: Count, text: str, tokens: int, serial: int, *, repeated: bool) -> str:
    """The user's text, cut to at most `tokens`. If `repeated`, a shorter one is filled up with itself."""
    copies = tokens // max(1, count(text) - 1) + 2 if repeated else 1
    whole = f"{_opening(serial)} " + "\n".join([text] * copies)
    if count(whole) <= tokens:
        return whole
    return whole[: bisect.bisect_right(range(1, len(whole)), tokens, key=lambda n: count(whole[:n]))]


def _opening(serial: int) -> str:
    return WORDS[serial % len(WORDS)]
