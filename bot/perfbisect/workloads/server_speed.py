"""Prompt and generation speed of a running server, from prompts that it has never seen."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

from perfbisect.errors import BadInput, Broken
from perfbisect.workloads.prompts import Count, fitted_prompt, own_prompt, words_text
from perfbisect.workloads.sizes import SHORT_PROMPT, Sizes
from perfbisect.workloads.workload import Timed, Value

# KoboldCpp's timers count whole milliseconds, and a GPU reads a prompt in a few dozen.
_ENOUGH_SECONDS = 0.1
_MOST_REQUESTS = 8


@dataclass(frozen=True)
class Timing:
    """One request, as the server counted it."""

    prompt_tokens: int  # processed, so without any that it reused
    prompt_seconds: float
    generated_tokens: int
    generated_seconds: float
    untimed_tokens: int = 0  # generated before the clock started


# Sends prompts at once, each for so many tokens. Gives their counts, and the seconds until the last answer.
Wave = Callable[[Sequence[str], int], tuple[Sequence[Timing], float]]


@dataclass
class _Tally:
    tokens: int = 0
    seconds: float = 0
    latest: Timed | None = None

    def add(self, tokens: int, seconds: float, followed_by: float = 0) -> None:
        """Call it as soon as the answer is in."""
        self.latest = Timed(seconds, tokens, over_by=time.monotonic(), followed_by=followed_by)
        self.tokens += tokens
        self.seconds += seconds

    def speed(self) -> Value:
        if self.seconds <= 0 or not self.tokens:
            raise Broken("the server reports that the work took no time")
        return Value(self.tokens / self.seconds, "t/s", "higher", timed=self.latest)


class CompletionApi(Protocol):
    def count(self, text: str) -> int: ...

    def generate(self, prompt: str, tokens: int) -> Timing: ...

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Timing], float]: ...


def measure_speed(api: CompletionApi, sizes: Sizes) -> dict[str, Value]:
    if sizes.concurrency > 1:
        return measure_throughput(api.count, api.wave, sizes)
    # The second reuses the opening token, as measured prompts will, and so has a batch of their shape.
    api.generate(words_text(SHORT_PROMPT // 2, _MOST_REQUESTS + 1), 4)
    api.generate(fitted_prompt(api.count, sizes.warm_up, 0), 1)
    prompt, generation = _Tally(), _Tally()
    for serial in range(1, _MOST_REQUESTS + 1):
        generating = sizes.generated and generation.seconds < _ENOUGH_SECONDS
        if not generating and not (sizes.prompt and prompt.seconds < _ENOUGH_SECONDS):
            break
        tokens = sizes.generated if generating else 1
        text, size = _prompt(api.count, sizes, serial)
        timing = api.generate(text, tokens)
        _check_counts(timing, size, tokens)
        prompt.add(timing.prompt_tokens, timing.prompt_seconds, timing.generated_seconds)
        if generating:
            generation.add(timing.generated_tokens - timing.untimed_tokens, timing.generated_seconds)
    return {name: (prompt if phase == "pp" else generation).speed() for phase, name in sizes.metrics.items()}


def measure_throughput(count_tokens: Count, wave: Wave, sizes: Sizes) -> dict[str, Value]:
    """By our own clock: the server's timers leave out the time that a request waits for its turn."""
    serials, requests, speeds = count(), range(sizes.concurrency), {}
    wave(
        [fitted_prompt(count_tokens, sizes.warm_up, next(serials)) for _ in requests], min(sizes.generated, 4)
    )
    for phase, name in sizes.metrics.items():
        tally, tokens = _Tally(), sizes.generated if phase == "tg" else int(not sizes.embeds)
        for _ in range(_MOST_REQUESTS):
            prompts = [_prompt(count_tokens, sizes, next(serials)) for _ in requests]
            timings, seconds = wave([text for text, _ in prompts], tokens)
            for timing, (_, size) in zip(timings, prompts, strict=True):
                _check_counts(timing, size, tokens)
            tally.add(sum(t.generated_tokens if phase == "tg" else t.prompt_tokens for t in timings), seconds)
            if tally.seconds >= _ENOUGH_SECONDS:
                break
        speeds[name] = tally.speed()
    return speeds


def number(answer: Mapping[str, Any], field: str) -> float:
    value = answer.get(field)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise Broken(f"the server's answer has no number for {field}")
    return value


def check_request(fields: Mapping[str, object], reserved: Collection[str]) -> None:
    if taken := sorted(set(fields) & set(reserved)):
        raise BadInput(
            f"The request sets {' and '.join(taken)}, which the measurement depends on. Remove that from "
            "its [requests] table; --prompt-tokens and --gen-tokens set the sizes."
        )


def _prompt(count_tokens: Count, sizes: Sizes, serial: int) -> tuple[str, int]:
    """With its tokens, or 0 if they are not measured."""
    if not (sizes.text and sizes.prompt):
        return fitted_prompt(count_tokens, sizes.prompt or SHORT_PROMPT, serial), sizes.prompt
    text = own_prompt(count_tokens, sizes.text, sizes.prompt, serial, repeated=not sizes.takes_whole_text)
    return text, count_tokens(text)


def _check_counts(timing: Timing, prompt: int, generated: int) -> None:
    # Servers differ in whether they add, count and reuse the tokens that open a text.
    if prompt and abs(timing.prompt_tokens - prompt) > 3:
        raise Broken(f"the server processed {timing.prompt_tokens} prompt tokens instead of {prompt}")
    # Some llama.cpp servers leave out the last token, and some go on to the end of a character.
    if not -1 <= timing.generated_tokens - generated <= 4:
        raise Broken(f"the server generated {timing.generated_tokens} tokens instead of {generated}")
