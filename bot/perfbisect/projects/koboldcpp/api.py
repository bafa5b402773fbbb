"""KoboldCpp's HTTP API, as far as every version since v1.41 shares it."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfbisect.errors import Broken
from perfbisect.workloads.prompts import words_text
from perfbisect.workloads.server import Elapsed, Server
from perfbisect.workloads.server_speed import Completion, Counts, number

READY_PATH = "/api/extra/version"
_GENERATE_PATH = "/api/v1/generate"
# Two names for "never stop at end-of-text".
_FIXED_FIELDS = {"use_default_badwordsids": True, "ban_eos_token": True}
RESERVED_FIELDS = ("prompt", "memory", "quiet", "max_length", "max_context_length", *_FIXED_FIELDS)
_PROGRESS = re.compile(r"^Processing Prompt.*\(\d+ / (\d+) tokens\)", re.MULTILINE)
_BATCHED = re.compile(r"BatchRequest:\d+, Prompt:(\d+), Generated:(\d+)/.*Stop:(-?\d+)")
_TOP_PICKS = re.compile(r"^Generating \(1 / 1 tokens\) \[(.*)", re.MULTILINE)
_PERCENT = re.compile(r" (\d+\.\d+)%\)")
_FAILED = "KoboldCpp failed to process the prompt"
_OUTPUT_PROMPTS = 8
_OUTPUT_WORDS = 64  # enough for the batched kernels
_PLAIN_SAMPLING = {"max_length": 1, "temperature": 1, "top_k": 40, "top_p": 1, "rep_pen": 1}


@dataclass(frozen=True)
class KoboldApi:
    server: Server
    context: int
    request: Mapping[str, object]

    def count(self, text: str) -> int:
        # Some versions answer 0 when the count passes their limit.
        return number(self.server.ask("/api/extra/tokencount", {"prompt": text}), "value") or sys.maxsize

    def generate(self, prompt: str, tokens: int) -> Completion:
        printed, elapsed = self._send([prompt], tokens)
        if batched := _batched_counts(printed):
            return Completion(batched[-1], elapsed)
        # How much of the prompt it reused shows only in its output.
        processed = _PROGRESS.findall(printed)
        # A failed generation still answers 200, and leaves the figures of the one before.
        if not processed or "Failed to predict" in printed:
            raise Broken(_FAILED)
        generated = number(self.server.ask("/api/extra/perf"), "last_token_count")
        return Completion(Counts(int(processed[-1]), generated), elapsed)

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Counts], Elapsed]:
        """Only continuous batching logs the counts of requests that overlap."""
        printed, elapsed = self._send(prompts, max(tokens, 1))
        batched = _batched_counts(printed)
        if len(batched) != len(prompts):
            raise Broken(f"KoboldCpp batched {len(batched)} of {len(prompts)} requests")
        return batched, elapsed

    def confidence(self) -> str:
        """How likely the likeliest next token is, after some fixed prompts. Needs --debugmode.

        Generated text would not do: harmless rounding changes it, while these only shift a little.
        """
        for serial in range(_OUTPUT_PROMPTS):
            prompt = words_text(_OUTPUT_WORDS, serial)
            self.server.ask(_GENERATE_PATH, {**_PLAIN_SAMPLING, **_FIXED_FIELDS, "prompt": prompt})
        picks = [_PERCENT.findall(shown) for shown in _TOP_PICKS.findall(self.server.printed())]
        if len(picks) != _OUTPUT_PROMPTS or not all(picks):
            raise Broken("KoboldCpp did not print its tokens' probabilities")
        return "top-token probabilities (%): " + " ".join(max(shown, key=float) for shown in picks)

    def _fields(self, prompt: str, tokens: int) -> dict[str, object]:
        sizes = {"max_length": tokens, "max_context_length": self.context}
        return {"sampler_seed": 1, **self.request, **_FIXED_FIELDS, **sizes, "prompt": prompt}

    def _send(self, prompts: Sequence[str], tokens: int) -> tuple[str, Elapsed]:
        """Return what it printed about these requests, and their time."""
        requests = [self._fields(prompt, tokens) for prompt in prompts]
        earlier = self.server.process.output_sizes()
        answers, elapsed = self.server.ask_together(_GENERATE_PATH, requests)
        if not all(answer.get("results") for answer in answers):
            raise Broken(_FAILED)
        return self.server.process.printed(since=earlier), elapsed


def _batched_counts(printed: str) -> list[Counts]:
    counts = []
    for processed, generated, stop_reason in _BATCHED.findall(printed):
        if int(stop_reason) < 0:
            raise Broken(_FAILED)
        counts.append(Counts(int(processed), int(generated)))
    return counts
