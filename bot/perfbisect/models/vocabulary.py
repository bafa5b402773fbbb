"""Make the vocabulary of a generated model, of any size, with or without a chat template."""

from collections.abc import Iterator
from functools import cache
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase

from perfbisect.models.header import HeaderValue

# This key says that the weights draw only tokens of a space and letters. So no sampler draws a marker,
# which would end a reply or start a tool call.
DRAWS_WORDS_KEY = "perfbisect.draws_words"

_SPACE = "▁"
_CONTROL_TOKENS = ("<unk>", "<s>", "</s>")
_BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
SPECIAL_TOKEN_COUNT = len(_CONTROL_TOKENS) + len(_BYTE_TOKENS)  # They have the first ids.
# These are GGUF's types of token.
NORMAL_TOKEN = 1
_UNKNOWN_TOKEN = 2
_CONTROL_TOKEN = 3
_USER_DEFINED_TOKEN = 4
_BYTE_TOKEN = 6

_END_OF_TURN = "<|im_end|>"
# A server leaves control tokens out of a reply, in which it must find the tool calls.
_MARKERS = {
    "<|im_start|>": _CONTROL_TOKEN,
    _END_OF_TURN: _CONTROL_TOKEN,
    "<tool_call>": _USER_DEFINED_TOKEN,
    "</tool_call>": _USER_DEFINED_TOKEN,
}

_TEXT = """
    the of and to in is that it was for on are as with they at be this from have or by one had not but
    what all were when we there can an your which their said if do will each about how up out them then
    she many some so these would other into has more her two like him see time could no make than first
    been its who now people my made over did down only way find use may water long little very after
    words called just where most know get through back much before go good new write our used me too any
    day same right look think also around another came come work three word must because does part even
    place well such here take why things help put years different away again off went old number great
    tell say small every found still between name should home big give air line set own under read last
    never us left end along while might next sound below saw something thought both few those always
    show large often together asked house world going want school important until form food keep
    children feet land side without once animal life enough took four head above kind began almost live
    page got earth need far hand high year light country let night picture being study second soon story
    since white ever paper hard near sentence better best across during today however sure knew try told
    young sun thing whole hear example heard several change answer room sea against top turned learn
    point city play toward five usually money seen car morning river mountain garden window winter
    summer forest road bridge stone green quiet early open table music letter market island weather
"""
# After a space, each is exactly one token. Some versions put no space before a text's first word.
WORDS = tuple(_TEXT.split())


@cache  # A sweep asks for it in each of its cells.
def tokenizer_keys(size: int, *, with_chat_template: bool) -> dict[str, HeaderValue]:
    """Return the keys of a SentencePiece vocabulary that can tokenise any text."""
    markers = _MARKERS if with_chat_template else {}
    tokens = [*_CONTROL_TOKENS, *_BYTE_TOKENS, *markers]
    types = [_UNKNOWN_TOKEN, _CONTROL_TOKEN, _CONTROL_TOKEN]
    types += [_BYTE_TOKEN] * len(_BYTE_TOKENS)
    types += markers.values()
    tokens += _normal_tokens(size - len(tokens))
    types += [NORMAL_TOKEN] * (size - len(types))
    # The higher score is joined first, so a word grows from its start before its other letters pair up.
    scores = [0.0 if token.startswith(_SPACE) else -1.0 for token in tokens]
    keys = {
        "tokenizer.ggml.model": HeaderValue.of("llama"),
        "tokenizer.ggml.tokens": HeaderValue.of(tokens),
        "tokenizer.ggml.scores": HeaderValue.of(scores),
        "tokenizer.ggml.token_type": HeaderValue.of(types),
        "tokenizer.ggml.unknown_token_id": HeaderValue.of(0),
        "tokenizer.ggml.bos_token_id": HeaderValue.of(1),
        "tokenizer.ggml.eos_token_id": HeaderValue.of(2),
    }
    if with_chat_template:
        template = Path(__file__).with_name("chat_template.jinja").read_text(encoding="utf-8")
        keys["tokenizer.ggml.eos_token_id"] = HeaderValue.of(tokens.index(_END_OF_TURN))
        # With a space after each marker, a server's grammar for tool calls would refuse its own prompt.
        keys["tokenizer.ggml.add_space_prefix"] = HeaderValue.of(False)
        keys["tokenizer.chat_template"] = HeaderValue.of(template.strip())
        keys[DRAWS_WORDS_KEY] = HeaderValue.of(True)
    return keys


def _normal_tokens(count: int) -> list[str]:
    """Return this many tokens of plain text, in the order of their ids."""
    tokens = []
    # SentencePiece only joins neighbours into a known piece, so a word needs all its beginnings.
    for word in WORDS:
        tokens += [_SPACE + word[:length] for length in range(len(word) + 1)]
    tokens += [chr(code) for code in range(ord("!"), ord("~") + 1)]
    # Runs of letters fill the rest.
    short_runs = [*_runs(1), *_runs(2), *_runs(3)]
    runs = chain((_SPACE + run for run in short_runs), short_runs, (_SPACE + run for run in _runs(4)))
    tokens += islice(runs, count)
    return list(dict.fromkeys(tokens))[:count]


def _runs(length: int) -> Iterator[str]:
    return map("".join, product(ascii_lowercase, repeat=length))
