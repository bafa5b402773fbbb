"""What one version of KoboldCpp does where the user has no say or said nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.koboldcpp.known import SWITCHES, VALUED
from perfbisect.projects.koboldcpp.script import SCRIPT, ScriptOptions, declared_options
from perfbisect.projects.koboldcpp.spelling import command_line, spell
from perfbisect.system import host


@dataclass(frozen=True)
class ScriptVersion:
    options: ScriptOptions
    makefile: str
    split: str  # how it spreads a model over several GPUs by default
    adapter: str  # the source that hands the settings to llama.cpp
    ignores_vulkan_variable: bool  # it takes device 0 unless its flag names another
    guesses_layers: bool  # when --gpulayers is -1
    http_threads: int | None

    @staticmethod
    @lru_cache(maxsize=64)
    def read(repository: Repository, tree: str) -> "ScriptVersion":
        script = repository.read(tree, SCRIPT)
        if script is None:
            raise Broken(f"there is no {SCRIPT}")
        options = declared_options(script)
        adapter = repository.read(tree, "gpttype_adapter.cpp") or ""
        # Until there was a flag, it was rows, then llama.cpp's new default of layers, then rows again.
        header = repository.read(tree, "llama.h")
        by_rows = spell("splitmode", "row", options) is None and (
            (header is not None and "split_mode" not in header)
            or re.search(r"^[^/\n]*LLAMA_SPLIT_ROW", adapter, re.M)
        )
        makefile, loader = (repository.read(tree, name) or "" for name in ("Makefile", "expose.cpp"))
        takes_first = bool(re.search(r'GGML_VULKAN_DEVICE=|vulkan_info_str = "0"', loader))
        guesses = bool(re.search(r"args\.gpulayers *== *-1", script))
        threads = re.search(r"numThreads = (\d+)", script)
        return ScriptVersion(
            options=options,
            makefile=makefile,
            split="row" if by_rows else "layer",
            adapter=adapter,
            ignores_vulkan_variable=takes_first,
            guesses_layers=guesses,
            http_threads=int(threads[1]) if threads else None,
        )

    def default(self, name: str) -> str | None:
        """Of a setting that is a number."""
        option = next((self.options[flag] for flag in VALUED[name].flags if flag in self.options), None)
        return str(option.default) if option and isinstance(option.default, int) else None

    def offloads(self, layers: str | None, target: Target) -> bool:
        """Whether it puts layers on the GPU with this --gpulayers, which is -1 or none."""
        if layers:
            return self.guesses_layers
        # Until autofit, it learnt of a Vulkan device's memory only from tools that are often missing.
        is_sure = target.backend != "vulkan" or "--autofit" in self.options
        return self.guesses_layers and self.default("gpulayers") == "-1" and is_sure

    def flags(self, settings: Mapping[str, str], target: Target) -> list[str]:
        """Raises `Broken` for what this version cannot do."""
        flags = command_line(settings, self.options, target)
        named = tuple(flags[1 : 1 + len(target.visible)])
        if target.backend == "vulkan" and self.ignores_vulkan_variable and named != target.visible:
            raise Broken(f"koboldcpp.py cannot choose Vulkan device {','.join(target.visible)}")
        return flags

    def batch_in_effect(self, asked: int, target: Target) -> int:
        """How many tokens of a prompt it decodes at a time, given this --blasbatchsize."""
        has_blas = target.backend != "cpu" or host.IS_MACOS
        # Before v1.57, the flag counted only with a BLAS library or a GPU.
        if "int bbs" in self.adapter and (asked <= 0 or not has_blas):
            return 32 if "normalbatchsize" in self.adapter else 8
        unbatched = re.search(r"BatchSize<=0\)\s*\{\s*\w+ = (\d+)", self.adapter)
        return asked if asked > 0 else int(unbatched[1]) if unbatched else 1

    def resolve(self, settings: Mapping[str, str], target: Target) -> dict[str, str]:
        """The settings in force, the defaults among them."""
        on_cuda = target.backend in ("cuda", "hip")
        resolved = {name: value for name in ("contextsize", "blasbatchsize") if (value := self.default(name))}
        for name in ("flashattention", "swa", "pipelineparallel", "shift", *["mmq"] * on_cuda):
            # When one of these became the default, it gained a flag to turn it off.
            if spell(name, "on", self.options) is not None:
                resolved[name] = "on" if spell(name, "off", self.options) else "off"
        resolved["mmap"] = "off" if SWITCHES["mmap"].on[0] in self.options else "on"
        resolved |= {name: value for name, value in settings.items() if name != "splitmode"}
        if on_cuda and len(target.gpus) != 1:
            wanted = settings.get("splitmode", self.split)
            resolved["splitmode"] = self.split if spell("splitmode", wanted, self.options) is None else wanted
        return resolved
