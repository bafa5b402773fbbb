"""Make texts that a server's own tokenizer turns into a given number of tokens."""

import bisect
import itertools
import random
from collections.abc import Callable

from perfbisect.models.vocabulary import WORDS

# This counts the tokens of a text with the server's own tokenizer.
Count = Callable[[str], int]

_MOST_FILLERS = 16


def words_text(words: int, serial: int) -> str:
    """Return random words. Each serial starts with another word, so that a server can reuse nothing."""
    return " ".join([first_word(serial), *random.Random(serial).choices(WORDS, k=words - 1)])


def first_word(serial: int) -> str:
    return WORDS[serial % len(WORDS)]


def fitted_prompt(count: Count, tokens: int, serial: int) -> str:
    """Return random words that the server's tokenizer makes `tokens` tokens of."""
    # Every word is a token in the generated model, and nearly so in a real one.
    text = words_text(tokens - 1, serial)
    if count(text) == tokens:
        return text
    words = bisect.bisect_right(range(1, tokens + 1), tokens, key=lambda n: count(words_text(n, serial)))
    text = words_text(words, serial)
    # Tokenizers seldom join a full stop and a digit, so each of these adds one token.
    for filler in itertools.islice(itertools.cycle(".7"), _MOST_FILLERS):
        if count(text) >= tokens:
            break
        text += filler
    return text


def repeated_to(count: Count, text: str, tokens: int) -> str:
    """Return enough copies of a text to make at least so many tokens."""
    copies = tokens // max(1, count(text) - 1) + 2
    return "\n".join(itertools.repeat(text, copies))


def cut_to(count: Count, text: str, tokens: int) -> str:
    """Return as much of a text as makes at most so many tokens."""
    if count(text) <= tokens:
        return text
    length = bisect.bisect_right(range(1, len(text)), tokens, key=lambda n: count(text[:n]))
    return text[:length]
