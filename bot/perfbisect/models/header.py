"""Check that a GGUF file is whole. gguf's own reader decodes the vocabulary, which takes many seconds."""

import mmap
from pathlib import Path

from perfbisect.errors import BadInput

_STRING, _ARRAY = 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"tjgg": "in the GGML format that llama.cpp left in August 2023. Use a GGUF model",
    b"<": "a web page. Download the model itself",
}


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, len(b"GGUF")
        self.count_bytes = 4 if self.number(4) == 1 else 8  # version 1 has 32-bit counts

    def skip(self, size: int) -> None:
        self.at += size
        if self.at > len(self.data):
            raise EOFError

    def number(self, size: int) -> int:
        self.skip(size)
        return int.from_bytes(self.data[self.at - size : self.at], "little")

    def count(self) -> int:
        count = self.number(self.count_bytes)
        if count > len(self.data):
            raise EOFError
        return count

    def skip_value(self, kind: int) -> None:
        length = 1
        if kind == _ARRAY:
            kind, length = self.number(4), self.count()
        if kind == _STRING:
            for _ in range(length):
                self.skip(self.count())
        else:
            self.skip(_SCALAR_BYTES[kind] * length)


def check_gguf(path: Path) -> None:
    """Raises `BadInput` unless the file is GGUF and reaches its last tensor."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
            if not start.startswith(b"GGUF"):
                known = (what for magic, what in _LOOKALIKES.items() if start.startswith(magic))
                raise BadInput(f"The model {path} is {next(known, 'not a GGUF file. Name a .gguf model')}.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                _reach_last_tensor(_Cursor(data))
    except OSError as error:
        raise BadInput(f"Cannot read the model {path}: {error.strerror}.") from error
    except (EOFError, KeyError) as error:
        raise BadInput(f"The model {path} is cut short or damaged. Download it again.") from error


def _reach_last_tensor(cursor: _Cursor) -> None:
    tensors, settings = cursor.count(), cursor.count()
    for _ in range(settings):
        cursor.skip_value(_STRING)
        cursor.skip_value(cursor.number(4))
    last_offset = 0
    for _ in range(tensors):
        cursor.skip_value(_STRING)
        cursor.skip(cursor.number(4) * cursor.count_bytes)
        cursor.skip(4)  # its type
        last_offset = max(last_offset, cursor.number(8))
    cursor.skip(last_offset)
