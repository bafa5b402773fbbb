"""The workload arguments that a comment may pass: settings, and never a path, address or variable."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from perfbisect.config import GithubTable
from perfbisect.errors import BadInput
from perfbisect.flags import is_flag, split_flags
from perfbisect.pasted.command import OPS

_NOTHING = ""
_SMALL = "[0-9]{1,3}"
_TOKENS = "[0-9]{1,7}"
_LAYERS = "-1|[0-9]{1,5}"
_REAL = r"-?[0-9]{0,9}\.?[0-9]{1,9}"
_SHARE = rf"{_SMALL}(\.{_SMALL})?"
_BIT = "0|1"
_TRISTATE = "(?i:0|1|on|off|auto|true|false|enabled|disabled)"
_CACHE = "f32|f16|bf16|q8_0|q4_0|q4_1|iq4_nl|q5_0|q5_1"
_SPLIT = "none|layer|row|tensor"
_DEVICE = "(CUDA|ROCm|Vulkan|SYCL|MTL)[0-9]{1,2}"
# A pattern of tensor names, and a buffer type of this machine's own.
_OVERRIDE = rf"([\w.,()|*+?^$\\\[\]{{}}:-]{{1,300}}=(CPU|{_DEVICE}|(CUDA|ROCm|Vulkan)_Host)(;|,|$)){{1,20}}"
_LOAD = r"auto|none|mmap|mlock|mmap\+mlock|dio"

# Spellings of a flag: the pattern of the words after it, joined by spaces.
_LLAMA_CPP = {
    "-b --batch-size": _TOKENS,
    "-ub --ubatch-size": _TOKENS,
    "-t --threads": _SMALL,
    "-ngl --n-gpu-layers --gpu-layers": f"{_LAYERS}|all|auto",
    "-ot --override-tensor": _OVERRIDE,
    "-fitt --fit-target": f"{_TOKENS}(,{_TOKENS})*",
    "-fitc --fit-ctx": _TOKENS,
    "--numa": "distribute|isolate|numactl",
    "-ncmoe --n-cpu-moe": _SMALL,
    "-mg --main-gpu": _SMALL,
    "-sm --split-mode": _SPLIT,
    "-ctk --cache-type-k": _CACHE,
    "-ctv --cache-type-v": _CACHE,
    "-lm --load-mode": _LOAD,
    "--poll": _SMALL,
}
_BENCH = _LLAMA_CPP | {
    "-p --n-prompt": _TOKENS,
    "-n --n-gen": _TOKENS,
    "-d --n-depth": _TOKENS,
    "-pg": f"{_TOKENS},{_TOKENS}",
    "-r --repetitions": "[1-9][0-9]?",
    "-fa --flash-attn": _TRISTATE,
    "-ts --tensor-split": f"{_SHARE}(/{_SHARE})*",
    "-dev --device": f"{_DEVICE}(/{_DEVICE})*",
    "-nkvo --no-kv-offload": _BIT,
    "-nopo --no-op-offload": _BIT,
    "-mmp --mmap": _BIT,
    "-mmq --mul-mat-q": _BIT,
    "-dio --direct-io": _BIT,
    "-embd --embeddings": _BIT,
    "--no-host": _BIT,
    "--no-warmup": _NOTHING,
}
_SERVER = _LLAMA_CPP | {
    "-c --ctx-size": _TOKENS,
    "-np --parallel": f"-1|{_SMALL}",
    "-fit --fit": "on|off",
    "--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty": _REAL,
    "--frequency-penalty --repeat-last-n --dry-multiplier --mirostat": _REAL,
    "--spec-type": "[a-z0-9,-]{1,60}",
    "--spec-draft-n-max --spec-draft-n-min --spec-draft-p-min --draft-max --draft-min": _REAL,
    "--rope-scaling": "none|linear|yarn",
    "--rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --poll-batch": _REAL,
    "-cram --cache-ram --cache-reuse -ctxcp --ctx-checkpoints": f"-1|{_TOKENS}",
    "--pooling": "none|mean|cls|last",
    "--embedding --embeddings --jinja --no-jinja -bs --backend-sampling": _NOTHING,
    "--mmap -dio --direct-io --no-direct-io --no-host --no-repack --no-kv-unified": _NOTHING,
    "-tb --threads-batch": _SMALL,
    "-fa --flash-attn": f"|{_TRISTATE}",
    "-ts --tensor-split": f"{_SHARE}([,/]{_SHARE})*",
    "-dev --device": f"{_DEVICE}(,{_DEVICE})*",
    "-nkvo --no-kv-offload": _NOTHING,
    "-cmoe --cpu-moe": _NOTHING,
    "-cb --cont-batching -nocb --no-cont-batching": _NOTHING,
    "-kvu --kv-unified": _NOTHING,
    "--mlock --no-mmap --no-op-offload --no-warmup --swa-full": _NOTHING,
}
_KOBOLDCPP = {
    "--usecublas --usecuda --usehipblas": "((normal|lowvram|mmq|nommq|rowsplit|[0-9])( |$))*",
    "--usevulkan": "([0-9]( |$))*",
    "--gpulayers": _LAYERS,
    "--overridetensors": _OVERRIDE,
    "--ropeconfig": f"{_REAL}( {_REAL})?",
    "--moeexperts --parallelrequests": _SMALL,
    "--usecpu --autofit --usemtp --smartcontext": _NOTHING,
    "--tensor_split": f"{_SHARE}( {_SHARE})*",
    "--splitmode": "layer|row|tensor",
    "--contextsize": _TOKENS,
    "--blasbatchsize --batchsize": f"-1|{_TOKENS}",
    "--threads --blasthreads --maingpu": _SMALL,
    "--moecpu": f"|{_SMALL}",
    "--quantkv": f"[0-2]|{_CACHE}",
    "--flashattention --noflashattention --nommq --lowvram --noshift --nofastforward": _NOTHING,
    "--usemmap --nommap --usemlock --useswa --noswa --pipelineparallel --nopipelineparallel": _NOTHING,
}
_OPERATION = r"\w{1,40}(\([\w.,=\[\]-]{0,300}\))?"
_OPS = {
    "-o": f"(?a){_OPERATION}(,{_OPERATION})*",
    # Few repeats and choices, and no repeated group, or matching could take hours.
    "-p": r"(?a)(?!.*\)[*+?])(?!([^*+?]*[*+?]){5})(?!([^|]*\|){17})[\w.,=()|*+?^$\\\[\]-]{1,300}",
    "-b": f"CPU|Metal|{_DEVICE}",
}
_PROGRAMS = {"llama-bench": _BENCH, "llama-server": _SERVER, "koboldcpp.py": _KOBOLDCPP, OPS: _OPS}
# Whatever a pattern in the config lets through, it is still no path, address or shell text.
_PLAIN = re.compile(r"(?!.*\.\.)(-?\w[\w.,:+= -]*)?", re.ASCII)


@dataclass(frozen=True)
class _Rule:
    setting: str
    values: re.Pattern[str]
    lists: bool = False  # each value between commas is a test of its own


def allowed_arguments(words: Sequence[str], program: str, table: GithubTable) -> list[str]:
    """`words` in their plain spelling, or `BadInput`. A custom project has only the config's flags."""
    rules = {
        flag: _Rule(spellings, re.compile(values), program == "llama-bench" and flag != "-pg")
        for spellings, values in _PROGRAMS.get(program, {}).items()
        for flag in spellings.split()
    } | {flag: _Rule(flag, values, program == "llama-bench") for flag, values in table.args.items()}
    words = words[1:] if program == OPS and "perf" in words[:1] else words
    plain: list[str] = []
    cases: Counter[str] = Counter()
    for typed, given, _ in split_flags(word.removesuffix("=") if is_flag(word) else word for word in words):
        for word in given:
            if not typed or is_flag(word) or word.split() != [word]:
                raise BadInput(f"After -- come flags, each with its value as a plain word, not {word!r}.")
        flag = _known_flag(typed, rules, program)
        rule, value = rules[flag], " ".join(given)
        parts = value.split(",") if rule.lists else [value]
        unsafe = flag in table.args and not _PLAIN.fullmatch(value)
        if unsafe or not all(rule.values.fullmatch(part) for part in parts):
            form = f"a value of the form {rule.values.pattern}" if rule.values.pattern else "no value"
            raise BadInput(f"{flag} takes {form}, not {value!r}.")
        cases[rule.setting] += len(parts)
        plain += [flag, *given]
    if program == "llama-bench" and (tests := _count_tests(cases)) > table.max_tests:
        raise BadInput(
            f"These arguments make {tests} tests, and github.max_tests allows {table.max_tests}. "
            "Each comma and each repeated flag multiplies them."
        )
    return plain


def is_allowed(flag: str, program: str) -> bool:
    """Whether the flag is on the list, whatever its value."""
    return any(flag in spellings.split() for spellings in _PROGRAMS[program])


def _known_flag(typed: str, rules: Mapping[str, _Rule], program: str) -> str:
    # A phone's long dash stands for two hyphens, or for one.
    for flag in (typed, typed.lower(), typed.lower().removeprefix("-")):
        if flag in rules:
            return flag
    allowed = f"Allowed: {' '.join(rules)}." if rules else "None is allowed."
    raise BadInput(f"A comment may not pass {typed!r} to {program}. {allowed} github.args can add flags.")


def _count_tests(cases: Counter[str]) -> int:
    sizes = (cases.pop("-p --n-prompt", 1), cases.pop("-n --n-gen", 1), cases.pop("-pg", 0))
    return sum(sizes) * prod(cases.values())
