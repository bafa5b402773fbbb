"""--workload server: llama-server, measured over HTTP."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.projects.llama_cpp.row_split import check_row_split, rows_are_a_choice
from perfbisect.projects.llama_cpp.server_flags import (
    DROPPED_VARIABLES,
    ServerFlags,
    ServerSource,
    parse_flags,
)
from perfbisect.system.shell import Shell, without_variables
from perfbisect.workloads.resources import wanted_resources
from perfbisect.workloads.server import Server, serving
from perfbisect.workloads.server_log import ALL_LAYERS, check_offload, logged_settings
from perfbisect.workloads.server_speed import Sizes, Timing, check_request, measure_speed, number
from perfbisect.workloads.workload import Alternative, Reading, Settings, Variation, Workload

_FIXED_FIELDS = {"ignore_eos": True, "cache_prompt": False, "stream": False}
# As JSON, as key=value, and as "build: 4000 (c02e5ab2)" or "b9180-1a2b3c4d5".
_COMMIT = re.compile(r'(?:commit"?[:=]"|build(?::| =)? \d+ \(|build_info: b\d+-)([0-9a-f]{7,40})\b')
_SHORTEST_TRAINED_CONTEXT = 2048
_SPECULATION = re.compile(r"-md|-hfr?d|--model-draft|--spec-(type|default|draft-model|draft-hf)")
_FLAG_OF_SETTING = {
    "n_ctx": "-c",
    "n_batch": "-b",
    "n_ubatch": "-ub",
    "n_seq_max": "-np",
    "n_threads": "-t",
    "flash_attn": "-fa",
    "split_mode": "-sm",
}
_OTHER_VALUES = {"flash_attn": ("off", "on"), "split_mode": ("layer", "row")}


class LlamaServer(Workload):
    revision = 1

    @property
    def _flags(self) -> ServerFlags:
        return parse_flags(self.options.args)[0]

    @property
    def speculates(self) -> bool:
        return any(
            _SPECULATION.fullmatch(name) and values != ("none",) for name, values in self._flags.items()
        )

    def check(self, commits: Sequence[str]) -> list[str]:
        wanted_resources(self)
        check_request(self.request_fields, {"prompt", "n_predict", *_FIXED_FIELDS})
        for commit in commits:
            try:
                self._arguments(commit, self._flags)
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error}. Change the arguments or the range.") from error
        dropped = ", ".join(dict.fromkeys(parse_flags(self.options.args)[1]))
        reason = "perfbisect chooses the server's model, address and log"
        return [f"Left out {dropped}: {reason}."] if dropped else []

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        assert self.model
        source, flags = ServerSource.read(self.repository, build.tree), self._flags | parse_flags(args)[0]
        command = [str(build.folder / source.program), "-m", str(self.model.path)]
        command += self._arguments(build.tree, flags) + ["-lv", "4"] * source.hides_loading
        unwanted = [name for name in {**os.environ, **shell.env} if DROPPED_VARIABLES.fullmatch(name)]
        command = [*without_variables(command, unwanted)]
        shell, sizes = shell.loading_from(build.folder), Sizes.of(self)
        with serving(command, build.folder, shell, timeout, self, "/health") as server:
            values = measure_speed(_LlamaApi(server, source, sizes, self.request_fields), sizes)
            values |= server.resources()
            log = server.printed()
            if (said := _COMMIT.search(log)) and not build.commit.startswith(said[1]):
                raise Broken(f"the server says that it is commit {said[1]}, not {build.commit[:9]}")
            layers = "".join(flags.get("-ngl", ()))
            offloaded = int(layers) if layers.isdecimal() else 1 if layers else ALL_LAYERS
            check_offload(log, self.target, offloaded)
            return Reading(values, self._settings(source, flags, log))

    def tokens(self, commit: str) -> dict[str, int]:
        return Sizes.of(self).tokens

    def describe(self, commit: str) -> str:
        source = ServerSource.read(self.repository, commit)
        flags = map(_without_folder, self._arguments(commit, self._flags))
        command = shlex.join([source.program, "-m", self.model_name, *flags])
        return f"{command}  # POST /completion: {Sizes.of(self).describe(self.request_fields)}"

    def shown_args(self) -> tuple[str, ...]:
        return tuple(_without_folder(word) for name in self._flags for word in (name, *self._flags[name]))

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        source = ServerSource.read(self.repository, tree)
        found = []
        for setting, flag in _FLAG_OF_SETTING.items():
            was, now = before.get(setting), after.get(setting)
            if now is None or was == now:
                continue
            for value in [was] if was else _OTHER_VALUES.get(setting, ()):
                if value != now and source.spelling(flag) and source.spell(flag, (value,)) is not None:
                    found.append(Alternative(setting, was, now, (flag, value)))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        sources = [ServerSource.read(self.repository, commit) for commit in commits]
        batch = "-ub" if all(source.spelling("-ub") for source in sources) else "-b"
        cells = [("-fa", "off"), ("-fa", "on"), (batch, "64"), (batch, "512"), ("-np", "1"), ("-np", "4")]
        cells += [("-sm", "layer"), ("-sm", "row")] if rows_are_a_choice(self, commits) else []
        return [cell for cell in cells if all(source.spelling(cell[0]) for source in sources)]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        sources = [ServerSource.read(self.repository, commit) for commit in commits]
        cells = [cell for cell in self.sweep(commits) if cell[1] not in ("512", "layer")]
        cells += [("-fa", "on", "-ctk", cache, "-ctv", cache) for cache in ("q8_0", "q4_0")]
        return [
            Variation(cell, cell[0] in ("-ub", "-b"))
            for cell in cells
            if all(
                source.spelling(flag) and flag not in self._flags for flag in cell[::2] for source in sources
            )
        ]

    def _arguments(self, treeish: str, flags: ServerFlags) -> list[str]:
        """Adds only what the measurement cannot do without, since a moved default may be the cause."""
        source = ServerSource.read(self.repository, treeish)
        if flags.get("-sm") == ("row",):
            check_row_split(self.repository, treeish, self.target.backend)
        added: dict[str, tuple[str, ...]] = {}
        if self.target.backend != "cpu":
            added["-ngl"] = (str(ALL_LAYERS),)
        sizes = Sizes.of(self)
        slots = max(1, int(flags.get("-np", ("1",))[0]))  # they share the context
        context = int(flags.get("-c", (source.default_context,))[0])
        if (context or _SHORTEST_TRAINED_CONTEXT) < sizes.context * slots and "-c" not in flags:
            added["-c"] = (str(sizes.roomy_context * slots),)
        elif 0 < context < sizes.context:
            raise Broken(f"a context of {context} tokens is too small for {sizes}")
        words: list[str] = []
        for name, values in {**added, **flags}.items():
            if (spelled := source.spell(name, values)) is None:
                raise Broken(" ".join([source.program, "has no", name, *values * (name in ("-fa", "-ngl"))]))
            words += spelled
        return words

    def _settings(self, source: ServerSource, flags: ServerFlags, log: str) -> dict[str, str]:
        settings = logged_settings(log)
        if threads := re.search(r'n_threads"?(?: = |[:=])(\d+)', log):
            settings["n_threads"] = threads[1]
        if len(self.target.gpus) > 1:
            default = "layer" if source.spelling("-sm") else "row"
            settings["split_mode"] = "".join(flags.get("-sm", [default]))
        return settings


@dataclass(frozen=True)
class _LlamaApi:
    server: Server
    source: ServerSource
    sizes: Sizes
    request: Mapping[str, object]

    def count(self, text: str) -> int:
        # The route leaves out the token that opens a prompt.
        return len(self.server.ask("/tokenize", {"content": text}).get("tokens") or ()) + 1

    def generate(self, prompt: str, tokens: int) -> Timing:
        source = self.source
        if self.sizes.generated == 1 or source.prompt_includes_a_step:
            tokens = max(tokens, 2)  # so that there is a decode step to time
        fields = {"seed": 1, **self.request, **_FIXED_FIELDS, "prompt": prompt, "n_predict": tokens}
        timings = self.server.ask("/completion", fields).get("timings") or {}
        prompt_tokens, prompt_seconds = int(number(timings, "prompt_n")), number(timings, "prompt_ms") / 1000
        generated, seconds = int(number(timings, "predicted_n")), number(timings, "predicted_ms") / 1000
        if source.prompt_includes_a_step:
            prompt_seconds -= seconds / max(1, generated - source.untimed_tokens)
        return Timing(prompt_tokens, prompt_seconds, generated, seconds, source.untimed_tokens)


def _without_folder(word: str) -> str:
    return Path(word).name if word.startswith(("/", "~/")) else word
