"""The headers of `generated:SHAPE-QUANT`. Each layer has the sizes of one in a common small model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from perfbisect.errors import BadInput
from perfbisect.models import vocabulary
from perfbisect.models.header import Header, Tensor, Value
from perfbisect.models.tensor_types import NUMBERS
from perfbisect.models.twin import MARK

_CONTEXT = 131072
_HEAD_SIZE, _HEADS_PER_KEY = 128, 4
_STATE_SIZE, _STATE_HEAD_SIZE, _CONVOLUTION = 128, 64, 4


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    feed_forward: int
    experts: int = 0
    experts_used: int = 0
    attention_every: int = 1  # the other layers are Mamba 2's

    @property
    def architecture(self) -> str:
        """The oldest that will do."""
        return "llama" if self.attention_every == 1 else "granitehybrid"

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_every == 0


# For the CPU, and for a GPU, where a smaller model would time little but kernel launches.
SHAPES = {
    "dense": (Shape(1024, 8, 2816), Shape(2048, 16, 8192)),
    "moe": (Shape(1024, 4, 512, 32, 4), Shape(2048, 4, 768, 128, 8)),
    "hybrid": (Shape(1024, 8, 2816, attention_every=4), Shape(2048, 16, 8192, attention_every=4)),
}


class Quant(NamedTuple):
    """Close to llama-quantize's mix."""

    file_type: int
    usual: str
    finer: str = ""  # for attn_v and ffn_down in every other layer
    output: str = "Q6_K"
    rest: str = ""  # for all but the feed-forward tensors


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
_OTHER_NAMES = {"": "q4_k_m", "mxfp4_moe": "mxfp4", "fp16": "f16"} | {f"q{n}_k": f"q{n}_k_m" for n in "345"}


def shape_and_quant(text: str) -> tuple[str, str]:
    """From what follows `generated:`."""
    shape, _, quant = text.lower().partition("-")
    quant = _OTHER_NAMES.get(quant, quant)
    if shape not in SHAPES:
        raise BadInput(
            f"There is no generated shape {shape!r}. Write generated:SHAPE-QUANT, such as "
            f"generated:moe-q4_k_m, with one of: {', '.join(SHAPES)}."
        )
    if quant not in QUANTS:
        raise BadInput(f"No model is generated in {quant!r}. Choose from: {', '.join(QUANTS)}.")
    return shape, quant


def generated_header(name: str, quant: str, *, for_gpu: bool) -> Header:
    shape, mix = SHAPES[name][for_gpu], QUANTS[quant]
    values = {
        "general.architecture": Value.of(shape.architecture),
        "general.name": Value.of(f"perfbisect {name} {quant}"),
        "general.file_type": Value.of(mix.file_type),
        "general.quantization_version": Value.of(2),
        MARK: Value.of("generated"),
        **{f"{shape.architecture}.{key}": Value.of(value) for key, value in _settings(shape).items()},
        **_tokenizer(),
    }
    words = (shape.width, vocabulary.SIZE)
    tensors = [Tensor("token_embd.weight", words, NUMBERS[mix.rest or mix.usual])]
    for layer in range(shape.layers):
        own = _layer(shape, mix if layer % 2 else mix._replace(finer=""), shape.attends(layer))
        tensors += [replace(tensor, name=f"blk.{layer}.{tensor.name}") for tensor in own]
    tensors += [
        _floats("output_norm.weight", shape.width),
        Tensor("output.weight", words, NUMBERS[mix.output]),
    ]
    return Header(values, tensors, shape.architecture).laid_out()


@cache
def _tokenizer() -> dict[str, Value]:
    """A sweep asks for it in each of its cells."""
    return {f"tokenizer.ggml.{key}": Value.of(value) for key, value in vocabulary.settings().items()}


def _settings(shape: Shape) -> dict[str, float | list[int]]:
    heads = shape.width // _HEAD_SIZE
    settings: dict[str, float | list[int]] = {
        "context_length": _CONTEXT,
        "embedding_length": shape.width,
        "block_count": shape.layers,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": heads,
        "attention.head_count_kv": heads // _HEADS_PER_KEY,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": _HEAD_SIZE,
    }
    if shape.experts:
        settings |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
    if shape.attention_every > 1:
        settings |= {
            "attention.head_count_kv": [
                heads // _HEADS_PER_KEY * shape.attends(n) for n in range(shape.layers)
            ],
            "logit_scale": 1.0,
            "ssm.conv_kernel": _CONVOLUTION,
            "ssm.inner_size": 2 * shape.width,
            "ssm.state_size": _STATE_SIZE,
            "ssm.time_step_rank": 2 * shape.width // _STATE_HEAD_SIZE,
            "ssm.group_count": 1,
        }
    return settings


def _layer(shape: Shape, mix: Quant, attends: bool) -> Iterator[Tensor]:
    width, usual, rest = shape.width, NUMBERS[mix.usual], NUMBERS[mix.rest or mix.usual]
    yield _floats("attn_norm.weight", width)
    if attends:
        yield Tensor("attn_q.weight", (width, width), rest)
        yield Tensor("attn_k.weight", (width, width // _HEADS_PER_KEY), rest)
        yield Tensor("attn_v.weight", (width, width // _HEADS_PER_KEY), NUMBERS.get(mix.finer, rest))
        yield Tensor("attn_output.weight", (width, width), rest)
    else:
        inner, heads = 2 * width, 2 * width // _STATE_HEAD_SIZE
        channels = inner + 2 * _STATE_SIZE
        yield Tensor("ssm_in.weight", (width, inner + channels + heads), rest)
        yield from (
            _floats("ssm_conv1d.weight", _CONVOLUTION, channels),
            _floats("ssm_conv1d.bias", channels),
        )
        yield from (_floats("ssm_dt.bias", heads), _floats("ssm_a", 1, heads), _floats("ssm_d", 1, heads))
        yield _floats("ssm_norm.weight", inner, 1)
        yield Tensor("ssm_out.weight", (inner, width), rest)
    yield _floats("ffn_norm.weight", width)
    ending, experts = ("_exps.weight", (shape.experts,)) if shape.experts else (".weight", ())
    if shape.experts:
        yield _floats("ffn_gate_inp.weight", width, shape.experts)
    yield Tensor(f"ffn_gate{ending}", (width, shape.feed_forward, *experts), usual)
    yield Tensor(f"ffn_up{ending}", (width, shape.feed_forward, *experts), usual)
    yield Tensor(f"ffn_down{ending}", (shape.feed_forward, width, *experts), NUMBERS.get(mix.finer, usual))


def _floats(name: str, *shape: int) -> Tensor:
    return Tensor(name, shape, NUMBERS["F32"])
