"""Read what a model's file name says: its parts, its quantisation, and what kind of layers it has."""

import re
from collections.abc import Sequence

from perfbisect.errors import BadInput

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<parts>\d{5})\.gguf")

# These files accompany a model. The programs that take a repository with -hf pass over the same ones.
_COMPANION = re.compile(r"(?i:mmproj)|imatrix|mtp-|eagle3-|dflash-|dspark-")
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
# This matches any quantisation in a repository's file names, also one that we do not know.
_ANY_QUANT = re.compile(r"(?<![a-z\d])(?:[it]?q\d(?:_[a-z\d]+)+|b?fp?(?:16|32)|(?:mx|nv)fp\d)(?![a-z\d])")
# UD-Q4_K_XL is a Q4_K_XL only where the repository has no plain one.
_VARIANT = re.compile(r"(?<![a-z\d])(?:ud|i1)[-_.]$")
_MOST_LISTED = 30

# This matches the known quantisations, also in the loose ways in which people write them.
_KNOWN_QUANT = re.compile(
    r"(?<![a-z\d])([it]?q\d(?:[_-](?:[01]|k[st]?|nl|x*[sml])){1,2}|q\d|(?:mx|nv)fp4|bf16|fp?16|f32)(?![a-z\d])"
)
_MISSING_UNDERSCORE = re.compile(r"(?<=q\d)(?=k)|(?<=q\d_k)(?=m\b)|(?<=q\dk)(?=[sml]\b)")
# Benchmarks and logs write Q4_K_M as "Q4_K - Medium".
_SIZE_IN_WORDS = re.compile(r"(?<=q\d_k) - (s|m|l)(?:mall|edium|arge)")
# This matches a size such as 30B-A3B or 8x7B, or a family or a size of one that has only mixtures of experts.
_EXPERTS = re.compile(
    r"\ba\d+(\.\d+)?b\b|\dx\d+b|moe|mixture-of-experts|mixtral|gpt-?oss|minimax|kimi|dbrx|grok|scout|maverick"
    r"|deepseek-?(v?[2-9]|r1(?!.*(distill|qwen|llama)))|glm-?(4\.[5-9]|[5-9])|llama-?4\b|\bstep-?3|\b[lr]ing-"
    r"|qwen-?3[.\d]*-(coder-|vl-)?(next|30b|35b|80b|122b|235b|397b|480b)|gemma-?4-26b|mimo-v2|mistral-small-4"
)
# These series mix attention with recurrent layers, and have no family of their own.
_HYBRID = re.compile(
    r"granite-?(4[.\d]*-(h\b|tiny-preview)|(moe)?hybrid)|falcon-?h1|\b[jzb]amba|lfm-?2|plamo-?2|kimi-linear"
    r"|nemotron-?(h\b|3-(nano|super|ultra)|nano-(3|\d+b-(vl-)?v2))"
)


def part_names(name: str) -> list[str]:
    """Return the names of all parts of a split model, given that of any one. Other models have one part."""
    split = _SPLIT.fullmatch(name)
    if not split or int(split["parts"]) == 0:
        return [name]
    numbers = range(1, int(split["parts"]) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['parts']}.gguf" for number in numbers]


def is_first_part(name: str) -> bool:
    """Tell whether a file is a whole model, or the part of a split one that programs are given."""
    return name.endswith(".gguf") and name == part_names(name)[0]


def stem(name: str) -> str:
    """Return a file's name without `.gguf` and without the number of its part."""
    split = _SPLIT.fullmatch(name)
    return split["stem"] if split else name.removesuffix(".gguf")


def has_experts(name: str) -> bool:
    """Tell whether a name is that of a mixture of experts."""
    return bool(_EXPERTS.search(re.sub("[ _]", "-", name.lower())))


def is_hybrid(name: str) -> bool:
    """Tell whether a name is that of a model with recurrent layers, for which `hybrid` stands in."""
    return bool(_HYBRID.search(re.sub("[ _]", "-", name.lower())))


def quantisations_in(name: str) -> list[str]:
    """Return the quantisations that a name mentions, each spelled like `q4_k_m`."""
    text = _MISSING_UNDERSCORE.sub("_", name.lower())
    text = _SIZE_IN_WORDS.sub(r"_\1", text)
    return [quant.replace("-", "_").replace("fp16", "f16") for quant in _KNOWN_QUANT.findall(text)]


def choose_file(repo: str, files: Sequence[str], quant: str | None) -> str:
    """Return the one of a repository's files that a quantisation means, or else its most usual model."""
    models = [path for path in files if _is_model(path)]
    if not models:
        raise BadInput(f"{repo} has no GGUF model. Look for a repository whose name ends in -GGUF.")
    if not quant:
        for usual in _USUAL_QUANTS:
            found = _with_quant(models, usual)
            if found:
                return found[0]
        return models[0]
    found = _with_quant(models, quant)
    if not found:
        raise BadInput(f"{repo} has no {quant} model. It has: {', '.join(models[:_MOST_LISTED])}.")
    # One model may be there both whole and in parts, which often have a folder of their own.
    distinct = {stem(path).lower().removeprefix(f"{quant.lower()}/") for path in found}
    if len(distinct) > 1:
        raise BadInput(
            f"{repo} has several {quant} models: {', '.join(found[:_MOST_LISTED])}. "
            f"Name one as hf:{repo}/FILE.gguf."
        )
    return found[0]


def _is_model(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if _COMPANION.search(name) or "mmproj" in folder.lower():
        return False
    return is_first_part(name)


def _with_quant(models: Sequence[str], quant: str) -> list[str]:
    """Return the models whose quantisation is the whole of `quant`, and not a name that contains it."""
    whole = re.compile(rf"(?<![a-z\d]){re.escape(quant.lower())}(?=[-./]|$)")
    plain = []
    variants = []
    for path in models:
        name = stem(path).lower()
        matches = [match for match in whole.finditer(name) if _is_own_quant(name, match)]
        if not matches:
            continue
        if _VARIANT.search(name[: matches[0].start()]):
            variants.append(path)
        else:
            plain.append(path)
    return plain or variants


def _is_own_quant(name: str, found: re.Match[str]) -> bool:
    """Tell whether a match covers the file's own quantisation, which comes last: `model-BF16-Q4_K_M`."""
    quants = list(_ANY_QUANT.finditer(name))
    if not any(quant.start() < found.end() and found.start() < quant.end() for quant in quants):
        return True  # It is some other part of the name, such as 7B.
    return found.start() <= quants[-1].start() and quants[-1].end() <= found.end()
