"""Whether a commit can load a model, read from its source. KoboldCpp and the forks have the same files."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from perfbisect.git.repository import Repository
from perfbisect.models.header import Header
from perfbisect.models.tensor_types import TYPES

# A fact is likeliest to be in these. Forks have moved code among the library's files, so all are searched.
_LIKELIEST = ("src/llama-arch.cpp", "src/llama-hparams.h", "src/llama-vocab.cpp", "src/llama.cpp")
_LIBRARY = re.compile(r"(src/[^/]+|llama)\.(cpp|h)")
_GGML = ("ggml/include/ggml.h", "ggml.h")
_GGUF_READER = ("ggml/src/gguf.cpp", "ggml/src/ggml.c", "ggml.c")
_MERGED_EXPERTS = "ffn_down_exps"


@dataclass(frozen=True)
class _Source:
    """The source of llama.cpp's library at one commit."""

    repository: Repository
    commit: str

    def text(self, *paths: str) -> str:
        """Return the text of those of the files that exist."""
        return "".join(self.repository.read(self.commit, path) or "" for path in paths)

    def find(self, pattern: str) -> re.Match[str] | None:
        """Return the first match in the library."""
        for text in self._library():
            if found := re.search(pattern, text or ""):
                return found
        return None

    def lacks(self, word: str) -> bool:
        """Return whether the word is surely missing. A file that the clone does not hold may have it."""
        return all(text is not None and word not in text for text in self._library())

    def _library(self) -> Iterator[str | None]:
        yield from map(self.text, _LIKELIEST)
        for path in self.repository.files(self.commit):
            if _LIBRARY.fullmatch(path):
                yield self.repository.read(self.commit, path)


def lacked_by(repository: Repository, commit: str, header: Header) -> str | None:
    """Return something that the model needs and the commit surely does not know, or None."""
    source = _Source(repository, commit)
    for find_lack in (_lacked_format, _lacked_by_library, _lacked_type):
        if lacked := find_lack(source, header):
            return lacked
    return None


def _lacked_format(source: _Source, header: Header) -> str | None:
    ggml = source.text(*_GGML)
    lacks_gguf = "GGML_TYPE_F32" in ggml and "gguf" not in ggml
    if lacks_gguf and re.search("GGJT|'ggjt'|0x6767", source.text("llama.h")):
        return "the GGUF format"
    if header.is_current:
        return "a newer GGUF version than 1" if re.search(r"define GGUF_VERSION +1\b", ggml) else None
    if sys.byteorder == "little" and "GGUFv1 is no longer supported" in source.text(*_GGUF_READER):
        return "GGUF version 1 or big-endian files"
    return None


def _lacked_by_library(source: _Source, header: Header) -> str | None:
    if not source.find(r'LLM_ARCH_LLAMA,\s*"llama"'):
        return None  # without the table of architectures, a missing word proves nothing
    if header.architecture and source.lacks(f'"{header.architecture}"'):
        return f"the architecture {header.architecture!r}"
    if header.text("tokenizer.ggml.model") == "gpt2":  # other tokenizers ignore this key
        splitter = header.text("tokenizer.ggml.pre")
        if splitter and source.lacks(f'"{splitter}"') and source.find("throw .*unknown pre-tokenizer type"):
            return f"the pre-tokenizer {splitter!r}"
    if any(_MERGED_EXPERTS in tensor.name for tensor in header.tensors) and source.lacks(_MERGED_EXPERTS):
        return "experts that are stored in one tensor"
    experts = header.count("expert_count")
    most = source.find(r"define LLAMA_MAX_EXPERTS +(\d+)") if experts else None
    return f"more than {most[1]} experts" if most and experts > int(most[1]) else None


def _lacked_type(source: _Source, header: Header) -> str | None:
    ggml = re.sub("//.*", "", source.text(*_GGML))
    if "GGML_TYPE_F32" not in ggml:
        return None
    # A file names its types by number. A fork has numbers of its own, and its own names for upstream's.
    numbers = {int(number) for number in re.findall(r"\bGGML_TYPE_(?!COUNT\b)\w+ *= *(\d+)", ggml)}
    for number in sorted({tensor.type for tensor in header.tensors} - numbers):
        if number not in TYPES and numbers:
            return f"the tensor type with the number {number}"
        if number in TYPES and not re.search(rf"\bGGML_TYPE_{TYPES[number].name}\b", ggml):
            return f"the tensor type {TYPES[number].name}"
    return None
