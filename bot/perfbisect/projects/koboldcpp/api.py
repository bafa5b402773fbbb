"""KoboldCpp's HTTP API, as far as every version since v1.41 shares it."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfbisect.errors import Broken
from perfbisect.workloads.prompts import words_text
from perfbisect.workloads.server import Server
from perfbisect.workloads.server_speed import Timing, number

READY_PATH = "/api/extra/version"
_GENERATE_PATH = "/api/v1/generate"
# Two names for "never stop at end-of-text".
_FIXED_FIELDS = {"use_default_badwordsids": True, "ban_eos_token": True}
RESERVED_FIELDS = ("prompt", "memory", "quiet", "max_length", "max_context_length", *_FIXED_FIELDS)
_PROGRESS = re.compile(r"^Processing Prompt.*\(\d+ / (\d+) tokens\)", re.MULTILINE)
_BATCHED = re.compile(
    r"BatchRequest:\d+, Prompt:(\d+), Generated:(\d+)/\d+ in ([\d.]+)s \(([\d.]+)T/s\), Stop:(-?\d+)"
)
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
        return int(number(self.server.ask("/api/extra/tokencount", {"prompt": text}), "value")) or sys.maxsize

    def generate(self, prompt: str, tokens: int) -> Timing:
        """The API gives milliseconds a token. How much of the prompt was reused shows only in the output."""
        earlier = len(self._prompts_processed())
        if whole := self._send(prompt, tokens):
            return self._in_phases(whole, prompt) if tokens > 1 else whole
        processed = self._prompts_processed()[earlier:]
        # A failed generation still answers 200, and leaves the figures of the one before.
        if not processed or "Failed to predict" in self.server.printed():
            raise Broken(_FAILED)
        perf = self.server.ask("/api/extra/perf")
        generated = int(number(perf, "last_token_count"))
        return Timing(
            processed[-1],
            processed[-1] * number(perf, "last_process") / 1000,
            generated,
            generated * number(perf, "last_eval") / 1000,
        )

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Timing], float]:
        """Only continuous batching logs the counts of requests that overlap."""
        earlier = len(_BATCHED.findall(self.server.printed()))
        requests = [self._fields(prompt, max(tokens, 1)) for prompt in prompts]
        answers, seconds = self.server.ask_together(_GENERATE_PATH, requests)
        batched = _BATCHED.findall(self.server.printed())[earlier:]
        if not all(answer.get("results") for answer in answers) or len(batched) != len(prompts):
            raise Broken(f"KoboldCpp batched {len(batched)} of {len(prompts)} requests")
        return [Timing(int(processed), 0, int(generated), 0) for processed, generated, *_ in batched], seconds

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

    def _send(self, prompt: str, tokens: int) -> Timing | None:
        """If continuous batching took the request, its one time, all of it put down to the prompt."""
        earlier = len(_BATCHED.findall(self.server.printed()))
        if not self.server.ask(_GENERATE_PATH, self._fields(prompt, tokens)).get("results"):
            raise Broken(_FAILED)
        if not (batched := _BATCHED.findall(self.server.printed())[earlier:]):
            return None
        processed, generated, seconds, speed, stop_reason = map(float, batched[-1])
        if stop_reason < 0:
            raise Broken(_FAILED)
        # Both have two decimals, so the larger has more digits.
        return Timing(int(processed), seconds if seconds >= speed else generated / speed, int(generated), 0)

    def _in_phases(self, whole: Timing, prompt: str) -> Timing:
        """A batched request reuses nothing, so the same prompt with one token times the prompt alone."""
        alone = self._send(prompt, 1)
        if not alone:
            raise Broken("KoboldCpp batched one request and not the next")
        generating = whole.prompt_seconds - alone.prompt_seconds
        return Timing(whole.prompt_tokens, alone.prompt_seconds, whole.generated_tokens, generating)

    def _prompts_processed(self) -> list[int]:
        return [int(size) for size in _PROGRESS.findall(self.server.printed())]
