"""Prompt and generation speed of a running server, by perfbisect's own clock.

A server's timers may stop before its GPU has finished, and they move between versions. A stream is no
better: KoboldCpp holds its own back for up to 0.35 s. So only whole requests are timed, and a server is
asked only how many tokens it handled.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

from perfbisect.errors import BadInput, Broken
from perfbisect.workloads.prompts import Count, fitted_prompt, own_prompt, words_text
from perfbisect.workloads.server import Elapsed
from perfbisect.workloads.sizes import SHORT_PROMPT, Sizes
from perfbisect.workloads.workload import Timed, Value

# A GPU reads a prompt in a few milliseconds, which one late wake-up would spoil.
_ENOUGH_SECONDS = 0.1
_MOST_REQUESTS = 8
_MOST_BASELINES = 4
_FEW_TOKENS = 8


@dataclass(frozen=True)
class Counts:
    """The work of one request, as the server counted it."""

    prompt_tokens: int  # without any that it reused
    generated_tokens: int

    @property
    def steps(self) -> int:
        """The decode steps after the prompt, whose last batch gives the first token."""
        return max(self.generated_tokens - 1, 0)


@dataclass(frozen=True)
class Completion:
    counts: Counts
    elapsed: Elapsed


# Sends prompts at once, each for so many tokens. Gives their counts, and the time until the last answer.
Wave = Callable[[Sequence[str], int], tuple[Sequence[Counts], Elapsed]]


class CompletionApi(Protocol):
    def count(self, text: str) -> int:
        """Return how many tokens the server makes of a prompt."""

    def generate(self, prompt: str, tokens: int) -> Completion:
        """Send one request, which may reuse the prompt of the one before."""

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Counts], Elapsed]:
        """Send several requests at once."""


@dataclass
class _Phase:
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


def measure_speed(api: CompletionApi, sizes: Sizes) -> dict[str, Value]:
    if sizes.concurrency > 1:
        return measure_throughput(api.count, api.wave, sizes)
    # The second reuses the opening token, as measured prompts will, and so has a batch of their shape.
    api.generate(words_text(SHORT_PROMPT // 2, _MOST_REQUESTS + 1), 4)
    api.generate(fitted_prompt(api.count, sizes.warm_up, 0), 1)
    phases = {"pp": _Phase(), "tg": _Phase()}
    for serial in range(1, _MOST_REQUESTS + 1):
        wanted = [phase for phase in sizes.metrics if not phases[phase].is_long_enough]
        if not wanted:
            break
        text, size = _prompt(api.count, sizes, serial)
        first = api.generate(text, 1)
        _check_counts(first.counts, size, 1)
        # Some servers take a few steps even for one token, so a step's time is needed to take them off.
        if "tg" in wanted or (first.counts.steps and not phases["tg"].stretches):
            phases["tg"].stretches.append(_generation(api, text, first, sizes.generated or _FEW_TOKENS))
        if "pp" in wanted:
            phases["pp"].stretches.append(_prompt_alone(first, phases["tg"]))
    return {name: phases[phase].speed() for phase, name in sizes.metrics.items()}


def _prompt_alone(first: Completion, generation: _Phase) -> Timed:
    stepping = 0.0
    if first.counts.steps:
        stepping = first.counts.steps * generation.seconds_a_token
    seconds = first.elapsed.seconds - stepping
    if seconds <= 0:
        raise Broken("its prompt is too short to time beside its generation. Raise --prompt-tokens")
    return Timed(seconds, first.counts.prompt_tokens, over_by=first.elapsed.over_by, followed_by=stepping)


def _generation(api: CompletionApi, text: str, first: Completion, tokens: int) -> Timed:
    """Time what `tokens` add to a request for one token that read as much of the same prompt.

    Most servers read next to nothing of a prompt that they have just seen, so its noise stays out.
    """
    baselines = [first, api.generate(text, 1)]
    tokens = max(tokens, first.counts.generated_tokens + 1)
    whole = api.generate(text, tokens)
    _check_counts(whole.counts, 0, tokens)
    for _ in range(_MOST_BASELINES):
        for baseline in reversed(baselines):
            steps = whole.counts.generated_tokens - baseline.counts.generated_tokens
            if baseline.counts.prompt_tokens == whole.counts.prompt_tokens and steps > 0:
                seconds = whole.elapsed.seconds - baseline.elapsed.seconds
                return Timed(seconds, steps, over_by=whole.elapsed.over_by)
        # Slots may take turns, each with a cache of its own.
        baselines = [api.generate(text, 1)]
    raise Broken("the server read another part of the same prompt each time, so generation cannot be timed")


def measure_throughput(count_tokens: Count, wave: Wave, sizes: Sizes) -> dict[str, Value]:
    """Return the tokens of all requests over the time until the last answer, for each metric."""
    serials = count()
    requests = range(sizes.concurrency)
    warm_ups = [fitted_prompt(count_tokens, sizes.warm_up, next(serials)) for _ in requests]
    wave(warm_ups, min(sizes.generated, 4))
    speeds = {}
    for phase, name in sizes.metrics.items():
        waves = _Phase()
        tokens = sizes.generated if phase == "tg" else int(not sizes.embeds)
        while not waves.is_long_enough and len(waves.stretches) < _MOST_REQUESTS:
            prompts = [_prompt(count_tokens, sizes, next(serials)) for _ in requests]
            counts, elapsed = wave([text for text, _ in prompts], tokens)
            for each, (_, size) in zip(counts, prompts, strict=True):
                _check_counts(each, size, tokens)
            work = sum(each.generated_tokens if phase == "tg" else each.prompt_tokens for each in counts)
            waves.stretches.append(Timed(elapsed.seconds, work, over_by=elapsed.over_by))
        speeds[name] = waves.speed()
    return speeds


def number(answer: Mapping[str, Any], field: str) -> int:
    value = answer.get(field)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise Broken(f"the server's answer has no number for {field}")
    return int(value)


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


def _check_counts(counts: Counts, prompt: int, generated: int) -> None:
    # Servers differ in whether they add, count and reuse the tokens that open a text.
    if prompt and (abs(counts.prompt_tokens - prompt) > 3 or not counts.prompt_tokens):
        raise Broken(f"the server processed {counts.prompt_tokens} prompt tokens instead of {prompt}")
    # Some servers leave a token uncounted, give at least four, or go on to the end of a character.
    if not -1 <= counts.generated_tokens - generated <= 6:
        raise Broken(f"the server generated {counts.generated_tokens} tokens instead of {generated}")
