"""Which of a repository's files a quantisation's name means."""

import re
from collections.abc import Sequence

from perfbisect.errors import BadInput
from perfbisect.models.files import part_names, stem

# llama.cpp's rules for -hf.
_NOT_THE_MODEL = re.compile(r"(?i:mmproj)|imatrix|mtp-|eagle3-|dflash-|dspark-")
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
_QUANT = re.compile(r"(?<![a-z\d])(?:[it]?q\d(?:_[a-z\d]+)+|b?fp?(?:16|32)|(?:mx|nv)fp\d)(?![a-z\d])")
# UD-Q4_K_XL is a Q4_K_XL only where the repository has no plain one.
_VARIANT = re.compile(r"(?<![a-z\d])(?:ud|i1)[-_.]$")
_MOST_LISTED = 30


def choose_file(repo: str, files: Sequence[str], quant: str | None) -> str:
    models = [path for path in files if _is_model(path)]
    if not models:
        raise BadInput(f"{repo} has no GGUF model. Look for a repository whose name ends in -GGUF.")
    if not quant:
        usual = [path for name in _USUAL_QUANTS for path in _named(models, name)]
        return (usual or models)[0]
    found = _named(models, quant)
    if not found:
        raise BadInput(f"{repo} has no {quant} model. It has: {', '.join(models[:_MOST_LISTED])}.")
    if len({_without_layout(path, quant) for path in found}) > 1:
        raise BadInput(
            f"{repo} has several {quant} models: {', '.join(found[:_MOST_LISTED])}. "
            f"Name one as hf:{repo}/FILE.gguf."
        )
    return found[0]


def _is_model(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    is_companion = _NOT_THE_MODEL.search(name) or "mmproj" in folder.lower()
    return name.endswith(".gguf") and not is_companion and [path] == part_names(path)[:1]


def _named(models: Sequence[str], quant: str) -> list[str]:
    """Return the models whose quantisation is the whole of `quant`, and not a name that contains it."""
    whole = re.compile(rf"(?<![a-z\d]){re.escape(quant.lower())}(?=[-./]|$)")
    plain: list[str] = []
    variants: list[str] = []
    for path in models:
        name = stem(path).lower()
        for found in whole.finditer(name):
            if _is_own_quant(name, found):
                is_variant = _VARIANT.search(name[: found.start()])
                (variants if is_variant else plain).append(path)
                break
    return plain or variants


def _is_own_quant(name: str, found: re.Match[str]) -> bool:
    """A file's own quantisation comes last in its path, as in `model-BF16-Q4_K_M`."""
    quants = list(_QUANT.finditer(name))
    if not any(quant.start() < found.end() and found.start() < quant.end() for quant in quants):
        return True  # It is some other part of the name, such as 7B.
    return found.start() <= quants[-1].start() and quants[-1].end() <= found.end()


def _without_layout(path: str, quant: str) -> str:
    """One model may be there both whole and in parts, which often have a folder of their own."""
    return stem(path).lower().removeprefix(f"{quant.lower()}/")
