"""Small models, written by gguf's own writer."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from perfbisect.models.families import families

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
    """Shrink the generated families to a size that is quick to write."""
    for name, family in families().items():
        small = {"width": 512, "layers": 2, "feed_forward": 256}
        if name == "hybrid":
            small |= {"layers": 4, "attention_every": 2}
        elif name == "moe":
            small |= {"experts": 4, "experts_used": 2}
        elif family.has_chat_template:
            small |= {"width": 256, "layers": 6, "experts": 16, "expert_width": 256}
        shrunk = replace(family, gpu=family.cpu, sizes={**family.sizes, **small}, vocabulary=32000)
        monkeypatch.setitem(families(), name, shrunk)
