"""Read and write a GGUF header. gguf's own reader needs the whole file, and takes many seconds."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from perfbisect.errors import BadInput
from perfbisect.models.tensor_types import TYPES
from perfbisect.projects.names import MODEL_LIBRARY

# This key says of a file, wherever it goes, that its weights are those of a "twin" or are "generated".
WEIGHTS_KEY = "perfbisect.weights"

_MOST_BYTES = 64 << 20  # The library that loads models has the same limit for a remote header.
_MOST_ENTRIES = 1 << 16  # This limits the keys, and the tensors.
_MOST_DIMENSIONS = 4
_MOST_ALIGNMENT = 1 << 20
_LONGEST_NAME = 1 << 10
_DEEPEST_ARRAY = 4
_FIRST_READ = 1 << 20
_USUAL_ALIGNMENT = 32

_MAGIC = b"GGUF"
_VERSION = 3
# These are GGUF's kinds of value. Those that are numbers have a format of `struct`.
_UINT32 = 4
_INT32 = 5
_FLOAT32 = 6
_BOOL = 7
_STRING = 8
_ARRAY = 9
_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

# Files that start with these bytes are often mistaken for a model.
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"tjgg": f"in the GGML format that {MODEL_LIBRARY} left in August 2023. Use a GGUF model",
    b"<": "a web page. Download the model itself",
    b"PK": "a zip archive. Unpack it",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}


class HeaderValue(NamedTuple):
    """A key's value, kept as it is in the file, so that a vocabulary costs no more memory than its bytes."""

    kind: int  # In an array, this is the kind of each item.
    encoded: bytes
    length: int | None = None  # Only an array has one.

    @classmethod
    def of(cls, value: str | float | Sequence[str] | Sequence[float]) -> Self:
        """Encode a text, a number, a truth value, or a list of texts or numbers that is not empty."""
        if isinstance(value, str):
            return cls(_STRING, _encode_text(value))
        if isinstance(value, bool):
            return cls(_BOOL, bytes([value]))
        if not isinstance(value, Sequence):
            kind = _UINT32 if isinstance(value, int) else _FLOAT32
            return cls(kind, struct.pack(f"<{_FORMATS[kind]}", value))
        if isinstance(value[0], str):
            return cls(_STRING, b"".join(_encode_text(str(item)) for item in value), len(value))
        kind = _INT32 if isinstance(value[0], int) else _FLOAT32
        return cls(kind, struct.pack(f"<{len(value)}{_FORMATS[kind]}", *value), len(value))

    @property
    def is_nested(self) -> bool:
        """Tell whether it is an array of arrays."""
        return self.kind == _ARRAY

    def numbers(self) -> Iterator[float]:
        """Yield the numbers that it holds, if it is of such a kind."""
        if self.kind in _FORMATS:
            for (number,) in struct.iter_unpack(f"<{_FORMATS[self.kind]}", self.encoded):
                yield number

    def texts(self) -> Iterator[bytes]:
        """Yield the texts that it holds, if it is of that kind."""
        if self.kind != _STRING:
            return
        position = 0
        while position < len(self.encoded):
            start = position + 8
            position = start + int.from_bytes(self.encoded[position:start], "little")
            yield self.encoded[start:position]

    def first(self, count: int) -> "HeaderValue":
        """Return the first items of an array of numbers."""
        return HeaderValue(self.kind, self.encoded[: count * struct.calcsize(_FORMATS[self.kind])], count)


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # The length of a row comes first.
    type: int  # This is ggml's number for it.
    offset: int = 0

    @property
    def size(self) -> int:
        """Return the bytes that its weights take."""
        weights = math.prod(self.shape)
        known = TYPES.get(self.type)
        if known is None:
            # A type that is newer than ours, or a fork's own, takes at least a bit for each weight.
            return weights // 8
        return weights // known.weights * known.size


@dataclass(frozen=True)
class Header:
    """All of a model but its weights."""

    metadata: Mapping[str, HeaderValue]
    tensors: Sequence[Tensor]
    architecture: str
    alignment: int = _USUAL_ALIGNMENT
    length: int = 0  # It takes this many bytes in its file.
    is_current: bool = True  # This is False for version 1 and big-endian files, whose values are not kept.

    def count(self, key: str) -> int:
        """Return the whole number under one of the architecture's own keys, or 0 if there is none."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        if value is None or value.length is not None:
            return 0
        number = next(value.numbers(), 0)
        return max(number, 0) if isinstance(number, int) else 0

    def text(self, key: str) -> str:
        """Return the text under a key, or "" if there is none."""
        value = self.metadata.get(key)
        if value is None:
            return ""
        return next(value.texts(), b"").decode(errors="replace")

    def padded(self, size: int) -> int:
        """Round a size up to the file's alignment."""
        return size + -size % self.alignment

    @property
    def file_size(self) -> int:
        """Return the least size of a file that holds these tensors."""
        ends = [self.padded(self.length) + tensor.offset + tensor.size for tensor in self.tensors]
        return max(ends, default=self.length)

    @property
    def written_size(self) -> int:
        """Return the size of the file that perfbisect writes for this header."""
        return self.padded(self.file_size)

    def laid_out(self) -> "Header":
        """Return the header of a single file that holds each tensor right after the last."""
        tensors = []
        offset = 0
        for tensor in self.tensors:
            tensors.append(replace(tensor, offset=offset))
            offset += self.padded(tensor.size)
        return replace(self, tensors=tensors, length=sum(len(chunk) for chunk in self.encoded()))

    def encoded(self) -> Iterator[bytes]:
        """Yield the header's bytes, in the current version of GGUF."""
        yield _MAGIC + struct.pack("<IQQ", _VERSION, len(self.tensors), len(self.metadata))
        for key, value in self.metadata.items():
            yield _encode_text(key)
            if value.length is None:
                yield struct.pack("<I", value.kind)
            else:
                yield struct.pack("<IIQ", _ARRAY, value.kind, value.length)
            yield value.encoded
        for tensor in self.tensors:
            rank = len(tensor.shape)
            yield _encode_text(tensor.name)
            yield struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type, tensor.offset)


def header_of(parts: list[Path], *, with_weights: bool) -> Header:
    """Return the header of a model's files. `with_weights` refuses files that lack some of their tensors."""
    return merged(str(parts[0]), (_read_part(part, with_weights) for part in parts))


def holds_only(header: Header, path: Path) -> bool:
    """Tell whether a file holds its header and none of the weights."""
    return bool(header.tensors) and path.stat().st_size <= header.padded(header.length)


def read_header(name: str, extend: Callable[[bytes, int], bytes]) -> Header:
    """Read the header of one file in growing pieces, since its length is not stored.

    `extend` gets the bytes so far and a size. It returns that many from the file's start, or all it has.
    """
    data = b""
    wanted = _FIRST_READ
    while True:
        data = extend(data, wanted)
        _check_magic(name, data)
        try:
            return _Parser(data).header()
        except EOFError as error:
            if len(data) < wanted:
                raise _cut_short(name) from error
            wanted = min(2 * wanted, _MOST_BYTES)
        except ValueError as error:
            raise BadInput(f"The model {name} is damaged: {error}. Get it again.") from error


def merged(name: str, parts: Iterable[Header]) -> Header:
    """Join the headers of a model's parts. The first has the metadata, and each lists its own tensors."""
    remaining = iter(parts)
    first = next(remaining)
    tensors = list(first.tensors)
    for part in remaining:
        tensors += part.tensors
        if len(tensors) > _MOST_ENTRIES:
            raise BadInput(f"The model {name} is damaged: its parts have over {_MOST_ENTRIES} tensors.")
    expected = first.metadata.get("split.tensors.count")
    if expected and any(count > len(tensors) for count in expected.numbers()):
        raise BadInput(
            f"{name} is only a part of a split model. Give the parts their own names, in one folder."
        )
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return replace(first, metadata=metadata, tensors=tensors)


def _read_part(path: Path, with_weights: bool) -> Header:
    try:
        with path.open("rb") as file:
            header = read_header(str(path), lambda data, size: data + file.read(size - len(data)))
    except OSError as error:
        raise BadInput(f"Cannot read the model {path}: {error.strerror}.") from error
    if with_weights and path.stat().st_size < header.file_size:
        if holds_only(header, path):
            raise BadInput(f"The model {path} is only a header. For random weights, write twin:{path}.")
        raise _cut_short(str(path))
    return header


def _check_magic(name: str, data: bytes) -> None:
    if data.startswith(_MAGIC):
        return
    for magic, description in _OTHER_FILES.items():
        if data.startswith(magic):
            raise BadInput(f"The model {name} is {description}.")
    raise BadInput(f"The model {name} is not a GGUF file. Name a .gguf model.")


def _cut_short(name: str) -> BadInput:
    return BadInput(f"The model {name} is cut short or damaged. Download it again.")


def _encode_text(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


class _Parser:
    """Parses the start of a file. It raises `EOFError` where more bytes could help, and else `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = len(_MAGIC)
        self._inner_arrays = 0
        # Only the version tells the byte order: it is a small number.
        self._byte_order = ">" if data[4:6] == b"\0\0" else "<"
        version = self._number("I")
        self._count_format = "I" if version == 1 else "Q"

    def header(self) -> Header:
        tensor_count = self._count("tensors", _MOST_ENTRIES)
        key_count = self._count("keys", _MOST_ENTRIES)
        metadata = {}
        for _ in range(key_count):
            key = self._name()
            metadata[key] = self._value(self._number("I"))
        alignment = self._alignment(metadata.get("general.alignment"))
        architecture = self._architecture(metadata.get("general.architecture"))
        tensors = [self._tensor() for _ in range(tensor_count)]
        is_current = self._byte_order == "<" and self._count_format == "Q"
        return Header(
            metadata=metadata if is_current else {},
            tensors=tensors,
            architecture=architecture,
            alignment=alignment,
            length=self._position,
            is_current=is_current,
        )

    def _alignment(self, value: HeaderValue | None) -> int:
        if value is None or value.kind != _UINT32 or value.length is not None:
            return _USUAL_ALIGNMENT
        alignment: int = struct.unpack(f"{self._byte_order}I", value.encoded)[0]
        if alignment == 0:
            return _USUAL_ALIGNMENT
        if alignment > _MOST_ALIGNMENT or alignment.bit_count() != 1:
            raise ValueError(f"it claims an alignment of {alignment}")
        return alignment

    def _architecture(self, value: HeaderValue | None) -> str:
        if value is None or value.kind != _STRING or value.length is not None:
            return ""
        start = struct.calcsize(self._count_format)
        return value.encoded[start : start + 64].decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> HeaderValue:
        length = None
        if kind == _ARRAY:
            kind = self._number("I")
            length = self._count("items in an array", _MOST_BYTES)
        items = 1 if length is None else length
        start = self._position
        if kind == _STRING:
            self._skip_strings(items)
        elif kind in _FORMATS:
            self._skip(items * struct.calcsize(_FORMATS[kind]))
        elif kind == _ARRAY:
            self._inner_arrays += items
            if depth == _DEEPEST_ARRAY or self._inner_arrays > _MOST_ENTRIES:
                raise ValueError("it has too many arrays within arrays")
            for _ in range(items):
                self._value(_ARRAY, depth + 1)
        else:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return HeaderValue(kind, self._data[start : self._position], length)

    def _skip_strings(self, count: int) -> None:
        prefix = struct.Struct(self._byte_order + self._count_format)
        end = self._position
        # They take at least this much, so an absurd count is refused before the loop.
        self._skip(count * prefix.size)
        # A vocabulary has a million of them, so the loop avoids the checks of `_number`.
        last_prefix = len(self._data) - prefix.size
        for _ in range(count):
            if end > last_prefix:
                end += prefix.size
                break
            end += prefix.size + prefix.unpack_from(self._data, end)[0]
        self._skip(end - self._position)

    def _tensor(self) -> Tensor:
        name = self._name()
        rank = self._number("I")
        if rank > _MOST_DIMENSIONS:
            raise ValueError(f"it claims a tensor of {rank} dimensions")
        shape = tuple(self._number(self._count_format) for _ in range(rank))
        tensor_type = self._number("I")
        offset = self._number("Q")
        return Tensor(name, shape, tensor_type, offset)

    def _name(self) -> str:
        size = self._count("bytes in a name", _LONGEST_NAME)
        return self._take(size).decode(errors="surrogateescape")

    def _count(self, what: str, most: int) -> int:
        count = self._number(self._count_format)
        if count > most:
            raise ValueError(f"it claims {count} {what}")
        return count

    def _number(self, number_format: str) -> int:
        encoded = self._take(struct.calcsize(number_format))
        return int(struct.unpack(self._byte_order + number_format, encoded)[0])

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self._position - size : self._position]

    def _skip(self, size: int) -> None:
        self._position += size
        if self._position > _MOST_BYTES:
            raise ValueError(f"it claims a header of over {_MOST_BYTES >> 20} MiB")
        if self._position > len(self._data):
            raise EOFError
