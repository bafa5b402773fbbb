"""A server's workload is a list of requests. This is what the lists and the projects' servers share.

A list says what to send and makes metrics of the answers. A project says how its server takes a request, and
where the server tells what it did.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from perfbisect.workloads.responses import Reply
from perfbisect.workloads.workload import Value

# Each project has its own paths for these two. Their bodies have only a "prompt".
PLAIN_TEXT = "plain text"
EMBEDDING = "embedding"
CHAT = "/v1/chat/completions"
LIMIT_FIELDS = ("n_predict", "max_length", "max_tokens", "max_completion_tokens", "max_output_tokens")

SHORT_PROMPT = 16  # A prompt has this many tokens when only generation is measured.
SPARE_TOKENS = 8


@dataclass(frozen=True)
class ServerRequest:
    route: str
    body: Mapping[str, Any] = field(repr=False)  # It has none of the `LIMIT_FIELDS`.
    tokens: int = 0  # At most so many are generated. This is 0 for a route that generates nothing.
    may_reuse: bool = True  # The server may keep what it has read of earlier prompts.
    allowed_tokens: Sequence[int] = ()  # If there are any, the reply is made of these alone.
    # The request is on this line of the user's file. Only perfbisect's own are kept from stopping early.
    line: int | None = None


class Progress(NamedTuple):
    """A moment by which so many tokens of a reply had been generated."""

    at: float
    tokens: int


class Drafts(NamedTuple):
    proposed: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Answer:
    """What came of one request. The times are perfbisect's, and the counts are the server's."""

    sent: float
    received: float
    over_by: float  # This is `received` by `time.monotonic`, which the profilers go by.
    read: int  # It evaluated so many tokens of the prompt, and reused the rest.
    generated: int
    # The rest is known only of a turn of a conversation.
    prompt_length: int | None = None
    reply: Reply = field(default_factory=Reply, repr=False)
    progress: Sequence[Progress] = ()
    drafts: Drafts = field(default_factory=Drafts)
    # Before the reply, the server spent this long on writing something for itself, of no fixed length.
    aside_seconds: float = 0

    @property
    def seconds(self) -> float:
        return self.received - self.sent


class ServerApi(Protocol):
    """What measuring needs of a server, whatever its routes and fields are called."""

    def count(self, text: str) -> int:
        """Return how many tokens the server makes of a prompt."""

    def tokenize(self, text: str) -> Sequence[int]:
        """Return the ids of a text's tokens, or none if the server is too old to tell them."""

    def send(self, requests: Sequence[ServerRequest]) -> Sequence[Answer]:
        """Send these requests at once, and return their answers."""

    def keep_private(self, text: str) -> None:
        """Keep what the server says from now on out of logs and messages, as it may quote this text."""


@dataclass(frozen=True, kw_only=True)
class RequestList(ABC):
    """The requests of one launch."""

    prompt: int  # The prompt, or the longest one, has so many tokens.
    generated: int  # A reply has at most so many.
    concurrency: int = 1
    embeds: bool = False
    is_upper_bound: bool = False  # The user's text is sent whole, and its tokens are known only at launch.

    @abstractmethod
    def measure(self, api: ServerApi) -> dict[str, Value]:
        """Warm the server up, send the requests, and return the metrics."""

    @property
    @abstractmethod
    def metrics(self) -> Sequence[str]:
        """Return the names of all metrics that a launch may give."""

    @property
    @abstractmethod
    def tokens(self) -> dict[str, int]:
        """Return about how many tokens a launch reads ("pp") and generates ("tg")."""

    @abstractmethod
    def __str__(self) -> str:
        """Return the requests in a few words, without any of their text."""

    @property
    def examples(self) -> Sequence[ServerRequest]:
        """Return requests that show all that a server must be able to take, beyond plain text."""
        return ()

    @property
    def routes(self) -> str:
        """Return the routes of the examples as one text, which is empty if there are none."""
        return ", ".join(dict.fromkeys(request.route for request in self.examples))

    @property
    def context(self) -> int:
        """Return the smallest context that holds each request."""
        return (self.prompt or SHORT_PROMPT) + self.generated + SPARE_TOKENS

    @property
    def roomy_context(self) -> int:
        """Return a usual size of context, which is a power of two, that holds each request."""
        return max(2048, 1 << (self.context - 1).bit_length())

    def describe(self, fields: Collection[str]) -> str:
        """Return the requests for people, with the names of any other fields that each has."""
        return f"{self}, with {', '.join(fields)}" if fields else str(self)


def plain_request(prompt: str, tokens: int) -> ServerRequest:
    return ServerRequest(PLAIN_TEXT, {"prompt": prompt}, tokens)


def send_in_order(api: ServerApi, requests: Sequence[ServerRequest]) -> list[Answer]:
    """Send each request once the one before it is answered."""
    return [answer for request in requests for answer in api.send([request])]
