"""The generated model that is most like one of which only the name is known."""

import re

from perfbisect.errors import BadInput
from perfbisect.models.choice import GENERATED, plainly

_QUANT = re.compile(r"(?<![a-z\d])(i?q\d(?:[_-](?:[01k]|nl|x*[sml])){1,2}|mxfp4|bf16|fp?16|f32)(?![a-z\d])")
# A size such as 30B-A3B or 8x7B, or a family that has only mixtures of experts.
_EXPERTS = re.compile(
    r"\ba\d+(\.\d+)?b\b|\dx\d+b|moe|mixtral|gpt-oss|minimax|kimi|deepseek-?(v[2-9]|r1(?!-dis))"
)


def lookalike(name: str) -> str | None:
    """None unless the name tells the quantisation."""
    name = name.lower().replace(" ", "-")
    shape = "moe" if _EXPERTS.search(name.replace("_", "-")) else "dense"
    for found in _QUANT.findall(name)[::-1]:
        quant = found.replace("-", "_").replace("fp16", "f16").replace("q8_k", "q8_0")
        # Q4_K_XL and Q6_K_L are publishers' own mixes.
        for spelling in (quant, re.sub(r"_x?l$", "", quant)):
            try:
                return plainly(f"{GENERATED}{shape}-{spelling}")
            except BadInput:
                continue
    return None
