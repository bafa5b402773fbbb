"""Fill a header's tensors with random weights that keep activations finite and use every expert."""

import math
import re
import zlib
from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from perfbisect.models.generated import is_default_model
from perfbisect.models.header import Header, Tensor
from perfbisect.models.tensor_types import TYPES, Bits
from perfbisect.models.vocabulary import DRAWS_WORDS_KEY, NORMAL_TOKEN, SPECIAL_TOKEN_COUNT

Bytes = NDArray[np.uint8]

_CHUNK_BYTES = 1 << 20  # This fits the processor's cache.
# Tensors whose names match these hold one number throughout.
_CONSTANTS = {
    r"\.bias$|exp_probs_b|attn_sinks": 0.0,  # A router's bias would pin some experts.
    r"norm|_ln\b|scale|\bssm_d\b|\brope_": 1.0,
    r"\bssm_a\b": -1.0,  # This is the rate at which a state decays.
}
# Where layers add little to the embedding, each token keeps its own direction, and picks its own experts.
_INTO_RESIDUAL = re.compile(r"attn_output|ffn_down|ssm_out|out_proj|time_mix_output|channel_mix_value")
_RESIDUAL_GAIN = 0.1
# A server fails on a stray byte and stops at a control token, so their logits stay too small to be drawn.
_PLAIN_TOKEN = re.compile("(Ġ|▁)?[ -~]+".encode())
_WORD_TOKEN = re.compile("▁[a-z]+".encode())
_MUTED_GAIN = 0.05
# With logits this far apart, a muted token is not drawn even by a sampler that cuts none off.
_WORD_LOGIT_SPREAD = 4
_MOST_TOKENS = 1 << 21

# With these gains, what the default model computes depends enough on its layers for an output check.
_DEFAULT_GAINS = {"attn_q": 1.5, "attn_k": 1.5, "attn_output": 0.5, "ffn_down": 0.5, "output": 2.0}
_BANNING_WEIGHT = -1.5


def file_chunks(header: Header) -> Iterator[bytes | memoryview]:
    """Yield a whole file with this header and random weights, about a MiB at a time."""
    yield from header.encoded()
    yield bytes(header.padded(header.length) - header.length)
    weights = _DefaultWeights(header) if is_default_model(header) else RandomWeights(header)
    for tensor in header.tensors:
        for chunk in weights.of(tensor):
            yield chunk.data
        yield bytes(header.padded(tensor.size) - tensor.size)


class RandomWeights:
    """The weights for a header. They are the same for the same header, on every machine."""

    def __init__(self, header: Header) -> None:
        self._header = header
        names = {tensor.name for tensor in header.tensors}
        self._output = "output.weight" if "output.weight" in names else "token_embd.weight"
        self._last_norm = "output_norm.weight" if "output_norm.weight" in names else "token_embd_norm.weight"
        draws_words = DRAWS_WORDS_KEY in header.metadata
        self._drawn_token = _WORD_TOKEN if draws_words else _PLAIN_TOKEN
        self._logit_spread = _WORD_LOGIT_SPREAD if draws_words else 1

    def of(self, tensor: Tensor) -> Iterator[Bytes]:
        """Yield the bytes of a tensor in chunks."""
        kind = TYPES[tensor.type]
        constant = self._constant(tensor)
        if kind.scale is None:
            for positions in _chunk_positions(tensor):
                yield self._ids(tensor, positions)
        elif constant is not None and kind.weights == 1:
            encoded = _encode_float(kind.name, kind.size, constant)
            for positions in _chunk_positions(tensor):
                yield np.tile(encoded, len(positions))
        else:
            for _, blocks in self._random_blocks(tensor):
                yield blocks.reshape(-1)

    def _constant(self, tensor: Tensor) -> float | None:
        if tensor.name == self._last_norm and self._output == "token_embd.weight":
            # Against its own embedding, a token would have a huge logit, and be drawn again for ever.
            return -self._logit_spread / math.sqrt(tensor.shape[0])
        for pattern, constant in _CONSTANTS.items():
            if re.search(pattern, tensor.name):
                return constant
        return None

    def _ids(self, tensor: Tensor, positions: range) -> Bytes:
        """Fill a part of an integer tensor with ids of tokens, or of experts that differ within each row."""
        ids = np.arange(positions.start, positions.stop)
        if "tid2eid" in tensor.name:
            experts = self._header.count("expert_count") or 1
            ids %= min(experts, 1 << 31)
        return ids.astype(f"<i{TYPES[tensor.type].size}").view(np.uint8)

    def _gain(self, tensor: Tensor) -> float:
        """Return by how much multiplying with this tensor should scale the activations."""
        if tensor.name == self._output:
            return self._logit_spread
        return _RESIDUAL_GAIN if _INTO_RESIDUAL.search(tensor.name) else 1

    def _random_blocks(self, tensor: Tensor) -> Iterator[tuple[range, Bytes]]:
        """Yield chunks of valid random blocks, one block to a row, each with its positions in the tensor."""
        kind = TYPES[tensor.type]
        assert kind.scale
        row_length = tensor.shape[0]
        spread = 1 if "token_embd" in tensor.name else self._gain(tensor) / math.sqrt(row_length)
        scale = spread / kind.rms
        per_chunk = _blocks_per_chunk(tensor)
        free, fixed = _masks(kind.scale(scale), kind.size)
        free_words = np.tile(free, per_chunk).view("<u8")
        fixed_words = np.tile(fixed, per_chunk).view("<u8")
        muted_free, muted_fixed = _masks(kind.scale(scale * _MUTED_GAIN), kind.size)
        is_muted = self._muted_tokens() if tensor.name == self._output else None
        # Its raw stream, unlike Generator's methods, is fixed across versions.
        source = np.random.PCG64(zlib.crc32(tensor.name.encode(errors="replace")))
        for positions in _chunk_positions(tensor):
            words = source.random_raw(len(free_words))
            words &= free_words
            words |= fixed_words
            blocks = words.view(np.uint8).reshape(per_chunk, kind.size)[: len(positions)]
            if is_muted is not None:
                rows = np.arange(positions.start, positions.stop) // (row_length // kind.weights)
                chosen = is_muted.take(rows, mode="clip")
                blocks[chosen] = blocks[chosen] & muted_free | muted_fixed
            yield positions, blocks

    def _muted_tokens(self) -> NDArray[np.bool_] | None:
        """Return for each token whether it should never be drawn, or None if the tokens are not known."""
        tokens = self._header.metadata.get("tokenizer.ggml.tokens")
        if not tokens or not tokens.length or tokens.length > _MOST_TOKENS:
            return None
        listed_types = self._header.metadata.get("tokenizer.ggml.token_type")
        types = listed_types.numbers() if listed_types else repeat(NORMAL_TOKEN)
        is_muted = []
        for text, token_type in zip(tokens.texts(), types, strict=False):
            is_muted.append(token_type != NORMAL_TOKEN or not self._drawn_token.fullmatch(text))
        is_muted.append(True)  # This stands for the rows that only pad the tensor.
        return np.array(is_muted, bool)


class _DefaultWeights(RandomWeights):
    """The default model's weights, with which no setting of a sampler draws a byte or a control token.

    Its architecture has no bias to ban them with, so the channels of one Q4_0 block serve as one. They are
    1 in every embedding, no layer writes to them, and only those tokens' output rows read them.
    """

    def _gain(self, tensor: Tensor) -> float:
        return _DEFAULT_GAINS.get(tensor.name.split(".")[-2], 1)

    def _random_blocks(self, tensor: Tensor) -> Iterator[tuple[range, Bytes]]:
        block_weights = TYPES[tensor.type].weights
        blocks_per_row = tensor.shape[0] // block_weights
        for positions, blocks in super()._random_blocks(tensor):
            rows, columns = np.divmod(np.arange(positions.start, positions.stop), blocks_per_row)
            if tensor.name == "token_embd.weight":
                blocks[columns == 0] = _constant_q4_0_block(1)
            elif tensor.name == "output.weight":
                blocks[columns == 0] = _constant_q4_0_block(0)
                blocks[(columns == 0) & (rows < SPECIAL_TOKEN_COUNT)] = _constant_q4_0_block(_BANNING_WEIGHT)
            elif _INTO_RESIDUAL.search(tensor.name):
                blocks[rows < block_weights] = _constant_q4_0_block(0)
            yield positions, blocks


def _block_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape) // TYPES[tensor.type].weights


def _blocks_per_chunk(tensor: Tensor) -> int:
    """Return a multiple of 8, so that a chunk is made of whole random words."""
    blocks = min(_CHUNK_BYTES // TYPES[tensor.type].size, _block_count(tensor))
    return blocks // 8 * 8 + 8


def _chunk_positions(tensor: Tensor) -> Iterator[range]:
    """Yield for each chunk of a tensor the positions of its blocks."""
    total = _block_count(tensor)
    per_chunk = _blocks_per_chunk(tensor)
    for start in range(0, total, per_chunk):
        yield range(start, min(start + per_chunk, total))


def _masks(bits: Bits, size: int) -> tuple[Bytes, Bytes]:
    """Return the bits of a block that stay random, and those that are then set."""
    mask = np.frombuffer(bits.mask.to_bytes(size, "little"), np.uint8)
    value = np.frombuffer(bits.value.to_bytes(size, "little"), np.uint8)
    return ~mask, value


def _encode_float(type_name: str, size: int, value: float) -> Bytes:
    if type_name == "BF16":  # A bfloat is the upper half of a float.
        return np.array([value], "<f4").view(np.uint8)[-size:]
    return np.array([value], f"<f{size}").view(np.uint8)


def _constant_q4_0_block(value: float) -> Bytes:
    """Return a block in which every weight is `value`: that as the scale, and nibbles that stand for 1."""
    return np.frombuffer(np.array([value], "<f2").tobytes() + b"\x99" * 16, np.uint8)
