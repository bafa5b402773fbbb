"""A model from its header alone, and a header that is fit to pass on."""

import re
from collections.abc import Iterator
from dataclasses import replace

from perfbisect.errors import BadInput
from perfbisect.models.header import Header, Value
from perfbisect.models.tensor_types import TYPES
from perfbisect.models.weights import Weights
from perfbisect.quantities import format_size

Chunk = bytes | memoryview

MARK = "perfbisect.weights"  # the key that says of a file, wherever it goes, that it is a twin or generated
_MOST_BYTES = 8 * 1000**4
_HARMLESS = ("general.architecture", "general.type", "general.name", "general.size_label", MARK)


def twin_header(name: str, header: Header) -> Header:
    """Raises `BadInput` unless llama.cpp could read a file with this header."""
    if problem := next(_problems(header), None):
        raise BadInput(f"No twin can be made of {name}: {problem}.")
    return replace(header, metadata={**header.metadata, MARK: Value.of("twin")}).laid_out()


def without_notes(header: Header) -> Header:
    """Any text that llama.cpp does not need may hold a path, an address or a person's name."""

    def is_kept(key: str, value: Value) -> bool:
        if key.startswith((f"{header.architecture}.", "tokenizer.ggml.", "tokenizer.chat_template")):
            return True
        return not value.is_nested and all(
            key in _HARMLESS and not re.search(rb"[/\\]", text) for text in value.texts()
        )

    return replace(
        header, metadata={key: x for key, x in header.metadata.items() if is_kept(key, x)}
    ).laid_out()


def size_of(header: Header) -> int:
    """Of a twin's file."""
    return header.padded(header.file_size)


def twin_chunks(header: Header) -> Iterator[Chunk]:
    """The whole file, about a MiB at a time."""
    yield from header.encoded()
    yield bytes(-header.length % header.alignment)
    weights = Weights(header)
    for tensor in header.tensors:
        yield from (chunk.data for chunk in weights.of(tensor))
        yield bytes(-tensor.size % header.alignment)


def _problems(header: Header) -> Iterator[str]:
    if not header.is_current:
        yield "it is big-endian, or of GGUF's first version. Convert it again"
    if not (header.architecture and header.tensors):
        yield f"it has no {'tensors' if header.architecture else 'architecture'}"
    if len({tensor.name for tensor in header.tensors}) < len(header.tensors):
        yield "it is damaged, with two tensors of one name"
    for tensor in header.tensors:
        if tensor.type not in TYPES:
            yield f"{tensor.name!r} has the type {tensor.type}, a fork's own or newer than perfbisect"
        if not (tensor.shape and all(tensor.shape)) or tensor.shape[0] % TYPES[tensor.type].weights:
            yield f"it is damaged, as no {TYPES[tensor.type].name} tensor has the shape {tensor.shape}"
    if sum(header.padded(tensor.size) for tensor in header.tensors) > _MOST_BYTES:
        yield f"it is damaged, and claims over {format_size(_MOST_BYTES)} of weights"
