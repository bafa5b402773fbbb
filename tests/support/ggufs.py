"""Small models, written by gguf's own writer."""

import gguf
import numpy as np
import pytest

from perfbisect.models import generated

DENSE = ("attn_q", "ffn_up")


def write(path, architecture="llama", layers=(DENSE,) * 4, keys=None, **writer_options):
    """Write a model whose `layers` have these tensors. A key that starts with a dot is the architecture's."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in {
        ".block_count": len(layers),
        "tokenizer.ggml.tokens": ["a", "/"],
        **(keys or {}),
    }.items():
        add = {int: writer.add_uint32, str: writer.add_string, list: writer.add_array}[type(value)]
        add(architecture + key if key.startswith(".") else key, value)
    names = ["token_embd", *(f"blk.{n}.{name}" for n, layer in enumerate(layers) for name in layer), "output"]
    for name in names:
        writer.add_tensor(f"{name}.weight", np.full((3, 70), 1234.5, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def tensors(path):
    return [(each.name, list(each.shape), each.tensor_type) for each in gguf.GGUFReader(path).tensors]


@pytest.fixture
def small_shapes(monkeypatch):
    """Shrink the generated shapes to a size that is quick to write."""
    small = {
        "dense": generated.Shape(512, 2, 256),
        "moe": generated.Shape(512, 2, 256, 4, 2),
        "hybrid": generated.Shape(512, 4, 256, attention_every=2),
    }
    for name, shape in small.items():
        monkeypatch.setitem(generated.SHAPES, name, (shape, shape))
