"""The quantisations that a model is generated in, and the type that each gives a tensor."""

import re
from typing import NamedTuple

from perfbisect.models.tensor_types import TYPE_NUMBERS, TYPES

# Where a row is not made of whole blocks of a type, llama-quantize takes one of these instead.
_WITH_SMALL_BLOCKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_LEAST_WITH_SMALL_BLOCKS = "IQ4_NL"


class Quant(NamedTuple):
    """The tensor types of a quantisation. The mix is close to that of published models."""

    file_type: int
    usual: str
    finer: str = ""  # If given, attn_v and ffn_down have this type in every other layer.
    output: str = "Q6_K"
    rest: str = ""  # If given, all but the feed-forward tensors have this type.

    def type_of(self, role: str, layer: int, row_length: int) -> int:
        """Return ggml's number for the type of a tensor that has this role in `parts.toml`."""
        finer = self.finer if layer % 2 else ""
        name = {
            "float": "F32",
            "matrix": self.rest or self.usual,
            "value": finer or self.rest or self.usual,
            "up": self.usual,
            "down": finer or self.usual,
            "output": self.output,
        }[role]
        if row_length % TYPES[TYPE_NUMBERS[name]].weights:
            name = _WITH_SMALL_BLOCKS.get(name, _LEAST_WITH_SMALL_BLOCKS)
        return TYPE_NUMBERS[name]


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
QUANT_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "mxfp4_moe": "mxfp4", "fp16": "f16"}


def nearest_quant(name: str) -> str | None:
    """Return the key of `QUANTS` that is nearest to a published quantisation, or None if none is near."""
    # Q4_K_XL, Q6_K_L and Q8_K_XL are publishers' own mixes.
    name = re.sub(r"^q8(_k.*)?$", "q8_0", name)
    for spelling in (name, re.sub(r"_x?l$", "", name), re.sub(r"^q6$", "q6_k", name)):
        quant = QUANT_ALIASES.get(spelling, spelling)
        if quant in QUANTS:
            return quant
    return None
