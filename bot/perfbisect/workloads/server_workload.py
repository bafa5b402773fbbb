"""Choose the list of requests that the options ask for, and size it for the target and the user's flags."""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from perfbisect.errors import BadInput
from perfbisect.workloads.chat import Chat
from perfbisect.workloads.prompts import Prompts
from perfbisect.workloads.replay import Replay, recording_in
from perfbisect.workloads.request_list import LIMIT_FIELDS, SHORT_PROMPT, RequestList
from perfbisect.workloads.timing import Clock, Timing
from perfbisect.workloads.workload import RESOURCE_METRICS, Smaller, Workload, converses

_EMBEDDED_ON_GPU = 256  # Small encoders stop at 512 tokens, their opening and closing ones included.
# A first message has to outgrow a batch and a sliding window, or the cache could always be cut back.
_FIRST_MESSAGE_ON_CPU = 600
_FIRST_MESSAGE_ON_GPU = 2048
_LONG_REPLY = 128  # This has enough drafts to tell their share, and room for a tool call.
_BYTES_A_TOKEN = 2  # A trained tokenizer makes tokens of at least this size from ordinary text.
# These arguments are for the requests, and never reach the server. Generation cannot do without its prompt.
_ONLY_THE_PROMPT = ("--gen-tokens", "0")
_WORTH_SAVING = 0.25  # This is a share of a launch.
_FIELDS_OF_A_CONVERSATION = ("messages", "prompt", "stream", "quiet", *LIMIT_FIELDS)


class ServerWorkload(Workload):
    """A benchmark that sends a list of requests to a server."""

    @property
    @abstractmethod
    def reserved_fields(self) -> Collection[str]:
        """Return the fields of a plain prompt's request that the measurement sets itself."""

    @property
    @abstractmethod
    def room(self) -> int:
        """Return the most tokens that the user's flags leave to one request, or 0 if they set no limit."""

    @cached_property
    def requests(self) -> RequestList:
        """Return the list that is sent. Its prompt is cut to the room that the user's flags leave."""
        return self.requests_within(self.room) if self.room else self._asked_requests

    def requests_within(self, room: int) -> RequestList:
        """Return the list with its prompt cut to fit a context, though never to nothing."""
        asked = self._asked_requests
        excess = max(asked.context - room, 0)
        return replace(asked, prompt=min(asked.prompt, max(asked.prompt - excess, 1)))

    @property
    def timing(self) -> Timing | None:
        return Timing(Clock.OURS)

    @property
    def replayed(self) -> str:
        return recording_in(self.options.replay).digest if self.options.replay else ""

    def tokens(self, commit: str) -> dict[str, int]:
        return self.requests.tokens

    # Choosing the list

    @cached_property
    def _asked_requests(self) -> RequestList:
        if self.options.replay:
            return self._replay()
        return self._chat() if self.options.workload == "chat" else self._prompts()

    @property
    def _is_on_cpu(self) -> bool:
        return self.target.backend == "cpu"

    @property
    def _has_real_weights(self) -> bool:
        return bool(self.model and self.model.weights == "trained")

    @property
    def _warm_up(self) -> int:
        # A GPU is slow on the first batch of each size, so it warms up on a whole one.
        return 16 if self._is_on_cpu else 512

    def _prompts(self) -> Prompts:
        embeds = self.options.workload == "embeddings"
        usual = _EMBEDDED_ON_GPU if embeds else 512
        prompt = self._prompt_size(128 if self._is_on_cpu else usual)
        return Prompts(
            prompt=prompt,
            generated=0 if embeds else self._reply_size(32 if self._is_on_cpu else 128),
            most_warm_up=self._warm_up,
            concurrency=self.options.concurrency or 1,
            embeds=embeds,
            text=self.prompt_text,
            is_upper_bound=self._takes_whole_text,
        )

    def _chat(self) -> Chat:
        is_short = self._is_on_cpu and not self.speculates
        return Chat(
            prompt=self._prompt_size(_FIRST_MESSAGE_ON_CPU if self._is_on_cpu else _FIRST_MESSAGE_ON_GPU),
            generated=self._reply_size(32 if is_short else _LONG_REPLY),
            warm_up=self._warm_up,
            has_real_weights=self._has_real_weights,
            speculates=self.speculates,
            text=self.prompt_text,
            is_upper_bound=self._takes_whole_text,
        )

    def _replay(self) -> Replay:
        assert self.options.replay
        recording = recording_in(self.options.replay)
        longest = max(request.tokens for request in recording.requests)
        cap = _LONG_REPLY if self.options.gen_tokens is None else self.options.gen_tokens
        return Replay(
            recording=recording,
            prompt=self._most_tokens_in(recording.most_bytes),
            generated=min(longest, cap),
            warm_up=self._warm_up,
            has_real_weights=self._has_real_weights,
            speculates=self.speculates,
            embeds=not longest,
            is_upper_bound=True,
        )

    @property
    def _takes_whole_text(self) -> bool:
        return bool(self.prompt_text) and self._asked_size(self.options.prompt_tokens, "pp|embd") is None

    def _prompt_size(self, usual: int) -> int:
        if self._takes_whole_text:
            return self._most_tokens_in(len(self.prompt_text.encode()))
        asked = self._asked_size(self.options.prompt_tokens, "pp|embd")
        return usual if asked is None else asked

    def _reply_size(self, usual: int) -> int:
        asked = self._asked_size(self.options.gen_tokens, "tg")
        return usual if asked is None else asked

    def _asked_size(self, option: int | None, phases: str) -> int | None:
        """Return the size that its option gives, or else the one in a --metric such as "pp256"."""
        if option is not None:
            return option
        named = re.match(rf"(?:{phases})(\d{{1,7}})", self.options.metric or "")
        return int(named[1]) if named else None

    def _most_tokens_in(self, size: int) -> int:
        """Return the most tokens that a text of so many bytes may have."""
        # A generated vocabulary spells most words out, byte by byte.
        if self.model and self.model.weights not in ("generated", "default"):
            size //= _BYTES_A_TOKEN
        return size + SHORT_PROMPT

    # Checking the list

    def check_requests(self) -> list[str]:
        """Return notices of what is cut. Raise `BadInput` if what was asked for cannot be measured."""
        self._refuse_unfit_options()
        requests = self.requests
        if not requests.metrics:
            raise BadInput("With --prompt-tokens 0 there is nothing to embed.")
        notices = self._notices_of_replay(requests) if isinstance(requests, Replay) else self._check_room()
        metric = self.options.metric
        names = (*requests.metrics, *RESOURCE_METRICS)
        if metric and metric not in names:
            raise BadInput(f"This workload cannot show the metric {metric!r}. It has: {', '.join(names)}.")
        if self.speculates and not converses(self.options):
            notices.append("To see the share of accepted drafts, use --workload chat or --replay.")
        return notices

    def _refuse_unfit_options(self) -> None:
        options = self.options
        reserved = _FIELDS_OF_A_CONVERSATION if converses(options) else self.reserved_fields
        if taken := sorted(set(self.request_fields) & set(reserved)):
            advice = "--prompt-tokens and --gen-tokens set the sizes"
            if "cache_prompt" in taken:
                advice = "--workload chat reuses prompts"
            raise BadInput(
                f"The request sets {' and '.join(taken)}, which the measurement depends on. Remove that from "
                f"its [requests] table; {advice}."
            )
        if not converses(options):
            return
        if options.concurrency and options.concurrency > 1:
            raise BadInput("The requests of a conversation go one at a time. Leave out --concurrency.")
        if options.gen_tokens == 0:
            raise BadInput("A conversation needs replies. Give --gen-tokens 1 or more.")
        if options.replay and options.workload not in (None, "server"):
            raise BadInput(f"--replay sends its own requests. Leave out --workload {options.workload}.")
        if options.replay and (options.prompt_file or options.prompt_tokens is not None):
            raise BadInput("--replay has its own prompts. Leave out --prompt-file and --prompt-tokens.")

    def _check_room(self) -> list[str]:
        asked = self._asked_requests
        requests = self.requests
        room = self.room
        is_cut_too_far = requests.prompt < asked.prompt / 2 and not asked.is_upper_bound
        if room and (room < requests.context or is_cut_too_far):
            raise BadInput(
                f"A context of {room} tokens is too small for {asked}. Raise it to {asked.context} for each "
                "request, or lower --prompt-tokens and --gen-tokens."
            )
        if requests.prompt == asked.prompt:
            return []
        if requests.is_upper_bound:
            return [f"At most {requests.prompt} tokens of the prompt file fit a context of {room}."]
        return [f"The prompt is cut from {asked.prompt} to {requests.prompt} tokens, to fit in {room}."]

    def _notices_of_replay(self, replay: Replay) -> list[str]:
        notices = []
        is_cut = any(request.tokens > replay.generated for request in replay.examples)
        if is_cut and self.options.gen_tokens is None:
            notices.append(f"Each reply ends after {replay.generated} tokens. --gen-tokens allows more.")
        return notices

    # Less work

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        prompts = self.requests
        if not isinstance(prompts, Prompts):
            return ()
        speed = usual.get(prompts.phases.get("tg", ""))
        if not speed or set(needed) != {prompts.phases.get("pp")}:
            return ()
        saved = prompts.generated * prompts.concurrency / speed
        return _ONLY_THE_PROMPT if saved >= _WORTH_SAVING * seconds else ()

    def requests_and_flags(self, args: Sequence[str]) -> tuple[RequestList, Sequence[str]]:
        """Return the list of a launch with these arguments, and those of them that are the server's."""
        count = len(_ONLY_THE_PROMPT)
        if tuple(args[-count:]) == _ONLY_THE_PROMPT:
            return replace(self.requests, generated=0), args[:-count]
        return self.requests, args

    def smaller(self, commit: str, divisor: int) -> Smaller | None:
        requests = self.requests
        generated = self.fewer_tokens("tg", requests.generated, divisor)
        if isinstance(requests, Replay):
            return self.made_smaller(replace(self.options, gen_tokens=generated or None), {})
        prompt = self.fewer_tokens("pp", requests.prompt, divisor)
        options = replace(self.options, prompt_tokens=prompt, gen_tokens=generated)
        fewer = replace(requests, prompt=prompt, generated=generated, is_upper_bound=False)
        renamed = zip(requests.metrics, fewer.metrics, strict=True)
        return self.made_smaller(options, {name.split()[0]: new.split()[0] for name, new in renamed})
