"""The settings that KoboldCpp prints, at its start or after its benchmark, as flags."""

import re
from collections.abc import Iterator

from perfbisect.flags import Flag
from perfbisect.projects.koboldcpp.known import BACKEND_FLAGS, SPELLINGS, VALUED

# `Threads=8` in the benchmark's line, `threads=8` in argparse's Namespace, `'threads': 8` in a dict or JSON.
_SETTING = re.compile(
    r"""(?<![\w-])(\w+)(?:=|["']?: (?=\S)(?!\w+=))(\[[^\]]{0,999}\]|'[^']*'|"[^"]*"|[^\s,)}]*)"""
)
_BENCHMARK_NAMES = {
    "cublas_args": "usecublas",
    "cuda_args": "usecublas",
    "kvcache": "quantkv",
    "layers": "gpulayers",
    "maxctx": "contextsize",
}
_KNOWN = {*BACKEND_FLAGS, *SPELLINGS, "--nommq"}
_SHAPE_SPEED = (
    "--noavx2",
    "--highpriority",
    "--failsafe",
    "--useclblast",
    "--draftmodel",
    "--mmproj",
    "--lora",
)
_UNSET = ("", "none", "null", "false")


def is_printed(text: str) -> bool:
    return any(_flag_of(key) in (*_KNOWN, *_SHAPE_SPEED) for key, _ in _SETTING.findall(text))


def printed_flags(text: str) -> Iterator[Flag]:
    """Only those that shape the speed. The rest is many dozen defaults, and may hold passwords."""
    printed = {_flag_of(key): value for key, value in _SETTING.findall(text)}
    for flag, value in printed.items():
        plain = value.strip("[]'\" \n")
        if (flag, plain.lower()) == ("--flashattention", "false") and "--noflashattention" not in printed:
            yield Flag("--noflashattention", [])  # it is on by default from v1.107
        elif (flag, plain.lower()) == ("--gpulayers", "autofit"):
            yield Flag("--autofit", [])
        elif flag == "--genamount":
            yield Flag("--benchmark", [])
        elif plain.lower() in _UNSET and not (value == "[]" and flag in BACKEND_FLAGS):
            continue
        elif flag in ("--model", "--model_param"):
            yield Flag("--model", [plain])
        elif flag in (*_KNOWN, *_SHAPE_SPEED) and (flag, plain) != ("--splitmode", "layer"):
            values = re.findall(r"[^\s,'\"]+", plain) if value.startswith("[") else [plain]
            if not (flag[2:] in VALUED and " ".join(values) in VALUED[flag[2:]].unset):
                yield Flag(flag, [] if plain.lower() == "true" else values)


def _flag_of(key: str) -> str:
    return "--" + _BENCHMARK_NAMES.get(key.lower(), key.lower())
