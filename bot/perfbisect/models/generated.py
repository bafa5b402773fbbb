"""Make the headers of `generated:FAMILY-QUANT` and of the default model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perfbisect.errors import BadInput
from perfbisect.models.families import Family, families, family_called, family_of_model, parts, value_of
from perfbisect.models.file_names import has_experts, is_hybrid, quantisations_in
from perfbisect.models.header import WEIGHTS_KEY, Header, HeaderValue, Tensor
from perfbisect.models.quants import QUANT_ALIASES, QUANTS, Quant, nearest_quant
from perfbisect.models.vocabulary import tokenizer_keys

GENERATED = "generated:"
# One is recurrent, and one has a sliding window. Most slowdowns of a later turn show only with such a cache,
# which cannot be cut back.
CONVERSATION_FAMILIES = ("qwen3next", "gemma3")
_DEFAULT_TITLE = "perfbisect random weights"
_DEFAULT_SIZES = {"head_size": 64, "context": 32768}
_DEFAULT_QUANT = QUANTS["q4_0"]._replace(output="Q4_0")


def family_and_quant(text: str) -> tuple[Family, str]:
    """Return the family, and the key of `QUANTS`, that the text after `generated:` names."""
    words = text.lower().split("-")
    # A family's name may have hyphens itself, so the longest is tried first.
    for length in range(len(words), 0, -1):
        family = family_called("".join(words[:length]))
        if family:
            quant = "-".join(words[length:]) or family.quant
            quant = QUANT_ALIASES.get(quant, quant)
            if quant not in QUANTS:
                raise BadInput(
                    f"No model is generated in {quant!r}.{_guess_at(text)} Choose from: {', '.join(QUANTS)}."
                )
            return family, quant
    raise BadInput(
        f"There is no generated shape or family {text!r}.{_guess_at(text)} Write generated:FAMILY or "
        f"generated:FAMILY-QUANT, such as generated:moe-q4_k_m, with one of: {', '.join(families())}. "
        "For another architecture, write twin: before one of its models."
    )


def _guess_at(text: str) -> str:
    return f" Did you mean {lookalike(text)}?" if family_of_model(text) else ""


def lookalike(name: str) -> str | None:
    """Return the --model that is most like a model of this name.

    It is None if the name tells neither a family nor a quantisation.
    """
    family = families()["hybrid"] if is_hybrid(name) else family_of_model(name)
    shape = "moe" if has_experts(name) else "dense"
    for quant in reversed(quantisations_in(name)):
        stand_in = generated_like(family.name if family else shape, quant)
        if stand_in:
            return stand_in
    return generated_like(family.name, family.quant) if family else None


def plainer_model(model: str) -> str | None:
    """Return the --model of the oldest architecture that is like a family's, or None for any other model."""
    if not model.startswith(GENERATED):
        return None
    family, quant = family_and_quant(model.removeprefix(GENERATED))
    if not family.names:
        return None
    return generated_like("moe" if family.has_experts else "dense", quant)


def generated_like(family: str, quant: str) -> str | None:
    """Return the --model of this family in the nearest quantisation, or None if none is near."""
    nearest = nearest_quant(quant)
    return f"{GENERATED}{family}-{nearest}" if nearest else None


def generated_header(family: Family, quant: str, *, for_gpu: bool) -> Header:
    """Return the header of a family's model in a quantisation, which is a key of `QUANTS`."""
    return _header(f"perfbisect {family.name} {quant}", family, QUANTS[quant], for_gpu)


def default_header(*, for_gpu: bool) -> Header:
    """Return the header of the model that is used when none is named."""
    dense = families()["dense"]
    family = replace(dense, sizes={**dense.sizes, **_DEFAULT_SIZES})
    return _header(_DEFAULT_TITLE, family, _DEFAULT_QUANT, for_gpu)


def is_default_model(header: Header) -> bool:
    """Tell whether a header is the default model's, whichever version of perfbisect wrote it."""
    return header.text("general.name") == _DEFAULT_TITLE and header.text(WEIGHTS_KEY) != "twin"


def _header(title: str, family: Family, quant: Quant, for_gpu: bool) -> Header:
    metadata = {
        "general.architecture": HeaderValue.of(family.architecture),
        "general.name": HeaderValue.of(title),
        "general.file_type": HeaderValue.of(quant.file_type),
        "general.quantization_version": HeaderValue.of(2),
        WEIGHTS_KEY: HeaderValue.of("generated"),
    }
    for key, value in _own_keys(family, for_gpu).items():
        metadata[f"{family.architecture}.{key}"] = value
    metadata.update(tokenizer_keys(family.vocabulary, with_chat_template=family.has_chat_template))

    embedding_role = "matrix" if family.has_output_matrix else "output"
    first = {"token_embd.weight": [embedding_role, "width", family.vocabulary], **family.tensors}
    last: dict[str, list[Any]] = {"output_norm.weight": ["float", "width"]}
    if family.has_output_matrix:
        last["output.weight"] = ["output", "width", family.vocabulary]
    sizes = family.sizes_of(0, for_gpu=for_gpu)
    tensors = _tensors(first, sizes, quant)
    for layer in range(sizes["layers"]):
        tensors += _layer_tensors(family, quant, layer, for_gpu)
    tensors += _tensors(last, sizes, quant)
    return Header(metadata, tensors, family.architecture).laid_out()


def _own_keys(family: Family, for_gpu: bool) -> dict[str, HeaderValue]:
    """Return the keys of the architecture, without its name before them."""
    sizes = family.sizes_of(0, for_gpu=for_gpu)
    formulas = {**parts()["model"].keys, **family.keys}
    for name in family.layer:
        formulas.update(parts()[name].keys)
    keys = {key: HeaderValue.of(value_of(formula, sizes)) for key, formula in formulas.items()}
    for key, formula in family.keys_by_layer.items():
        layers = range(sizes["layers"])
        keys[key] = HeaderValue.of([value_of(formula, family.sizes_of(n, for_gpu=for_gpu)) for n in layers])
    return keys


def _layer_tensors(family: Family, quant: Quant, layer: int, for_gpu: bool) -> list[Tensor]:
    sizes = family.sizes_of(layer, for_gpu=for_gpu)
    tensors = []
    for part, is_present in family.layer.items():
        if value_of(is_present, sizes):
            tensors += _tensors(parts()[part].tensors, sizes, quant)
    return [replace(tensor, name=f"blk.{layer}.{tensor.name}") for tensor in tensors]


def _tensors(described: Mapping[str, list[Any]], sizes: Mapping[str, Any], quant: Quant) -> list[Tensor]:
    tensors = []
    for name, (role, *formulas) in described.items():
        shape = tuple(value_of(formula, sizes) for formula in formulas)
        tensors.append(Tensor(name, shape, quant.type_of(role, sizes["layer"], shape[0])))
    return tensors
