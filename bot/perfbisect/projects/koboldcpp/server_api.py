"""Send requests to a running KoboldCpp, and read its work from what it prints.

Its streams are held back for a third of a second and then come in bursts. So the time of each token is that
of the line which it prints for it.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from perfbisect.errors import Broken
from perfbisect.workloads.chat import as_text
from perfbisect.workloads.request_list import CHAT, PLAIN_TEXT, Answer, Drafts, Progress, ServerRequest
from perfbisect.workloads.responses import Response, integer_in, reply_in, timed_lines
from perfbisect.workloads.server import Server

GENERATE_ROUTE = "/api/v1/generate"
# These are two names for "never stop at end-of-text".
FIXED_FIELDS = {"use_default_badwordsids": True, "ban_eos_token": True}

# Its first route for chats put these around the messages.
_ALPACA = {"user": ("\n### Instruction:\n", ""), "assistant": ("\n### Response:\n", "")}
_OVERWHELMING_BIAS = 100
_SEED_FIELDS = ("sampler_seed", "seed")  # Each route reads one of these.

_PROMPT_PROGRESS = re.compile(r"Processing Prompt.{0,20}\(\d+ / (\d+) tokens\)")
_GENERATION_PROGRESS = re.compile(r"Generating \((\d+) / \d+ tokens\)")
_CONTEXT_IN_USE = re.compile(r"^(?:\[[\d:]+\] )?(?:Context|Ctx)Limit: ?(\d+)/", re.MULTILINE)
_BATCHED_REQUEST = re.compile(r"BatchRequest:\d+, Prompt:(\d+), Generated:(\d+)/.*Stop:(-?\d+)")
_FAILURE = re.compile(r"^Failed to predict", re.MULTILINE)
_PROMPT_FAILED = "KoboldCpp failed to process the prompt"


def check_takes(script: str, requests: Sequence[ServerRequest]) -> None:
    """Raise `Broken` if the version with this script cannot take one of the user's own requests."""
    for request in requests:
        if request.line is None:
            continue
        if not _has_route(script, request.route):
            raise Broken(f"KoboldCpp has no {request.route}, which line {request.line} of --replay needs")
        if not request.tokens:
            raise Broken(f"KoboldCpp gets no embedding model, which line {request.line} of --replay needs")
        if request.body.get("tools") and not re.search("[\"']tools[\"']", script):
            raise Broken(f"KoboldCpp takes no tools, which line {request.line} of --replay needs")


def _has_route(script: str, route: str) -> bool:
    return bool(re.search(f"[\"']{re.escape(route)}[\"']", script))


@dataclass
class _Generation:
    """One pass through a prompt and its reply. A request with tools may take several."""

    read: int
    progress: list[Progress] = field(default_factory=list)


@dataclass(frozen=True)
class KoboldApi:
    server: Server
    script: str
    context: int
    fields: Mapping[str, object]  # the fields that the user adds to each request

    def count(self, text: str) -> int:
        # Some versions answer 0 when the count passes their limit.
        return integer_in(self.server.ask("/api/extra/tokencount", {"prompt": text}), "value") or sys.maxsize

    def tokenize(self, text: str) -> Sequence[int]:
        return self.server.ask("/api/extra/tokencount", {"prompt": text}).get("ids") or ()

    def keep_private(self, text: str) -> None:
        self.server.keep_private(text)

    def send(self, requests: Sequence[ServerRequest]) -> Sequence[Answer]:
        output_sizes = self.server.process.output_sizes()
        responses = self.server.ask_together([self._path_and_body(request) for request in requests])
        printed = self.server.process.printed(since=output_sizes)
        batched = _batched_counts(printed)
        # Only continuous batching logs the counts of requests that overlap.
        if len(requests) > 1 and len(batched) != len(requests):
            raise Broken(f"KoboldCpp batched {len(batched)} of {len(requests)} requests")

        answers = []
        for number, (request, response) in enumerate(zip(requests, responses, strict=True)):
            if request.route == PLAIN_TEXT and not response.events[-1].fields.get("results"):
                raise Broken(_PROMPT_FAILED)
            answer = Answer(response.sent, response.received, self.server.monotonic(response.received), 0, 0)
            if batched:
                read, generated = batched[number - len(requests)]
                answer = replace(answer, read=read, generated=generated)
            else:
                answer = self._with_printed_work(answer, request, response, printed)
            answers.append(replace(answer, reply=reply_in(response.events)))
        return answers

    def _path_and_body(self, request: ServerRequest) -> tuple[str, dict[str, object]]:
        if request.route == PLAIN_TEXT:
            sizes = {"max_length": request.tokens, "max_context_length": self.context}
            return GENERATE_ROUTE, {"sampler_seed": 1, **self.fields, **FIXED_FIELDS, **sizes, **request.body}

        path = request.route
        body = {"max_context_length": self.context, **request.body, **self.fields}
        if request.line is None:
            body |= {"ignore_eos": True, **FIXED_FIELDS}
            if not _has_route(self.script, CHAT):
                path = GENERATE_ROUTE
                body["prompt"] = as_text(body.pop("messages"), _ALPACA)
        seeds = [body[name] for name in _SEED_FIELDS if body.get(name) not in (None, -1)]
        body |= dict.fromkeys(_SEED_FIELDS, seeds[0] if seeds else 1)
        body.pop("quiet", None)  # It would print no progress.
        body |= {"max_length": request.tokens, "max_tokens": request.tokens}
        if request.allowed_tokens:
            body["logit_bias"] = {str(token): _OVERWHELMING_BIAS for token in request.allowed_tokens}
        return path, body

    def _with_printed_work(
        self, answer: Answer, request: ServerRequest, response: Response, printed: str
    ) -> Answer:
        generations = self._generations(response)
        # A failed generation still answers 200, and leaves the figures of the one before.
        if not generations or _FAILURE.search(printed):
            raise Broken(_PROMPT_FAILED)
        *asides, last = generations
        perf = self.server.ask("/api/extra/perf")
        generated = integer_in(perf, "last_token_count")
        accepted = int(perf.get("last_draft_success") or 0)
        in_use = _CONTEXT_IN_USE.findall(printed)
        length = int(in_use[-1]) - generated if in_use else None
        if length is None and request.route == CHAT and request.line is None:
            length = self.count(as_text(request.body["messages"], _ALPACA))
        return replace(
            answer,
            read=sum(each.read for each in generations),
            generated=generated,
            prompt_length=length,
            progress=last.progress,
            drafts=Drafts(accepted + int(perf.get("last_draft_failed") or 0), accepted),
            aside_seconds=sum(each.progress[-1].at - each.progress[0].at for each in asides if each.progress),
        )

    def _generations(self, response: Response) -> list[_Generation]:
        generations: list[_Generation] = []
        for at, line in timed_lines(self.server.stdout_since(response.sent)):
            if prompt := _PROMPT_PROGRESS.match(line):
                if not generations or generations[-1].progress:
                    generations.append(_Generation(0))
                generations[-1].read = int(prompt[1])
            elif generations and (generated := _GENERATION_PROGRESS.match(line)):
                generations[-1].progress.append(Progress(at, int(generated[1])))
        return generations


def _batched_counts(printed: str) -> list[tuple[int, int]]:
    """Return the tokens that were read and generated for each request that was batched."""
    counts = []
    for processed, generated, stop_reason in _BATCHED_REQUEST.findall(printed):
        if int(stop_reason) < 0:
            raise Broken(_PROMPT_FAILED)
        counts.append((int(processed), int(generated)))
    return counts
