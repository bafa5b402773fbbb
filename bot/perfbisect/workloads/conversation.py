"""Send the turns of a conversation in order, and make metrics of how long each kept its user waiting."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import fmean
from typing import Any, NamedTuple

from perfbisect.errors import Broken
from perfbisect.workloads.chat_turns import ChatTurn, ChatTurnKind
from perfbisect.workloads.prompts import check_generated, warm_up_requests
from perfbisect.workloads.request_list import Answer, RequestList, ServerApi, ServerRequest, send_in_order
from perfbisect.workloads.workload import Timed, Value

DRAFTS_METRIC = "drafts_accepted"

# Tokenizers never join digits to anything else, and keep them single or in threes.
_REPLY_PIECES = (tuple("0123456789"), ("123", "456", "789", "135", "246", "357", "468", "579", "680", "791"))
_SHAPE_A_REPLY = ("grammar", "json_schema", "response_format", "logit_bias", "text", "output_config")
# A server may go back this far in each request for reasons of its own, which costs next to nothing.
_HARMLESS_TOKENS = 4
# A whole draft falls with its first wrong token, so about so many tokens make one independent trial.
_DRAFTS_IN_A_RUN = 16
_STANDARD_ERRORS = 3  # That is two of the difference between two builds.


class _Fate(Enum):
    """Whether a reply that is sent back has the tokens that were generated."""

    WHOLE = auto()
    ALWAYS_LOST = auto()  # A grammar lets random weights spell a text in any tokens, on every build.
    LOST_BY_CHANCE = auto()  # Another build may well choose words that come back whole.
    UNKNOWN = auto()


@dataclass(frozen=True, kw_only=True)
class Conversation(RequestList):
    warm_up: int
    has_real_weights: bool
    speculates: bool

    @abstractmethod
    def turns(self, api: ServerApi) -> Sequence[ChatTurn]:
        """Return the turns to send to this server."""

    @abstractmethod
    def allowed_tokens(self, api: ServerApi) -> Sequence[int]:
        """Return the tokens that replies are made of, or none to leave them to the model."""

    @property
    @abstractmethod
    def kinds(self) -> Sequence[ChatTurnKind]:
        """Return the kind of each turn."""

    @property
    @abstractmethod
    def speed_metric(self) -> str:
        """Return the name of the speed of generation."""

    @property
    @abstractmethod
    def private_text(self) -> str:
        """Return all of the requests' text that is the user's."""

    @property
    def has_new_words(self) -> bool:
        """Tell whether each launch gets other replies, so that their chance shows as noise."""
        return False

    @property
    def metrics(self) -> Sequence[str]:
        kinds = [kind for kind in ChatTurnKind if kind in self.kinds]
        names = [f"ttft_{kind}" for kind in kinds]
        if self.generated > 1:
            names.append(self.speed_metric)
        names += [f"reread_{kind}" for kind in kinds if kind != ChatTurnKind.FIRST]
        if self.speculates:
            names.append(DRAFTS_METRIC)
        return names

    def measure(self, api: ServerApi) -> dict[str, Value]:
        allowed_tokens: Sequence[int] = ()
        if self.generated:
            send_in_order(api, warm_up_requests(api.count, self.warm_up))
            allowed_tokens = self.allowed_tokens(api)
        if self.private_text:
            api.keep_private(self.private_text)
        turns = self.turns(api)
        answers: list[Answer] = []
        for turn in turns:
            request = turn.with_replies([answer.reply for answer in answers])
            if not _shapes_its_reply(request.body):
                request = replace(request, allowed_tokens=allowed_tokens)
            answers.append(_answer_to(api, request))
        fates = [self._fate(api, turn, answer) for turn, answer in zip(turns, answers, strict=True)]
        values = _metrics(turns, answers, fates, self.speed_metric)
        return values if self.has_new_words else _with_leeway_for_drafts(values, answers, self.speed_metric)

    def _fate(self, api: ServerApi, turn: ChatTurn, answer: Answer) -> _Fate:
        reply = answer.reply
        if not self.has_real_weights and _shapes_its_reply(turn.request.body):
            return _Fate.ALWAYS_LOST
        if not reply.text or reply.reasoning or reply.calls_a_tool:
            return _Fate.UNKNOWN
        if not (self.has_real_weights or reply.text.isdigit()):
            return _Fate.UNKNOWN
        tokens = api.count(f"\n{reply.text}") - api.count("\n")
        # The token that ends a reply has no text, and a template may trim the text's ends.
        is_whole = 0 <= answer.generated - tokens <= 1 and reply.text == reply.text.strip()
        return _Fate.WHOLE if is_whole else _Fate.LOST_BY_CHANCE


def tokens_of_digits(api: ServerApi) -> list[int]:
    """Return tokens that come back as themselves in any order, or none if the tokenizer has no such."""
    for pieces in _REPLY_PIECES:
        every_pair = list(itertools.chain.from_iterable(itertools.product(pieces, repeat=2)))
        ids = api.tokenize("\n" + "".join(every_pair))[-len(every_pair) :]
        pieces_with_ids = set(zip(every_pair, ids, strict=False))
        if len(ids) == len(every_pair) and len(pieces_with_ids) == len(set(ids)) == len(pieces):
            return sorted(set(ids))
    return []


def _shapes_its_reply(body: Mapping[str, Any]) -> bool:
    must_call_a_tool = body.get("tool_choice") not in (None, "auto", "none")
    return must_call_a_tool or any(body.get(name) for name in _SHAPE_A_REPLY)


def _answer_to(api: ServerApi, request: ServerRequest) -> Answer:
    try:
        [answer] = api.send([request])
    except Broken as error:
        if request.line is None:
            raise
        raise Broken(f"failed on the request of line {request.line}: {error}", kind=error.kind) from error
    if request.line is None:
        check_generated(answer, request.tokens)
    return answer


# The metrics


class _Wait(NamedTuple):
    """How one request began."""

    timed: Timed  # This lasts until its first token.
    reread: int | None  # It read so many tokens of an earlier prompt and reply, which it might have kept.
    # So many of those may be due to the words of the reply before, which another build need not choose.
    by_chance: int
    seconds_by_chance: float


def _metrics(
    turns: Sequence[ChatTurn], answers: Sequence[Answer], fates: Sequence[_Fate], speed_metric: str
) -> dict[str, Value]:
    waits: dict[ChatTurnKind, list[_Wait]] = {}
    for turn, answer in zip(turns, answers, strict=True):
        waits.setdefault(turn.kind, []).append(_wait_for(turn, answer, answers, fates))
    values = {f"ttft_{kind}": _time_to_first_token(own) for kind, own in waits.items()}

    if speed := _generation_speed(answers):
        values[speed_metric] = speed
    for kind, own in waits.items():
        if all(wait.reread is not None for wait in own):
            values[f"reread_{kind}"] = _tokens_read_again(own)
    if drafts := _accepted_drafts(answers):
        values[DRAFTS_METRIC] = drafts
    return values


def _wait_for(turn: ChatTurn, answer: Answer, answers: Sequence[Answer], fates: Sequence[_Fate]) -> _Wait:
    first_token = answer.progress[0].at if answer.progress else answer.received
    seconds = first_token - answer.sent
    timed = Timed(seconds, 1, "request", over_by=answer.over_by - (answer.received - first_token))
    earlier = answers[turn.follows or 0]
    if turn.follows is None or answer.prompt_length is None or earlier.prompt_length is None:
        return _Wait(timed, None, 0, answer.aside_seconds)

    reply_tokens = earlier.generated if turn.follows in turn.reply_places.values() else 0
    growth = max(answer.prompt_length - earlier.prompt_length - reply_tokens, 0)
    reread = max(answer.read - growth, 0)
    fate = fates[turn.follows] if reply_tokens else _Fate.WHOLE
    if fate is _Fate.WHOLE:
        return _Wait(timed, reread, 0, answer.aside_seconds)
    # A cache that cannot be cut back may lose far more than the reply.
    lost = reread if fate is _Fate.LOST_BY_CHANCE else min(reply_tokens, reread)
    seconds_by_chance = answer.aside_seconds + seconds * lost / max(answer.read, 1)
    if fate is _Fate.ALWAYS_LOST:
        # As leeway, these tokens would hide a step in another turn.
        return _Wait(timed, reread - lost, 0, seconds_by_chance)
    return _Wait(timed, reread, lost, seconds_by_chance)


def _time_to_first_token(waits: Sequence[_Wait]) -> Value:
    seconds = fmean(wait.timed.seconds for wait in waits)
    leeway = fmean(wait.seconds_by_chance for wait in waits)
    longest = max((wait.timed for wait in waits), key=lambda timed: timed.seconds)
    return Value(1000 * seconds, "ms", "lower", timed=longest, leeway=1000 * leeway)


def _tokens_read_again(waits: Sequence[_Wait]) -> Value:
    # Changes are ratios, which need more than 0. A server reads one token even of a prompt that it knows.
    tokens = sum(max(wait.reread or 0, 1) for wait in waits)
    leeway = sum(_HARMLESS_TOKENS + wait.by_chance for wait in waits)
    return Value(tokens, "tokens", "lower", is_count=True, leeway=leeway)


def _generation_speed(answers: Sequence[Answer]) -> Value | None:
    """Return the tokens after each reply's first over their time, or None if no reply has two."""
    stretches = []
    for answer in answers:
        if len(answer.progress) < 2:
            continue
        first = answer.progress[0]
        last = answer.progress[-1]
        if last.at > first.at and last.tokens > first.tokens:
            over_by = answer.over_by - (answer.received - last.at)
            stretches.append(Timed(last.at - first.at, last.tokens - first.tokens, over_by=over_by))
    if not stretches:
        return None
    speed = sum(each.work for each in stretches) / sum(each.seconds for each in stretches)
    return Value(speed, "t/s", "higher", timed=max(reversed(stretches), key=lambda each: each.work))


def _accepted_drafts(answers: Sequence[Answer]) -> Value | None:
    proposed = sum(answer.drafts.proposed for answer in answers)
    if not proposed:
        return None
    accepted = sum(answer.drafts.accepted for answer in answers)
    # None at all counts as half a token, since changes are ratios.
    return Value(100 * max(accepted, 0.5) / proposed, "%", "higher", is_count=True)


def _with_leeway_for_drafts(
    values: Mapping[str, Value], answers: Sequence[Answer], speed_metric: str
) -> dict[str, Value]:
    """Allow for a build whose other words give another share of drafts in every launch."""
    values = dict(values)
    drafts = values.get(DRAFTS_METRIC)
    if not drafts:
        return values
    share = drafts.amount / 100
    trials = max(sum(answer.drafts.proposed for answer in answers) / _DRAFTS_IN_A_RUN, 1)
    leeway = _STANDARD_ERRORS * math.sqrt(max(share * (1 - share), 1 / trials) / trials)
    values[DRAFTS_METRIC] = replace(drafts, leeway=100 * leeway)
    if speed := values.get(speed_metric):
        # The speed follows the share, though less than in proportion.
        values[speed_metric] = replace(speed, leeway=speed.amount * min(leeway / share, 1) / 2)
    return values
