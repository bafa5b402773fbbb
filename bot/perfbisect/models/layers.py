"""Cut a model to its first layers, in whole periods of their pattern."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

from perfbisect.errors import BadInput
from perfbisect.models.header import Header, Tensor, Value

_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)", re.DOTALL)
_MOST_LAYERS = 1024
# What llama.cpp's src/models/ decides by the number of layers.
_INFERRED = {
    "baichuan": "whether it uses ALiBi",
    "command-r": "whether it normalises queries and keys",
    "deepseek2": "whether it is the lite variant, and its gating",
    "mistral4": "whether it is the lite variant, and its gating",
    "eagle3": "which layers of its target it reads",
    "exaone4": "whether it has a sliding window",
    "gemma2": "its attention scale",
    "gemma3": "its attention scale",
}
# Patterns of sliding windows and RoPE that are in llama.cpp's code, and need not be in the file.
_PERIODS = {
    "gpt-oss": 2,
    "modern-bert": 3,
    "gemma-embedding": 6,
    "plamo3": 8,
    **dict.fromkeys(("afmoe", "cohere2", "cohere2moe", "exaone-moe", "laguna", "llama4", "mellum"), 4),
    **dict.fromkeys(("muse-glimmer", "olmo2", "smallthinker", "smollm3"), 4),
}
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_PERIOD_KEYS = ("full_attention_interval", "interleave_moe_layer_step", "moe_every_n_layers")
_ENTANGLING_KEYS = ("attention.shared_kv_layers", "embedding_length_per_layer_input")


def obstacle(header: Header) -> str | None:
    """Why it cannot be cut."""
    if decided := _INFERRED.get(header.architecture):
        return f"llama.cpp infers {decided} from its number of layers"
    if any(map(header.count, _ENTANGLING_KEYS)):
        return "its layers share caches or embeddings that depend on their number"
    if not (
        0 < _total(header) <= _MOST_LAYERS and set(map(_layer, header.tensors)) >= {*range(_total(header))}
    ):
        return "its tensors are not one stack of layers"
    return None


def layer_counts(header: Header) -> list[int]:
    """Those that it can be cut to: whole periods, with each kind of layer that it has. The last is all."""
    total = _total(header)
    names: list[set[str]] = [set() for _ in range(total)]
    for tensor in header.tensors:
        if (match := _LAYER.fullmatch(tensor.name)) and int(match[1]) < total:
            names[int(match[1])].add(match[2])
    arrays = [list(map(bool, value.numbers())) for value in _per_layer(header).values()]
    kinds = [(frozenset(own), *(each[layer] for each in arrays)) for layer, own in enumerate(names)]
    windows = header.count(_WINDOW_PATTERN) or _PERIODS.get(header.architecture, 1)
    period = math.lcm(_period(kinds), windows, *filter(None, map(header.count, _PERIOD_KEYS)))
    least = max(1 + max(map(kinds.index, kinds)), header.count("n_deepstack_layers"))
    return [*(count for count in range(period, total, period) if count >= least), total]


def cut(header: Header, count: int) -> Header:
    """Layers that only predict further tokens come last, and go too."""
    own = f"{header.architecture}."
    changed = {key: value.first(count) for key, value in _per_layer(header).items()}
    changed[f"{own}block_count"] = Value.of(count)
    if header.count("nextn_predict_layers"):
        changed[f"{own}nextn_predict_layers"] = Value.of(0)
    tensors = [tensor for tensor in header.tensors if _layer(tensor) < count]
    return replace(header, metadata={**header.metadata, **changed}, tensors=tensors).laid_out()


def nearest_count(name: str, header: Header, asked: int) -> int:
    if reason := obstacle(header):
        raise BadInput(f"--layers cannot cut {name}, a {header.architecture} model: {reason}.")
    counts = layer_counts(header)
    if asked > header.count("block_count"):
        raise BadInput(f"--layers {asked} is more than the {counts[-1]} that {name} has.")
    return max((count for count in counts if count <= asked), default=counts[0])


def most_that_fit(header: Header, room: float) -> int | None:
    if obstacle(header):
        return None
    sizes = [header.length] + [0] * (total := _total(header))
    for tensor in header.tensors:
        if (layer := _layer(tensor)) < total:
            sizes[layer + 1] += header.padded(tensor.size)
    up_to = list(accumulate(sizes))
    return max((count for count in layer_counts(header) if up_to[count] <= room), default=None)


def _total(header: Header) -> int:
    return header.count("block_count") - header.count("nextn_predict_layers")


def _layer(tensor: Tensor) -> int:
    """-1 for one that belongs to none."""
    return int(match[1]) if (match := _LAYER.match(tensor.name)) else -1


def _per_layer(header: Header) -> dict[str, Value]:
    lengths = (_total(header), header.count("block_count"))
    return {
        key: value
        for key, value in header.metadata.items()
        if value.length in lengths
        and next(value.numbers(), None) is not None
        and not re.search(r"^(general|tokenizer)\.|sections$", key)
    }


def _period(kinds: Sequence[Hashable]) -> int:
    """Failing all, of the last three quarters, since the first layers often differ. 1 if nothing repeats."""
    steps = (
        step
        for part in (kinds, kinds[len(kinds) // 4 :])
        for step in range(1, len(part) // 2 + 1)
        if part[step:] == part[:-step]
    )
    return next(steps, 1)
