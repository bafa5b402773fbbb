"""Make the headers of `generated:SHAPE-QUANT` and of the default model, with their vocabulary.

Each layer has the sizes of one in a common small model.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from string import ascii_lowercase
from typing import NamedTuple

from perfbisect.errors import BadInput
from perfbisect.models.file_names import has_experts, quantisations_in
from perfbisect.models.header import WEIGHTS_KEY, Header, HeaderValue, Tensor
from perfbisect.models.tensor_types import TYPE_NUMBERS

GENERATED = "generated:"
_DEFAULT_TITLE = "perfbisect random weights"

_HEADS_PER_KEY = 4
_STATE_SIZE = 128
_STATE_HEAD_SIZE = 64
_CONVOLUTION = 4


@dataclass(frozen=True)
class Shape:
    """The sizes of a generated model."""

    width: int
    layers: int
    feed_forward: int
    experts: int = 0
    experts_used: int = 0
    attention_every: int = 1  # The other layers are Mamba 2's.
    head_size: int = 128
    context: int = 131072

    @property
    def architecture(self) -> str:
        """Return the oldest architecture that has such layers."""
        return "llama" if self.attention_every == 1 else "granitehybrid"

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_every == 0


# Each has a size for the CPU and one for a GPU, where a smaller model would time little but kernel launches.
SHAPES = {
    "dense": (Shape(1024, 8, 2816), Shape(2048, 16, 8192)),
    "moe": (Shape(1024, 4, 512, 32, 4), Shape(2048, 4, 768, 128, 8)),
    "hybrid": (Shape(1024, 8, 2816, attention_every=4), Shape(2048, 16, 8192, attention_every=4)),
}
_DEFAULT_SHAPES = tuple(replace(shape, head_size=64, context=32768) for shape in SHAPES["dense"])


class Quant(NamedTuple):
    """The tensor types of a quantisation. The mix is close to that of published models."""

    file_type: int
    usual: str
    finer: str = ""  # If given, attn_v and ffn_down have this type in every other layer.
    output: str = "Q6_K"
    rest: str = ""  # If given, all but the feed-forward tensors have this type.


QUANTS = {
    "f32": Quant(0, "F32", output="F32"),
    "f16": Quant(1, "F16", output="F16"),
    "bf16": Quant(32, "BF16", output="BF16"),
    "q8_0": Quant(7, "Q8_0", output="Q8_0"),
    "q6_k": Quant(18, "Q6_K"),
    "q5_k_m": Quant(17, "Q5_K", "Q6_K"),
    "q5_k_s": Quant(16, "Q5_K"),
    "q5_1": Quant(9, "Q5_1"),
    "q5_0": Quant(8, "Q5_0"),
    "q4_k_m": Quant(15, "Q4_K", "Q6_K"),
    "q4_k_s": Quant(14, "Q4_K", "Q5_K"),
    "q4_1": Quant(3, "Q4_1"),
    "q4_0": Quant(2, "Q4_0"),
    "mxfp4": Quant(38, "MXFP4", output="Q8_0", rest="Q8_0"),
    "nvfp4": Quant(39, "NVFP4", output="Q8_0", rest="Q8_0"),
    "iq4_nl": Quant(25, "IQ4_NL"),
    "iq4_xs": Quant(30, "IQ4_XS"),
    "q3_k_l": Quant(13, "Q3_K", "Q5_K"),
    "q3_k_m": Quant(12, "Q3_K", "Q4_K"),
    "q3_k_s": Quant(11, "Q3_K"),
    "iq3_m": Quant(27, "IQ3_S", "Q4_K"),
    "iq3_s": Quant(26, "IQ3_S"),
    "iq3_xs": Quant(22, "IQ3_S", rest="IQ3_XXS"),
    "iq3_xxs": Quant(23, "IQ3_XXS", output="Q5_K"),
    "q2_k": Quant(10, "Q2_K", "Q3_K"),
    "q2_k_s": Quant(21, "Q2_K"),
    "iq2_m": Quant(29, "IQ2_S", output="Q5_K"),
    "iq2_s": Quant(28, "IQ2_XS", "IQ3_S", "Q5_K"),
    "iq2_xs": Quant(20, "IQ2_XS", output="Q5_K"),
    "iq2_xxs": Quant(19, "IQ2_XXS", output="Q5_K"),
    "iq1_m": Quant(31, "IQ1_M", output="Q5_K"),
    "iq1_s": Quant(24, "IQ1_S", output="Q5_K"),
    "tq2_0": Quant(37, "TQ2_0"),
    "tq1_0": Quant(36, "TQ1_0"),
    "q2_0": Quant(41, "Q2_0"),
    "q1_0": Quant(40, "Q1_0"),
}
_QUANT_ALIASES = {
    "": "q4_k_m",
    "q3_k": "q3_k_m",
    "q4_k": "q4_k_m",
    "q5_k": "q5_k_m",
    "mxfp4_moe": "mxfp4",
    "fp16": "f16",
}
_DEFAULT_QUANT = QUANTS["q4_0"]._replace(output="Q4_0")

_VOCABULARY_SIZE = 32000
_SPACE = "▁"
_CONTROL_TOKENS = ("<unk>", "<s>", "</s>")
_BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
SPECIAL_TOKEN_COUNT = len(_CONTROL_TOKENS) + len(_BYTE_TOKENS)  # They have the first ids.
# These are GGUF's types of token.
NORMAL_TOKEN = 1
_UNKNOWN_TOKEN = 2
_CONTROL_TOKEN = 3
_BYTE_TOKEN = 6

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


def shape_and_quant(text: str) -> tuple[str, str]:
    """Return the keys of `SHAPES` and `QUANTS` that the text after `generated:` names."""
    shape, _, quant = text.lower().partition("-")
    quant = _QUANT_ALIASES.get(quant, quant)
    if shape not in SHAPES:
        raise BadInput(
            f"There is no generated shape {shape!r}. Write generated:SHAPE-QUANT, such as "
            f"generated:moe-q4_k_m, with one of: {', '.join(SHAPES)}."
        )
    if quant not in QUANTS:
        raise BadInput(f"No model is generated in {quant!r}. Choose from: {', '.join(QUANTS)}.")
    return shape, quant


def lookalike(name: str) -> str | None:
    """Return the --model that is most like a model of this name, or None if its quantisation is not told."""
    shape = "moe" if has_experts(name) else "dense"
    for quant in reversed(quantisations_in(name)):
        stand_in = generated_like(shape, quant)
        if stand_in:
            return stand_in
    return None


def generated_like(shape: str, quant: str) -> str | None:
    """Return the --model of this shape in the nearest quantisation, or None if none is near."""
    # Q4_K_XL, Q6_K_L and Q8_K_XL are publishers' own mixes.
    quant = re.sub(r"^q8(_k.*)?$", "q8_0", quant)
    for spelling in (quant, re.sub(r"_x?l$", "", quant), re.sub(r"^q6$", "q6_k", quant)):
        try:
            known_shape, known_quant = shape_and_quant(f"{shape}-{spelling}")
        except BadInput:
            continue
        return f"{GENERATED}{known_shape}-{known_quant}"
    return None


def generated_header(shape: str, quant: str, *, for_gpu: bool) -> Header:
    """Return the header for these keys of `SHAPES` and `QUANTS`."""
    cpu_shape, gpu_shape = SHAPES[shape]
    return _header(f"perfbisect {shape} {quant}", gpu_shape if for_gpu else cpu_shape, QUANTS[quant])


def default_header(*, for_gpu: bool) -> Header:
    """Return the header of the model that is used when none is named."""
    cpu_shape, gpu_shape = _DEFAULT_SHAPES
    return _header(_DEFAULT_TITLE, gpu_shape if for_gpu else cpu_shape, _DEFAULT_QUANT)


def is_default_model(header: Header) -> bool:
    """Tell whether a header is the default model's, whichever version of perfbisect wrote it."""
    return header.text("general.name") == _DEFAULT_TITLE and header.text(WEIGHTS_KEY) != "twin"


def _header(title: str, shape: Shape, quant: Quant) -> Header:
    metadata = {
        "general.architecture": HeaderValue.of(shape.architecture),
        "general.name": HeaderValue.of(title),
        "general.file_type": HeaderValue.of(quant.file_type),
        "general.quantization_version": HeaderValue.of(2),
        WEIGHTS_KEY: HeaderValue.of("generated"),
    }
    for key, setting in _settings(shape).items():
        metadata[f"{shape.architecture}.{key}"] = HeaderValue.of(setting)
    metadata.update(_tokenizer())

    tensors = [_tensor("token_embd.weight", quant.rest or quant.usual, shape.width, _VOCABULARY_SIZE)]
    for layer in range(shape.layers):
        for tensor in _layer_tensors(shape, quant, layer):
            tensors.append(replace(tensor, name=f"blk.{layer}.{tensor.name}"))
    tensors.append(_tensor("output_norm.weight", "F32", shape.width))
    tensors.append(_tensor("output.weight", quant.output, shape.width, _VOCABULARY_SIZE))
    return Header(metadata, tensors, shape.architecture).laid_out()


def _settings(shape: Shape) -> dict[str, float | list[int]]:
    """Return the architecture's own keys."""
    heads = shape.width // shape.head_size
    key_heads = heads // _HEADS_PER_KEY
    settings: dict[str, float | list[int]] = {
        "context_length": shape.context,
        "embedding_length": shape.width,
        "block_count": shape.layers,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": shape.head_size,
    }
    if shape.experts:
        settings |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
    if shape.attention_every > 1:
        settings |= {
            "attention.head_count_kv": [key_heads if shape.attends(n) else 0 for n in range(shape.layers)],
            "logit_scale": 1.0,
            "ssm.conv_kernel": _CONVOLUTION,
            "ssm.inner_size": 2 * shape.width,
            "ssm.state_size": _STATE_SIZE,
            "ssm.time_step_rank": 2 * shape.width // _STATE_HEAD_SIZE,
            "ssm.group_count": 1,
        }
    return settings


def _layer_tensors(shape: Shape, quant: Quant, layer: int) -> list[Tensor]:
    attention_type = quant.rest or quant.usual
    value_type = attention_type
    down_type = quant.usual
    if quant.finer and layer % 2:
        value_type = quant.finer
        down_type = quant.finer
    tensors = [_tensor("attn_norm.weight", "F32", shape.width)]
    if shape.attends(layer):
        tensors += _attention_tensors(shape.width, attention_type, value_type)
    else:
        tensors += _state_space_tensors(shape.width, attention_type)
    tensors.append(_tensor("ffn_norm.weight", "F32", shape.width))
    return tensors + _feed_forward_tensors(shape, quant.usual, down_type)


def _attention_tensors(width: int, usual_type: str, value_type: str) -> list[Tensor]:
    return [
        _tensor("attn_q.weight", usual_type, width, width),
        _tensor("attn_k.weight", usual_type, width, width // _HEADS_PER_KEY),
        _tensor("attn_v.weight", value_type, width, width // _HEADS_PER_KEY),
        _tensor("attn_output.weight", usual_type, width, width),
    ]


def _state_space_tensors(width: int, usual_type: str) -> list[Tensor]:
    inner = 2 * width
    heads = inner // _STATE_HEAD_SIZE
    channels = inner + 2 * _STATE_SIZE
    return [
        _tensor("ssm_in.weight", usual_type, width, inner + channels + heads),
        _tensor("ssm_conv1d.weight", "F32", _CONVOLUTION, channels),
        _tensor("ssm_conv1d.bias", "F32", channels),
        _tensor("ssm_dt.bias", "F32", heads),
        _tensor("ssm_a", "F32", 1, heads),
        _tensor("ssm_d", "F32", 1, heads),
        _tensor("ssm_norm.weight", "F32", inner, 1),
        _tensor("ssm_out.weight", usual_type, inner, width),
    ]


def _feed_forward_tensors(shape: Shape, usual_type: str, down_type: str) -> list[Tensor]:
    if not shape.experts:
        return [
            _tensor("ffn_gate.weight", usual_type, shape.width, shape.feed_forward),
            _tensor("ffn_up.weight", usual_type, shape.width, shape.feed_forward),
            _tensor("ffn_down.weight", down_type, shape.feed_forward, shape.width),
        ]
    return [
        _tensor("ffn_gate_inp.weight", "F32", shape.width, shape.experts),
        _tensor("ffn_gate_exps.weight", usual_type, shape.width, shape.feed_forward, shape.experts),
        _tensor("ffn_up_exps.weight", usual_type, shape.width, shape.feed_forward, shape.experts),
        _tensor("ffn_down_exps.weight", down_type, shape.feed_forward, shape.width, shape.experts),
    ]


def _tensor(name: str, type_name: str, *shape: int) -> Tensor:
    return Tensor(name, shape, TYPE_NUMBERS[type_name])


@cache  # A sweep asks for it in each of its cells.
def _tokenizer() -> dict[str, HeaderValue]:
    """Return the keys of a SentencePiece vocabulary that can tokenise any text."""
    tokens = _tokens()
    # The higher score is joined first, so a word grows from its start before its other letters pair up.
    scores = [0.0 if token.startswith(_SPACE) else -1.0 for token in tokens]
    types = [_UNKNOWN_TOKEN, _CONTROL_TOKEN, _CONTROL_TOKEN]
    types += [_BYTE_TOKEN] * len(_BYTE_TOKENS)
    types += [NORMAL_TOKEN] * (len(tokens) - len(types))
    return {
        "tokenizer.ggml.model": HeaderValue.of("llama"),
        "tokenizer.ggml.tokens": HeaderValue.of(tokens),
        "tokenizer.ggml.scores": HeaderValue.of(scores),
        "tokenizer.ggml.token_type": HeaderValue.of(types),
        "tokenizer.ggml.unknown_token_id": HeaderValue.of(0),
        "tokenizer.ggml.bos_token_id": HeaderValue.of(1),
        "tokenizer.ggml.eos_token_id": HeaderValue.of(2),
    }


def _tokens() -> list[str]:
    """Return every token, in the order of its id."""
    tokens = [*_CONTROL_TOKENS, *_BYTE_TOKENS]
    # SentencePiece only joins neighbours into a known piece, so a word needs all its beginnings.
    for word in WORDS:
        tokens += [_SPACE + word[:length] for length in range(len(word) + 1)]
    tokens += [chr(code) for code in range(ord("!"), ord("~") + 1)]
    # Runs of up to three letters fill the rest.
    runs = []
    for length in (1, 2, 3):
        runs += ["".join(letters) for letters in product(ascii_lowercase, repeat=length)]
    tokens += [_SPACE + run for run in runs]
    tokens += runs
    return list(dict.fromkeys(tokens))[:_VOCABULARY_SIZE]
