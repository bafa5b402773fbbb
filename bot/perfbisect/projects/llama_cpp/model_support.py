"""Whether a commit can load a model, read from its source. KoboldCpp has the same files."""

import re

from perfbisect.history.repository import Repository
from perfbisect.models.header import Header
from perfbisect.models.tensor_types import TYPES

_LOADER = ("src/llama-arch.cpp", "src/llama-hparams.h", "src/llama.cpp", "llama.cpp")
_GGML = ("ggml/include/ggml.h", "ggml.h")
_MERGED_EXPERTS = "ffn_down_exps"


def lacked_by(repository: Repository, commit: str, header: Header) -> str | None:
    """What the model needs and the commit surely does not know."""
    loader, ggml = ("".join(repository.read(commit, x) or "" for x in paths) for paths in (_LOADER, _GGML))
    if header.is_current and re.search(r"define GGUF_VERSION +1\b", ggml):
        return "a newer GGUF version than 1"
    if not re.search(r'LLM_ARCH_LLAMA,\s*"llama"', loader):
        return None
    if header.architecture and f'"{header.architecture}"' not in loader:
        return f"the architecture {header.architecture!r}"
    for name in sorted({TYPES[tensor.type].name for tensor in header.tensors if tensor.type in TYPES}):
        if "GGML_TYPE_F32" in ggml and not re.search(rf"\bGGML_TYPE_{name}\b", ggml):
            return f"the tensor type {name}"
    if _MERGED_EXPERTS not in loader and any(_MERGED_EXPERTS in tensor.name for tensor in header.tensors):
        return "experts that are stored in one tensor"
    most = re.search(r"define LLAMA_MAX_EXPERTS +(\d+)", loader)
    return f"more than {most[1]} experts" if most and header.count("expert_count") > int(most[1]) else None
