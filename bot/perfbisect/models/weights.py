"""What each tensor of a twin holds, so that activations stay finite and tokens spread over the experts."""

import math
import re
import zlib
from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from perfbisect.models.header import Header, Tensor
from perfbisect.models.tensor_types import TYPES, Bits
from perfbisect.models.vocabulary import NORMAL

Bytes = NDArray[np.uint8]

_CHUNK_BYTES = 1 << 20  # fits the processor's cache
_CONSTANTS = {
    # A router's bias would pin some experts.
    r"\.bias$|exp_probs_b|attn_sinks": 0.0,
    r"norm|_ln\b|scale|\bssm_d\b|\brope_": 1.0,
    r"\bssm_a\b": -1.0,  # the rate at which a state decays
}
# Where layers add little to the embedding, each token keeps its own direction, and picks its own experts.
_INTO_RESIDUAL = re.compile(r"attn_output|ffn_down|ssm_out|out_proj|time_mix_output|channel_mix_value")
_RESIDUAL_GAIN = 0.1
# A server fails on a stray byte and stops at a control token, so their logits stay too small to be drawn.
_PLAIN_TOKEN = re.compile("(Ġ|▁)?[ -~]+".encode())
_MUTED_GAIN = 0.05
_MOST_TOKENS = 1 << 21


class Weights:
    """The same for the same header, on every machine."""

    def __init__(self, header: Header) -> None:
        self._header, names = header, {tensor.name for tensor in header.tensors}
        self._output = "output.weight" if "output.weight" in names else "token_embd.weight"
        self._last_norm = "output_norm.weight" if "output_norm.weight" in names else "token_embd_norm.weight"

    def of(self, tensor: Tensor) -> Iterator[Bytes]:
        kind = TYPES[tensor.type]
        total = math.prod(tensor.shape) // kind.weights
        step = min(_CHUNK_BYTES // kind.size, total) // 8 * 8 + 8  # whole words of 8 bytes
        spans = ((start, min(start + step, total)) for start in range(0, total, step))
        if not kind.scale:
            return (self._ids(tensor, *span) for span in spans)
        if (constant := self._constant(tensor)) is not None and kind.weights == 1:
            block = _float(kind.name, kind.size, constant)
            return (np.tile(block, end - start) for start, end in spans)
        return self._random(tensor, step, spans)

    def _constant(self, tensor: Tensor) -> float | None:
        if tensor.name == self._last_norm and self._output == "token_embd.weight":
            # Against its own embedding, a token would have a huge logit, and be drawn again for ever.
            return -1 / math.sqrt(tensor.shape[0])
        return next((value for names, value in _CONSTANTS.items() if re.search(names, tensor.name)), None)

    def _ids(self, tensor: Tensor, start: int, end: int) -> Bytes:
        """Of experts, different ones in each row, or else of tokens."""
        ids = np.arange(start, end)
        if "tid2eid" in tensor.name:
            ids %= min(self._header.count("expert_count"), 1 << 31) or 1
        return ids.astype(f"<i{TYPES[tensor.type].size}").view(np.uint8)

    def _random(self, tensor: Tensor, step: int, spans: Iterator[tuple[int, int]]) -> Iterator[Bytes]:
        kind, row = TYPES[tensor.type], tensor.shape[0]
        assert kind.scale
        gain = _RESIDUAL_GAIN if _INTO_RESIDUAL.search(tensor.name) else 1
        scale = (1 if "token_embd" in tensor.name else gain / math.sqrt(row)) / kind.rms
        free, fixed = (np.tile(each, step).view("<u8") for each in _masks(kind.scale(scale), kind.size))
        quiet = _masks(kind.scale(scale * _MUTED_GAIN), kind.size)
        muted = self._muted() if tensor.name == self._output else None
        # Its raw stream, unlike Generator's methods, is fixed across versions.
        source = np.random.PCG64(zlib.crc32(tensor.name.encode(errors="replace")))
        for start, end in spans:
            words = source.random_raw(len(free))
            words &= free
            words |= fixed
            blocks = words.view(np.uint8).reshape(step, kind.size)[: end - start]
            if muted is not None:
                chosen = muted.take(np.arange(start, end) // (row // kind.weights), mode="clip")
                blocks[chosen] = blocks[chosen] & quiet[0] | quiet[1]
            yield blocks.reshape(-1)

    def _muted(self) -> NDArray[np.bool_] | None:
        tokens, kinds = (self._header.metadata.get(f"tokenizer.ggml.{x}") for x in ("tokens", "token_type"))
        if not tokens or not 0 < (tokens.length or 0) <= _MOST_TOKENS:
            return None
        pairs = zip(tokens.texts(), kinds.numbers() if kinds else repeat(NORMAL), strict=False)
        muted = (kind != NORMAL or not _PLAIN_TOKEN.fullmatch(text) for text, kind in pairs)
        return np.fromiter(chain(muted, [True]), bool)  # the last stands for rows that only pad


def _masks(bits: Bits, size: int) -> tuple[Bytes, Bytes]:
    """The bits of a block that stay random, and those that are then set."""
    mask, value = (np.frombuffer(each.to_bytes(size, "little"), np.uint8) for each in bits)
    return ~mask, value


def _float(name: str, size: int, value: float) -> Bytes:
    """A bfloat is the upper half of a float."""
    return np.array([value], "<f4" if name == "BF16" else f"<f{size}").view(np.uint8)[-size:]
