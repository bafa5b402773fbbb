"""The generated models' SentencePiece vocabulary."""

from itertools import chain, islice, product
from string import ascii_lowercase

SIZE = 32000
SPACE = "▁"
CONTROL = ("<unk>", "<s>", "</s>")
BYTES = tuple(f"<0x{byte:02X}>" for byte in range(256))
NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6  # GGUF's types of token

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


def settings() -> dict[str, str | int | list[str] | list[float]]:
    """GGUF's keys under `tokenizer.ggml`."""
    pieces = _pieces()
    kinds: list[float] = [_UNKNOWN, _CONTROL, _CONTROL, *[_BYTE] * len(BYTES)]
    return {
        "model": "llama",
        "tokens": pieces,
        "scores": [_score(piece) for piece in pieces],
        "token_type": kinds + [NORMAL] * (len(pieces) - len(kinds)),
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _pieces() -> list[str]:
    """Every token, in the order of its id."""
    # SentencePiece only joins neighbours into a known piece, so a word needs all its beginnings.
    beginnings = (SPACE + word[:length] for word in WORDS for length in range(len(word) + 1))
    letters = ["".join(run) for length in (1, 2, 3) for run in product(ascii_lowercase, repeat=length)]
    printable = map(chr, range(ord("!"), ord("~") + 1))
    ordered = chain(CONTROL, BYTES, beginnings, printable, (SPACE + run for run in letters), letters)
    return list(islice(dict.fromkeys(ordered), SIZE))


def _score(piece: str) -> float:
    """The higher is joined first: a word grows from its start before its other letters pair up."""
    return 0.0 if piece.startswith(SPACE) else -1.0
