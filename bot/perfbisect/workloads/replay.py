"""--replay: the requests of the user's own file, in their order."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.errors import BadInput
from perfbisect.inputs.replay_file import read_replay
from perfbisect.workloads.chat_turns import ChatTurn, ChatTurnKind, as_turns
from perfbisect.workloads.conversation import Conversation, tokens_of_digits
from perfbisect.workloads.request_list import LIMIT_FIELDS, SPARE_TOKENS, ServerApi, ServerRequest

_GENERATES_NOTHING = re.compile("embedding|rerank")
_NO_LIMIT = 2**31
_MEDIA_FIELDS = ("images", "audio", "image_data", "multimodal_data", "image_url", "input_audio")
_MEDIA_TYPES = ("image", "input_image")
_BYTES_FOR_MEDIA = 4096  # An image or a sound is taken to need the context of a text of this size.
_TEMPLATE_TOKENS = 512  # A template's own words about tools take about so many.


@dataclass(frozen=True)
class Recording:
    """The requests of a file. Each has its own limit on the reply."""

    name: str
    requests: Sequence[ServerRequest] = field(repr=False)

    @cached_property
    def turns(self) -> Sequence[ChatTurn]:
        return as_turns(self.requests)

    @cached_property
    def digest(self) -> str:
        return digest([(request.route, request.body, request.tokens) for request in self.requests])

    @cached_property
    def text(self) -> str:
        return json.dumps([request.body for request in self.requests], ensure_ascii=False)

    @cached_property
    def most_bytes(self) -> int:
        """Return about how many bytes the largest prompt has."""
        return max(_size_of(request.body) for request in self.requests)

    @cached_property
    def line_with_media(self) -> int | None:
        """Return the first line that has an image or a sound, or None if none has."""
        for request in self.requests:
            if any(map(_is_media, _parts(request.body))):
                return request.line
        return None


@lru_cache(maxsize=4)
def _recording(path: Path, _version: object) -> Recording:
    requests = []
    for recorded in read_replay(path):
        body = {name: value for name, value in recorded.body.items() if name not in LIMIT_FIELDS}
        limits = [recorded.body.get(name) for name in LIMIT_FIELDS]
        tokens = next((limit for limit in limits if isinstance(limit, int) and limit > 0), _NO_LIMIT)
        if _GENERATES_NOTHING.search(recorded.route):
            tokens = 0
        requests.append(ServerRequest(recorded.route, body, tokens, line=recorded.line))
    return Recording(path.name, requests)


def recording_in(path: Path) -> Recording:
    """Return the requests of a file, or raise `BadInput`. The many workloads of one run share a reading."""
    try:
        status = path.stat()
    except OSError:
        return _recording(path, None)  # Reading it says what is wrong.
    return _recording(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@dataclass(frozen=True, kw_only=True)
class Replay(Conversation):
    recording: Recording

    def turns(self, api: ServerApi) -> Sequence[ChatTurn]:
        turns = []
        for turn in self.recording.turns:
            request = replace(turn.request, tokens=min(turn.request.tokens, self.generated))
            turns.append(replace(turn, request=request))
        return turns

    def allowed_tokens(self, api: ServerApi) -> Sequence[int]:
        # What a real model replies, such as a tool call, is a part of what the user does.
        return () if self.has_real_weights else tokens_of_digits(api)

    @property
    def examples(self) -> Sequence[ServerRequest]:
        return self.recording.requests

    @property
    def kinds(self) -> Sequence[ChatTurnKind]:
        return [turn.kind for turn in self.recording.turns]

    @property
    def speed_metric(self) -> str:
        return "tg_replay"

    @property
    def private_text(self) -> str:
        return self.recording.text

    @property
    def context(self) -> int:
        # The server's replies may be longer than the recorded ones that they replace.
        replies = 1 + max(len(turn.reply_places) for turn in self.recording.turns)
        return self.prompt + replies * self.generated + _TEMPLATE_TOKENS + SPARE_TOKENS

    @property
    def tokens(self) -> dict[str, int]:
        generated = sum(min(request.tokens, self.generated) for request in self.examples)
        return {"pp": self.warm_up + self.prompt, "tg": generated}

    def refuse_media(self) -> None:
        """Raise `BadInput` if a request has an image or a sound. Call it if the server has no projector."""
        if line := self.recording.line_with_media:
            raise BadInput(
                f"{self.recording.name}, line {line}: The request has an image or a sound. Give a model that "
                "reads those with --model, and its projector after `--`, as `--mmproj FILE`."
            )

    def __str__(self) -> str:
        count = len(self.examples)
        requests = f"the request of {self.recording.name}"
        if count > 1:
            requests = f"the {count} requests of {self.recording.name}"
        return f"{requests}, at most {self.generated} tokens in each reply" if self.generated else requests


def _is_media(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return value.get("type") in _MEDIA_TYPES or any(map(value.get, _MEDIA_FIELDS))


def _parts(value: object) -> Iterator[object]:
    """Yield a request and all that is inside it, but for the tools, which may well speak of images."""
    yield value
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if name not in ("tools", "response_format")]
    if isinstance(value, list):
        for inner in value:
            yield from _parts(inner)


def _size_of(value: object, name: str = "") -> int:
    if name in (*_MEDIA_FIELDS, "source"):
        return _BYTES_FOR_MEDIA * (len(value) if isinstance(value, list) else 1)
    if isinstance(value, dict):
        # The quotes and the rest stand for a template's markers.
        return sum(len(f'"{key}": , ') + _size_of(inner, key) for key, inner in value.items())
    if isinstance(value, list):
        return sum(map(_size_of, value))
    return len(str(value).encode(errors="replace"))
