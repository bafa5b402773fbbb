"""Write the default model: a Llama with random weights, whose bytes stored runs depend on."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from perfbisect.models import vocabulary
from perfbisect.models.choice import DEFAULT_TITLE

HEAD_SIZE = 64
HEADS_PER_KEY = 4
CONTEXT = 32768

# A Q4_0 block is 32 weights: a half-precision scale, then a nibble each that stands for -8 to 7.
_BLOCK = np.dtype([("scale", "<f2"), ("nibbles", "u1", 16)])
_BLOCK_WEIGHTS = 32
_NIBBLE_SPREAD = 4.64  # their root mean square
_ALL_ONES = 0x99

Weights = NDArray[np.void] | NDArray[np.float32]


def write_default(path: Path, width: int, layers: int, feed_forward: int) -> None:
    """The same bytes on every machine."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(DEFAULT_TITLE)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(2)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(width // HEAD_SIZE)
    writer.add_head_count_kv(width // HEAD_SIZE // HEADS_PER_KEY)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in vocabulary.settings().items():
        add = {str: writer.add_string, int: writer.add_uint32, list: writer.add_array}[type(value)]
        add(f"tokenizer.ggml.{key}", value)  # type: ignore[operator]
    for name, weights in _tensors(width, layers, feed_forward):
        if weights.dtype == _BLOCK:
            writer.add_tensor(
                f"{name}.weight", weights.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_0
            )
        else:
            writer.add_tensor(f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(width: int, layers: int, feed_forward: int) -> Iterator[tuple[str, Weights]]:
    """Byte and control tokens must never be generated, and Llama has no bias to say so with.

    So the first 32 channels are one: 1 in every embedding, written by no layer, and read only by
    the output rows of those tokens, with a negative weight.
    """
    source = np.random.PCG64(0)  # its raw stream, unlike Generator's methods, is fixed across versions

    def matrix(rows: int, columns: int, gain: float) -> NDArray[np.void]:
        count = rows * columns // _BLOCK_WEIGHTS
        blocks = source.random_raw(count * _BLOCK.itemsize // 8).view(_BLOCK).reshape(rows, -1)
        scale = np.float16(gain / _NIBBLE_SPREAD / columns**0.5)
        # Random signs cancel the nibbles' mean of -0.5.
        blocks["scale"] = np.where(blocks["scale"].view("<u2") & 1, scale, -scale)
        return blocks

    def into_channels(columns: int) -> NDArray[np.void]:
        blocks = matrix(width, columns, 0.5)
        blocks["scale"][:_BLOCK_WEIGHTS] = 0
        return blocks

    norm = np.ones(width, np.float32)
    embeddings = matrix(vocabulary.SIZE, width, width**0.5)
    embeddings["scale"][:, 0] = 1
    embeddings["nibbles"][:, 0] = _ALL_ONES
    yield "token_embd", embeddings
    for layer in range(layers):
        yield f"blk.{layer}.attn_norm", norm
        yield f"blk.{layer}.attn_q", matrix(width, width, 1.5)
        yield f"blk.{layer}.attn_k", matrix(width // HEADS_PER_KEY, width, 1.5)
        yield f"blk.{layer}.attn_v", matrix(width // HEADS_PER_KEY, width, 1)
        yield f"blk.{layer}.attn_output", into_channels(width)
        yield f"blk.{layer}.ffn_norm", norm
        yield f"blk.{layer}.ffn_gate", matrix(feed_forward, width, 1)
        yield f"blk.{layer}.ffn_up", matrix(feed_forward, width, 1)
        yield f"blk.{layer}.ffn_down", into_channels(feed_forward)
    output = matrix(vocabulary.SIZE, width, 2)
    output["scale"][:, 0] = 0
    output["scale"][: len(vocabulary.CONTROL + vocabulary.BYTES), 0] = -1.5
    output["nibbles"][:, 0] = _ALL_ONES
    yield "output_norm", norm
    yield "output", output
