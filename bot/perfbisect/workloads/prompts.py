"""Prompts that a server has never seen: one at a time, several at once, or to be embedded.

A server's timers may stop before its GPU has finished, and they move between versions. So these requests are
timed whole, by perfbisect's own clock, and a server is asked only how many tokens it handled.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfbisect.errors import Broken
from perfbisect.workloads.prompt_text import Count, cut_to, first_word, fitted_prompt, repeated_to, words_text
from perfbisect.workloads.request_list import (
    EMBEDDING,
    PLAIN_TEXT,
    SHORT_PROMPT,
    Answer,
    RequestList,
    ServerApi,
    ServerRequest,
    plain_request,
    send_in_order,
)
from perfbisect.workloads.workload import Timed, Value

# A GPU reads a prompt in a few milliseconds, which one late wake-up would spoil.
_ENOUGH_SECONDS = 0.1
_MOST_REQUESTS = 8
_MOST_BASELINES = 4
_FEW_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class Prompts(RequestList):
    """A size of 0 leaves its test out."""

    most_warm_up: int
    text: str = field(default="", repr=False)  # This is the user's own prompt.

    @property
    def warm_up(self) -> int:
        return min(self.most_warm_up, self.prompt or SHORT_PROMPT)

    @property
    def tokens(self) -> dict[str, int]:
        prompts = self.warm_up + (self.prompt or SHORT_PROMPT)
        return {"pp": prompts * self.concurrency, "tg": self.generated * self.concurrency}

    @property
    def phases(self) -> dict[str, str]:
        """Return the metric's name for each phase that is measured."""
        together = f" x{self.concurrency}" if self.concurrency > 1 else ""
        names = {}
        if self.prompt:
            kind = "embd" if self.embeds else "pp"
            size = "_file" if self.is_upper_bound else self.prompt
            names["pp"] = f"{kind}{size}{together}"
        if self.generated:
            names["tg"] = f"tg{self.generated}{together}"
        return names

    @property
    def metrics(self) -> Sequence[str]:
        return list(self.phases.values())

    def __str__(self) -> str:
        parts = ["the prompt file" if self.is_upper_bound else f"{self.prompt} prompt tokens"]
        if not self.embeds:
            parts.append(f"{self.generated} generated")
        if self.concurrency > 1:
            parts.append(f"{self.concurrency} at once")
        return ", ".join(parts)

    def measure(self, api: ServerApi) -> dict[str, Value]:
        if self.text:
            api.keep_private(self.text)
        if self.concurrency > 1 or self.embeds:
            return self._measure_waves(api)
        return self._measure_one_by_one(api)

    def _measure_one_by_one(self, api: ServerApi) -> dict[str, Value]:
        send_in_order(api, warm_up_requests(api.count, self.warm_up))
        timings = {"pp": _Timings(), "tg": _Timings()}
        for serial in range(1, _MOST_REQUESTS + 1):
            wanted = [phase for phase in self.phases if not timings[phase].is_long_enough]
            if not wanted:
                break
            text, size = self._next_prompt(api.count, serial)
            [first] = api.send([plain_request(text, 1)])
            _check_counts(first, size, 1)
            # Some servers decode a few times even for one token, and that time is taken off the prompt's.
            needs_decode_time = first.generated > 1 and not timings["tg"].stretches
            if "tg" in wanted or needs_decode_time:
                stretch = _time_generation(api, text, first, self.generated or _FEW_TOKENS)
                timings["tg"].stretches.append(stretch)
            if "pp" in wanted:
                timings["pp"].stretches.append(_time_of_prompt(first, timings["tg"]))
        return {name: timings[phase].speed() for phase, name in self.phases.items()}

    def _measure_waves(self, api: ServerApi) -> dict[str, Value]:
        """Return the tokens of all requests over the time until the last answer, for each metric."""
        serials = itertools.count()
        warm_ups = [fitted_prompt(api.count, self.warm_up, next(serials)) for _ in range(self.concurrency)]
        api.send(self._wave(warm_ups, min(self.generated, 4)))
        speeds = {}
        for phase, name in self.phases.items():
            timings = _Timings()
            while not timings.is_long_enough and len(timings.stretches) < _MOST_REQUESTS:
                prompts = [self._next_prompt(api.count, next(serials)) for _ in range(self.concurrency)]
                timings.stretches.append(self._time_wave(api, prompts, phase))
            speeds[name] = timings.speed()
        return speeds

    def _wave(self, texts: Sequence[str], tokens: int) -> list[ServerRequest]:
        if self.embeds:
            return [ServerRequest(EMBEDDING, {"prompt": text}) for text in texts]
        tokens = max(tokens, 1)
        return [ServerRequest(PLAIN_TEXT, {"prompt": text}, tokens, may_reuse=False) for text in texts]

    def _time_wave(self, api: ServerApi, prompts: Sequence[tuple[str, int]], phase: str) -> Timed:
        requests = self._wave([text for text, _ in prompts], self.generated if phase == "tg" else 1)
        answers = api.send(requests)
        work = 0
        for answer, request, (_, size) in zip(answers, requests, prompts, strict=True):
            _check_counts(answer, size, request.tokens)
            work += answer.generated if phase == "tg" else answer.read
        last = max(answers, key=lambda answer: answer.received)
        return Timed(last.received - min(answer.sent for answer in answers), work, over_by=last.over_by)

    def _next_prompt(self, count: Count, serial: int) -> tuple[str, int]:
        """Return a prompt that the server has never seen, and its tokens, or 0 if those are not measured."""
        if not (self.text and self.prompt):
            return fitted_prompt(count, self.prompt or SHORT_PROMPT, serial), self.prompt
        text = self.text if self.is_upper_bound else repeated_to(count, self.text, self.prompt)
        text = cut_to(count, f"{first_word(serial)} {text}", self.prompt)
        return text, count(text)


def warm_up_requests(count: Count, tokens: int) -> list[ServerRequest]:
    """Return the requests that come before the measured ones. The longer has so many tokens."""
    return [
        plain_request(words_text(SHORT_PROMPT // 2, _MOST_REQUESTS + 1), 4),
        # This reuses the opening token, as measured prompts will, and so has a batch of their shape.
        plain_request(fitted_prompt(count, tokens, 0), 1),
    ]


@dataclass
class _Timings:
    """The timed stretches of one metric."""

    stretches: list[Timed] = field(default_factory=list)

    @property
    def is_long_enough(self) -> bool:
        return sum(each.seconds for each in self.stretches) >= _ENOUGH_SECONDS

    @property
    def seconds_a_token(self) -> float:
        seconds = statistics.median(each.seconds / each.work for each in self.stretches)
        if seconds <= 0:
            raise Broken("its generation is too short to time beside its prompt. Raise --gen-tokens")
        return seconds

    def speed(self) -> Value:
        tokens_a_second = 1 / self.seconds_a_token
        latest = next(each for each in reversed(self.stretches) if each.seconds > 0)
        return Value(tokens_a_second, "t/s", "higher", timed=latest)


def _time_of_prompt(first: Answer, generation: _Timings) -> Timed:
    """Return the time of a request for one token, without any decoding that the server did unasked."""
    decoding = 0.0
    # The prompt's last batch gives the first token.
    if first.generated > 1:
        decoding = (first.generated - 1) * generation.seconds_a_token
    seconds = first.seconds - decoding
    if seconds <= 0:
        raise Broken("its prompt is too short to time beside its generation. Raise --prompt-tokens")
    return Timed(seconds, first.read, over_by=first.over_by, followed_by=decoding)


def _time_generation(api: ServerApi, text: str, first: Answer, tokens: int) -> Timed:
    """Time what `tokens` add to a request for one token that read as much of the same prompt.

    Most servers read next to nothing of a prompt that they have just seen, so its noise stays out.
    """
    tokens = max(tokens, first.generated + 1)
    again, whole = send_in_order(api, [plain_request(text, 1), plain_request(text, tokens)])
    _check_counts(whole, 0, tokens)
    baselines: Sequence[Answer] = [again, first]
    for _ in range(_MOST_BASELINES):
        for baseline in baselines:
            added = whole.generated - baseline.generated
            if baseline.read == whole.read and added > 0:
                return Timed(whole.seconds - baseline.seconds, added, over_by=whole.over_by)
        # Slots may take turns, each with a cache of its own.
        baselines = api.send([plain_request(text, 1)])
    raise Broken("the server read another part of the same prompt each time, so generation cannot be timed")


def _check_counts(answer: Answer, prompt: int, generated: int) -> None:
    """Raise `Broken` unless the server did the work that it was asked for. A `prompt` of 0 is not checked."""
    # Servers differ in whether they add, count and reuse the tokens that open a text.
    if prompt and (abs(answer.read - prompt) > 3 or not answer.read):
        raise Broken(f"the server processed {answer.read} prompt tokens instead of {prompt}")
    check_generated(answer, generated)


def check_generated(answer: Answer, tokens: int) -> None:
    """Raise `Broken` unless the server generated so many tokens."""
    # Some servers leave a token uncounted, give at least four, or go on to the end of a character.
    if not -1 <= answer.generated - tokens <= 6:
        raise Broken(f"the server generated {answer.generated} tokens instead of {tokens}")
