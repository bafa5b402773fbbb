"""What one version of KoboldCpp does where the user has no say or said nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from perfbisect.errors import Broken
from perfbisect.history.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.koboldcpp.known import SWITCHES, VALUED
from perfbisect.projects.koboldcpp.script import SCRIPT, ScriptOptions, declared_options
from perfbisect.projects.koboldcpp.spelling import spell


@dataclass(frozen=True)
class ScriptVersion:
    options: ScriptOptions
    makefile: str
    split: str  # how it spreads a model over several GPUs by default

    @staticmethod
    @lru_cache(maxsize=64)
    def read(repository: Repository, tree: str) -> "ScriptVersion":
        script = repository.read(tree, SCRIPT)
        if script is None:
            raise Broken(f"there is no {SCRIPT}")
        options = declared_options(script)
        # Until there was a flag, it was rows, then llama.cpp's new default of layers, then rows again.
        header = repository.read(tree, "llama.h")
        by_rows = spell("splitmode", "row", options) is None and (
            (header is not None and "split_mode" not in header)
            or re.search(r"^[^/\n]*LLAMA_SPLIT_ROW", repository.read(tree, "gpttype_adapter.cpp") or "", re.M)
        )
        return ScriptVersion(options, repository.read(tree, "Makefile") or "", "row" if by_rows else "layer")

    def resolve(self, settings: Mapping[str, str], target: Target) -> dict[str, str]:
        """The settings in force, the defaults among them."""
        on_cuda = target.backend in ("cuda", "hip")
        resolved = {}
        for name in ("contextsize", "blasbatchsize"):
            option = next((self.options[flag] for flag in VALUED[name].flags if flag in self.options), None)
            if option and isinstance(option.default, int):
                resolved[name] = str(option.default)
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
