"""--workload server: llama-server, measured over HTTP."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfbisect.errors import BadInput, Broken
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Alternative, Build, Setup
from perfbisect.projects.llama_cpp.server_flags import Flags, ServerSource, parse_flags
from perfbisect.workloads.reading import Reading
from perfbisect.workloads.resources import wanted_resources
from perfbisect.workloads.server import Server, serving
from perfbisect.workloads.server_log import ALL_LAYERS, check_offload, logged_settings
from perfbisect.workloads.server_speed import Sizes, Timing, check_request, measure_speed, number

_FIXED_FIELDS = {"ignore_eos": True, "cache_prompt": False, "stream": False}
# As JSON, as key=value, and as "build: 4000 (c02e5ab2)" or "b9180-1a2b3c4d5".
_COMMIT = re.compile(r'(?:commit"?[:=]"|build(?::| =)? \d+ \(|build_info: b\d+-)([0-9a-f]{7,40})\b')
_SHORTEST_TRAINED_CONTEXT = 2048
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


class ServerWorkload:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._flags, self._dropped = parse_flags(setup.args)
        self._sizes = Sizes.of(setup.target, setup.prompt_tokens, setup.gen_tokens)
        self._sources: dict[str, ServerSource | None] = {}

    def cmake_target(self, tree: str) -> str:
        return self._source(tree).target

    def check_workload(self, commits: Sequence[str]) -> list[str]:
        wanted_resources(self.setup.target, self.setup.metric, self.setup.all_metrics)
        check_request(self.setup.request, {"prompt", "n_predict", *_FIXED_FIELDS})
        for commit in commits:
            try:
                self._arguments(self._source(commit), self._flags)
            except Broken as error:
                raise BadInput(
                    f"At {commit[:9]}, {error.reason}. Change the arguments or the range."
                ) from error
        dropped = ", ".join(dict.fromkeys(self._dropped))
        reason = "perfbisect chooses the server's model, address and log"
        return [f"Left out {dropped}: {reason}."] if dropped else []

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        setup, source = self.setup, self._source(build.tree)
        assert setup.model
        flags = {**self._flags, **parse_flags(args)[0]}
        command = [
            str(build.folder / source.target),
            "-m",
            str(setup.model.path),
            *self._arguments(source, flags),
        ]
        command += ["-lv", "4"] if source.hides_loading else []
        resources = wanted_resources(setup.target, setup.metric, setup.all_metrics)
        with serving(
            command,
            build.folder,
            shell,
            timeout,
            ready_path="/health",
            target=setup.target,
            resources=resources,
        ) as server:
            values = measure_speed(_Api(server, setup.request), self._sizes) | server.resources()
            log = server.printed()
            if (said := _COMMIT.search(log)) and not build.commit.startswith(said[1]):
                raise Broken(f"the server says that it is commit {said[1]}, not {build.commit[:9]}")
            layers = "".join(flags.get("-ngl", ()))
            check_offload(
                log, setup.target, int(layers) if layers.isdecimal() else 1 if layers else ALL_LAYERS
            )
            return Reading(values, self._settings(source, flags, log), server.process.log())

    def describe(self, commit: str) -> str:
        source = self._source(commit)
        model = self.setup.model.name if self.setup.model else "MODEL"
        words = [source.target, "-m", model, *map(_without_folder, self._arguments(source, self._flags))]
        fields = f", with {', '.join(self.setup.request)}" if self.setup.request else ""
        return f"{shlex.join(words)}  # POST /completion: {self._sizes}{fields}"

    def shown_args(self) -> tuple[str, ...]:
        return tuple(
            _without_folder(word) for name, values in self._flags.items() for word in (name, *values)
        )

    def alternatives(self, before: Reading, after: Reading, build: Build) -> list[Alternative]:
        source = self._source(build.tree)
        found = []
        for setting, flag in _FLAG_OF_SETTING.items():
            was, now = before.settings.get(setting), after.settings.get(setting)
            if now is None or was == now:
                continue
            for value in [was] if was else _OTHER_VALUES.get(setting, ()):
                if value != now and source.spelling(flag) and source.spell(flag, (value,)) is not None:
                    found.append(Alternative(setting, was, now, (flag, value)))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        sources = [self._source(commit) for commit in commits]
        batch = "-ub" if all(source.spelling("-ub") for source in sources) else "-b"
        cells = [("-fa", "off"), ("-fa", "on"), (batch, "64"), (batch, "512"), ("-np", "1"), ("-np", "4")]
        cells += [("-sm", "layer"), ("-sm", "row")] if len(self.setup.target.gpus) > 1 else []
        return [cell for cell in cells if all(source.spelling(cell[0]) for source in sources)]

    def _source(self, tree: str) -> ServerSource:
        if tree not in self._sources:
            self._sources[tree] = ServerSource.read(self.setup.repository, tree)
        if not (source := self._sources[tree]):
            raise Broken("llama.cpp has no server")
        return source

    def _arguments(self, source: ServerSource, flags: Flags) -> list[str]:
        """Adds only what the measurement cannot do without, since a moved default may be the cause."""
        added: dict[str, tuple[str, ...]] = {}
        if self.setup.target.backend != "cpu":
            added["-ngl"] = (str(ALL_LAYERS),)
        slots = max(1, int(flags.get("-np", ("1",))[0]))  # they share the context
        context = int(flags.get("-c", (source.default_context,))[0])
        if (context or _SHORTEST_TRAINED_CONTEXT) < self._sizes.context * slots and "-c" not in flags:
            added["-c"] = (str(self._sizes.roomy_context * slots),)
        elif 0 < context < self._sizes.context:
            raise Broken(f"a context of {context} cannot hold {self._sizes}")
        words: list[str] = []
        for name, values in {**added, **flags}.items():
            if (spelled := source.spell(name, values)) is None:
                raise Broken(f"{source.target} has no {' '.join((name, *values)) if name == '-fa' else name}")
            words += spelled
        return words

    def _settings(self, source: ServerSource, flags: Flags, log: str) -> dict[str, str]:
        settings = logged_settings(log)
        if threads := re.search(r'n_threads"?(?: = |[:=])(\d+)', log):
            settings["n_threads"] = threads[1]
        if len(self.setup.target.gpus) > 1:
            settings["split_mode"] = "".join(
                flags.get("-sm", ("layer" if source.spelling("-sm") else "row",))
            )
        return settings


@dataclass(frozen=True)
class _Api:
    server: Server
    request: Mapping[str, object]

    def count(self, text: str) -> int:
        # The route leaves out the token that opens a prompt.
        return len(self.server.ask("/tokenize", {"content": text}).get("tokens") or ()) + 1

    def generate(self, prompt: str, tokens: int) -> Timing:
        fields = {"seed": 1, **self.request, **_FIXED_FIELDS, "prompt": prompt, "n_predict": tokens}
        timings = self.server.ask("/completion", fields).get("timings") or {}
        return Timing(
            int(number(timings, "prompt_n")),
            number(timings, "prompt_ms") / 1000,
            int(number(timings, "predicted_n")),
            number(timings, "predicted_ms") / 1000,
        )


def _without_folder(word: str) -> str:
    return Path(word).name if word.startswith(("/", "~/")) else word
