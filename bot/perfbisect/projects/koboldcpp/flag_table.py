"""The table of koboldcpp.py's flags.

Only flags that name a setting ever reach the script: those that shape a text model's speed. A row lists the
spellings from the oldest on, and which of them a version takes is read from its script. A spelling without a
hyphen is a word that follows --usecublas.
"""

from dataclasses import dataclass
from typing import Literal

from perfbisect.flags import NO_VALUE, FlagTable, FlagTopic, KnownFlag
from perfbisect.projects.llama_cpp.flag_tables import (
    GPU_SHARE,
    LAYER_COUNT,
    REAL_NUMBER,
    SMALL_NUMBER,
    TENSOR_OVERRIDES,
    TOKEN_COUNT,
)

CUDA_FLAG = "--usecublas"  # every version takes this spelling
# Every version with --quantkv takes these numbers, and only newer ones the names.
QUANTKV_NUMBERS = {"q8_0": "1", "q4_0": "2", "bf16": "3"}

_REAL = r"\d{1,12}(\.\d+)?(e[-+]?\d+)?"
_TEXT = r"[^-\s][^\n\0]{0,2000}"
_SPLIT_MODE = "layer|row|tensor"
_CACHE_TYPE = "[0-3]|b?f16|q[0-9]_[0-9]"
_SMALL_OR_AUTOMATIC = f"-1|{SMALL_NUMBER}"
_CUDA_BACKENDS = ("cuda", "hip")
_GPU_BACKENDS = (*_CUDA_BACKENDS, "vulkan", "metal", "sycl")


@dataclass(frozen=True, kw_only=True)
class KoboldFlag(KnownFlag):
    """A flag of koboldcpp.py. A row of this class itself is a flag that is never passed on."""

    cannot_show: str = ""  # what a run misses without it
    shapes_speed: bool = False  # so it is read from printed settings, and the user hears that it is left out


@dataclass(frozen=True, kw_only=True)
class BackendFlag(KoboldFlag):
    """A flag that tells which backend the user had in mind. The target decides which one runs."""

    backends: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SettingFlag(KoboldFlag):
    """A flag that is passed on."""

    only_on: tuple[str, ...] = ()  # the backends on which it means something; empty for all
    bench_flag: str = ""  # the flag of llama-bench that takes the same value
    affects_bench: bool = True  # llama-bench sizes its context to the test, and never reuses or shifts it
    for_conversations: bool = False  # it is passed on only with --workload chat or --replay


@dataclass(frozen=True, kw_only=True)
class ValuedFlag(SettingFlag):
    """A setting with a value. Its `in_comment` narrows `values` to what is safe from a stranger."""

    values: str = r"-?\d{1,9}"  # the pattern of all its values, joined by spaces
    example: str = "4"
    unset: tuple[str, ...] = ()  # the values that leave the choice to KoboldCpp
    bare: str = ""  # what the flag means without a value
    takes_several: bool = False
    names_file: bool = False  # it is passed on only if that is here, since KoboldCpp would download a URL


@dataclass(frozen=True, kw_only=True)
class SwitchFlag(SettingFlag):
    """One side of a switch. A version that spells only one side does the other by default."""

    state: Literal["on", "off"] = "on"


class _KoboldTable(FlagTable[KoboldFlag]):
    def setting(self, name: str) -> SettingFlag:
        """Return the row of a setting. A switch may have two, of which this is the first."""
        return next(row for row in self.rows if isinstance(row, SettingFlag) and row.setting == name)

    def valued(self, name: str) -> ValuedFlag:
        """Return the row of a setting that is no switch."""
        row = self.setting(name)
        assert isinstance(row, ValuedFlag)
        return row

    def is_switch(self, name: str) -> bool:
        """Return whether the setting with this name is either on or off."""
        return any(isinstance(row, SwitchFlag) and row.setting == name for row in self.rows)

    def switch_spellings(self, name: str, state: str) -> tuple[str, ...]:
        """Return the spellings that turn a switch "on" or "off". Some switches have only one side."""
        for row in self.rows:
            if isinstance(row, SwitchFlag) and (row.setting, row.state) == (name, state):
                return row.spellings
        return ()


KOBOLDCPP_FLAGS = _KoboldTable(
    "koboldcpp.py",
    [
        BackendFlag(
            f"{CUDA_FLAG} --usecuda --usehipblas",
            "((normal|all|lowvram|mmq|nommq|rowsplit|[0-9])( |$))*",
            takes_words=True,
            backends=_CUDA_BACKENDS,
        ),
        BackendFlag("--usevulkan", "([0-9]( |$))*", backends=("vulkan",)),
        BackendFlag("--usecpu", NO_VALUE, backends=("cpu",)),
        BackendFlag("--noblas", NO_VALUE, backends=("cpu", "metal")),
        ValuedFlag(
            "--threads -t", _SMALL_OR_AUTOMATIC, about=FlagTopic.THREADS, setting="threads", unset=("-1", "0")
        ),
        ValuedFlag(
            "--blasthreads --batchthreads --threadsbatch --threads-batch",
            SMALL_NUMBER,
            setting="blasthreads",
            unset=("0",),
        ),
        ValuedFlag(
            "--contextsize --ctx-size -c",
            TOKEN_COUNT,
            setting="contextsize",
            affects_bench=False,
            example="4096",
        ),
        ValuedFlag(
            "--blasbatchsize --batchsize --batch-size -b",
            f"-1|{TOKEN_COUNT}",
            about=FlagTopic.BATCH_SIZE,
            setting="blasbatchsize",
            example="512",
        ),
        ValuedFlag(
            "--gpulayers --gpu-layers --n-gpu-layers -ngl",
            LAYER_COUNT,
            about=FlagTopic.GPU_LAYERS,
            setting="gpulayers",
            only_on=_GPU_BACKENDS,
            bench_flag="-ngl",
            bare="1",
        ),
        ValuedFlag(
            "--tensor_split --tensorsplit --tensor-split -ts",
            f"{GPU_SHARE}([ ,/]{GPU_SHARE})*",
            setting="tensor_split",
            only_on=_GPU_BACKENDS,
            values=f"{_REAL}( {_REAL})*",
            example="49 25",
            takes_several=True,
        ),
        ValuedFlag(
            "--maingpu --main-gpu -mg",
            _SMALL_OR_AUTOMATIC,
            setting="maingpu",
            only_on=_GPU_BACKENDS,
            bench_flag="-mg",
            example="1",
            unset=("-1",),
        ),
        ValuedFlag(
            "--splitmode --split-mode -sm",
            _SPLIT_MODE,
            family="rowsplit",
            about=FlagTopic.SPLIT_MODE,
            setting="splitmode",
            only_on=_CUDA_BACKENDS,
            bench_flag="-sm",
            values=_SPLIT_MODE,
            example="row",
        ),
        ValuedFlag(
            "--ropeconfig",
            f"{REAL_NUMBER}( {REAL_NUMBER})?",
            setting="ropeconfig",
            values=f"{_REAL}( {_REAL})?",
            example="0.5 10000",
            unset=("0 10000", "0.0 10000.0"),
            takes_several=True,
        ),
        ValuedFlag(
            "--overridenativecontext",
            TOKEN_COUNT,
            setting="overridenativecontext",
            example="8192",
            unset=("0",),
        ),
        ValuedFlag(
            "--quantkv",
            _CACHE_TYPE,
            about=FlagTopic.CACHE_TYPE,
            setting="quantkv",
            values=_CACHE_TYPE,
            example="1",
            unset=("0", "f16"),
        ),
        ValuedFlag(
            "--moecpu --n-cpu-moe -ncmoe",
            f"|{SMALL_NUMBER}",
            about=FlagTopic.EXPERTS_ON_CPU,
            setting="moecpu",
            bench_flag="-ncmoe",
            unset=("0",),
            bare="999",
        ),
        ValuedFlag(
            "--moeexperts", _SMALL_OR_AUTOMATIC, about=FlagTopic.EXPERTS, setting="moeexperts", unset=("-1",)
        ),
        ValuedFlag(
            "--overridetensors --override-tensor -ot",
            TENSOR_OVERRIDES,
            about=FlagTopic.TENSOR_PLACEMENT,
            setting="overridetensors",
            bench_flag="-ot",
            values=_TEXT,
            example="exps=CPU",
        ),
        # Its value is free text, so a comment may not pass it.
        ValuedFlag(
            "--overridekv --override-kv",
            setting="overridekv",
            values=_TEXT,
            example="llama.expert_used_count=int:2",
        ),
        ValuedFlag(
            "--parallelrequests --continuous-batching --contbatch",
            SMALL_NUMBER,
            setting="parallelrequests",
            unset=("0", "1"),
        ),
        SwitchFlag("mmq", about=FlagTopic.KERNELS, setting="mmq", only_on=_CUDA_BACKENDS, bench_flag="-mmq"),
        SwitchFlag("nommq --nommq", NO_VALUE, about=FlagTopic.KERNELS, setting="mmq", state="off"),
        SwitchFlag(
            "--lowvram lowvram -nkvo --no-kv-offload",
            NO_VALUE,
            about=FlagTopic.KERNELS,
            setting="lowvram",
            only_on=_GPU_BACKENDS,
            bench_flag="-nkvo",
        ),
        SwitchFlag(
            "--flashattention --flash-attn -fa",
            NO_VALUE,
            about=FlagTopic.FLASH_ATTENTION,
            setting="flashattention",
            bench_flag="-fa",
        ),
        SwitchFlag(
            "--noflashattention --no-flash-attn -nofa",
            NO_VALUE,
            about=FlagTopic.FLASH_ATTENTION,
            setting="flashattention",
            state="off",
        ),
        SwitchFlag("--usemmap", NO_VALUE, about=FlagTopic.LOADING, setting="mmap", bench_flag="-mmp"),
        SwitchFlag("--nommap --no-mmap", NO_VALUE, about=FlagTopic.LOADING, setting="mmap", state="off"),
        SwitchFlag("--usemlock --mlock", NO_VALUE, about=FlagTopic.LOADING, setting="mlock"),
        SwitchFlag("--useswa", NO_VALUE, setting="swa"),
        SwitchFlag("--noswa --swa-full", NO_VALUE, setting="swa", state="off"),
        SwitchFlag("--pipelineparallel", NO_VALUE, setting="pipelineparallel"),
        SwitchFlag("--nopipelineparallel", NO_VALUE, setting="pipelineparallel", state="off"),
        SwitchFlag(
            "--noshift --no-context-shift", NO_VALUE, setting="shift", affects_bench=False, state="off"
        ),
        SwitchFlag("--nofastforward", NO_VALUE, setting="fastforward", affects_bench=False, state="off"),
        SwitchFlag("--smartcontext", NO_VALUE, setting="smartcontext", affects_bench=False),
        SwitchFlag("--usemtp", NO_VALUE, about=FlagTopic.SPECULATION, setting="usemtp"),
        SwitchFlag("--autofit --fit -fit", NO_VALUE, setting="autofit", only_on=_GPU_BACKENDS),
        SwitchFlag("--jinja", NO_VALUE, setting="jinja", for_conversations=True),
        SwitchFlag(
            "--jinja_tools --jinja-tools --jinjatools",
            NO_VALUE,
            setting="jinja_tools",
            for_conversations=True,
        ),
        ValuedFlag(
            "--smartcache",
            f"|{SMALL_NUMBER}",
            about=FlagTopic.PROMPT_CACHE,
            setting="smartcache",
            for_conversations=True,
            unset=("0",),
            bare="1",
        ),
        ValuedFlag(
            "--draftmodel --model-draft -md",
            about=FlagTopic.SPECULATION,
            setting="draftmodel",
            is_essential=True,
            cannot_show="speculative decoding",
            for_conversations=True,
            values=_TEXT,
            example="draft.gguf",
            names_file=True,
        ),
        ValuedFlag(
            "--draftamount --draft-max --draft-n", SMALL_NUMBER, setting="draftamount", for_conversations=True
        ),
        ValuedFlag(
            "--mmproj",
            setting="mmproj",
            cannot_show="reading images",
            for_conversations=True,
            values=_TEXT,
            example="mmproj.gguf",
            names_file=True,
        ),
        # The rest is never passed on. Each gets a notice, even in a range that is older than the flag.
        KoboldFlag("--sdmodel", cannot_show="making images"),
        KoboldFlag("--useclblast", cannot_show="CLBlast", shapes_speed=True),
        KoboldFlag("--noavx2", cannot_show="the build for old processors", shapes_speed=True),
        KoboldFlag("--lora", is_essential=True, shapes_speed=True),
        KoboldFlag("--highpriority", shapes_speed=True),
        KoboldFlag("--failsafe", shapes_speed=True),
        KoboldFlag("--config", is_essential=True),
        KoboldFlag("--model -m"),
        KoboldFlag("--benchmark"),
        KoboldFlag("--launch"),
        KoboldFlag("--host"),
        KoboldFlag("--port"),
        KoboldFlag("--remotetunnel"),
        KoboldFlag("--ssl"),
        KoboldFlag("--onready"),
        KoboldFlag("--password"),
        KoboldFlag("--adminpassword"),
        KoboldFlag("--hordekey"),
        KoboldFlag("--quiet"),
        KoboldFlag("--multiuser"),
    ],
)
