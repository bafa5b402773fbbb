"""Derive headers from a model's own: its twin's, one that is fit to pass on, and one with fewer layers."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from perfbisect.errors import BadInput
from perfbisect.models.header import WEIGHTS_KEY, Header, HeaderValue, Tensor
from perfbisect.models.tensor_types import TYPES
from perfbisect.projects.names import MODEL_LIBRARY
from perfbisect.quantities import format_size

_MOST_BYTES = 8 * 1000**4
_HARMLESS_KEYS = ("general.architecture", "general.type", "general.name", "general.size_label", WEIGHTS_KEY)

_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<name>.*)", re.DOTALL)
_MOST_LAYERS = 1024
# The library that loads a model decides these by its number of layers.
_INFERRED_FROM_LAYERS = {
    "baichuan": "whether it uses ALiBi",
    "command-r": "whether it normalises queries and keys",
    "deepseek2": "whether it is the lite variant, and its gating",
    "mistral4": "whether it is the lite variant, and its gating",
    "eagle3": "which layers of its target it reads",
    "exaone4": "whether it has a sliding window",
    "gemma2": "its attention scale",
    "gemma3": "its attention scale",
}
# These periods of sliding windows and RoPE are in the library's code, and need not be in the file.
_PERIODS = {
    "gpt-oss": 2,
    "modern-bert": 3,
    "gemma3": 6,
    "gemma-embedding": 6,
    "plamo3": 8,
    **dict.fromkeys(("afmoe", "cohere2", "cohere2moe", "exaone-moe", "laguna", "llama4", "mellum"), 4),
    **dict.fromkeys(("muse-glimmer", "olmo2", "smallthinker", "smollm3"), 4),
}
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_PERIOD_KEYS = ("full_attention_interval", "interleave_moe_layer_step", "moe_every_n_layers")
_ENTANGLING_KEYS = ("attention.shared_kv_layers", "embedding_length_per_layer_input")


def twin_header(name: str, header: Header) -> Header:
    """Return the header of a model's twin. Raise `BadInput` if no program could read such a file."""
    problem = _problem_for_a_twin(header)
    if problem:
        raise BadInput(f"No twin can be made of {name}: {problem}.")
    return replace(header, metadata={**header.metadata, WEIGHTS_KEY: HeaderValue.of("twin")}).laid_out()


def without_notes(header: Header) -> Header:
    """Drop the texts that are not needed to run a model. They may hold a path, an address or a name."""
    needed = (f"{header.architecture}.", "tokenizer.ggml.", "tokenizer.chat_template")
    metadata = {}
    for key, value in header.metadata.items():
        if key.startswith(needed) or _is_harmless(key, value):
            metadata[key] = value
    return replace(header, metadata=metadata).laid_out()


def obstacle_to_cutting(header: Header) -> str | None:
    """Return why a model cannot be cut to fewer layers, or None if it can."""
    inferred = _INFERRED_FROM_LAYERS.get(header.architecture)
    # A generated model has fewer layers than any variant that is told by their number.
    if inferred and header.text(WEIGHTS_KEY) != "generated":
        return f"{MODEL_LIBRARY} infers {inferred} from its number of layers"
    if any(header.count(key) for key in _ENTANGLING_KEYS):
        return "its layers share caches or embeddings that depend on their number"
    total = _main_layer_count(header)
    present = {layer_of(tensor) for tensor in header.tensors}
    if not 0 < total <= _MOST_LAYERS or not present.issuperset(range(total)):
        return "its tensors are not one stack of layers"
    return None


def possible_layer_counts(header: Header) -> list[int]:
    """Return the numbers of layers that a model can be cut to. The last is all of them.

    Each of the others is whole periods of its pattern, and keeps every kind of layer that it has.
    """
    kinds = _kinds_of_layers(header)
    periods = [_period(kinds), header.count(_WINDOW_PATTERN) or _PERIODS.get(header.architecture, 1)]
    periods += [header.count(key) for key in _PERIOD_KEYS if header.count(key)]
    period = math.lcm(*periods)
    last_new_kind = max(kinds.index(kind) for kind in kinds)
    least = max(last_new_kind + 1, header.count("n_deepstack_layers"))
    counts = [count for count in range(period, len(kinds), period) if count >= least]
    return [*counts, len(kinds)]


def nearest_layer_count(name: str, header: Header, asked: int) -> int:
    """Return the possible number of layers that --layers stands for. Raise `BadInput` if there is none."""
    obstacle = obstacle_to_cutting(header)
    if obstacle:
        raise BadInput(f"--layers cannot cut {name}, a {header.architecture} model: {obstacle}.")
    counts = possible_layer_counts(header)
    if asked > header.count("block_count"):
        raise BadInput(f"--layers {asked} is more than the {counts[-1]} that {name} has.")
    return max((count for count in counts if count <= asked), default=counts[0])


def most_layers_within(header: Header, size: float) -> int | None:
    """Return the most layers with which a model takes at most this many bytes, or None if no cut does."""
    if obstacle_to_cutting(header):
        return None
    outside_layers = header.length
    layer_sizes = [0 for _ in range(_main_layer_count(header))]
    for tensor in header.tensors:
        layer = layer_of(tensor)
        if layer is None:
            outside_layers += header.padded(tensor.size)
        elif layer < len(layer_sizes):
            layer_sizes[layer] += header.padded(tensor.size)
    for count in reversed(possible_layer_counts(header)):
        if outside_layers + sum(layer_sizes[:count]) <= size:
            return count
    return None


def cut_layers(header: Header, count: int) -> Header:
    """Return the header with only its first layers. Those that only predict further tokens go too."""
    metadata = dict(header.metadata)
    for key, value in _per_layer_values(header).items():
        metadata[key] = value.first(count)
    metadata[f"{header.architecture}.block_count"] = HeaderValue.of(count)
    if header.count("nextn_predict_layers"):
        metadata[f"{header.architecture}.nextn_predict_layers"] = HeaderValue.of(0)
    tensors = []
    for tensor in header.tensors:
        layer = layer_of(tensor)
        if layer is None or layer < count:
            tensors.append(tensor)
    return replace(header, metadata=metadata, tensors=tensors).laid_out()


def _problem_for_a_twin(header: Header) -> str | None:
    if not header.is_current:
        return "it is big-endian, or of GGUF's first version. Convert it again"
    if not header.architecture:
        return "it has no architecture"
    if not header.tensors:
        return "it has no tensors"
    if len({tensor.name for tensor in header.tensors}) < len(header.tensors):
        return "it is damaged, with two tensors of one name"
    for tensor in header.tensors:
        known = TYPES.get(tensor.type)
        if known is None:
            return f"{tensor.name!r} has the type {tensor.type}, a fork's own or newer than perfbisect"
        if not tensor.shape or 0 in tensor.shape or tensor.shape[0] % known.weights:
            return f"it is damaged, as no {known.name} tensor has the shape {tensor.shape}"
    if sum(header.padded(tensor.size) for tensor in header.tensors) > _MOST_BYTES:
        return f"it is damaged, and claims over {format_size(_MOST_BYTES)} of weights"
    return None


def _is_harmless(key: str, value: HeaderValue) -> bool:
    """Tell whether a value is only numbers, or a known kind of text that is no path."""
    if value.is_nested:
        return False
    return all(key in _HARMLESS_KEYS and not re.search(rb"[/\\]", text) for text in value.texts())


def _main_layer_count(header: Header) -> int:
    """Return the number of layers, without the last ones that only predict further tokens."""
    return header.count("block_count") - header.count("nextn_predict_layers")


def layer_of(tensor: Tensor) -> int | None:
    """Return the number of the tensor's layer, or None if it belongs to none."""
    match = _LAYER_TENSOR.fullmatch(tensor.name)
    return int(match["layer"]) if match else None


def _per_layer_values(header: Header) -> dict[str, HeaderValue]:
    """Return the arrays that have one number for each layer."""
    lengths = (_main_layer_count(header), header.count("block_count"))
    values = {}
    for key, value in header.metadata.items():
        if key.startswith(("general.", "tokenizer.")) or key.endswith("sections"):
            continue  # These have that length only by chance.
        has_numbers = next(value.numbers(), None) is not None
        if has_numbers and value.length in lengths:
            values[key] = value
    return values


def _kinds_of_layers(header: Header) -> list[Hashable]:
    """Return a value for each main layer. Equal ones have the same tensors, and the same settings at zero."""
    tensor_names = [set[str]() for _ in range(_main_layer_count(header))]
    for tensor in header.tensors:
        match = _LAYER_TENSOR.fullmatch(tensor.name)
        if match and int(match["layer"]) < len(tensor_names):
            tensor_names[int(match["layer"])].add(match["name"])
    settings = [list(value.numbers()) for value in _per_layer_values(header).values()]
    kinds: list[Hashable] = []
    for layer, names in enumerate(tensor_names):
        switches = tuple(bool(numbers[layer]) for numbers in settings)
        kinds.append((frozenset(names), switches))
    return kinds


def _period(kinds: Sequence[Hashable]) -> int:
    """Return after how many layers their kinds repeat, or 1 if they never do."""
    # The first layers often differ, so the last three quarters are tried too.
    for part in (kinds, kinds[len(kinds) // 4 :]):
        for period in range(1, len(part) // 2 + 1):
            if part[period:] == part[:-period]:
                return period
    return 1
