"""KoboldCpp's HTTP API, as far as every version since v1.41 shares it."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from perfbisect.errors import Broken
from perfbisect.workloads.server import Server
from perfbisect.workloads.server_speed import Timing, number, words_text

READY_PATH = "/api/extra/version"
# Two names for "never stop at end-of-text".
_FIXED_FIELDS = {"use_default_badwordsids": True, "ban_eos_token": True}
RESERVED_FIELDS = ("prompt", "memory", "quiet", "max_length", "max_context_length", *_FIXED_FIELDS)
_PROGRESS = re.compile(r"^Processing Prompt.*\(\d+ / (\d+) tokens\)", re.MULTILINE)
_TOP_PICKS = re.compile(r"^Generating \(1 / 1 tokens\) \[(.*)", re.MULTILINE)
_PERCENT = re.compile(r" (\d+\.\d+)%\)")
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
        return int(number(self.server.ask("/api/extra/tokencount", {"prompt": text}), "value")) or sys.maxsize

    def generate(self, prompt: str, tokens: int) -> Timing:
        """The API gives milliseconds a token. How much of the prompt was reused shows only in the output."""
        earlier = len(self._prompts_processed())
        sizes = {"max_length": tokens, "max_context_length": self.context}
        fields = {"sampler_seed": 1, **self.request, **_FIXED_FIELDS, **sizes, "prompt": prompt}
        answer = self.server.ask("/api/v1/generate", fields)
        processed = self._prompts_processed()[earlier:]
        # A failed generation still answers 200, and leaves the figures of the one before.
        if not processed or not answer.get("results") or "Failed to predict" in self.server.printed():
            raise Broken("KoboldCpp failed to process the prompt")
        perf = self.server.ask("/api/extra/perf")
        generated = int(number(perf, "last_token_count"))
        return Timing(
            processed[-1],
            processed[-1] * number(perf, "last_process") / 1000,
            generated,
            generated * number(perf, "last_eval") / 1000,
        )

    def confidence(self) -> str:
        """How likely the likeliest next token is, after some fixed prompts. Needs --debugmode.

        Generated text would not do: harmless rounding changes it, while these only shift a little.
        """
        for serial in range(_OUTPUT_PROMPTS):
            prompt = words_text(_OUTPUT_WORDS, serial)
            self.server.ask("/api/v1/generate", {**_PLAIN_SAMPLING, **_FIXED_FIELDS, "prompt": prompt})
        picks = [_PERCENT.findall(shown) for shown in _TOP_PICKS.findall(self.server.printed())]
        if len(picks) != _OUTPUT_PROMPTS or not all(picks):
            raise Broken("KoboldCpp did not print its tokens' probabilities")
        return "top-token probabilities (%): " + " ".join(max(shown, key=float) for shown in picks)

    def _prompts_processed(self) -> list[int]:
        return [int(size) for size in _PROGRESS.findall(self.server.printed())]
