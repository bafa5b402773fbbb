"""How much each request to a server asks for, and what its speeds are then called."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from perfbisect.errors import BadInput
from perfbisect.workloads.resources import RESOURCE_METRICS
from perfbisect.workloads.workload import Workload

SHORT_PROMPT = 16  # when only generation is measured
SPARE_TOKENS = 8
_EMBEDDED_ON_GPU = 256  # small encoders stop at 512, their opening and closing tokens included
_BYTES_A_TOKEN = 2  # the fewest that a trained tokenizer makes of ordinary text


@dataclass(frozen=True)
class Sizes:
    prompt: int  # 0 leaves a test out
    generated: int
    warm_up: int
    concurrency: int = 1
    embeds: bool = False
    text: str = ""  # the user's own prompt
    takes_whole_text: bool = False  # so `prompt` is only a bound

    @classmethod
    def asked_of(cls, workload: Workload) -> Self:
        asked, on_cpu, text = workload.options, workload.target.backend == "cpu", workload.prompt_text
        embeds = asked.workload == "embeddings"
        # A GPU is slow on the first batch of each size, so it warms up on a whole one.
        usual = cls(128, 32, 16) if on_cpu else cls(_EMBEDDED_ON_GPU if embeds else 512, 128, 512)
        prompt = _size(asked.prompt_tokens, "pp|embd", asked.metric)
        if whole := bool(text) and prompt is None:
            spells_out = not workload.model or workload.model.weights in ("generated", "default")
            prompt = len(text.encode()) // (1 if spells_out else _BYTES_A_TOKEN) + SHORT_PROMPT
        prompt = usual.prompt if prompt is None else prompt
        generated = 0 if embeds else _size(asked.gen_tokens, "tg", asked.metric)
        generated = usual.generated if generated is None else generated
        warm_up = min(usual.warm_up, prompt or SHORT_PROMPT)
        return cls(prompt, generated, warm_up, asked.concurrency or 1, embeds, text, whole)

    @classmethod
    def of(cls, workload: Workload) -> Self:
        """With the prompt cut to the room that the user's own flags leave."""
        sizes = cls.asked_of(workload)
        return sizes.within(workload.room) if workload.room else sizes

    def within(self, room: int) -> Self:
        prompt = max(min(self.prompt, room - self.generated - SPARE_TOKENS), bool(self.prompt))
        return replace(self, prompt=prompt, warm_up=min(self.warm_up, prompt or SHORT_PROMPT))

    @property
    def context(self) -> int:
        """The least that holds a request."""
        return (self.prompt or SHORT_PROMPT) + self.generated + SPARE_TOKENS

    @property
    def roomy_context(self) -> int:
        return max(2048, 1 << (self.context - 1).bit_length())

    @property
    def tokens(self) -> dict[str, int]:
        prompts = self.warm_up + (self.prompt or SHORT_PROMPT)
        return {"pp": prompts * self.concurrency, "tg": self.generated * self.concurrency}

    @property
    def metrics(self) -> dict[str, str]:
        """The name of each phase that is measured."""
        prompt = ("embd" if self.embeds else "pp") + ("_file" if self.takes_whole_text else str(self.prompt))
        names = {"pp": prompt * bool(self.prompt), "tg": f"tg{self.generated}" * bool(self.generated)}
        together = f" x{self.concurrency}" * (self.concurrency > 1)
        return {phase: name + together for phase, name in names.items() if name}

    def __str__(self) -> str:
        prompt = "the prompt file" if self.takes_whole_text else f"{self.prompt} prompt tokens"
        generated = f", {self.generated} generated" * (not self.embeds)
        return prompt + generated + f", {self.concurrency} at once" * (self.concurrency > 1)

    def describe(self, fields: Collection[str]) -> str:
        return f"{self}, with {', '.join(fields)}" if fields else str(self)


def check_sizes(workload: Workload) -> list[str]:
    """Notices, or `BadInput`."""
    asked, sizes, metric = Sizes.asked_of(workload), Sizes.of(workload), workload.options.metric
    room, is_cut = workload.room, sizes.prompt < asked.prompt
    if room and (room < sizes.context or (sizes.prompt < asked.prompt / 2 and not asked.takes_whole_text)):
        raise BadInput(
            f"A context of {room} tokens is too small for {asked}. Raise it to {asked.context} for each "
            "request, or lower --prompt-tokens and --gen-tokens."
        )
    if not sizes.metrics:
        raise BadInput("With --prompt-tokens 0 there is nothing to embed.")
    if metric and metric not in (names := (*sizes.metrics.values(), *RESOURCE_METRICS)):
        raise BadInput(f"This workload cannot show the metric {metric!r}. It has: {', '.join(names)}.")
    if sizes.takes_whole_text:
        return [f"At most {sizes.prompt} tokens of the prompt file fit a context of {room}."] * is_cut
    return [f"The prompt is cut from {asked.prompt} to {sizes.prompt} tokens, to fit in {room}."] * is_cut


def _size(asked: int | None, phase: str, metric: str | None) -> int | None:
    named = re.match(rf"(?:{phase})(\d{{1,7}})", metric or "")
    return asked if asked is not None or not named else int(named[1])
