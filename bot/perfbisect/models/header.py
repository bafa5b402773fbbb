"""A GGUF header, read and written. gguf's own reader needs the whole file, and takes many seconds."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from perfbisect.errors import BadInput
from perfbisect.models.tensor_types import TYPES

MAX_BYTES = 64 << 20  # llama.cpp's own limit for a remote header
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
_FIRST_READ = 1 << 20
_MOST_DIMENSIONS, _LONGEST_NAME, _MOST_ALIGNMENT = 4, 1 << 10, 1 << 20
_USUAL_ALIGNMENT, _DEEPEST_ARRAY = 32, 4
_MAGIC, _VERSION = b"GGUF", 3
_UINT32, _INT32, _FLOAT32, _STRING, _ARRAY = 4, 5, 6, 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"tjgg": "in the GGML format that llama.cpp left in August 2023. Use a GGUF model",
    b"<": "a web page. Download the model itself",
    b"PK": "a zip archive. Unpack it",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}


class Value(NamedTuple):
    """Kept as it is in the file, so that a vocabulary costs no more memory than its bytes."""

    kind: int
    encoded: bytes
    length: int | None = None  # of an array

    @classmethod
    def of(cls, value: str | float | Sequence[str] | Sequence[float]) -> Self:
        if isinstance(value, str):
            return cls(_STRING, _text(value))
        if not isinstance(value, Sequence):
            kind = _UINT32 if isinstance(value, int) else _FLOAT32
            return cls(kind, struct.pack(f"<{_SCALARS[kind]}", value))
        items = [cls.of(each) for each in value]
        kind = _INT32 if items[0].kind == _UINT32 else items[0].kind
        return cls(kind, b"".join(each.encoded for each in items), len(items))

    @property
    def is_nested(self) -> bool:
        return self.kind == _ARRAY

    def numbers(self) -> Iterator[float]:
        if self.kind in _SCALARS:
            yield from (each for (each,) in struct.iter_unpack(f"<{_SCALARS[self.kind]}", self.encoded))

    def texts(self) -> Iterator[bytes]:
        at = 0
        while self.kind == _STRING and at < len(self.encoded):
            start = at + 8
            at = start + int.from_bytes(self.encoded[at:start], "little")
            yield self.encoded[start:at]

    def first(self, count: int) -> "Value":
        """Of an array of numbers."""
        return Value(self.kind, self.encoded[: count * struct.calcsize(_SCALARS[self.kind])], count)


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # the length of a row first
    type: int
    offset: int = 0

    @property
    def size(self) -> int:
        # A type that is newer than ours, or a fork's own, takes at least a bit for each weight.
        weights, size = (known.weights, known.size) if (known := TYPES.get(self.type)) else (8, 1)
        return math.prod(self.shape) // weights * size


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Value]
    tensors: Sequence[Tensor]
    architecture: str
    alignment: int = _USUAL_ALIGNMENT
    length: int = 0  # in its file
    is_current: bool = True  # False for version 1 and big-endian files, whose values are not kept

    def count(self, key: str) -> int:
        """A whole number among the architecture's own keys. 0 if it has none."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        number = next(value.numbers(), 0) if value and value.length is None else 0
        return max(number, 0) if isinstance(number, int) else 0

    def text(self, key: str) -> str:
        value = self.metadata.get(key)
        return next(value.texts(), b"").decode(errors="replace") if value else ""

    def padded(self, size: int) -> int:
        return size + -size % self.alignment

    @property
    def file_size(self) -> int:
        """The least that a file with these tensors has."""
        ends = [self.padded(self.length) + each.offset + each.size for each in self.tensors]
        return max(ends, default=self.length)

    def laid_out(self) -> "Header":
        """As one file holds it: each tensor after the last."""
        tensors, offset = [], 0
        for tensor in self.tensors:
            tensors.append(replace(tensor, offset=offset))
            offset += self.padded(tensor.size)
        return replace(self, tensors=tensors, length=sum(map(len, self.encoded())))

    def encoded(self) -> Iterator[bytes]:
        yield _MAGIC + struct.pack("<IQQ", _VERSION, len(self.tensors), len(self.metadata))
        for key, (kind, encoded, length) in self.metadata.items():
            kinds = struct.pack("<I", kind) if length is None else struct.pack("<IIQ", _ARRAY, kind, length)
            yield from (_text(key) + kinds, encoded)
        for each in self.tensors:
            rank = len(each.shape)
            yield _text(each.name) + struct.pack(f"<I{rank}QIQ", rank, *each.shape, each.type, each.offset)


def read_header(name: str, extend: Callable[[bytes, int], bytes]) -> Header:
    """`extend` makes the file's first bytes so many, or all that it has. A header's length is not stored."""
    data, wanted = b"", _FIRST_READ
    while True:
        data = extend(data, wanted)
        if not data.startswith(_MAGIC):
            known = (what for magic, what in _LOOKALIKES.items() if data.startswith(magic))
            raise BadInput(f"The model {name} is {next(known, 'not a GGUF file. Name a .gguf model')}.")
        try:
            return _Parser(data).header()
        except EOFError as error:
            if len(data) < wanted:
                raise cut_short(name) from error
            wanted = min(2 * wanted, MAX_BYTES)
        except ValueError as error:
            raise BadInput(f"The model {name} is damaged: {error}. Get it again.") from error


def merged(name: str, parts: Iterator[Header]) -> Header:
    """Of a split model, only the first part has the metadata, and each lists its own tensors."""
    first = next(parts)
    tensors = list(first.tensors)
    for part in parts:
        tensors += part.tensors
        if len(tensors) > MAX_ENTRIES:
            raise BadInput(f"The model {name} is damaged: its parts have over {MAX_ENTRIES} tensors.")
    listed = first.metadata.get("split.tensors.count")
    if listed and any(count > len(tensors) for count in listed.numbers()):
        raise BadInput(
            f"{name} is only a part of a split model. Give the parts their own names, in one folder."
        )
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return replace(first, metadata=metadata, tensors=tensors)


def cut_short(name: str) -> BadInput:
    return BadInput(f"The model {name} is cut short or damaged. Download it again.")


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


class _Parser:
    """Raises `EOFError` where more bytes could help, and `ValueError` where they cannot."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._inner_arrays = data, len(_MAGIC), 0
        # Only the version tells the byte order: it is a small number.
        self._order = ">" if data[4:6] == b"\0\0" else "<"
        self._count = "I" if self._number("I") == 1 else "Q"

    def header(self) -> Header:
        tensors, keys = self._length("tensors", MAX_ENTRIES), self._length("keys", MAX_ENTRIES)
        metadata, architecture, alignment = {}, "", _USUAL_ALIGNMENT
        for _ in range(keys):
            key = self._name()
            value = metadata[key] = self._value(self._number("I"))
            if (key, value.kind, value.length) == ("general.alignment", _UINT32, None):
                alignment = struct.unpack(f"{self._order}I", value.encoded)[0] or alignment
            elif (key, value.kind, value.length) == ("general.architecture", _STRING, None):
                architecture = value.encoded[struct.calcsize(self._count) :][:64].decode(errors="replace")
        if alignment > _MOST_ALIGNMENT or alignment.bit_count() != 1:
            raise ValueError(f"it claims an alignment of {alignment}")
        listed = [self._tensor() for _ in range(tensors)]
        is_current = (self._order, self._count) == ("<", "Q")
        return Header(metadata if is_current else {}, listed, architecture, alignment, self._at, is_current)

    def _value(self, kind: int, depth: int = 0) -> Value:
        length = None
        if kind == _ARRAY:
            kind, length = self._number("I"), self._length("items in an array", MAX_BYTES)
        start, items = self._at, 1 if length is None else length
        if kind == _STRING:
            self._skip_strings(items)
        elif kind in _SCALARS:
            self._skip(items * struct.calcsize(_SCALARS[kind]))
        elif kind == _ARRAY:
            self._inner_arrays += items
            if depth == _DEEPEST_ARRAY or self._inner_arrays > MAX_ENTRIES:
                raise ValueError("it has too many arrays within arrays")
            for _ in range(items):
                self._value(_ARRAY, depth + 1)
        else:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return Value(kind, self._data[start : self._at], length)

    def _skip_strings(self, count: int) -> None:
        length, data, at = struct.Struct(self._order + self._count), self._data, self._at
        self._skip(count * length.size)  # the least that they take
        last, read, size = len(data) - length.size, length.unpack_from, length.size
        for _ in range(count):
            if at > last:
                at += size
                break
            at += size + read(data, at)[0]
        self._skip(at - self._at)

    def _tensor(self) -> Tensor:
        name = self._name()
        if (rank := self._number("I")) > _MOST_DIMENSIONS:
            raise ValueError(f"it claims a tensor of {rank} dimensions")
        shape = tuple(self._number(self._count) for _ in range(rank))
        return Tensor(name, shape, self._number("I"), self._number("Q"))

    def _name(self) -> str:
        return self._take(self._length("bytes in a name", _LONGEST_NAME)).decode(errors="surrogateescape")

    def _length(self, what: str, most: int) -> int:
        if (length := self._number(self._count)) > most:
            raise ValueError(f"it claims {length} {what}")
        return length

    def _number(self, code: str) -> int:
        return int(struct.unpack(self._order + code, self._take(struct.calcsize(code)))[0])

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self._at - size : self._at]

    def _skip(self, size: int) -> None:
        self._at += size
        if self._at > MAX_BYTES:
            raise ValueError(f"it claims a header of over {MAX_BYTES >> 20} MiB")
        if self._at > len(self._data):
            raise EOFError
