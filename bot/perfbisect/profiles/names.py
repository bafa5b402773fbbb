"""Short names for functions and kernels, which stay the same when a signature changes."""

import re

from gguf import GGMLQuantizationType

_MOST_ARGUMENTS, _LONGEST = 3, 80
_OPERATOR = re.compile(r"\boperator ?(?:\(\)|[^\w\s(]+|new|delete)")
_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]|<unnamed>::|_INTERNAL_\w+::")
_TILES = re.compile(r"(?<=_)(?:tilesize)?\d\d+x\d+\w*")  # cuBLAS has a kernel for each size
_TYPE_NAMES = {str(kind.value): kind.name for kind in GGMLQuantizationType}


def short_name(symbol: str) -> str:
    """`void mul_mat_q<(ggml_type)12, 64, false>(char const*, int)` is `mul_mat_q<Q4_K>`.

    Lambdas and the compiler's clones count as the function that they come from.
    """
    if symbol.startswith("["):
        return symbol
    name, arguments, depth = "", [""], 0
    for char in _OPERATOR.sub("operator", _NOISE.sub("", symbol)):
        if not depth and char in "(.":
            break
        depth -= char in ">)"
        if depth == 1 and char == ",":
            arguments.append("")
        elif depth:
            arguments[-1] += char
        elif char not in "<>":
            name, arguments = name + char, [""] if char != " " else arguments
        depth += char in "<("
    telling = list(dict.fromkeys(filter(None, map(_telling, arguments))))[:_MOST_ARGUMENTS]
    name = name.strip().rpartition(" ")[2].lstrip("*&") or symbol
    return _TILES.sub("*", name + f"<{', '.join(telling)}>" * bool(telling))[:_LONGEST]


def stem(name: str) -> str:
    return name.partition("<")[0]


def _telling(argument: str) -> str:
    """Tensor types, plain types and functions say what is computed. Sizes and switches do not."""
    if kind := re.fullmatch(r" ?\(ggml_type\)(\d+)", argument):
        return _TYPE_NAMES.get(kind[1], f"type {kind[1]}")
    if function := re.match(r" ?&\(?(.+)", argument):
        return stem(short_name(function[1]))
    word = re.fullmatch(r" ?(?:__nv_|__)?([A-Za-z]\w*) ?", argument)
    return word[1] if word and word[1] not in ("true", "false") else ""
