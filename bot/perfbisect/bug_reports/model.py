"""A report's model, and the generated one that stands in for it."""

import re
from collections.abc import Sequence

from perfbisect.bug_reports.reading import OwnWords, Reading, listed
from perfbisect.bug_reports.settings import Settings
from perfbisect.bug_reports.tables import Table
from perfbisect.bug_reports.text import ReportText
from perfbisect.config import Config
from perfbisect.flags import words_of
from perfbisect.git.repository import Repository
from perfbisect.models.choice import TargetMemory, choose_model
from perfbisect.models.file_names import has_experts, quantisations_in
from perfbisect.models.generated import GENERATED, generated_like, lookalike
from perfbisect.projects.llama_cpp.model_support import lacked_by
from perfbisect.projects.pasted import file_name

_GGUF = re.compile(r"(?<![\w.+-])[\w.+-]{1,150}\.(?:gguf|ggmlv\d\.\w+\.bin)\b", re.I)
_ON_THE_HUB = re.compile(
    r"huggingface\.co/(\w[\w.-]{0,60}/\w[\w.-]{0,100})/(?:blob|resolve)/main/([\w./-]{1,150}\.gguf)"
)
_LINK_TARGET = re.compile(r"\]\([^)\s]*\)")
_BENCHMARKED = re.compile(r"^Model: (\S{3,150})$", re.M)  # by KoboldCpp
_SIZE = re.compile(r"(?<![a-z\d.])e?(\d{1,4})(?:\.\d+)?b\b", re.I)
_NOT_THE_MODEL = re.compile(r"mmproj|draft|vocab|lora", re.I)
_OF_A_CACHE = re.compile(r"(?:\bkv|cache|-ct[kv]d?|type[-_][kv])\b[^\n,.;]{0,25}|\b\w+ (?:kv|cache)\b", re.I)
_EXPERTS_IN_LOG = re.compile(r"\b(?:n_expert|expert_count)\b[ \w]{0,30}= *[1-9]")
_EXPERTS_FLAG = re.compile(r"moe|exps")
_SPLIT_BY_TENSORS = re.compile(r"(-sm|--split-mode) \S*tensor")
_HYBRID = re.compile(
    r"\b(mamba|jamba|rwkv|qwen[ _-]?3\.[5-9]|qwen3[ _-]?(?:coder[ _-])?next|qwen35|nemotron-h|lfm2"
    r"|granite[ -]?4\S*-h|falcon-h1|delta[ -]?net|recurrent"
    r"|hybrid(?=/| (?:model|arch|attention|memory)))",
    re.I,
)
_NO_MODEL = re.compile(
    r"\b(any\w*|all|every\w*|various|multiple|several|none|n/?a|no response|matter)\b", re.I
)
_ANY_MODEL = re.compile(r"\b(any|all|every|both|various|multiple|several) (\w+ ){0,2}models?\b", re.I)
_SPARED = re.compile(r"\b(fine|ok|unaffected|not|no|only|except|works)\b", re.I)
_CLEAR_DROP = 0.95
_LONGEST_NAME = 8  # words
# In billions of weights. Tuned copies of a model with experts often keep only its size in their name.
_LARGEST_USUAL_DENSE = 72
_SIZES_OF_BOTH_KINDS = (26, 30, 35)


def read_model(
    report: ReportText,
    settings: Settings,
    tables: Sequence[Table],
    config: Config,
    own: OwnWords,
    reading: Reading,
) -> None:
    sources = _names_by_source(report, settings, tables)
    names = next(
        (each for each in sources if any(map(quantisations_in, each))), sources[0] if sources else []
    )
    kinds = set(map(lookalike, names))
    others = [name for source in sources for name in source if lookalike(name) not in (*kinds, None)]
    if len(kinds) > 1 and (affected := _one_affected(report, names, tables, reading)):
        others[:0] = (name for name in names if lookalike(name) != lookalike(affected))
        names = [affected]
    if own.options.model:
        reading.name_unused("models", [*names, *others])
        return
    configured = {file_name(source).lower(): key for key, source in config.models.items()}
    if len(names) == 1 and names[0].lower() in configured:
        reading.options["--model"] = configured[names[0].lower()]
        reading.name_unused("other names of models", others)
        return
    flags = " ".join([*words_of(settings.flags), *own.options.args])
    advice = f"Give --model twin:{_hub_model(report, settings)} for its shape, or --model FILE for itself."
    stand_in, doubt = _stand_in(report, flags, names, sources)
    if doubt:
        named = f" The report names {_shown(names)}." if names else ""
        reading.doubt_option("--model", "MODEL", f"{doubt}{named} {advice}")
        return
    if stand_in:
        reading.options["--model"] = stand_in
    if names:
        reading.notices.append(f"Not used, the model: {_shown(names)}. A generated one stands in. {advice}")
    else:
        reading.notices.append("The report gives no model's size or file, so a generated one is used.")
    reading.name_unused("other names of models", others)


def check_stand_in(repository: Repository, ends: Sequence[str], reading: Reading) -> None:
    """Another kind of model in its place would be another experiment."""
    stand_in = reading.options.get("--model", "")
    if not stand_in.startswith(GENERATED):
        return
    header = choose_model(stand_in, {}, None, TargetMemory(False, 0)).header
    for end in ends:
        if header and (lacked := lacked_by(repository, end, header)):
            reason = f"{stand_in} is most like the report's model, but an end does not know {lacked}."
            reading.doubt_option("--model", "MODEL", f"{reason} Give one of that time with --model.")
            return


def _one_affected(
    report: ReportText, names: list[str], tables: Sequence[Table], reading: Reading
) -> str | None:
    """Of several models, return one that is surely affected. Another may be there for contrast."""
    has_dropped = any(x.before and x.after and x.after < x.before * _CLEAR_DROP for x in reading.reported)
    if has_dropped and "model" in tables[0].rows[0]:
        return _safe(tables[0].rows[0]["model"])
    if _SPARED.search(f"{report.field('model')}\n{report.conditions}"):
        return None
    return names[0] if names == _names_in_the_form(report) or _ANY_MODEL.search(report.complaints) else None


def _stand_in(
    report: ReportText, flags: str, names: list[str], sources: list[list[str]]
) -> tuple[str | None, str]:
    """Return the generated model, if it is not the default, and the reason why none will do."""
    if re.search(r"--spec-type (?!none)|--usemtp", flags):
        return None, "Speculative decoding needs a trained model, and a generated one cannot show it."
    shape = _shape(report, flags, names, sources)
    if not shape:
        return None, "It is not clear whether the model has experts."
    quantisations = {each for name in names for each in quantisations_in(name)[-1:]}
    needed = set(quantisations_in(_OF_A_CACHE.sub("", report.conditions)))
    if not quantisations:
        quantisations = set(quantisations_in(_OF_A_CACHE.sub("", report.prose))) - {"f16", "f32"}
    if not needed & quantisations:
        quantisations |= needed
    stand_ins = {generated_like(shape, each) for each in quantisations}
    if len(stand_ins) > 1:
        return None, f"The model's quantisation may be any of {listed(sorted(quantisations))}."
    if stand_in := next(iter(stand_ins), None):
        return stand_in, ""
    if needed:
        return None, f"The report is about {min(needed)}, which no generated model has."
    return (None if shape == "dense" else f"{GENERATED}{shape}"), ""


def _shape(report: ReportText, flags: str, names: list[str], sources: list[list[str]]) -> str | None:
    """Return None if there is a hint of experts, but no proof."""
    kinds = {has_experts(name) for name in names}
    if kinds == {True} or (len(names) < 2 and _EXPERTS_IN_LOG.search(report.whole)):
        return "moe"
    is_suggested = _EXPERTS_FLAG.search(flags) or has_experts(report.title if names else report.complaints)
    if is_suggested and not names and "dense" not in report.title.lower():
        return "moe"
    sizes = [int(size) for name in names for size in _SIZE.findall(name)]
    hints = (
        is_suggested,
        has_experts(report.conditions if sizes else report.prose),
        True in kinds or (not sizes and any(has_experts(name) for source in sources for name in source)),
        any(size > _LARGEST_USUAL_DENSE or size in _SIZES_OF_BOTH_KINDS for size in sizes),
        not sizes and any("-of-" in name for name in names),  # so large that it comes in parts
    )
    if any(hints):
        return None
    # llama.cpp cannot split the generated hybrid's architecture by tensors.
    is_hybrid = _HYBRID.search("\n".join([report.title, *names])) and not _SPLIT_BY_TENSORS.search(flags)
    return "hybrid" if is_hybrid else "dense"


def _names_by_source(report: ReportText, settings: Settings, tables: Sequence[Table]) -> list[list[str]]:
    """Return the names in each source that has any, made safe to show. The surest source comes first."""
    files = [name for name in _GGUF.findall(report.whole) if not _NOT_THE_MODEL.search(name)]
    sources = [
        [file_name(model) for model in settings.models if not re.search("[$<%]", model)],
        [row["model"] for table in tables for row in table.rows if "model" in row],
        _BENCHMARKED.findall(report.whole),
        _names_in_the_form(report),
        files,
        [word for word in report.prose.split() if _SIZE.search(word[:150])],
    ]
    shown = ([*dict.fromkeys(filter(None, map(_safe, source[:200])))] for source in sources)
    return [names for names in shown if names]


def _names_in_the_form(report: ReportText) -> list[str]:
    """The field may hold sentences, settings or "any" as well."""
    lines = _LINK_TARGET.sub("", report.field("model")).split("\n")
    names = _GGUF.findall(report.field("model")) or [x for x in lines if _SIZE.search(x) or lookalike(x)]
    if not names and len(lines[0].split()) <= _LONGEST_NAME and not _NO_MODEL.search(lines[0]):
        names = lines[:1]
    return [*dict.fromkeys(filter(None, map(_safe, names[:200])))]


def _shown(names: list[str]) -> str:
    return listed((f"a model of {name}" if _SIZE.fullmatch(name) else name for name in names), 3)


def _safe(name: str) -> str:
    name = re.sub(r"https?://\S*/(?=[^/\s]*gguf)|/tree/main|^\W*models?:", "", name[:500], flags=re.I)
    return " ".join(re.sub(r"[^\w.:+-]", " ", name, flags=re.ASCII).split()).strip(" .:-")[:100]


def _hub_model(report: ReportText, settings: Settings) -> str:
    """Return the model's name on Hugging Face, for the user to choose if they will."""
    for model in settings.models:
        if re.fullmatch(r"hf:\w[\w.-]*/\w[\w./:-]{0,200}", model, re.ASCII):
            return model
    link = _ON_THE_HUB.search(report.whole)
    return f"hf:{link[1]}/{link[2]}" if link else "hf:OWNER/REPO:QUANT"
