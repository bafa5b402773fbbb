"""The workloads of llama-server: plain prompts, embeddings, a chat, or the user's own requests."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.flags import Flag, FlagTopic, split_flags, words_of
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.ggml_runtime import check_offload, logged_settings, program_command, without_folder
from perfbisect.projects.llama_cpp.blind_spots import (
    model_blind_spots,
    request_blind_spots,
    target_blind_spots,
)
from perfbisect.projects.llama_cpp.flag_tables import SERVER_FLAGS, Role
from perfbisect.projects.llama_cpp.programs import SERVER_FOLDERS, row_split_is_a_choice, server_at
from perfbisect.projects.llama_cpp.server_api import (
    COMPLETION,
    FIXED_FIELDS,
    LlamaApi,
    check_takes,
    routes_at,
)
from perfbisect.projects.llama_cpp.server_flags import (
    ServerCommand,
    ServerDialect,
    ServerFlags,
    parse_flags,
    server_command,
)
from perfbisect.system.shell import Shell
from perfbisect.workloads.replay import Replay
from perfbisect.workloads.server import serving
from perfbisect.workloads.server_workload import ServerWorkload
from perfbisect.workloads.workload import (
    Alternative,
    Reading,
    Settings,
    Variation,
    converses,
    notices_by_commit,
    wanted_resources,
)

# The server has named its commit as JSON, as key=value, as "build: 4000 (c02e5ab2)" and as "b9180-1a2b3c4d5".
_LOGGED_COMMIT = re.compile(r'(?:commit"?[:=]"|build(?::| =)? \d+ \(|build_info: b\d+-)([0-9a-f]{7,40})\b')
# These stand for the flags that are dropped.
_DROPPED_VARIABLES = re.compile(
    r"LLAMA_(API_KEY|ARG_(API_.*|SSL_.*|MODEL(_URL|S_.*)?|DOCKER_REPO|HF_(REPO|FILE)|N_PREDICT)|(ARG_)?LOG_.*)"
)
_OPEN_REPLIES_WITH_MARKERS = ("gpt-oss",)  # These are architectures.


class LlamaServer(ServerWorkload):
    flag_table = SERVER_FLAGS
    revision = 3
    source_folders = SERVER_FOLDERS

    @property
    def speculates(self) -> bool:
        return any(
            SERVER_FLAGS.has_role(name, Role.STARTS_SPECULATION) and values != ("none",)
            for name, values in self._flags.given
        )

    @property
    def reserved_fields(self) -> Collection[str]:
        return ("prompt", "n_predict", "cache_prompt", "input", "content", *FIXED_FIELDS)

    @property
    def room(self) -> int:
        flags = self._flags
        limits = [flags.count("-c") // flags.context_shares(self.options.concurrency or 1)]
        if self.options.workload == "embeddings":
            limits += [flags.count("-b"), flags.count("-ub")]
        return min(filter(None, limits), default=0)

    def check(self, commits: Sequence[str]) -> list[str]:
        wanted_resources(self)
        flags = self._flags
        notices = self.check_requests()
        requests = self.requests
        if isinstance(requests, Replay):
            _check_is_started_for(requests, flags)
        changes = {}
        for commit in commits:
            try:
                check_takes(routes_at(self.repository, commit), requests.examples)
                changes[commit] = self._command(commit).changes
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error}.") from error
        if dropped := ", ".join(dict.fromkeys(flags.dropped)):
            notices.append(
                f"Left out {dropped}: perfbisect sets the server's model, address, log and requests."
            )
        if repeated := ", ".join(dict.fromkeys(flags.overridden)):
            notices.append(f"Of each repeated {repeated}, the last counts, as in llama.cpp.")
        notices += notices_by_commit(changes)
        notices += target_blind_spots(self.target, self.options.args)
        if not self.options.replay:
            notices += request_blind_spots([name for name, _ in flags.given], is_chat=converses(self.options))
        slots = flags.count("-np")
        if slots > 1 and not (self.options.concurrency or converses(self.options)):
            notices.append(
                f"Requests go one at a time, so all slots but one are idle. Add --concurrency {slots}."
            )
        return notices

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        options = self.options
        flags = self._flags
        requests = self.requests
        given = split_flags(options.args)
        notices = model_blind_spots(model, options.args)
        if _drafts_with_own_layers(flags) and model.lacks_mtp_layers:
            given = [flag for flag in given if not _is_for_speculation(flag)]
            notices.append(
                f"{model.name} has no MTP layers, so this run cannot show speculative decoding, and "
                "--spec-type and its other flags are left out. Give the real model with --model."
            )
        if requests.embeds and model.lacks_pooling:
            notice = (
                f"{model.name} is no embedding model, so this run cannot show a change that only those have. "
                "Give one with --model."
            )
            if "--pooling" not in flags and not _has_flag(flags, "--rerank"):
                given.append(Flag("--pooling", ["mean"]))
                notice += " Servers that have it get `--pooling mean`."
            notices.append(notice)
        has_strict_template = model.weights == "twin" and model.architecture in _OPEN_REPLIES_WITH_MARKERS
        names_a_template = any(flag.name.startswith("--chat-template") for flag in given)
        if converses(options) and has_strict_template and not names_a_template:
            given.append(Flag("--chat-template", ["chatml"]))
            notices.append(
                "`--chat-template chatml` is added, as no random reply fits the model's own template."
            )
        trained = model.trained_context
        if 0 < trained < requests.context and not requests.is_upper_bound:
            if requests.embeds:
                options = replace(options, prompt_tokens=self.requests_within(trained).prompt)
                notices.append(
                    f"The text is cut to {options.prompt_tokens} tokens, the most that the model takes."
                )
            else:
                if "-c" not in flags:
                    given.append(Flag("-c", [str(requests.roomy_context * requests.concurrency)]))
                notices.append(
                    f"{model.name} was trained on a context of {trained} tokens. Servers are given a longer "
                    f"one, but newer ones refuse {requests}. If so, lower --prompt-tokens."
                )
        return replace(self, options=replace(options, args=words_of(given))), notices

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        requests, args = self.requests_and_flags(args)
        source = server_at(self.repository, build.tree)
        routes = routes_at(self.repository, build.tree)
        check_takes(routes, requests.examples)
        asked = self._command(build.tree, args)
        command = [*program_command(self, build, source.program), *asked.words]
        if source.hides_loading:
            command += ["-lv", "4"]
        unwanted = [name for name in {**os.environ, **shell.env} if _DROPPED_VARIABLES.fullmatch(name)]
        shell = replace(shell.loading_from(build.folder), unset=unwanted)
        with serving(command, build.folder, shell, timeout, self, "/health") as server:
            api = LlamaApi(server, source, routes, {**asked.request, **self.request_fields})
            values = requests.measure(api)
            values |= server.resources()
            log = server.printed()
            logged = _LOGGED_COMMIT.search(log)
            if logged and not build.commit.startswith(logged[1]):
                raise Broken(f"the server says that it is commit {logged[1]}, not {build.commit[:9]}")
            check_offload(log, self.target, asked.layers)
            return Reading(values, self._settings(build.tree, args, log))

    def describe(self, commit: str) -> str:
        source = server_at(self.repository, commit)
        asked = self._command(commit)
        requests = self.requests
        command = shlex.join([source.program, "-m", self.model_name, *map(without_folder, asked.words)])
        route = source.embeddings_route if requests.embeds else COMPLETION
        if self.options.replay or routes_at(self.repository, commit).holds_chats:
            route = requests.routes or route
        return f"{command}  # POST {route}: {requests.describe({**asked.request, **self.request_fields})}"

    def shown_args(self) -> tuple[str, ...]:
        return self._flags.shown()

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        found = []
        for row in SERVER_FLAGS.rows:
            was = before.get(row.setting)
            now = after.get(row.setting)
            if now is None or was == now or not self._all_have(row.name, [tree]):
                continue
            dialect = ServerDialect(self.repository, tree)
            values = (was,) if was else row.tried
            for value in values:
                if value != now and dialect.spell(row.name, (value,)) is not None:
                    found.append(Alternative(row.setting, was, now, (row.name, value)))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("-fa", "off"), ("-fa", "on")]
        if self.options.workload != "embeddings":
            batch = "-ub" if self._all_have("-ub", commits) else "-b"
            cells += [(batch, "64"), (batch, "512")]
        cells += [("-np", "1"), ("-np", "4")]
        if row_split_is_a_choice(self.repository, commits, self.target):
            cells += [("-sm", "layer"), ("-sm", "row")]
        return [cell for cell in cells if self._all_have(cell[0], commits)]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        usual_values = ("512", "layer")
        cells = [cell for cell in self.sweep(commits) if cell[1] not in usual_values]
        cells += [("-fa", "on", "-ctk", cache, "-ctv", cache) for cache in ("q8_0", "q4_0")]
        return [
            Variation(cell, concerns_weights=cell[0] in ("-ub", "-b"))
            for cell in cells
            if all(self._all_have(flag, commits) and flag not in self._flags for flag in cell[::2])
        ]

    @property
    def _flags(self) -> ServerFlags:
        return parse_flags(self.options.args, converses=converses(self.options))

    def _all_have(self, flag: str, commits: Sequence[str]) -> bool:
        return all(ServerDialect(self.repository, commit).spelling(flag) for commit in commits)

    def _command(self, tree: str, args: Sequence[str] = ()) -> ServerCommand:
        requests = self.requests
        words = [*self.options.args, *args]
        if requests.embeds and "--embedding" not in self._flags:
            words.insert(0, "--embedding")
        flags = parse_flags(words, converses=converses(self.options))
        return server_command(self.repository, tree, self.target, flags, requests)

    def _settings(self, tree: str, args: Sequence[str], log: str) -> dict[str, str]:
        """Return the settings that a launch ran with."""
        settings = logged_settings(log, self.target)
        if threads := re.search(r'n_threads"?(?: = |[:=])(\d+)', log):
            settings["n_threads"] = threads[1]
        if len(self.target.gpus) > 1:
            default = "layer" if self._all_have("-sm", [tree]) else "row"
            settings["split_mode"] = parse_flags([*self.options.args, *args]).value("-sm") or default
        return settings


def _has_flag(flags: ServerFlags, name: str) -> bool:
    return any(SERVER_FLAGS.name_of(given) == name for given, _ in flags.given)


def _check_is_started_for(replay: Replay, flags: ServerFlags) -> None:
    """Raise `BadInput` if a request needs a flag that would change how the others are served."""
    if not _has_flag(flags, "-mm"):
        replay.refuse_media()
    for request in replay.examples:
        if request.route == "/v1/rerank":
            needed = "" if _has_flag(flags, "--rerank") else "--reranking"
        elif request.tokens or replay.embeds or "--embedding" in flags:
            needed = ""
        else:
            needed = "--embedding --pooling mean"
        if needed:
            raise BadInput(
                f"{replay.recording.name}, line {request.line}: llama-server answers {request.route} only if "
                f"it is started for that. Take the request out, or give `{needed}` after `--`."
            )


def _drafts_with_own_layers(flags: ServerFlags) -> bool:
    """Return whether the flags ask for speculative decoding with the main model's MTP layers."""
    wants_mtp = any(name == "--spec-type" and "mtp" in "".join(values) for name, values in flags.given)
    return wants_mtp and not any(SERVER_FLAGS.has_role(name, Role.NAMES_DRAFT) for name, _ in flags.given)


def _is_for_speculation(flag: Flag) -> bool:
    return SERVER_FLAGS.is_about(SERVER_FLAGS.passed_name(flag.name), FlagTopic.SPECULATION)
