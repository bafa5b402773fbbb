"""Reads the body of a client's request: to pass it on as it came, and to record what it says."""

import re
import zlib
from email.message import Message
from io import BufferedIOBase
from typing import IO

from perfbisect.inputs.replay_file import LIMITS, MAX_BYTES
from perfbisect.inputs.replay_request import BadRequest, decode_body

BLOCK = 64 * 1024
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class BrokenBody(Exception):
    """A body is not as long as its request says."""


def copy_body(headers: Message, client: BufferedIOBase, copy: IO[bytes]) -> None:
    """Copy a body from the client, whether it has a length or comes in chunks."""
    if "chunked" not in headers.get("Transfer-Encoding", "").lower():
        length = headers.get("Content-Length", "0").strip()
        if not re.fullmatch("[0-9]{1,18}", length):
            raise BrokenBody
        _copy(client, copy, int(length))
        return
    while size := _size_of_next_chunk(client):
        _copy(client, copy, size)
        client.readline(BLOCK)
    while client.readline(BLOCK).strip():
        pass  # These are trailers.


def _size_of_next_chunk(client: BufferedIOBase) -> int:
    size = re.match(rb"[0-9a-fA-F]{1,15}(?=[;\s])", client.readline(BLOCK))
    if not size:
        raise BrokenBody
    return int(size[0], 16)


def _copy(client: BufferedIOBase, copy: IO[bytes], size: int) -> None:
    while size:
        block = client.read(min(size, BLOCK))
        if not block:
            raise BrokenBody
        copy.write(block)
        size -= len(block)


def json_of(body: IO[bytes], headers: Message) -> object:
    """Return the JSON value of a body, or raise `BadRequest`."""
    body.seek(0)
    content = body.read(MAX_BYTES + 1)
    encoding = headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity") and len(content) <= MAX_BYTES:
        try:
            content = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(content, MAX_BYTES + 1)
        except zlib.error:
            raise BadRequest("Its compression is neither gzip nor deflate. Turn that off.") from None
    if len(content) > MAX_BYTES:
        raise BadRequest(f"A replay file may hold {LIMITS}.")
    try:
        return decode_body(content.decode())
    except UnicodeDecodeError:
        raise BadRequest("Its body is not UTF-8 text.") from None
