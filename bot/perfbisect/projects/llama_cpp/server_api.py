"""llama-server's HTTP routes, in every era."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfbisect.errors import Broken
from perfbisect.projects.llama_cpp.server_parser import ServerSource
from perfbisect.workloads.server import Server
from perfbisect.workloads.server_speed import Timing, number
from perfbisect.workloads.sizes import Sizes

_FIXED_FIELDS = {"ignore_eos": True, "cache_prompt": False, "stream": False}
RESERVED_FIELDS = ("prompt", "n_predict", "input", "content", *_FIXED_FIELDS)


@dataclass(frozen=True)
class LlamaApi:
    server: Server
    source: ServerSource
    sizes: Sizes
    request: Mapping[str, object]

    def count(self, text: str) -> int:
        # The route leaves out the token that opens a prompt.
        return len(self.server.ask("/tokenize", {"content": text}).get("tokens") or ()) + 1

    def generate(self, prompt: str, tokens: int) -> Timing:
        if self.sizes.generated == 1 or self.source.prompt_includes_a_step:
            tokens = max(tokens, 2)  # so that there is a decode step to time
        return self._timing(self.server.ask("/completion", self._fields(prompt, tokens)))

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Timing], float]:
        requests = [self._fields(prompt, max(tokens, 1)) for prompt in prompts]
        answers, seconds = self.server.ask_together("/completion", requests)
        return [self._timing(answer) for answer in answers], seconds

    def embed(self, texts: Sequence[str], _tokens: int) -> tuple[Sequence[Timing], float]:
        route = self.source.embeddings_route
        requests = [{**self.request, "content" if route == "/embedding" else "input": x} for x in texts]
        answers, seconds = self.server.ask_together(route, requests)
        for answer in answers:
            # Without its flag, an old server answers with zeros.
            if not any((answer.get("data") or [answer])[0].get("embedding") or ()):
                raise Broken("the server's answer holds no embedding")
        return [Timing(self.count(text), 0, 0, 0) for text in texts], seconds

    def _fields(self, prompt: str, tokens: int) -> dict[str, object]:
        return {"seed": 1, **self.request, **_FIXED_FIELDS, "prompt": prompt, "n_predict": tokens}

    def _timing(self, answer: Mapping[str, Any]) -> Timing:
        timings, untimed = answer.get("timings") or {}, self.source.untimed_tokens
        prompt_tokens, prompt_seconds = int(number(timings, "prompt_n")), number(timings, "prompt_ms") / 1000
        generated, seconds = int(number(timings, "predicted_n")), number(timings, "predicted_ms") / 1000
        if self.source.prompt_includes_a_step:
            prompt_seconds -= seconds / max(1, generated - untimed)
        return Timing(prompt_tokens, prompt_seconds, generated, seconds, untimed)
