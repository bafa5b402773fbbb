"""One version of koboldcpp.py: the options that it declares, its defaults, and how it spells a setting.

The script is parsed, never run.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.koboldcpp.flag_table import CUDA_FLAG, KOBOLDCPP_FLAGS, QUANTKV_NUMBERS
from perfbisect.system import host
from perfbisect.workloads.workload import Settings

SCRIPT = KOBOLDCPP_FLAGS.program

_Words = tuple[str, ...]

_CUDA_SPELLINGS = KOBOLDCPP_FLAGS[CUDA_FLAG].spellings
# When one of these switches became the default, it gained a flag to turn it off.
_TURNED_ON_BY_DEFAULT = ("flashattention", "swa", "pipelineparallel", "shift")


@dataclass(frozen=True)
class ScriptOption:
    """One call of argparse's add_argument."""

    choices: tuple[str, ...]  # empty for any value, or for a list that only running the script would give
    default: object
    nargs: object
    variable: str | None  # the environment variable that gives its default
    largest: int | None  # the limit that the script puts on a number

    def takes(self, value: str) -> bool:
        """Return whether the script accepts this value, as far as its source shows."""
        if self.largest is not None and value.isdecimal():
            return int(value) <= self.largest
        return not self.choices or value in self.choices


@dataclass(frozen=True)
class ScriptVersion:
    """What one version of KoboldCpp takes, and what it does where the user has no say or said nothing."""

    options: Mapping[str, ScriptOption]  # by each spelling
    makefile: str
    adapter: str  # the source that hands the settings to llama.cpp
    split: str  # how it spreads a model over several GPUs by default
    ignores_vulkan_variable: bool  # it takes device 0 unless its flag names another
    guesses_layers: bool  # it chooses the number itself when --gpulayers is -1
    http_threads: int | None

    def default(self, name: str) -> str | None:
        """Return the default of a setting that is a number, or None if the script does not state one."""
        for spelling in KOBOLDCPP_FLAGS.setting(name).spellings:
            if option := self.options.get(spelling):
                return str(option.default) if isinstance(option.default, int) else None
        return None

    def offloads(self, layers: str | None, target: Target) -> bool:
        """Return whether it puts layers on the GPU with this value of --gpulayers, which is -1 or none."""
        if layers:
            return self.guesses_layers
        # Until autofit, it learnt of a Vulkan device's memory only from tools that are often missing.
        is_sure = target.backend != "vulkan" or "--autofit" in self.options
        return self.guesses_layers and self.default("gpulayers") == "-1" and is_sure

    def batch_in_effect(self, asked: int, target: Target) -> int:
        """Return how many tokens of a prompt it decodes at a time, given this --blasbatchsize."""
        has_blas = target.backend != "cpu" or host.IS_MACOS
        # Before v1.57, the flag counted only with a BLAS library or a GPU.
        if "int bbs" in self.adapter and (asked <= 0 or not has_blas):
            return 32 if "normalbatchsize" in self.adapter else 8
        if asked > 0:
            return asked
        unbatched = re.search(r"BatchSize<=0\)\s*\{\s*\w+ = (\d+)", self.adapter)
        return int(unbatched[1]) if unbatched else 1

    def in_effect(self, settings: Settings, target: Target) -> dict[str, str]:
        """Return the settings together with the defaults that can be read from the source."""
        on_cuda = target.backend in ("cuda", "hip")
        resolved = {}
        for name in ("contextsize", "blasbatchsize"):
            if default := self.default(name):
                resolved[name] = default
        switches = [*_TURNED_ON_BY_DEFAULT, "mmq"] if on_cuda else _TURNED_ON_BY_DEFAULT
        for name in switches:
            if self.can_set(name, "on"):
                resolved[name] = "on" if self.spell(name, "off") else "off"
        resolved["mmap"] = "off" if self.spell("mmap", "on") else "on"
        resolved |= {name: value for name, value in settings.items() if name != "splitmode"}
        if on_cuda and len(target.gpus) != 1:
            wanted = settings.get("splitmode", self.split)
            resolved["splitmode"] = wanted if self.can_set("splitmode", wanted) else self.split
        return resolved

    def command_line(self, settings: Settings, target: Target) -> list[str]:
        """Return the script's arguments. Raise `Broken` for what this version cannot do."""
        spelled = [self._backend_flag(target)]
        version = self
        if target.backend == "vulkan":
            # The two backends' flags exclude each other, so the words of --usecublas are out of reach.
            others = {flag: option for flag, option in self.options.items() if flag not in _CUDA_SPELLINGS}
            version = replace(self, options=others)
        for name, value in settings.items():
            words = version.spell(name, value)
            # Without a split, a number after --usecublas would hide the other GPUs.
            if name == "maingpu" and words == (CUDA_FLAG, value) and "tensor_split" not in settings:
                words = None
            # Versions that cannot choose their split still have to be measured: one of them changed it.
            if words is None and name != "splitmode":
                raise Broken(f"{SCRIPT} has no {' '.join(usual_spelling(name, value))}")
            spelled.append(words or ())
        arguments = join_flags(spelled)
        named_devices = tuple(arguments[1 : 1 + len(target.visible)])
        if target.backend == "vulkan" and self.ignores_vulkan_variable and named_devices != target.visible:
            raise Broken(f"{SCRIPT} cannot choose Vulkan device {','.join(target.visible)}")
        return arguments

    def can_set(self, name: str, value: str) -> bool:
        """Return whether this version can run with that value of a setting."""
        return self.spell(name, value) is not None

    def spell(self, name: str, value: str) -> _Words | None:
        """Return the words for a setting: none if this version does it by default, and None if it cannot."""
        if KOBOLDCPP_FLAGS.is_switch(name):
            return self._spell_switch(name, value)
        if flag := self._first_known(KOBOLDCPP_FLAGS.setting(name).spellings):
            if name == "smartcache" and not self.options[flag[0]].nargs:
                return flag  # At first it had no number of slots.
            if name == "quantkv":
                value = QUANTKV_NUMBERS.get(value, value)
            return (*flag, *_value_words(name, value)) if self.options[flag[0]].takes(value) else None
        # Before they had flags, these two were words after --usecublas.
        if name == "maingpu":
            return self._first_known([value])
        rows = self._first_known(["rowsplit"])
        if name == "splitmode" and rows:
            return {"row": rows, "layer": ()}.get(value)
        return None

    def _spell_switch(self, name: str, state: str) -> _Words | None:
        if flag := self._first_known(KOBOLDCPP_FLAGS.switch_spellings(name, state)):
            return flag
        # A version that has only a flag to turn it off has it on by default.
        if state == "off" or self._first_known(KOBOLDCPP_FLAGS.switch_spellings(name, "off")):
            return ()
        return None

    def _first_known(self, spellings: Iterable[str]) -> _Words | None:
        """Return the first spelling that the script takes, as a flag or as a word after --usecublas."""
        cuda = self.options.get(CUDA_FLAG)
        for spelling in spellings:
            if spelling.startswith("-") and spelling in self.options:
                return (spelling,)
            if cuda and spelling in cuda.choices:
                return (CUDA_FLAG, spelling)
        return None

    def _backend_flag(self, target: Target) -> _Words:
        """Return the words that name the target's backend, since newer versions would choose one."""
        if target.backend == "metal":
            return ()
        if target.backend == "cpu":
            return self._required(["--usecpu", "--noblas"])
        if target.backend != "vulkan":
            flag = self._required(_CUDA_SPELLINGS)
            # Some versions take the flag with no word after it for no flag at all.
            return self._first_known(["normal"]) or flag
        flag = self._required(["--usevulkan"])
        # Before v1.68, KoboldCpp overwrites GGML_VK_VISIBLE_DEVICES with what follows the flag, or with 0.
        if self.options["--usevulkan"].nargs == "?":
            if len(target.visible) > 1:
                raise Broken(f"{SCRIPT} can use only one Vulkan device")
        elif any(len(device) > 1 for device in target.visible):
            return flag  # it would read 10 as 1 and 0, and the variable says it right
        return (*flag, *target.visible)

    def _required(self, spellings: Sequence[str]) -> _Words:
        flag = self._first_known(spellings)
        if not flag:
            raise Broken(f"{SCRIPT} has no {spellings[0]}")
        return flag


@lru_cache(maxsize=64)
def script_at(repository: Repository, tree: str) -> ScriptVersion:
    """Read a tree's version of KoboldCpp. Raise `Broken` if its script is missing or is not Python."""
    script = repository.read(tree, SCRIPT)
    if script is None:
        raise Broken(f"there is no {SCRIPT}")
    loader = repository.read(tree, "expose.cpp") or ""
    threads = re.search(r"numThreads = (\d+)", script)
    version = ScriptVersion(
        options=_declared_options(script),
        makefile=repository.read(tree, "Makefile") or "",
        adapter=repository.read(tree, "gpttype_adapter.cpp") or "",
        split="layer",
        ignores_vulkan_variable=bool(re.search(r'GGML_VULKAN_DEVICE=|vulkan_info_str = "0"', loader)),
        guesses_layers=bool(re.search(r"args\.gpulayers *== *-1", script)),
        http_threads=int(threads[1]) if threads else None,
    )
    if version.can_set("splitmode", "row"):
        return version
    # Until there was a flag, it was rows, then llama.cpp's new default of layers, then rows again.
    header = repository.read(tree, "llama.h")
    has_only_rows = header is not None and "split_mode" not in header
    if has_only_rows or re.search(r"^[^/\n]*LLAMA_SPLIT_ROW", version.adapter, re.MULTILINE):
        return replace(version, split="row")
    return version


def usual_spelling(name: str, value: str) -> _Words:
    """Return a setting in the spelling that most versions share."""
    if KOBOLDCPP_FLAGS.is_switch(name):
        spelling = KOBOLDCPP_FLAGS.switch_spellings(name, value)[0]
        return (spelling,) if spelling.startswith("-") else (CUDA_FLAG, spelling)
    if (name, value) == ("splitmode", "row"):
        return (CUDA_FLAG, "rowsplit")
    return (KOBOLDCPP_FLAGS.setting(name).name, *_value_words(name, value))


def join_flags(spelled: Iterable[_Words]) -> list[str]:
    """Join settings into arguments. --usecublas comes once, since a second one would replace the first."""
    cuda: list[str] = []
    others: list[str] = []
    for words in spelled:
        if words[:1] == (CUDA_FLAG,):
            cuda += words
        else:
            others += words
    return [*dict.fromkeys(cuda), *others]


def _value_words(name: str, value: str) -> list[str]:
    return value.split() if KOBOLDCPP_FLAGS.valued(name).takes_several else [value]


@lru_cache(maxsize=32)
def _declared_options(source: str) -> Mapping[str, ScriptOption]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of the script's string escapes
            module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise Broken(f"{SCRIPT} is not valid Python ({error})") from error
    options: dict[str, ScriptOption] = {}
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "add_argument":
            options |= dict.fromkeys((str(_literal(name)) for name in call.args), _read_option(call))
    return options


def _read_option(call: ast.Call) -> ScriptOption:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    literals = {name: _literal(value) for name, value in keywords.items()}
    choices = literals.get("choices")
    default_code = ast.unparse(keywords["default"]) if "default" in keywords else ""
    variable = re.search(r"(?:getenv|environ\.get)\('(\w+)'", default_code)
    largest = re.search(r"type=check_range\(int, -?\d+, (\d+)\)", ast.unparse(call))
    return ScriptOption(
        choices=tuple(map(str, choices)) if isinstance(choices, list | tuple) else (),
        default=literals.get("default"),
        nargs=literals.get("nargs"),
        variable=variable[1] if variable else None,
        largest=int(largest[1]) if largest else None,
    )


def _literal(node: ast.expr) -> object:
    """Return the value of an expression, or None if only running the script would give it."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
