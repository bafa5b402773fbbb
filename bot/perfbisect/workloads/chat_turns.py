"""Work out how the requests of a list follow from each other, and give each the replies that it builds on.

A client sends the model's earlier replies back with each turn. The server reuses its cache only where those
are the very tokens that it generated. A recorded reply is another model's or another seed's, so sending it
would lose the cache on every build, and hide a commit that loses it.
"""

import json
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from perfbisect.workloads.request_list import ServerRequest
from perfbisect.workloads.responses import Reply

_SHORTEST_MARKER = 3  # Such as "AI:".


class ChatTurnKind(StrEnum):
    """The values end the names of metrics."""

    FIRST = "first"  # It follows from no earlier request.
    LATER = "later"  # It goes on from an earlier request and its reply.
    REDONE = "redone"  # It repeats an earlier request, or changes its end.


@dataclass(frozen=True)
class ChatTurn:
    request: ServerRequest
    kind: ChatTurnKind = ChatTurnKind.FIRST
    follows: int | None = None  # This is the index of the latest request whose prompt it starts with.
    # Each place in its messages or its text leads to the index of the request whose reply belongs there.
    reply_places: Mapping[int, int] = field(default_factory=dict)

    def with_replies(self, replies: Sequence[Reply]) -> ServerRequest:
        """Return the request with the replies that the server has given to the earlier ones."""
        body = dict(self.request.body)
        name = _messages_field(body)
        # The last goes first, so that the places before it stay as they are.
        for place, index in sorted(self.reply_places.items(), reverse=True):
            if name:
                messages = list(body[name])
                messages[place : place + 1] = _replaced(messages[place], replies[index])
                body[name] = messages
            else:
                body["prompt"] = body["prompt"][:place] + replies[index].text + body["prompt"][place:]
        return replace(self.request, body=body)


def as_turns(requests: Sequence[ServerRequest]) -> list[ChatTurn]:
    """Return a turn for each request, in the same order."""
    by_messages = _MessageHistory()
    turns: list[ChatTurn] = []
    for request in requests:
        name = _messages_field(request.body)
        if request.tokens and name:
            turns.append(by_messages.turn(len(turns), request, request.body[name]))
        elif request.tokens and isinstance(request.body.get("prompt"), str):
            turns.append(_text_turn(request, turns))
        else:
            turns.append(ChatTurn(request))
    return turns


def _messages_field(body: Mapping[str, Any]) -> str | None:
    """Return the name of the field that has a request's messages, or None if it has none."""
    for name in ("messages", "input"):
        value = body.get(name)
        if value and isinstance(value, list) and all(isinstance(each, dict) for each in value):
            return name
    return None


# Lists of messages


class _MessageHistory:
    """What the earlier requests with messages have asked, and which of their replies have come back."""

    def __init__(self) -> None:
        self._latest_with_all: dict[tuple[int, ...], int] = {}
        self._latest_ending_in: dict[int, int] = {}
        # A question, its reply, and how often that pair has come before, lead to the request that asked.
        self._asker_of: dict[Hashable, int] = {}
        self._numbers: dict[str, int] = {}

    def turn(self, index: int, request: ServerRequest, messages: Sequence[Mapping[str, Any]]) -> ChatTurn:
        """Return the turn of the next request, and remember it."""
        numbers = tuple(self._number_of(message) for message in messages)
        exchanges = _exchanges(messages, numbers)
        turn = ChatTurn(request)
        if numbers in self._latest_with_all:
            turn = ChatTurn(request, ChatTurnKind.REDONE, self._latest_with_all[numbers])
        elif exchanges:
            place = max(exchanges)
            asker = self._asker_of.get(exchanges[place], self._latest_ending_in.get(numbers[place - 1]))
            if asker in self._asker_of.values():
                # Another request has gone on from there, so this one has edited the reply or what follows.
                turn = ChatTurn(request, ChatTurnKind.REDONE, asker)
            elif asker is not None:
                self._asker_of[exchanges[place]] = asker
                turn = ChatTurn(request, ChatTurnKind.LATER, asker)

        self._latest_with_all[numbers] = index
        self._latest_ending_in[numbers[-1]] = index
        known = {place: self._asker_of[each] for place, each in exchanges.items() if each in self._asker_of}
        return replace(turn, reply_places=known)

    def _number_of(self, message: Mapping[str, Any]) -> int:
        """Return a number that only messages which say the same share."""
        content = message.get("content")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if isinstance(content, list):
            # Clients move their hints for a provider's cache from turn to turn.
            content = [_without(part, "cache_control") for part in content]
        text = json.dumps({**message, "content": content}, sort_keys=True)
        return self._numbers.setdefault(text, len(self._numbers))


def _without(part: object, name: str) -> object:
    return {key: value for key, value in part.items() if key != name} if isinstance(part, dict) else part


def _is_reply(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "assistant" or message.get("type") in ("function_call", "reasoning")


def _exchanges(messages: Sequence[Mapping[str, Any]], numbers: Sequence[int]) -> dict[int, Hashable]:
    """Return the place at which each reply starts, with what tells it from the others."""
    exchanges: dict[int, Hashable] = {}
    occurrences: Counter[Hashable] = Counter()
    # A reply with nothing after it is the start of the next one, which the client has written.
    last_question = max((place for place, each in enumerate(messages) if not _is_reply(each)), default=0)
    for place in range(1, last_question):
        if _is_reply(messages[place]) and not _is_reply(messages[place - 1]):
            pair = numbers[place - 1], numbers[place]
            occurrences[pair] += 1
            exchanges[place] = (pair, occurrences[pair])
    return exchanges


def _replaced(message: Mapping[str, Any], reply: Reply) -> list[Mapping[str, Any]]:
    """Return the messages that take a recorded reply's place. Its tool calls stay, as results follow."""
    content = message.get("content")
    if message.get("role") != "assistant":
        return [{"role": "assistant", "content": reply.text}, message] if reply.text else [message]
    changed = {**message, "content": reply.text}
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, dict)]
        kinds = [part["type"] for part in parts if part.get("type") in ("text", "output_text")]
        others = [part for part in parts if part.get("type") not in kinds]
        changed["content"] = [{"type": kinds[0] if kinds else "text", "text": reply.text}, *others]
    if "reasoning_content" in message:
        changed["reasoning_content"] = reply.reasoning
    return [changed]


# Conversations that the client has written out as one text


def _text_turn(request: ServerRequest, earlier: Sequence[ChatTurn]) -> ChatTurn:
    """Return the turn of a request with a prompt.

    Where the recorded reply ends is not known, so it stays, and the server's own reply goes before it.
    """
    prompt = request.body["prompt"]
    begun = {}
    for index, turn in enumerate(earlier):
        other = turn.request.body.get("prompt")
        if turn.request.tokens and isinstance(other, str) and prompt.startswith(other):
            begun[len(other)] = index
    if not begun:
        return ChatTurn(request)

    length = max(begun)
    index = begun[length]
    places = earlier[index].reply_places
    if length == len(prompt):
        return ChatTurn(request, ChatTurnKind.REDONE, index, places)
    # Prompts that end in the same marker, such as "Assistant:", are turns. Others only share their start.
    if not prompt.endswith(prompt[:length][-_SHORTEST_MARKER:]):
        return ChatTurn(request, ChatTurnKind.REDONE, index, places)
    return ChatTurn(request, ChatTurnKind.LATER, index, {**places, length: index})
