"""The generated model that is most like one of which only the name is known."""

import re

from perfbisect.errors import BadInput
from perfbisect.models.choice import GENERATED, plainly

_QUANT = re.compile(
    r"(?<![a-z\d])([it]?q\d(?:[_-](?:[01]|k[st]?|nl|x*[sml])){1,2}|q\d|(?:mx|nv)fp4|bf16|fp?16|f32)(?![a-z\d])"
)
# As llama-bench and the logs write them.
_IN_WORDS = re.compile(r"(?<=q\d_k) - (s|m|l)(?:mall|edium|arge)")
# A size such as 30B-A3B or 8x7B, or a family or a size of one that has only mixtures of experts.
_EXPERTS = re.compile(
    r"\ba\d+(\.\d+)?b\b|\dx\d+b|moe|mixture-of-experts|mixtral|gpt-?oss|minimax|kimi|dbrx|grok|scout|maverick"
    r"|deepseek-?(v?[2-9]|r1(?!.*(distill|qwen|llama)))|glm-?(4\.[5-9]|[5-9])|llama-?4\b|\bstep-?3|\b[lr]ing-"
    r"|qwen-?3[.\d]*-(coder-|vl-)?(next|30b|35b|80b|122b|235b|397b|480b)|gemma-?4-26b|mimo-v2|mistral-small-4"
)


def lookalike(name: str) -> str | None:
    """Return None unless the name tells the quantisation."""
    shape = "moe" if has_experts(name) else "dense"
    stand_ins = (generated_like(shape, quant) for quant in reversed(quantisations_in(name)))
    return next(filter(None, stand_ins), None)


def has_experts(name: str) -> bool:
    return bool(_EXPERTS.search(re.sub("[ _]", "-", name.lower())))


def quantisations_in(name: str) -> list[str]:
    text = re.sub(r"(?<=q\d)(?=k)|(?<=q\d_k)(?=m\b)|(?<=q\dk)(?=[sml]\b)", "_", name.lower())
    found = _QUANT.findall(_IN_WORDS.sub(r"_\1", text))
    return [quant.replace("-", "_").replace("fp16", "f16") for quant in found]


def generated_like(shape: str, quant: str) -> str | None:
    # Q4_K_XL, Q6_K_L and Q8_K_XL are publishers' own mixes.
    quant = re.sub(r"^q8(_k.*)?$", "q8_0", quant)
    for spelling in (quant, re.sub(r"_x?l$", "", quant), re.sub(r"^q6$", "q6_k", quant)):
        try:
            return plainly(f"{GENERATED}{shape}-{spelling}")
        except BadInput:
            continue
    return None
