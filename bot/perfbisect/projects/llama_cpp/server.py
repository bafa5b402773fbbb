"""--workload server and --workload embeddings: llama-server, measured over HTTP."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.llama_cpp import blind_spots
from perfbisect.projects.llama_cpp.flag_tables import SERVER_FLAGS
from perfbisect.projects.llama_cpp.row_split import rows_are_a_choice
from perfbisect.projects.llama_cpp.server_api import RESERVED_FIELDS, LlamaApi
from perfbisect.projects.llama_cpp.server_command import (
    ServerCommand,
    context_shares,
    server_command,
    without_folder,
)
from perfbisect.projects.llama_cpp.server_flags import DROPPED_VARIABLES, ServerFlags, parse_flags
from perfbisect.projects.llama_cpp.server_parser import SERVER_FOLDERS, server_at
from perfbisect.projects.llama_cpp.server_spelling import spell, spelling
from perfbisect.system.shell import Shell
from perfbisect.workloads.resources import wanted_resources
from perfbisect.workloads.server import serving
from perfbisect.workloads.server_log import check_offload, logged_settings
from perfbisect.workloads.server_speed import check_request, measure_speed, measure_throughput
from perfbisect.workloads.sizes import Sizes, check_sizes
from perfbisect.workloads.workload import Alternative, Reading, Settings, Variation, Workload, at_which

# As JSON, as key=value, and as "build: 4000 (c02e5ab2)" or "b9180-1a2b3c4d5".
_COMMIT = re.compile(r'(?:commit"?[:=]"|build(?::| =)? \d+ \(|build_info: b\d+-)([0-9a-f]{7,40})\b')
_SPECULATION = re.compile(r"-md|-hfr?d|--model-draft|--spec-(type|default|draft-model|draft-hf)")
_FLAG_OF_SETTING = {
    "n_ctx": "-c",
    "n_batch": "-b",
    "n_ubatch": "-ub",
    "n_seq_max": "-np",
    "n_threads": "-t",
    "n_gpu_layers": "-ngl",
    "flash_attn": "-fa",
    "split_mode": "-sm",
}
_OTHER_VALUES = {"flash_attn": ("off", "on"), "split_mode": ("layer", "row")}


class LlamaServer(Workload):
    flag_table = SERVER_FLAGS
    revision = 3
    source_folders = tuple(f"{folder}/" for folder in SERVER_FOLDERS)

    @property
    def _flags(self) -> ServerFlags:
        return parse_flags(self.options.args)

    @property
    def speculates(self) -> bool:
        return any(_SPECULATION.fullmatch(name) and values != ("none",) for name, values in self._flags.given)

    @property
    def room(self) -> int:
        flags = self._flags
        rooms = [flags.count("-c") // context_shares(flags, self.options.concurrency or 1)]
        rooms += [flags.count("-b"), flags.count("-ub")] * (self.options.workload == "embeddings")
        return min(filter(None, rooms), default=0)

    def check(self, commits: Sequence[str]) -> list[str]:
        wanted_resources(self)
        check_request(self.request_fields, RESERVED_FIELDS)
        flags, notices, changes = self._flags, check_sizes(self), {}
        for commit in commits:
            try:
                changes[commit] = self._command(commit).changes
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error}.") from error
        if dropped := ", ".join(dict.fromkeys(flags.dropped)):
            notices.append(
                f"Left out {dropped}: perfbisect sets the server's model, address, log and requests."
            )
        if repeated := ", ".join(dict.fromkeys(flags.overridden)):
            notices.append(f"Of each repeated {repeated}, the last counts, as in llama.cpp.")
        return [*notices, *at_which(changes), *blind_spots.of_server(self, flags)]

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        options, notices = blind_spots.server_options_for(self, model)
        return replace(self, options=options), notices

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        source, asked = server_at(self.repository, build.tree), self._command(build.tree, args)
        command = [*self.command_on(build, source.program), *asked.words]
        command += ["-lv", "4"] * source.hides_loading
        unwanted = [name for name in {**os.environ, **shell.env} if DROPPED_VARIABLES.fullmatch(name)]
        shell, sizes = replace(shell.loading_from(build.folder), unset=unwanted), Sizes.of(self)
        with serving(command, build.folder, shell, timeout, self, "/health") as server:
            api = LlamaApi(server, source, {**asked.request, **self.request_fields})
            values = (
                measure_throughput(api.count, api.embed, sizes) if sizes.embeds else measure_speed(api, sizes)
            )
            values |= server.resources()
            log = server.printed()
            if (said := _COMMIT.search(log)) and not build.commit.startswith(said[1]):
                raise Broken(f"the server says that it is commit {said[1]}, not {build.commit[:9]}")
            check_offload(log, self.target, asked.layers)
            return Reading(values, self._settings(build.tree, args, log))

    def tokens(self, commit: str) -> dict[str, int]:
        return Sizes.of(self).tokens

    def describe(self, commit: str) -> str:
        source, asked, sizes = server_at(self.repository, commit), self._command(commit), Sizes.of(self)
        command = shlex.join([source.program, "-m", self.model_name, *map(without_folder, asked.words)])
        route = source.embeddings_route if sizes.embeds else "/completion"
        return f"{command}  # POST {route}: {sizes.describe({**asked.request, **self.request_fields})}"

    def shown_args(self) -> tuple[str, ...]:
        return tuple(without_folder(word) for name, values in self._flags.given for word in (name, *values))

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        found = []
        for setting, flag in _FLAG_OF_SETTING.items():
            was, now = before.get(setting), after.get(setting)
            if now is None or was == now or not self._all_have(flag, [tree]):
                continue
            for value in [was] if was else _OTHER_VALUES.get(setting, ()):
                if value != now and spell(self.repository, tree, flag, (value,)) is not None:
                    found.append(Alternative(setting, was, now, (flag, value)))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        batch = "-ub" if self._all_have("-ub", commits) else "-b"
        cells = [("-fa", "off"), ("-fa", "on")]
        cells += [(batch, "64"), (batch, "512")] * (self.options.workload != "embeddings")
        cells += [("-np", "1"), ("-np", "4")]
        cells += [("-sm", "layer"), ("-sm", "row")] if rows_are_a_choice(self, commits) else []
        return [cell for cell in cells if self._all_have(cell[0], commits)]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        cells = [cell for cell in self.sweep(commits) if cell[1] not in ("512", "layer")]
        cells += [("-fa", "on", "-ctk", cache, "-ctv", cache) for cache in ("q8_0", "q4_0")]
        return [
            Variation(cell, cell[0] in ("-ub", "-b"))
            for cell in cells
            if all(self._all_have(flag, commits) and flag not in self._flags for flag in cell[::2])
        ]

    def _all_have(self, flag: str, commits: Sequence[str]) -> bool:
        return all(spelling(self.repository, commit, flag) for commit in commits)

    def _command(self, tree: str, args: Sequence[str] = ()) -> ServerCommand:
        sizes = Sizes.of(self)
        flags = parse_flags([*["--embedding"] * sizes.embeds, *self.options.args, *args])
        return server_command(self.repository, tree, self.target, flags, sizes)

    def _settings(self, tree: str, args: Sequence[str], log: str) -> dict[str, str]:
        settings = logged_settings(log, self.target)
        if threads := re.search(r'n_threads"?(?: = |[:=])(\d+)', log):
            settings["n_threads"] = threads[1]
        if len(self.target.gpus) > 1:
            default = "layer" if self._all_have("-sm", [tree]) else "row"
            settings["split_mode"] = parse_flags([*self.options.args, *args]).value("-sm") or default
        return settings
