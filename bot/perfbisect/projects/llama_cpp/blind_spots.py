"""Notices of what llama.cpp's flags ask for that the target, the model or the workload cannot show.

llama-bench spells these flags as the server does, so the server's table serves both.
"""

import re
from collections.abc import Mapping, Sequence

from perfbisect.flags import Flag, FlagTopic, split_flags
from perfbisect.machine.targets import Target
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.ggml_runtime import backend_of
from perfbisect.projects.llama_cpp.flag_tables import SERVER_FLAGS, Role

_DEVICE = re.compile(r"\b(CUDA|ROCm|Vulkan|SYCL|MTL)(\d+)\b")
_ONLY_IN_A_CHAT = {FlagTopic.CHAT: "chat templates", FlagTopic.PROMPT_CACHE: "reused prompts"}
_ONLY_IN_A_REPLAY = {FlagTopic.IMAGES: "images", FlagTopic.RERANKING: "reranking"}
_FAR_SIDE = (
    "With --rpc, only this side is built for each commit. The far side's rpc-server is not rebuilt, so this "
    "run cannot show a change in what it computes, and a commit with another RPC protocol cannot use it."
)


def uses_rpc(args: Sequence[str]) -> bool:
    """Return whether the arguments put a part of the model on another machine."""
    return any(SERVER_FLAGS.name_of(flag.name) == "-rpc" for flag in split_flags(args))


def target_blind_spots(target: Target, args: Sequence[str]) -> list[str]:
    """Return notices of the flags that need GPUs or devices which the target lacks."""
    if uses_rpc(args):
        return [_FAR_SIDE]  # the far side's devices are not known
    flags = _by_passed_name(args)
    asking = dict.fromkeys(flag.name for flag in flags if flag.values not in (["0"], ["none"], ["off"]))
    for_a_gpu = ", ".join(name for name in asking if SERVER_FLAGS.has_role(name, Role.NEEDS_GPU))
    for_several = ", ".join(name for name in asking if SERVER_FLAGS.has_role(name, Role.NEEDS_SEVERAL_GPUS))
    notices = []
    if target.backend == "cpu" and for_a_gpu:
        notices.append(
            f"Target {target.name} runs on the CPU, so it cannot show what {for_a_gpu} does on a GPU. "
            "Choose one with --backend or --target."
        )
    elif len(target.gpus) == 1 and for_several:
        notices.append(
            f"Target {target.name} has one GPU, so it cannot show what {for_several} does on several."
        )
    if absent := ", ".join(_absent_devices(target, flags)):
        notices.append(f"Target {target.name} has no device {absent}, so launches will fail. Name its own.")
    return notices


def model_blind_spots(model: ModelChoice, args: Sequence[str]) -> list[str]:
    """Return notices of the flags that act on experts, if the model has none."""
    on_experts = []
    for name, values, _ in _by_passed_name(args):
        moves_experts = SERVER_FLAGS.is_about(name, FlagTopic.EXPERTS_ON_CPU) and values != ["0"]
        if moves_experts or (name == "-ot" and "exps" in "".join(values)):
            on_experts.append(name)
    return model.notices_on_experts(on_experts)


def request_blind_spots(names: Sequence[str], *, is_chat: bool) -> list[str]:
    """Return a notice of those of the server's flags that do not act on the requests that are measured."""
    notices = []
    if not is_chat and (unused := _unused_topics(names, _ONLY_IN_A_CHAT)):
        notices.append(
            f"Each request is a new, plain text, so this run cannot show a change in {unused}. "
            "--workload chat can."
        )
    if unused := _unused_topics(names, _ONLY_IN_A_REPLAY):
        notices.append(
            f"The requests only ask for text, so this run cannot show a change in {unused}. --replay can."
        )
    return notices


def _unused_topics(names: Sequence[str], topics: Mapping[FlagTopic, str]) -> str:
    unused = []
    for subject, description in topics.items():
        if flags := [name for name in dict.fromkeys(names) if SERVER_FLAGS.is_about(name, subject)]:
            unused.append(f"{description} ({', '.join(flags)})")
    return " or ".join(unused)


def _by_passed_name(args: Sequence[str]) -> list[Flag]:
    return [Flag(SERVER_FLAGS.passed_name(flag.name), flag.values) for flag in split_flags(args)]


def _absent_devices(target: Target, flags: Sequence[Flag]) -> list[str]:
    naming_devices = " ".join(" ".join(flag.values) for flag in flags if flag.name in ("-dev", "-ot"))
    absent = []
    for device in _DEVICE.finditer(naming_devices):
        is_beyond_the_last = 0 < len(target.gpus) <= int(device[2])
        if backend_of(device[1]) != target.backend or is_beyond_the_last:
            absent.append(device[0])
    return list(dict.fromkeys(absent))
