"""--workload chat: a long first message, two more turns, a regenerated answer and an edited one."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from perfbisect.workloads.chat_turns import ChatTurn, ChatTurnKind, as_turns
from perfbisect.workloads.conversation import Conversation, tokens_of_digits
from perfbisect.workloads.prompt_text import cut_to, repeated_to
from perfbisect.workloads.request_list import CHAT, SHORT_PROMPT, SPARE_TOKENS, ServerApi, ServerRequest

# A real model has to be able to answer, or the share of its accepted drafts would say nothing.
_QUESTIONS = (
    "What do these notes tell about the children? Give a long answer.",
    "Now write out the notes of the first few days, word for word.",
    "Tell a short story about one of those days.",
)
_EDITED_ANSWER = "The notes say where the children went each day, and what they found there."
_PLACES = ("river", "mountain", "garden", "forest", "road", "bridge", "market", "island", "school", "city")
_FINDS = ("a green stone", "an old letter", "a white animal", "a small picture", "food", "water", "money")
_TIMES = ("morning", "night", "winter", "summer")
_TOKENS_A_NOTE = 16  # None has fewer.
# The questions, the edited answer and the template's markers take at most this, even letter by letter.
_OTHER_TOKENS = 600
_REPLIES_IN_CONTEXT = 3


@dataclass(frozen=True, kw_only=True)
class Chat(Conversation):
    text: str = field(default="", repr=False)  # If given, the first message starts with it.

    def turns(self, api: ServerApi) -> Sequence[ChatTurn]:
        tokens = self.prompt or SHORT_PROMPT
        seed = random.randrange(2**31) if self.has_new_words else 1
        text = self.text or _notes(tokens // _TOKENS_A_NOTE + 1, seed)
        if not self.is_upper_bound and api.count(text) < tokens:
            text = repeated_to(api.count, text, tokens)
        return as_turns(self._requests(cut_to(api.count, text, tokens), seed))

    def allowed_tokens(self, api: ServerApi) -> Sequence[int]:
        if self.speculates:
            return ()  # Nobody could draft random digits.
        digits = tokens_of_digits(api)
        if not self.has_real_weights:
            return digits
        # Some templates want a reply to open with their own markers, and the server holds any other back.
        greeting = ServerRequest(CHAT, {"messages": [_message("user", "Hello")]}, 4, allowed_tokens=digits)
        [answer] = api.send([greeting])
        return digits if answer.progress else ()

    @property
    def examples(self) -> Sequence[ServerRequest]:
        return self._requests("", 1)

    @property
    def has_new_words(self) -> bool:
        # One text may have twice the accepted drafts of another. With fixed words, a commit that only rounds
        # otherwise, and so writes another text, would repeat that luck in every launch.
        return self.speculates and not self.text

    @property
    def kinds(self) -> Sequence[ChatTurnKind]:
        return [turn.kind for turn in as_turns(self.examples)]

    @property
    def speed_metric(self) -> str:
        return f"tg{self.generated}"

    @property
    def private_text(self) -> str:
        return self.text

    @property
    def context(self) -> int:
        return self.prompt + _REPLIES_IN_CONTEXT * self.generated + _OTHER_TOKENS + SPARE_TOKENS

    @property
    def tokens(self) -> dict[str, int]:
        return {"pp": self.warm_up + self.prompt, "tg": len(self.examples) * self.generated}

    def __str__(self) -> str:
        first = "the prompt file" if self.is_upper_bound else f"{self.prompt} tokens"
        count = len(self.examples)
        return f"a chat of {count} requests, {first} in the first, {self.generated} in each reply"

    def _requests(self, text: str, seed: int) -> list[ServerRequest]:
        """Return the requests as a client would have recorded them. Each reply is yet to be put in."""
        first = [_message("user", f"{text}\n\n{_QUESTIONS[0]}")]
        second = [*first, _message("assistant", "first reply"), _message("user", _QUESTIONS[1])]
        third = [*second, _message("assistant", "second reply"), _message("user", _QUESTIONS[2])]
        edited = [*second, _message("assistant", _EDITED_ANSWER), _message("user", _QUESTIONS[2])]
        all_messages = (first, second, third, third, edited)
        return [
            ServerRequest(CHAT, {"messages": each, "seed": seed}, self.generated) for each in all_messages
        ]


def as_text(messages: Sequence[Mapping[str, Any]], markers: Mapping[str, tuple[str, str]]) -> str:
    """Return a chat as one prompt, for a server with no route for chats. Each role has a start and an end."""
    parts = []
    for message in messages:
        start, end = markers[message["role"]]
        parts += [start, message["content"], end]
    return "".join([*parts, markers["assistant"][0]])


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _notes(count: int, seed: int) -> str:
    """Return so many sentences, in words that a generated model has tokens for."""
    chance = random.Random(seed)
    notes = []
    for _ in range(count):
        start, end = chance.sample(_PLACES, 2)
        time = chance.choice(_TIMES)
        find = chance.choice(_FINDS)
        notes.append(f"One {time} the children went from the {start} to the {end}, and found {find} there.")
    return " ".join(notes)
