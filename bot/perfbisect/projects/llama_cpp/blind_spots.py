"""What llama.cpp's flags ask for that the target, the model or the workload cannot show."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfbisect.flags import Flag, split_flags, words_of
from perfbisect.machine.targets import Target
from perfbisect.models import traits
from perfbisect.models.choice import ModelChoice
from perfbisect.options import WorkloadOptions
from perfbisect.projects.llama_cpp.devices import backend_of
from perfbisect.projects.llama_cpp.server_flags import ServerFlags, first_spelling, parse_flags
from perfbisect.projects.llama_cpp.server_spelling import CHAT_FLAGS, PROMPT_CACHE_FLAGS
from perfbisect.workloads.sizes import Sizes
from perfbisect.workloads.workload import Workload

DRAFT_MODEL = re.compile(r"-md|--model-draft|--spec-draft-model")
SPECULATION = re.compile(r"--spec-.*|.*draft.*|-(md|hfr?d|ngld|devd|cd|ct[kv]d|otd|n?cmoed|td|tbd)")
_SEVERAL_GPUS = ("-ts", "-sm", "-mg")
_ANY_GPU = (*_SEVERAL_GPUS, "-ngl", "-dev", "-ot", "-nkvo", "-ncmoe", "-cmoe", "--cpu-moe", "-fit", "-fitt")
_DEVICE = re.compile(r"\b(CUDA|ROCm|Vulkan|SYCL|MTL)(\d+)\b")
_FAR_SIDE = (
    "With --rpc, only this side is built for each commit. The far side's rpc-server is not rebuilt, so this "
    "run cannot show a change in what it computes, and a commit with another RPC protocol cannot use it."
)


def names_a_draft(flag: str) -> bool:
    return bool(DRAFT_MODEL.fullmatch(flag)) or flag in ("-hfd", "-hfrd")


def of_target(target: Target, args: Sequence[str]) -> Iterator[str]:
    flags = [(first_spelling(name), values) for name, values, _ in split_flags(args)]
    if any(name in ("-rpc", "--rpc") for name, _ in flags):
        yield _FAR_SIDE
        return  # the far side's devices are not known
    asking = dict.fromkeys(name for name, values in flags if values not in (["0"], ["none"], ["off"]))
    if target.backend == "cpu" and (idle := [name for name in asking if name in _ANY_GPU]):
        yield (
            f"Target {target.name} runs on the CPU, so it cannot show what {', '.join(idle)} does on a GPU. "
            "Choose one with --backend or --target."
        )
    elif len(target.gpus) == 1 and (idle := [name for name in asking if name in _SEVERAL_GPUS]):
        yield f"Target {target.name} has one GPU, so it cannot show what {', '.join(idle)} does on several."
    named = _DEVICE.finditer(" ".join(x for name, values in flags if name in ("-dev", "-ot") for x in values))
    absent = dict.fromkeys(
        device[0]
        for device in named
        if backend_of(device[1]) != target.backend or 0 < len(target.gpus) <= int(device[2])
    )
    if absent:
        yield f"Target {target.name} has no device {', '.join(absent)}, so launches will fail. Name its own."


def of_model(model: ModelChoice, args: Sequence[str]) -> list[str]:
    def acts_on_experts(name: str, values: list[str]) -> bool:
        return (name in ("-ncmoe", "-cmoe", "--cpu-moe") and values != ["0"]) or (
            name == "-ot" and "exps" in "".join(values)
        )

    flags = ((first_spelling(name), values) for name, values, _ in split_flags(args))
    return traits.without_experts(model, [flag[0] for flag in flags if acts_on_experts(*flag)])


def of_server(server: Workload, flags: ServerFlags) -> Iterator[str]:
    yield from of_target(server.target, server.options.args)
    unused = {"chat templates": CHAT_FLAGS, "reused prompts": PROMPT_CACHE_FLAGS}
    unused |= {"images": re.compile("-mm|--mmproj"), "reranking": re.compile("--rerank(ing)?")}
    found = {
        what: names
        for what, pattern in unused.items()
        if (names := [*filter(pattern.fullmatch, dict(flags.given))])
    }
    if found:
        listed = " or ".join(f"{what} ({', '.join(names)})" for what, names in found.items())
        yield f"Each request is a new, plain text, so this run cannot show a change in {listed}."
    slots, concurrency = flags.count("-np"), server.options.concurrency
    if slots > 1 and not concurrency:
        yield f"Requests go one at a time, so all slots but one are idle. Add --concurrency {slots}."


def server_options_for(server: Workload, model: ModelChoice) -> tuple[WorkloadOptions, list[str]]:
    """Changed where the server would not start or answer with this model."""
    options, flags, sizes = server.options, parse_flags(server.options.args), Sizes.of(server)
    given, notices = split_flags(options.args), of_model(model, options.args)
    wants_mtp = any(name == "--spec-type" and "mtp" in "".join(values) for name, values in flags.given)
    has_draft = any(names_a_draft(name) for name, _ in flags.given)
    if wants_mtp and not has_draft and traits.lacks_mtp_layers(model):
        given = [flag for flag in given if not SPECULATION.fullmatch(first_spelling(flag.name))]
        notices.append(
            f"{model.name} has no MTP layers, so this run cannot show speculative decoding, and --spec-type "
            "and its other flags are left out. Give the real model with --model."
        )
    if sizes.embeds and traits.lacks_pooling(model):
        is_pooled = "--pooling" in flags
        given += [Flag("--pooling", ["mean"])] * (not is_pooled)
        notices.append(
            f"{model.name} is no embedding model, so this run cannot show a change that only those have. "
            "Give one with --model." + " Servers that have it get `--pooling mean`." * (not is_pooled)
        )
    if 0 < (trained := traits.trained_context(model)) < sizes.context and not sizes.takes_whole_text:
        if sizes.embeds:
            options = replace(options, prompt_tokens=sizes.within(trained).prompt)
            notices.append(
                f"The text is cut to {options.prompt_tokens} tokens, the most that the model takes."
            )
        else:
            given += [Flag("-c", [str(sizes.roomy_context * sizes.concurrency)])] * ("-c" not in flags)
            notices.append(
                f"{model.name} was trained on a context of {trained} tokens. Servers are given a longer one, "
                f"but newer ones refuse {sizes}. If so, lower --prompt-tokens."
            )
    return replace(options, args=words_of(given)), notices
