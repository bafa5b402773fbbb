"""Send requests to a running llama-server in the form of its era, and read what it says of its work."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.projects.llama_cpp.programs import SERVER_FOLDERS, ServerSource
from perfbisect.workloads.chat import as_text
from perfbisect.workloads.request_list import (
    CHAT,
    EMBEDDING,
    PLAIN_TEXT,
    Answer,
    Drafts,
    Progress,
    ServerRequest,
)
from perfbisect.workloads.responses import Event, Response, integer_in, reply_in
from perfbisect.workloads.server import Server

COMPLETION = "/completion"
FIXED_FIELDS = {"ignore_eos": True, "stream": False}

# The first route for chats knew no other template.
_CHATML = {role: (f"<|im_start|>{role}\n", "<|im_end|>\n") for role in ("user", "assistant")}
_OVERWHELMING_BIAS = 100
_LIMIT_OF_ROUTE = {"/v1/responses": "max_output_tokens", COMPLETION: "n_predict", "/infill": "n_predict"}

_LOGGED_WORK = re.compile(
    r"prompt eval time[^/]*/ *(\d+) tokens.*?eval time[^/]*/ *(\d+) (?:runs|tokens)", re.DOTALL
)
_LOGGED_REUSE = re.compile(r'kv cache rm (?:- )?\[(\d+), end|\bp0"?[:=](\d+)')
_LOGGED_DRAFTS = re.compile(r"\( *(\d+) accepted / *(\d+) generated\)")


@dataclass(frozen=True)
class ServerRoutes:
    """What one tree's llama-server takes. A tree whose source cannot be found is taken to lack nothing."""

    main: str  # the source that lists the routes
    parsers: str  # the source that reads the requests

    def has(self, route: str) -> bool:
        return not self.main or f'"{route}"' in self.main

    @property
    def holds_chats(self) -> bool:
        """Tell whether it has a route for chats that can reuse a prompt. The first ones could not."""
        picks_fields = 'llama_params["top_k"]' in self.parsers
        return self.has(CHAT) and (not picks_fields or 'llama_params["cache_prompt"]' in self.parsers)

    @property
    def takes_tools(self) -> bool:
        return not self.main or "tools param requires" in self.parsers

    @property
    def streams_tools(self) -> bool:
        return "Cannot use tools with stream" not in self.parsers

    @property
    def reuses_unasked(self) -> bool:
        return not re.search(r'"cache_prompt", +false', self.parsers)


@lru_cache(maxsize=64)
def routes_at(repository: Repository, tree: str) -> ServerRoutes:
    def text(name: str) -> str:
        return "".join(repository.read(tree, folder + name) or "" for folder in SERVER_FOLDERS)

    main = text("server.cpp")
    parsers = "".join([main, *map(text, ("oai.hpp", "utils.hpp", "server-common.cpp"))])
    return ServerRoutes(main if '"/tokenize"' in main else "", parsers)


def check_takes(routes: ServerRoutes, requests: Sequence[ServerRequest]) -> None:
    """Raise `Broken` if the server cannot take one of the user's own requests."""
    for request in requests:
        if request.line is None:
            continue
        if not routes.has(request.route):
            raise Broken(f"llama-server has no {request.route}, which line {request.line} of --replay needs")
        if request.body.get("tools") and not routes.takes_tools:
            raise Broken(f"llama-server takes no tools, which line {request.line} of --replay needs")


@dataclass(frozen=True)
class LlamaApi:
    server: Server
    source: ServerSource
    routes: ServerRoutes
    fields: Mapping[str, object]  # the fields that the user adds to each request

    def count(self, text: str) -> int:
        # The route leaves out the token that opens a prompt.
        return len(self.tokenize(text)) + 1

    def tokenize(self, text: str) -> Sequence[int]:
        return self.server.ask("/tokenize", {"content": text}).get("tokens") or ()

    def keep_private(self, text: str) -> None:
        self.server.keep_private(text)

    def send(self, requests: Sequence[ServerRequest]) -> Sequence[Answer]:
        output_sizes = self.server.process.output_sizes()
        responses = self.server.ask_together([self._path_and_body(request) for request in requests])
        answers = []
        for request, response in zip(requests, responses, strict=True):
            answer = Answer(response.sent, response.received, self.server.monotonic(response.received), 0, 0)
            if request.route == EMBEDDING:
                _check_embedding(response.events[-1].fields)
                answer = replace(answer, read=self.count(request.body["prompt"]))
            elif request.route == PLAIN_TEXT:
                answer = self._with_counts(answer, response.events[-1].fields)
            elif request.tokens:
                answer = self._with_reply(answer, response, output_sizes)
            answers.append(answer)
        return answers

    # Requests

    def _path_and_body(self, request: ServerRequest) -> tuple[str, dict[str, object]]:
        if request.route == EMBEDDING:
            path = self.source.embeddings_route
            text_field = "content" if path == "/embedding" else "input"
            return path, {**self.fields, text_field: request.body["prompt"]}
        if request.route == PLAIN_TEXT:
            work = {"n_predict": request.tokens, "cache_prompt": request.may_reuse}
            return COMPLETION, {"seed": 1, **self.fields, **FIXED_FIELDS, **request.body, **work}
        if not request.tokens:
            return request.route, {**request.body, **self.fields}
        return self._turn(request)

    def _turn(self, request: ServerRequest) -> tuple[str, dict[str, object]]:
        """Return a turn of a conversation. It is streamed, since only that shows its first token."""
        path = request.route
        body = {**request.body, **self.fields}
        if request.line is None:
            body["ignore_eos"] = True
            if not self.routes.reuses_unasked:
                body.setdefault("cache_prompt", True)
            if not self.routes.holds_chats:
                path = COMPLETION
                body["prompt"] = as_text(body.pop("messages"), _CHATML)
        if body.get("seed") in (None, -1):
            body["seed"] = 1
        body[_LIMIT_OF_ROUTE.get(path, "max_tokens")] = request.tokens
        body["n_predict"] = request.tokens  # At first, /v1/completions knew no other name.
        body["stream"] = self.routes.streams_tools or not body.get("tools")
        body["timings_per_token"] = True
        if request.allowed_tokens:
            body["logit_bias"] = [[token, _OVERWHELMING_BIAS] for token in request.allowed_tokens]
        return path, body

    # Answers

    def _with_counts(self, answer: Answer, fields: Mapping[str, Any]) -> Answer:
        timings = fields.get("timings") or {}
        # Before b1413, `predicted_n` is the library's count, which a prompt of one token adds to.
        if "tokens_predicted" in fields:
            generated = integer_in(fields, "tokens_predicted")
        else:
            generated = integer_in(timings, "predicted_n")
        if self.source.counts_decode_steps:
            generated += 1
        drafts = Drafts()
        if timings.get("draft_n"):
            drafts = Drafts(integer_in(timings, "draft_n"), integer_in(timings, "draft_n_accepted"))
        return replace(answer, read=integer_in(timings, "prompt_n"), generated=generated, drafts=drafts)

    def _with_reply(self, answer: Answer, response: Response, output_sizes: Sequence[int]) -> Answer:
        events = response.events
        with_timings = [event.fields for event in events if event.fields.get("timings")]
        # A stream whose reply does not parse ends without its last counts.
        if with_timings and "error" not in events[-1].fields:
            answer = self._with_counts(answer, with_timings[-1])
        else:
            answer = self._with_logged_counts(answer, output_sizes)
        length = _stated_prompt_length(events, answer.read)
        if length is None and (reused := _LOGGED_REUSE.search(self.server.process.printed(output_sizes))):
            length = int(reused[1] or reused[2]) + answer.read
        return replace(answer, prompt_length=length, reply=reply_in(events), progress=_progress(events))

    def _with_logged_counts(self, answer: Answer, output_sizes: Sequence[int]) -> Answer:
        """Add the counts from the log, which alone has them for old chats and for Anthropic's route."""
        printed = self.server.await_printed(_LOGGED_WORK, output_sizes)
        work = _LOGGED_WORK.search(printed)
        if not work:
            raise Broken("the server did not say how many tokens it read")
        timings = {"prompt_n": int(work[1]), "predicted_n": int(work[2])}
        if drafts := _LOGGED_DRAFTS.search(printed):
            timings |= {"draft_n_accepted": int(drafts[1]), "draft_n": int(drafts[2])}
        return self._with_counts(answer, {"timings": timings})


def _check_embedding(fields: Mapping[str, Any]) -> None:
    result = fields["data"][0] if fields.get("data") else fields
    # Without its flag, an old server answers with zeros.
    if not any(result.get("embedding") or ()):
        raise Broken("the server's answer holds no embedding")


def _stated_prompt_length(events: Sequence[Event], read: int) -> int | None:
    """Return the tokens of the whole prompt, or None if no event tells them. Each route has its own way."""
    for event in reversed(events):
        fields = event.fields
        usage = fields.get("usage") or (fields.get("message") or {}).get("usage") or {}
        if "cache_n" in (fields.get("timings") or {}):
            return integer_in(fields["timings"], "cache_n") + read
        if "tokens_evaluated" in fields:
            return integer_in(fields, "tokens_evaluated")
        if "prompt_tokens" in usage:
            return integer_in(usage, "prompt_tokens")
        if "input_tokens" in usage:
            return integer_in(usage, "input_tokens") + int(usage.get("cache_read_input_tokens") or 0)
    return None


def _progress(events: Sequence[Event]) -> list[Progress]:
    """Return when each part of the reply came. A chunk that has only the role is no token."""
    parts = [event for event in events if reply_in([event])]
    counts = [(event.fields.get("timings") or {}).get("predicted_n", 0) for event in parts]
    # A parser may hold some tokens back. Servers that do not count them in each chunk send each at once.
    if not all(counts):
        counts = list(range(1, len(parts) + 1))
    return [Progress(event.at, count) for event, count in zip(parts, counts, strict=True)]
