"""Reads which model a report ran, and chooses a configured or generated one to stand in for it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from perfbisect.flags import words_of
from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.pasted_command import file_name
from perfbisect.inputs.report_figures import ReportedTable
from perfbisect.inputs.report_reading import OwnWords, ReportReading, listed
from perfbisect.inputs.report_text import Field, ReportText
from perfbisect.inputs.report_workload import ReportedCommand
from perfbisect.models.choice import TargetMemory, choose_model
from perfbisect.models.families import Family, families, series_named_in
from perfbisect.models.file_names import has_experts, is_hybrid, quantisations_in
from perfbisect.models.generated import GENERATED, generated_like, lookalike, plainer_model
from perfbisect.models.header import Header

_MODEL_FILE = re.compile(r"(?<![\w.+-])[\w.+-]{1,150}\.(?:gguf|ggmlv\d\.\w+\.bin)\b", re.I)
_ON_THE_HUB = re.compile(
    r"huggingface\.co/(\w[\w.-]{0,60}/\w[\w.-]{0,100})/(?:blob|resolve)/main/([\w./-]{1,150}\.gguf)"
)
_HUB_NAME = re.compile(r"hf:\w[\w.-]*/\w[\w./:-]{0,200}", re.ASCII)
_LINK_TARGET = re.compile(r"\]\([^)\s]*\)")
_AROUND_A_NAME = re.compile(r"https?://\S*/(?=[^/\s]*gguf)|/tree/main|^\W*models?:", re.I)
_SIZE = re.compile(r"(?<![a-z\d.])e?(\d{1,4})(?:\.\d+)?b\b", re.I)
_NOT_THE_MODEL = re.compile(r"mmproj|draft|vocab|lora", re.I)
_OF_A_CACHE = re.compile(r"(?:\bkv|cache|-ct[kv]d?|type[-_][kv])\b[^\n,.;]{0,25}|\b\w+ (?:kv|cache)\b", re.I)
_EXPERTS_IN_A_LOG = re.compile(r"\b(?:n_expert|expert_count)\b[ \w]{0,30}= *[1-9]")
_ARCHITECTURE_IN_A_LOG = re.compile(
    r"(?:\bgeneral\.architecture(?: +str)?|: arch) *= *(?!clip\b)([\w.-]{1,40})"
)
_EXPERTS_IN_ARGUMENTS = re.compile(r"moe|exps")
_HYBRID = re.compile(
    r"\b(mamba|rwkv|qwen[ _-]?3\.[5-9]|qwen3[ _-]?(?:coder[ _-])?next|qwen35"
    r"|delta[ -]?net|recurrent"
    r"|hybrid(?=/| (?:model|arch|attention|memory)))",
    re.I,
)
_NAMES_NO_MODEL = re.compile(
    r"\b(any\w*|all|every\w*|various|multiple|several|none|n/?a|no response|matter)\b", re.I
)
_ANY_MODEL = re.compile(r"\b(any|all|every|both|various|multiple|several) (\w+ ){0,2}models?\b", re.I)
_SPARES_A_MODEL = re.compile(r"\b(fine|ok|unaffected|not|no|only|except|works)\b", re.I)
_CLEAR_DROP = 0.95
_MOST_WORDS_IN_A_NAME = 8
_MOST_NAMES = 200
# These are billions of weights. Tuned copies of a model with experts often keep only its size in their name.
_LARGEST_USUAL_DENSE = 72
_SIZES_OF_BOTH_KINDS = (26, 30, 35)


class _NoStandIn(Exception):
    """No generated model will do. The message says why."""


def read_model(
    report: ReportText,
    invocation: ReportedCommand,
    tables: Sequence[ReportedTable],
    configured: Mapping[str, str],
    own: OwnWords,
    reading: ReportReading,
) -> None:
    """Set --model to an entry of `configured`, the config's models, or to a generated one, or doubt it."""
    sources = _names_by_source(report, invocation, tables)
    all_names = [name for source in sources for name in source]
    names = _surest_names(sources)
    kinds = set(map(lookalike, names))
    others = [name for name in all_names if quantisations_in(name) and lookalike(name) not in (*kinds, None)]
    affected = _surely_affected(report, names, tables, reading) if len(kinds) > 1 else None
    if affected:
        others = [name for name in names if lookalike(name) != lookalike(affected)] + others
        names = [affected]
    if own.options.model:
        reading.name_unused("models", [*names, *others])
        return

    entry_of_file = {file_name(source).lower(): entry for entry, source in configured.items()}
    if len(names) == 1 and names[0].lower() in entry_of_file:
        reading.options["--model"] = entry_of_file[names[0].lower()]
        reading.name_unused("other names of models", others)
        return

    arguments = " ".join([*words_of(invocation.flags), *own.options.args])
    hub_name = _hub_name(report, invocation)
    named = f" The report names {_shown(names)}." if names else ""
    if re.search(any_of(report.vocabulary.speculating_arguments), arguments):
        reason = "Speculative decoding needs a trained model. A generated one or a twin has random weights."
        reading.doubt_option("--model", "MODEL", f"{reason}{named} Give --model {hub_name}, or --model FILE.")
        return
    advice = f"Give --model twin:{hub_name} for its shape, or --model FILE for itself."
    try:
        stand_in = _stand_in(report, arguments, names, all_names)
    except _NoStandIn as reason:
        reading.doubt_option("--model", "MODEL", f"{reason}{named} {advice}")
        return
    if stand_in:
        reading.options["--model"] = stand_in
    if names:
        reading.notices.append(f"Not used, the model: {_shown(names)}. A generated one stands in. {advice}")
    else:
        reading.notices.append("The report gives no model's size or file, so a generated one is used.")
    reading.name_unused("other names of models", others)


def check_stand_in(
    ends: Sequence[str], lacked_by: Callable[[str, Header], str | None], reading: ReportReading
) -> None:
    """Replace a family that an end cannot load with a plainer model, or else doubt the generated model."""
    stand_in = reading.options.get("--model", "")
    if not stand_in.startswith(GENERATED):
        return

    def lack_for(model: str) -> str | None:
        header = choose_model(model, {}, None, TargetMemory(False, 0)).header
        assert header
        return next(filter(None, (lacked_by(end, header) for end in ends)), None)

    lacked = lack_for(stand_in)
    if not lacked:
        return
    reason = f"{stand_in} is most like the report's model, but an end does not know {lacked}."
    plainer = plainer_model(stand_in)
    if plainer and not lack_for(plainer):
        reading.options["--model"] = plainer
        reading.notices.append(f"{reason} So {plainer} stands in instead, which has another architecture.")
    else:
        reading.doubt_option("--model", "MODEL", f"{reason} Give one of that time with --model.")


def _names_by_source(
    report: ReportText, invocation: ReportedCommand, tables: Sequence[ReportedTable]
) -> list[list[str]]:
    """Return the names in each source that has any, made safe to show. The surest source comes first."""
    printed = []
    for pattern in report.vocabulary.printed_models:
        printed += re.findall(pattern, report.whole, re.MULTILINE)
    sources = [
        [file_name(model) for model in invocation.models if not re.search("[$<%]", model)],
        [row.model for table in tables for row in table.rows if row.model],
        printed,
        _names_in_the_form(report),
        [name for name in _MODEL_FILE.findall(report.whole) if not _NOT_THE_MODEL.search(name)],
        [word for word in report.prose.split() if _SIZE.search(word[:150])],
    ]
    return [names for names in map(_safe_names, sources) if names]


def _surest_names(sources: list[list[str]]) -> list[str]:
    """Return the names of the first source that gives a quantisation, or else of the first source."""
    for names in sources:
        if any(map(quantisations_in, names)):
            return names
    return sources[0] if sources else []


def _names_in_the_form(report: ReportText) -> list[str]:
    """Return the names in the form's field, which may hold sentences, settings or "any" as well."""
    text = report.field(Field.MODEL)
    lines = _LINK_TARGET.sub("", text).split("\n")
    names = _MODEL_FILE.findall(text)
    if not names:
        names = [line for line in lines if _SIZE.search(line) or lookalike(line)]
    if not names and len(lines[0].split()) <= _MOST_WORDS_IN_A_NAME and not _NAMES_NO_MODEL.search(lines[0]):
        names = [lines[0]]
    return _safe_names(names)


def _surely_affected(
    report: ReportText, names: list[str], tables: Sequence[ReportedTable], reading: ReportReading
) -> str | None:
    """Return one of several models that is surely affected. Another may be there for contrast."""
    has_dropped = any(
        figure.before and figure.after and figure.after < figure.before * _CLEAR_DROP
        for figure in reading.reported
    )
    measured_model = tables[0].rows[0].model if has_dropped else None
    if measured_model:
        return _safe_name(measured_model)
    if _SPARES_A_MODEL.search(f"{report.field(Field.MODEL)}\n{report.conditions}"):
        return None
    if names == _names_in_the_form(report) or _ANY_MODEL.search(report.complaints):
        return names[0]
    return None


def _stand_in(report: ReportText, arguments: str, names: list[str], all_names: list[str]) -> str | None:
    """Return the generated model that is most like the named ones, or None for the default one."""
    family = _family(report, arguments, names, all_names)
    shape = family.name if family else _shape(report, arguments, names, all_names)

    quantisations = set()
    for name in names:
        quantisations.update(quantisations_in(name)[-1:])
    if not quantisations:
        quantisations = _quantisations_of_weights(report.prose) - {"f16", "f32"}
    needed = _quantisations_of_weights(report.conditions)
    if not needed & quantisations:
        quantisations |= needed

    stand_ins = {generated_like(shape, quantisation) for quantisation in quantisations}
    if len(stand_ins) > 1:
        raise _NoStandIn(f"The model's quantisation may be any of {listed(sorted(quantisations))}.")
    if stand_in := next(iter(stand_ins), None):
        return stand_in
    if needed:
        raise _NoStandIn(f"The report is about {min(needed)}, which no generated model has.")
    return None if shape == "dense" else f"{GENERATED}{shape}"


def _quantisations_of_weights(text: str) -> set[str]:
    return set(quantisations_in(_OF_A_CACHE.sub("", text)))


def _family(report: ReportText, arguments: str, names: list[str], all_names: list[str]) -> Family | None:
    """Return the family that the log, all the names or else the title tells. Raise as `_shape` does."""
    # A size alone, as in "Gemma 3 27B", was cut from the words before it.
    telling = [name for name in names if not _SIZE.fullmatch(name)] or [report.title]
    series = _logged_series(report) if len(names) < 2 else []
    if len(series) == 1:
        return series[0]
    if not series:
        series, *others = map(series_named_in, telling)
        if not series or any(other != series for other in others):
            return None
    if all(family.has_experts for family in series):
        return series[0]
    with_experts = all(map(has_experts, telling))
    if len(series) > 1 and not with_experts:
        with_experts = _shape(report, arguments, names, all_names) == "moe"
    return next((family for family in series if family.has_experts == with_experts), None)


def _logged_series(report: ReportText) -> list[Family]:
    """Return the families of the architecture that the logs show, if they show only one."""
    logged = set(_ARCHITECTURE_IN_A_LOG.findall(report.whole))
    return [family for family in families().values() if family.names and logged == {family.architecture}]


def _shape(report: ReportText, arguments: str, names: list[str], all_names: list[str]) -> str:
    """Return "moe", "hybrid" or "dense". Raise `_NoStandIn` if there is a hint of experts, but no proof."""
    # The generated hybrid's architecture cannot be split by tensors.
    is_split_by_tensors = re.search(any_of(report.vocabulary.tensor_splitting_arguments), arguments)
    is_about_experts = _EXPERTS_IN_ARGUMENTS.search(arguments)
    if _names_a_hybrid(report, names) and not (is_split_by_tensors or is_about_experts):
        return "hybrid"
    if names and all(map(has_experts, names)):
        return "moe"
    if len(names) < 2 and _EXPERTS_IN_A_LOG.search(report.whole):
        return "moe"
    deciding_text = report.title if names else report.complaints
    is_suggested = bool(is_about_experts) or has_experts(deciding_text)
    if is_suggested and not names and "dense" not in report.title.lower():
        return "moe"
    if is_suggested or _may_have_experts(report, names, all_names):
        raise _NoStandIn("It is not clear whether the model has experts.")
    if _HYBRID.search("\n".join([report.title, *names])) and not is_split_by_tensors:
        return "hybrid"
    return "dense"


def _names_a_hybrid(report: ReportText, names: list[str]) -> bool:
    """Tell whether all the names, or else the title or the log of a single model, are a hybrid's."""
    if len(names) > 1:
        return all(map(is_hybrid, names))
    return any(map(is_hybrid, [*names, report.title, *_ARCHITECTURE_IN_A_LOG.findall(report.whole)]))


def _may_have_experts(report: ReportText, names: list[str], all_names: list[str]) -> bool:
    sizes = [int(size) for name in names for size in _SIZE.findall(name)]
    if any(map(has_experts, names)):
        return True
    if sizes:
        has_a_telling_size = any(
            size > _LARGEST_USUAL_DENSE or size in _SIZES_OF_BOTH_KINDS for size in sizes
        )
        return has_a_telling_size or has_experts(report.conditions)
    comes_in_parts = any("-of-" in name for name in names)
    return comes_in_parts or has_experts(report.prose) or any(map(has_experts, all_names))


def _hub_name(report: ReportText, invocation: ReportedCommand) -> str:
    """Return the model's name on Hugging Face, for the user to choose if they will."""
    for model in invocation.models:
        if _HUB_NAME.fullmatch(model):
            return model
    link = _ON_THE_HUB.search(report.whole)
    return f"hf:{link[1]}/{link[2]}" if link else "hf:OWNER/REPO:QUANT"


def _shown(names: Iterable[str]) -> str:
    return listed((f"a model of {name}" if _SIZE.fullmatch(name) else name for name in names), most=3)


def _safe_names(names: list[str]) -> list[str]:
    safe = map(_safe_name, names[:_MOST_NAMES])
    return list(dict.fromkeys(name for name in safe if name))


def _safe_name(name: str) -> str:
    """Return a stranger's name for a model without any markup, so that it can be shown."""
    name = _AROUND_A_NAME.sub("", name[:500])
    words = re.sub(r"[^\w.:+-]", " ", name, flags=re.ASCII).split()
    return " ".join(words).strip(" .:-")[:100]
