"""KoboldCpp's output check: the likeliest tokens after some fixed prompts, with the user's settings."""

from collections.abc import Sequence

from perfbisect.builds.source import Build
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.koboldcpp.server_api import GENERATE_ROUTE
from perfbisect.search.outputs import Rounding
from perfbisect.system.shell import Shell
from perfbisect.workloads.prompt_text import words_text
from perfbisect.workloads.request_list import PLAIN_TEXT, ServerRequest
from perfbisect.workloads.workload import Reading, converses

# One changed token derails the rest of its reply, so the replies are many and short.
_PROMPTS = 16
_REPLY_TOKENS = 4  # The first comes from the prompt's batch, and the others from the one-token kernels.
_PROMPT_WORDS = 64  # This is enough for the batched kernels.
# Older versions only imitate greedy sampling at a temperature of 0.
_GREEDY = {"top_k": 1, "temperature": 1, "rep_pen": 1}
# A number in a reply is no measurement, so none decides by itself. See docs/koboldcpp.md for the share.
_ROUNDING = Rounding(numbers=1, words=0.5)


class GeneratedTokens(KoboldServer):
    revision = 3
    timing = None
    rounding = _ROUNDING

    def check(self, commits: Sequence[str]) -> list[str]:
        options = self.options
        if not (converses(options) or options.prompt_file or options.concurrency or self.request_fields):
            return []
        return [
            "The output check sends plain prompts of its own, one at a time, and takes the likeliest tokens. "
            "So this run cannot show a fault in sampling, a chat template or a reused prompt."
        ]

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        replies = []
        with self._serving(build, shell, timeout, self._settings(build.tree, args)) as server:
            api = self._api(server, build.tree, args, _GREEDY)
            for serial in range(_PROMPTS):
                body = {"prompt": words_text(self._prompt_words, serial)}
                [answer] = api.send([ServerRequest(PLAIN_TEXT, body, _REPLY_TOKENS)])
                replies.append(" ".join(answer.reply.text.split()))
            return Reading(settings=self._ran_with(server, build.tree, args), output="\n".join(replies))

    def agreement(self, output: str) -> str:
        return "generate the same tokens, but for as many as rounding may change"

    def identity(self, patch_texts: Sequence[bytes]) -> list[object]:
        return [*super().identity(patch_texts), {"check": "tokens"}]

    def tokens(self, commit: str) -> dict[str, int]:
        return {"pp": _PROMPTS * self._prompt_words, "tg": _PROMPTS * _REPLY_TOKENS}

    def describe(self, commit: str) -> str:
        return (
            f"{self._shown_command(commit)}  # POST {GENERATE_ROUTE}: {_REPLY_TOKENS} tokens with top_k 1 "
            f"after each of {_PROMPTS} prompts of {self._prompt_words} words"
        )

    def smaller(self, commit: str, divisor: int) -> None:
        return None

    @property
    def _prompt_words(self) -> int:
        return self.requests.prompt if self.options.prompt_tokens else _PROMPT_WORDS
