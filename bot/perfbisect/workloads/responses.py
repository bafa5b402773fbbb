"""Read what a server sent back, whole or streamed, in OpenAI's, Anthropic's or the projects' own forms."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from perfbisect.errors import Broken

UNPARSED_REPLY = r"Failed to parse input|does not match the expected \S+ format"
_STREAM_OPENINGS = ("data:", "event:", "error:", ":")
_LINE_END = re.compile(rb"[\r\n]")


class Piece(NamedTuple):
    """Some bytes from a server, and when they came by the launch's clock."""

    at: float
    content: bytes


class Event(NamedTuple):
    """One JSON object of a stream, or the only one of a whole answer."""

    at: float
    fields: dict[str, Any]


@dataclass(frozen=True)
class Response:
    path: str
    status: int
    sent: float
    pieces: Sequence[Piece] = field(repr=False)  # The first is empty, and stands for the headers.

    @property
    def received(self) -> float:
        return self.pieces[-1].at

    @cached_property
    def text(self) -> str:
        # A random model's text is not always UTF-8.
        return b"".join(piece.content for piece in self.pieces).decode(errors="replace")

    @cached_property
    def events(self) -> list[Event]:
        """Return the JSON objects of the body. There are none if it is something else."""
        if not self.text.lstrip().startswith(_STREAM_OPENINGS):
            return _as_events(self.received, self.text)
        events = []
        for at, line in timed_lines(self.pieces):
            name, _, value = line.partition(":")
            if name == "data":
                events += _as_events(at, value)
            elif name == "error":
                events.append(Event(at, {"error": value}))
        return events

    @property
    def is_busy(self) -> bool:
        """Tell whether to ask again. An old server says so in other ways until it has freed its slot."""
        return self.status in (404, 503) or "slot unavailable" in (self.error or "")

    @property
    def error(self) -> str | None:
        """Return the server's own words if the request failed. A stream may fail after its status of 200."""
        if self.status != 200:
            return self.text
        for event in self.events:
            error = event.fields.get("error")
            # Random words, or a reply that was cut off, need not parse. The work has been done all the same.
            if error and not re.search(UNPARSED_REPLY, str(error)):
                return json.dumps(error)
        return None


def _as_events(at: float, text: str) -> list[Event]:
    try:
        value = json.loads(text)
    except ValueError:
        return []
    # One route for embeddings answers with a list.
    return [Event(at, fields) for fields in _objects(value)]


def timed_lines(pieces: Sequence[Piece]) -> Iterator[tuple[float, str]]:
    """Yield each line with the time of its last byte. The end of a line may come much later."""
    line = b""
    at = 0.0
    for piece in pieces:
        for number, part in enumerate(_LINE_END.split(piece.content)):
            if number:
                yield at, line.decode(errors="replace")
                line = b""
            if part:
                line += part
                at = piece.at
    yield at, line.decode(errors="replace")


def integer_in(fields: Mapping[str, Any], name: str) -> int:
    """Return a field of a server's answer. Raise `Broken` if it is no number."""
    value = fields.get(name)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise Broken(f"the server's answer has no number for {name}")
    return int(value)


@dataclass(frozen=True)
class Reply:
    """What a model has written, or the part of it that one event brings."""

    text: str = ""
    reasoning: str = ""
    calls_a_tool: bool = False

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls_a_tool)


def reply_in(events: Sequence[Event]) -> Reply:
    """Return all that these events bring of a reply."""
    parts = [part for event in events for part in _parts_of(event.fields)]
    return Reply(
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        calls_a_tool=any(part.calls_a_tool for part in parts),
    )


def _parts_of(fields: Mapping[str, Any]) -> Iterator[Reply]:
    """Yield the parts of a reply in an object. The forms nest differently, but share most of their names."""
    kind = str(fields.get("type", ""))
    if kind.endswith(".done"):
        return  # The Responses API repeats what its deltas have brought.
    text = "".join(_text(fields, name) for name in ("content", "text", "token", "delta"))
    if "reasoning" in kind:
        yield Reply(reasoning=text)
    elif "function_call" in kind or fields.get("partial_json"):
        yield Reply(calls_a_tool=True)
    else:
        reasoning = _text(fields, "reasoning_content") + _text(fields, "thinking")
        yield Reply(text, reasoning, bool(fields.get("tool_calls")))
    for name in ("choices", "results", "output", "delta", "message", "content"):
        for inner in _objects(fields.get(name)):
            if not inner.get("index") or name != "choices":
                yield from _parts_of(inner)


def _text(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    return value if isinstance(value, str) else ""


def _objects(value: object) -> list[dict[str, Any]]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, dict)]
