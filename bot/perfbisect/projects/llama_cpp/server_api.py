"""llama-server's HTTP routes, in every era."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfbisect.errors import Broken
from perfbisect.projects.llama_cpp.server_parser import ServerSource
from perfbisect.workloads.server import Elapsed, Server
from perfbisect.workloads.server_speed import Completion, Counts, number

_FIXED_FIELDS = {"ignore_eos": True, "stream": False}
RESERVED_FIELDS = ("prompt", "n_predict", "cache_prompt", "input", "content", *_FIXED_FIELDS)


@dataclass(frozen=True)
class LlamaApi:
    server: Server
    source: ServerSource
    request: Mapping[str, object]

    def count(self, text: str) -> int:
        # The route leaves out the token that opens a prompt.
        return len(self.server.ask("/tokenize", {"content": text}).get("tokens") or ()) + 1

    def generate(self, prompt: str, tokens: int) -> Completion:
        request = self._fields(prompt, tokens, reuse=True)
        [answer], elapsed = self.server.ask_together("/completion", [request])
        return Completion(self._counts(answer), elapsed)

    def wave(self, prompts: Sequence[str], tokens: int) -> tuple[Sequence[Counts], Elapsed]:
        requests = [self._fields(prompt, max(tokens, 1), reuse=False) for prompt in prompts]
        answers, elapsed = self.server.ask_together("/completion", requests)
        return [self._counts(answer) for answer in answers], elapsed

    def embed(self, texts: Sequence[str], _tokens: int) -> tuple[Sequence[Counts], Elapsed]:
        route = self.source.embeddings_route
        requests = [{**self.request, "content" if route == "/embedding" else "input": x} for x in texts]
        answers, elapsed = self.server.ask_together(route, requests)
        for answer in answers:
            # Without its flag, an old server answers with zeros.
            if not any((answer.get("data") or [answer])[0].get("embedding") or ()):
                raise Broken("the server's answer holds no embedding")
        return [Counts(self.count(text), 0) for text in texts], elapsed

    def _fields(self, prompt: str, tokens: int, *, reuse: bool) -> dict[str, object]:
        work = {"prompt": prompt, "n_predict": tokens, "cache_prompt": reuse}
        return {"seed": 1, **self.request, **_FIXED_FIELDS, **work}

    def _counts(self, answer: Mapping[str, Any]) -> Counts:
        timings = answer.get("timings") or {}
        # Before b1413, `predicted_n` is the library's count, which a prompt of one token adds to.
        if "tokens_predicted" in answer:
            generated = number(answer, "tokens_predicted")
        else:
            generated = number(timings, "predicted_n")
        if self.source.counts_decode_steps:
            generated += 1
        return Counts(number(timings, "prompt_n"), generated)
