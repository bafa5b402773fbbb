"""Measure the prompt and generation speed of a running server, by perfbisect's own clock.

A server's timers may stop before its GPU has finished, and they move between versions. A stream is no
better, since a server may hold it back for a third of a second. So only whole requests are timed, and a
server is asked only how many tokens it handled.
"""

import bisect
import itertools
import math
import random
import re
import statistics
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from perfbisect.errors import BadInput, Broken
from perfbisect.models.generated import WORDS
from perfbisect.workloads.server import Elapsed
from perfbisect.workloads.timing import Clock, Timing
from perfbisect.workloads.workload import RESOURCE_METRICS, Smaller, Timed, Value, Workload

SHORT_PROMPT = 16  # A prompt has this many tokens when only generation is measured.
SPARE_TOKENS = 8
_EMBEDDED_ON_GPU = 256  # Small encoders stop at 512 tokens, their opening and closing ones included.
_BYTES_A_TOKEN = 2  # A trained tokenizer makes tokens of at least this size from ordinary text.
_MOST_FILLERS = 16

# A GPU reads a prompt in a few milliseconds, which one late wake-up would spoil.
_ENOUGH_SECONDS = 0.1
_MOST_REQUESTS = 8
_MOST_BASELINES = 4
_FEW_TOKENS = 8
# These arguments are for the requests, and never reach the server. Generation cannot do without its prompt.
_ONLY_THE_PROMPT = ("--gen-tokens", "0")
_WORTH_SAVING = 0.25  # This is a share of a launch.


@dataclass(frozen=True)
class Sizes:
    """How many tokens each request asks for. A size of 0 leaves its test out."""

    prompt: int
    generated: int
    warm_up: int
    concurrency: int = 1
    embeds: bool = False
    text: str = ""  # This is the user's own prompt.
    takes_whole_text: bool = False  # If so, `prompt` is only an upper bound.

    @classmethod
    def asked_of(cls, workload: Workload) -> Self:
        """Return the sizes that the options ask for, with the usual ones where they say nothing."""
        options = workload.options
        text = workload.prompt_text
        embeds = options.workload == "embeddings"
        if workload.target.backend == "cpu":
            usual = cls(prompt=128, generated=32, warm_up=16)
        else:
            # A GPU is slow on the first batch of each size, so it warms up on a whole one.
            usual = cls(prompt=_EMBEDDED_ON_GPU if embeds else 512, generated=128, warm_up=512)

        prompt = _asked_size(options.prompt_tokens, options.metric, "pp|embd")
        takes_whole_text = bool(text) and prompt is None
        if prompt is None:
            prompt = _most_tokens_in(text, workload) if text else usual.prompt
        generated = _asked_size(options.gen_tokens, options.metric, "tg")
        if embeds:
            generated = 0
        elif generated is None:
            generated = usual.generated
        warm_up = min(usual.warm_up, prompt or SHORT_PROMPT)
        return cls(prompt, generated, warm_up, options.concurrency or 1, embeds, text, takes_whole_text)

    def within(self, room: int) -> Self:
        """Return the sizes with the prompt cut to fit a context, though never to nothing."""
        prompt = min(self.prompt, max(room - self.generated - SPARE_TOKENS, 1))
        return replace(self, prompt=prompt, warm_up=min(self.warm_up, prompt or SHORT_PROMPT))

    @property
    def context(self) -> int:
        """Return the smallest context that holds a request."""
        return (self.prompt or SHORT_PROMPT) + self.generated + SPARE_TOKENS

    @property
    def roomy_context(self) -> int:
        """Return a usual size of context, which is a power of two, that holds a request."""
        return max(2048, 1 << (self.context - 1).bit_length())

    @property
    def tokens(self) -> dict[str, int]:
        """Return about how many tokens a launch reads ("pp") and generates ("tg")."""
        prompts = self.warm_up + (self.prompt or SHORT_PROMPT)
        return {"pp": prompts * self.concurrency, "tg": self.generated * self.concurrency}

    @property
    def metrics(self) -> dict[str, str]:
        """Return the metric's name for each phase that is measured."""
        together = f" x{self.concurrency}" if self.concurrency > 1 else ""
        names = {}
        if self.prompt:
            kind = "embd" if self.embeds else "pp"
            size = "_file" if self.takes_whole_text else self.prompt
            names["pp"] = f"{kind}{size}{together}"
        if self.generated:
            names["tg"] = f"tg{self.generated}{together}"
        return names

    def __str__(self) -> str:
        parts = ["the prompt file" if self.takes_whole_text else f"{self.prompt} prompt tokens"]
        if not self.embeds:
            parts.append(f"{self.generated} generated")
        if self.concurrency > 1:
            parts.append(f"{self.concurrency} at once")
        return ", ".join(parts)

    def describe(self, fields: Collection[str]) -> str:
        """Return the sizes for people, with the names of any other fields that a request has."""
        return f"{self}, with {', '.join(fields)}" if fields else str(self)


class ServerWorkload(Workload):
    """A benchmark that sends requests to a server."""

    @property
    @abstractmethod
    def room(self) -> int:
        """Return the most tokens that the user's flags leave to one request, or 0 if they set no limit."""

    @property
    def sizes(self) -> Sizes:
        """Return the sizes that are used: the prompt is cut to the room that the user's flags leave."""
        asked = Sizes.asked_of(self)
        return asked.within(self.room) if self.room else asked

    @property
    def timing(self) -> Timing:
        return Timing(Clock.OURS)

    def tokens(self, commit: str) -> dict[str, int]:
        return self.sizes.tokens

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        sizes = self.sizes
        speed = usual.get(sizes.metrics.get("tg", ""))
        if not speed or set(needed) != {sizes.metrics.get("pp")}:
            return ()
        saved = sizes.generated * sizes.concurrency / speed
        return _ONLY_THE_PROMPT if saved >= _WORTH_SAVING * seconds else ()

    def sizes_and_flags(self, args: Sequence[str]) -> tuple[Sizes, Sequence[str]]:
        """Return the sizes of a launch with these arguments, and those of them that are the server's."""
        count = len(_ONLY_THE_PROMPT)
        if tuple(args[-count:]) == _ONLY_THE_PROMPT:
            return replace(self.sizes, generated=0), args[:-count]
        return self.sizes, args

    def smaller(self, commit: str, divisor: int) -> Smaller:
        sizes = self.sizes
        prompt = self.fewer_tokens("pp", sizes.prompt, divisor)
        generated = self.fewer_tokens("tg", sizes.generated, divisor)
        options = replace(self.options, prompt_tokens=prompt, gen_tokens=generated)
        fewer = replace(sizes, prompt=prompt, generated=generated, takes_whole_text=False)
        words = {name.split()[0]: fewer.metrics[phase].split()[0] for phase, name in sizes.metrics.items()}
        return self.made_smaller(options, words)


def _asked_size(option: int | None, metric: str | None, phases: str) -> int | None:
    """Return the size that its option gives, or else the one in a --metric such as "pp256"."""
    if option is not None:
        return option
    named = re.match(rf"(?:{phases})(\d{{1,7}})", metric or "")
    return int(named[1]) if named else None


def _most_tokens_in(text: str, workload: Workload) -> int:
    size = len(text.encode())
    # A generated vocabulary spells most words out, byte by byte.
    if workload.model and workload.model.weights not in ("generated", "default"):
        size //= _BYTES_A_TOKEN
    return size + SHORT_PROMPT


def check_sizes(workload: ServerWorkload) -> list[str]:
    """Return a notice if the prompt is cut. Raise `BadInput` if what was asked for cannot be measured."""
    asked = Sizes.asked_of(workload)
    sizes = workload.sizes
    room = workload.room
    is_cut_too_far = sizes.prompt < asked.prompt / 2 and not asked.takes_whole_text
    if room and (room < sizes.context or is_cut_too_far):
        raise BadInput(
            f"A context of {room} tokens is too small for {asked}. Raise it to {asked.context} for each "
            "request, or lower --prompt-tokens and --gen-tokens."
        )
    if not sizes.metrics:
        raise BadInput("With --prompt-tokens 0 there is nothing to embed.")
    metric = workload.options.metric
    names = (*sizes.metrics.values(), *RESOURCE_METRICS)
    if metric and metric not in names:
        raise BadInput(f"This workload cannot show the metric {metric!r}. It has: {', '.join(names)}.")

    if sizes.prompt == asked.prompt:
        return []
    if sizes.takes_whole_text:
        return [f"At most {sizes.prompt} tokens of the prompt file fit a context of {room}."]
    return [f"The prompt is cut from {asked.prompt} to {sizes.prompt} tokens, to fit in {room}."]


def check_request(fields: Mapping[str, object], reserved: Collection[str]) -> None:
    """Raise `BadInput` if the user's request sets a field that the measurement must set itself."""
    taken = sorted(set(fields) & set(reserved))
    if taken:
        raise BadInput(
            f"The request sets {' and '.join(taken)}, which the measurement depends on. Remove that from "
            "its [requests] table; --prompt-tokens and --gen-tokens set the sizes."
        )


@dataclass(frozen=True)
class Counts:
    """The work of one request, as the server counted it."""

    prompt_tokens: int  # Tokens that it reused are not among these.
    generated_tokens: int

    @property
    def decodes(self) -> int:
        """Return how often it decoded after the prompt, whose last batch gives the first token."""
        return max(self.generated_tokens - 1, 0)


@dataclass(frozen=True)
class Completion:
    counts: Counts
    elapsed: Elapsed


# This counts the tokens of a text with the server's own tokenizer.
Count = Callable[[str], int]
# This sends prompts at once, each for so many tokens. It returns their counts, and their time together.
Wave = Callable[[Sequence[str], int], tuple[Sequence[Counts], Elapsed]]


class CompletionApi(Protocol):
    """What measuring needs of a server, whatever its routes and fields are called."""

    def count(self, text: str) -> int:
        """Return how many tokens the server makes of a prompt."""

    def generate(self, prompt: str, tokens: int) -> Completion:
        """Send one request, which may reuse the prompt of the one before."""

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Counts], Elapsed]:
        """Send several requests at once."""


def integer_in(answer: Mapping[str, Any], name: str) -> int:
    """Return a field of a server's answer. Raise `Broken` if it is no number."""
    value = answer.get(name)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise Broken(f"the server's answer has no number for {name}")
    return int(value)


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


def measure_speed(api: CompletionApi, sizes: Sizes) -> dict[str, Value]:
    """Warm the server up, and return the speed of each phase that `sizes` asks for."""
    if sizes.concurrency > 1:
        return measure_throughput(api.count, api.wave, sizes)
    # The second reuses the opening token, as measured prompts will, and so has a batch of their shape.
    api.generate(words_text(SHORT_PROMPT // 2, _MOST_REQUESTS + 1), 4)
    api.generate(fitted_prompt(api.count, sizes.warm_up, 0), 1)

    timings = {"pp": _Timings(), "tg": _Timings()}
    for serial in range(1, _MOST_REQUESTS + 1):
        wanted = [phase for phase in sizes.metrics if not timings[phase].is_long_enough]
        if not wanted:
            break
        text, size = _next_prompt(api.count, sizes, serial)
        first = api.generate(text, 1)
        _check_counts(first.counts, size, 1)
        # Some servers decode a few times even for one token, and that time has to be taken off the prompt's.
        needs_decode_time = first.counts.decodes > 0 and not timings["tg"].stretches
        if "tg" in wanted or needs_decode_time:
            timings["tg"].stretches.append(_time_generation(api, text, first, sizes.generated or _FEW_TOKENS))
        if "pp" in wanted:
            timings["pp"].stretches.append(_time_of_prompt(first, timings["tg"]))
    return {name: timings[phase].speed() for phase, name in sizes.metrics.items()}


def _time_of_prompt(first: Completion, generation: _Timings) -> Timed:
    """Return the time of a request for one token, without any decoding that the server did unasked."""
    decoding = 0.0
    if first.counts.decodes:
        decoding = first.counts.decodes * generation.seconds_a_token
    seconds = first.elapsed.seconds - decoding
    if seconds <= 0:
        raise Broken("its prompt is too short to time beside its generation. Raise --prompt-tokens")
    return Timed(seconds, first.counts.prompt_tokens, over_by=first.elapsed.over_by, followed_by=decoding)


def _time_generation(api: CompletionApi, text: str, first: Completion, tokens: int) -> Timed:
    """Time what `tokens` add to a request for one token that read as much of the same prompt.

    Most servers read next to nothing of a prompt that they have just seen, so its noise stays out.
    """
    baselines = [first, api.generate(text, 1)]
    tokens = max(tokens, first.counts.generated_tokens + 1)
    whole = api.generate(text, tokens)
    _check_counts(whole.counts, 0, tokens)
    for _ in range(_MOST_BASELINES):
        for baseline in reversed(baselines):
            added = whole.counts.generated_tokens - baseline.counts.generated_tokens
            if baseline.counts.prompt_tokens == whole.counts.prompt_tokens and added > 0:
                seconds = whole.elapsed.seconds - baseline.elapsed.seconds
                return Timed(seconds, added, over_by=whole.elapsed.over_by)
        # Slots may take turns, each with a cache of its own.
        baselines = [api.generate(text, 1)]
    raise Broken("the server read another part of the same prompt each time, so generation cannot be timed")


def measure_throughput(count: Count, wave: Wave, sizes: Sizes) -> dict[str, Value]:
    """Return the tokens of all requests over the time until the last answer, for each metric."""
    serials = itertools.count()
    warm_ups = [fitted_prompt(count, sizes.warm_up, next(serials)) for _ in range(sizes.concurrency)]
    wave(warm_ups, min(sizes.generated, 4))
    speeds = {}
    for phase, name in sizes.metrics.items():
        timings = _Timings()
        while not timings.is_long_enough and len(timings.stretches) < _MOST_REQUESTS:
            prompts = [_next_prompt(count, sizes, next(serials)) for _ in range(sizes.concurrency)]
            timings.stretches.append(_time_wave(wave, prompts, phase, sizes))
        speeds[name] = timings.speed()
    return speeds


def _time_wave(wave: Wave, prompts: Sequence[tuple[str, int]], phase: str, sizes: Sizes) -> Timed:
    if phase == "tg":
        tokens = sizes.generated
    elif sizes.embeds:
        tokens = 0
    else:
        tokens = 1
    all_counts, elapsed = wave([text for text, _ in prompts], tokens)
    work = 0
    for counts, (_, size) in zip(all_counts, prompts, strict=True):
        _check_counts(counts, size, tokens)
        work += counts.generated_tokens if phase == "tg" else counts.prompt_tokens
    return Timed(elapsed.seconds, work, over_by=elapsed.over_by)


def _check_counts(counts: Counts, prompt: int, generated: int) -> None:
    """Raise `Broken` unless the server did the work that it was asked for. A `prompt` of 0 is not checked."""
    # Servers differ in whether they add, count and reuse the tokens that open a text.
    if prompt and (abs(counts.prompt_tokens - prompt) > 3 or not counts.prompt_tokens):
        raise Broken(f"the server processed {counts.prompt_tokens} prompt tokens instead of {prompt}")
    # Some servers leave a token uncounted, give at least four, or go on to the end of a character.
    if not -1 <= counts.generated_tokens - generated <= 6:
        raise Broken(f"the server generated {counts.generated_tokens} tokens instead of {generated}")


def _next_prompt(count: Count, sizes: Sizes, serial: int) -> tuple[str, int]:
    """Return a prompt that the server has never seen, and its tokens, or 0 if those are not measured."""
    if sizes.text and sizes.prompt:
        text = _users_prompt(count, sizes, serial)
        return text, count(text)
    return fitted_prompt(count, sizes.prompt or SHORT_PROMPT, serial), sizes.prompt


def words_text(words: int, serial: int) -> str:
    """Return random words. Each serial starts with another word, so that a server can reuse nothing."""
    return " ".join([_first_word(serial), *random.Random(serial).choices(WORDS, k=words - 1)])


def fitted_prompt(count: Count, tokens: int, serial: int) -> str:
    """Return random words that the server's tokenizer makes `tokens` tokens of."""
    # Every word is a token in the generated model, and nearly so in a real one.
    text = words_text(tokens - 1, serial)
    if count(text) == tokens:
        return text
    words = bisect.bisect_right(range(1, tokens + 1), tokens, key=lambda n: count(words_text(n, serial)))
    text = words_text(words, serial)
    # Tokenizers seldom join a full stop and a digit, so each of these adds one token.
    for filler in itertools.islice(itertools.cycle(".7"), _MOST_FILLERS):
        if count(text) >= tokens:
            break
        text += filler
    return text


def _users_prompt(count: Count, sizes: Sizes, serial: int) -> str:
    """Return the user's text, cut to the prompt's size. It is repeated to fill a size that was set."""
    copies = 1
    if not sizes.takes_whole_text:
        copies = sizes.prompt // max(1, count(sizes.text) - 1) + 2
    whole = f"{_first_word(serial)} " + "\n".join(itertools.repeat(sizes.text, copies))
    if count(whole) <= sizes.prompt:
        return whole
    length = bisect.bisect_right(range(1, len(whole)), sizes.prompt, key=lambda n: count(whole[:n]))
    return whole[:length]


def _first_word(serial: int) -> str:
    return WORDS[serial % len(WORDS)]
