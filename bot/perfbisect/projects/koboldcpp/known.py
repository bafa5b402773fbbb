"""The settings that may reach koboldcpp.py: those that shape a text model's speed, and nothing else."""

from dataclasses import dataclass

_WHOLE = r"-?\d{1,9}"
_REAL = r"\d{1,12}(\.\d+)?(e[-+]?\d+)?"
_TEXT = r"[^-\s][^\n\0]{0,2000}"


@dataclass(frozen=True)
class Valued:
    flags: tuple[str, ...]  # the first is the oldest, and names the setting
    pattern: str = _WHOLE  # of all its values, joined by spaces
    example: str = "4"
    unset: tuple[str, ...] = ()  # values that leave the choice to KoboldCpp
    bare: str = ""  # what the flag means with no value


@dataclass(frozen=True)
class Switch:
    """Each side lists flags, and words that follow --usecublas. A version that has only the
    spelling of one side does the other by default."""

    on: tuple[str, ...] = ()
    off: tuple[str, ...] = ()


VALUED = {
    setting.flags[0].removeprefix("--"): setting
    for setting in (
        Valued(("--threads", "-t"), unset=("-1", "0")),
        Valued(("--blasthreads", "--batchthreads", "--threadsbatch", "--threads-batch"), unset=("0",)),
        Valued(("--contextsize", "--ctx-size", "-c"), example="4096"),
        Valued(("--blasbatchsize", "--batchsize", "--batch-size", "-b"), example="512"),
        Valued(("--gpulayers", "--gpu-layers", "--n-gpu-layers", "-ngl"), bare="1"),
        Valued(("--tensor_split", "--tensorsplit", "--tensor-split", "-ts"), f"{_REAL}( {_REAL})*", "49 25"),
        Valued(("--maingpu", "--main-gpu", "-mg"), example="1", unset=("-1",)),
        Valued(("--splitmode", "--split-mode", "-sm"), "layer|row|tensor", "row"),
        Valued(("--ropeconfig",), f"{_REAL}( {_REAL})?", "0.5 10000", ("0 10000", "0.0 10000.0")),
        Valued(("--overridenativecontext",), example="8192", unset=("0",)),
        Valued(("--quantkv",), r"[0-3]|b?f16|q\d_\d", "1", ("0", "f16")),
        Valued(("--moecpu", "--n-cpu-moe", "-ncmoe"), unset=("0",), bare="999"),
        Valued(("--moeexperts",), unset=("-1",)),
        Valued(("--overridetensors", "--override-tensor", "-ot"), _TEXT, "exps=CPU"),
        Valued(("--overridekv", "--override-kv"), _TEXT, "llama.expert_used_count=int:2"),
        Valued(("--parallelrequests", "--continuous-batching", "--contbatch"), unset=("0", "1")),
    )
}
SWITCHES = {
    "mmq": Switch(("mmq",), ("nommq", "--nommq")),
    "lowvram": Switch(("--lowvram", "lowvram", "-nkvo", "--no-kv-offload")),
    "flashattention": Switch(
        ("--flashattention", "--flash-attn", "-fa"), ("--noflashattention", "--no-flash-attn", "-nofa")
    ),
    "mmap": Switch(("--usemmap",), ("--nommap", "--no-mmap")),
    "mlock": Switch(("--usemlock", "--mlock")),
    "swa": Switch(("--useswa",), ("--noswa", "--swa-full")),
    "pipelineparallel": Switch(("--pipelineparallel",), ("--nopipelineparallel",)),
    "shift": Switch(off=("--noshift", "--no-context-shift")),
    "fastforward": Switch(off=("--nofastforward",)),
    "smartcontext": Switch(("--smartcontext",)),
    "usemtp": Switch(("--usemtp",)),
    "autofit": Switch(("--autofit", "--fit", "-fit")),
}
# Each flag's oldest spelling, by any.
SPELLINGS = {
    flag: names[0]
    for names in (
        *(setting.flags for setting in VALUED.values()),
        *(side for switch in SWITCHES.values() for side in (switch.on, switch.off)),
    )
    for flag in names
    if flag.startswith("-") and names[0].startswith("-")
}
CUDA_FLAGS = ("--usecublas", "--usecuda", "--usehipblas")
# The target decides the backend. These say which one the user had in mind.
BACKEND_FLAGS = {
    **dict.fromkeys(CUDA_FLAGS, ("cuda", "hip")),
    "--usevulkan": ("vulkan",),
    "--usecpu": ("cpu",),
    "--noblas": ("cpu", "metal"),
}
CUDA_ONLY = ("mmq", "splitmode")
GPU_ONLY = (*CUDA_ONLY, "lowvram", "autofit", "gpulayers", "tensor_split", "maingpu")
