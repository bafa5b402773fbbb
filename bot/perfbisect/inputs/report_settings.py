"""Reads the settings that a report gives in words and logs: the length of its prompt, and other features."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perfbisect.flags import Flag, FlagTopic, split_flags
from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.report_denials import first_undenied
from perfbisect.inputs.report_reading import ASK_FOR_A_REPLAY, OwnWords, ReportReading, listed
from perfbisect.inputs.report_text import ReportText, without_ruled_out
from perfbisect.inputs.report_workload import ProjectReader, ReportedCommand

_COUNT = r"(?<![\w.,])(\d{1,3}(?:,\d{3})+|\d{3,7}|\d{1,4}(?:\.\d)? ?k)(?![a-z\d])\+?"
_SIZE_OF_A_PROMPT = (
    rf"{_COUNT}[ -](?:(?:tokens?[ -])?(?:prompt|input)|tokens?[ -]prefill)(?! proc| eval)"
    rf"|(?:prompt|prefill|input)s? of (?:about |~)?{_COUNT}"
    rf"|(?:prompt|input)s?\b(?:(?!gener|output|respon|context|max)[^\n\d.,]){{0,20}}{_COUNT}"
    r"[ -]?tokens\b(?! ?[/\\]| per | a sec)"
)
_OTHER_SIZE = (
    rf"{_COUNT}[ -]?(?:tok(?:en)?s?\b(?! ?/| per )|context|ctx|depth|words)"
    rf"|\b(?:context|ctx|depth|prompt)s?\b[^\n\d]{{0,20}}{_COUNT}"
    r"(?!\.\d| ?(?:t/s|tok\w* ?/|tps|ms|[mg]i?b))"
    r"|(?<![\w.,])(\d{1,3}k)\b"
)
_ALLOCATED_CONTEXT = re.compile(
    rf"{_COUNT}[ -]?(?:context|ctx)\b"
    rf"|\b(?:context|ctx)(?: size| length| window)?(?: is| of)?\W{{0,3}}{_COUNT}"
)
_LONG_PROMPT = re.compile(
    r"\b(long|large|big|high|deep|full(?!.prompt))(er)?[ -]"
    r"(context|ctx|prompt|depth|input|conversation|chat|history|document|text)s?\b"
    r"|\bcontext (grows|increases|.{0,40}\bfill(s|ed))|\bat depth\b"
)
_SHORT_PROMPT = re.compile(r"\b(short|small)\w* (prompt|input)")
# Up to so many tokens, a prompt runs the same code as the default one.
_LONGEST_SHORT_PROMPT = 1024
_SHORTEST_TIMED_PROMPT = 64
_MOST_GENERATED = 2048
_RATIO_OF_ALIKE_SIZES = 0.85


def read_prompt_length(
    report: ReportText, invocation: ReportedCommand, own: OwnWords, reading: ReportReading
) -> None:
    """Set --prompt-tokens if the report's sizes agree on it, or doubt it if they hint at a long prompt."""
    flags = split_flags(reading.args)
    vocabulary = report.vocabulary
    timed = _sizes(any_of(vocabulary.prompt_lengths), report.whole)
    prompts = _sizes(_SIZE_OF_A_PROMPT, report.prose)
    if timed:
        # Of the requests in one log, the longest runs the code of the others too.
        prompts.append(max(timed))
    sizes = sorted({*prompts, *_vague_sizes(report, flags, timed)})
    long_sizes = [size for size in sizes if size > _LONGEST_SHORT_PROMPT]

    used = _numbers_after(vocabulary.prompt_size_flags, flags)
    used.append(int(reading.options.get("--prompt-tokens", 0)))
    # A benchmark's command or table sets its own sizes.
    is_set = "--prompt-tokens" in reading.options or (invocation.is_benchmark and bool(flags))
    if _user_gave_a_size(own, report):
        used = [own.options.prompt_tokens or 0]
    elif "chat" in (own.options.workload, reading.options.get("--workload")):
        pass  # A lost cache shows at any length, and a log's prompt may be only the part that was read.
    elif not is_set and _agree_on_a_size(prompts, long_sizes) and _fits_the_words(max(prompts), report):
        length = max(timed) if timed else max(prompts)
        used = [length]
        reading.options["--prompt-tokens"] = str(length)
        if invocation.is_benchmark:
            # The benchmark would generate from an empty context.
            reading.options["--workload"] = "server"
    elif max(used) <= _LONGEST_SHORT_PROMPT:
        # The check of the output has a text of its own, in place of the reporter's file.
        own_flags = [] if reading.find == "output" else invocation.flags
        hint = _hint_at_a_long_prompt(report, own_flags, long_sizes)
        if hint:
            reason = f"The report speaks of {hint}, but gives no sure length of prompt. Give --prompt-tokens."
            reading.doubt_option("--prompt-tokens", "N", reason)
            return
    unused = _unlike(sorted({*sizes, *timed}), used)
    reading.name_unused("sizes in tokens", map(str, unused))


def _vague_sizes(report: ReportText, flags: Sequence[Flag], timed: list[int]) -> list[int]:
    """Return the sizes that may be of a prompt or of a filled context."""
    # A context that is only allocated says nothing of how much of it was filled.
    text = f"{_ALLOCATED_CONTEXT.sub('', report.prose.lower())}\n{report.complaints}"
    allocated = _numbers_after(report.vocabulary.context_size_flags, flags)
    sizes = _unlike(_sizes(_OTHER_SIZE, text), allocated)
    # A log counts on through the answer. Beyond that, earlier turns filled the context.
    deepest = max(_sizes(any_of(report.vocabulary.context_depths), report.whole), default=0)
    reached_by_an_answer = max(timed) + _MOST_GENERATED if timed else 0
    if deepest > reached_by_an_answer:
        sizes.append(deepest)
    return sizes


def _user_gave_a_size(own: OwnWords, report: ReportText) -> bool:
    if own.options.prompt_tokens is not None or own.options.prompt_file or own.options.replay:
        return True
    vocabulary = report.vocabulary
    size_flags = (
        vocabulary.prompt_size_flags + vocabulary.prompt_file_flags + vocabulary.built_in_prompt_flags
    )
    return any(flag.name in size_flags for flag in split_flags(own.options.args))


def _agree_on_a_size(prompts: list[int], long_sizes: list[int]) -> bool:
    sizes = prompts + long_sizes
    return bool(prompts) and min(sizes) >= _SHORTEST_TIMED_PROMPT and _are_alike(min(sizes), max(sizes))


def _fits_the_words(size: int, report: ReportText) -> bool:
    """Tell whether the size is as the reporter describes it. A log may be of another request."""
    if size > _LONGEST_SHORT_PROMPT:
        return not _SHORT_PROMPT.search(report.conditions.lower())
    return not _LONG_PROMPT.search(report.prose.lower())


def _hint_at_a_long_prompt(report: ReportText, flags: Sequence[Flag], long_sizes: list[int]) -> str | None:
    """Return what suggests a prompt that is longer than the default, or None if nothing does."""
    if long_sizes:
        return f"{listed(map(str, long_sizes))} tokens"
    if words := _LONG_PROMPT.search(report.prose.lower()):
        return f'"{words[0]}"'
    vocabulary = report.vocabulary
    for flag in flags:
        value = " ".join(flag.values)
        is_a_file = flag.name in vocabulary.prompt_file_flags
        is_a_text = flag.name in vocabulary.prompt_text_flags
        is_long = len(value) > 2 * _LONGEST_SHORT_PROMPT
        may_be_any_size = flag.name in vocabulary.prompt_size_flags and "$" in value
        if is_a_file or (is_a_text and (is_long or may_be_any_size)):
            return f"a prompt of its own, after {flag.name}"
    return None


def _sizes(pattern: str, text: str) -> list[int]:
    """Return the count of tokens in each match, which is its last group."""
    sizes = []
    for found in re.finditer(pattern, text.lower()):
        count = found[found.lastindex or 0].replace(",", "")
        if count.endswith("k"):
            sizes.append(round(float(count[:-1]) * 1000))
        else:
            sizes.append(int(count))
    return sizes


def _numbers_after(names: Sequence[str], flags: Sequence[Flag]) -> list[int]:
    numbers: list[int] = []
    for flag in flags:
        if flag.name in names:
            numbers += map(int, re.findall(r"\d+", " ".join(flag.values)))
    return numbers


def _unlike(sizes: Iterable[int], others: Sequence[int]) -> list[int]:
    return [size for size in sizes if not any(_are_alike(size, other) for other in others)]


def _are_alike(first: int, second: int) -> bool:
    return min(first, second) >= _RATIO_OF_ALIKE_SIZES * max(first, second)


@dataclass(frozen=True)
class _Feature:
    """Something that a report may name in words, and that a run then has to have."""

    words: str
    subjects: tuple[FlagTopic, ...] = ()  # A flag about any of these stands for it.
    option: str = ""  # Otherwise only this option of perfbisect's does.
    placeholder: str = ""
    is_minor: bool = False  # Many name it in passing, so it counts only in a complaint.
    may_mean_a_turn: bool = False  # To an agent's user it is a turn, which a chat has as well.


_FLAG_OR_FILE = re.compile(r"(?<!\w)--?[a-z][\w-]*|(?<!\S)\S{0,200}(?:gguf|\db-)\S*")
_OF_GENERATION = re.compile(r"\b(generat|decod|sampl|tg\b)", re.I)
_IS_FINE = re.compile(r"\b(fine|ok|normal|fast|full speed|goes away|disappears)\b|(not|n['’]t) happen", re.I)
_FEATURES = (
    _Feature(r"flash[ _-]?att\w+|fa|fattn", (FlagTopic.FLASH_ATTENTION,)),
    _Feature(
        r"(quanti[sz]ed|i?q\d\w*) (kv|k|v)|(kv|cache)[ -](cache )?(quant\w*|types?|i?q\d\w*)",
        (FlagTopic.CACHE_TYPE,),
    ),
    _Feature(r"speculati\w+|draft\w*|mtp|eagle\d?|dflash|n-?gram", (FlagTopic.SPECULATION,)),
    _Feature(r"row[ -]?split|split[ -]mode|tensor[ -]parallel\w*", (FlagTopic.SPLIT_MODE,)),
    _Feature(
        r"partial\w* (gpu )?offload\w*|(cpu|expert|moe)[ -]offload\w*|offload\w* to (the )?(cpu|ram)",
        (FlagTopic.GPU_LAYERS, FlagTopic.EXPERTS_ON_CPU, FlagTopic.TENSOR_PLACEMENT),
    ),
    _Feature(r"mmap|mlock|direct[ -]?io", (FlagTopic.LOADING,), is_minor=True),
    _Feature(r"\d+ (gpu )?layers|gpu layers", (FlagTopic.GPU_LAYERS,)),
    _Feature(
        r"(?<!cores )(?<!cores, )(?<!cores/)\d+ threads|threads? ?[:=] ?\d+",
        (FlagTopic.THREADS,),
        is_minor=True,
    ),
    _Feature(r"batch[ -]sizes?|u-?batch", (FlagTopic.BATCH_SIZE,), is_minor=True),
    _Feature(r"sampl(er|ing)s?|top[ _-][kp]|penalt(y|ies)", (FlagTopic.SAMPLING,), is_minor=True),
    _Feature(r"numa", (FlagTopic.NUMA,), is_minor=True),
    _Feature(r"mmq|lowvram", (FlagTopic.KERNELS,), is_minor=True),
    _Feature(r"lora|rpc|rerank\w*"),
    _Feature(r"embeddings?", (FlagTopic.EMBEDDINGS,)),
    _Feature(
        r"grammars?|gbnf|json[ _-](schemas?|mode|object)|schemas?|response[ _]format|structured outputs?"
        r"|(constrained|guided) (decod|generat|sampl|output)\w*|logprobs|n_probs",
        option="--replay",
        placeholder="FILE",
    ),
    _Feature(
        r"(tool|function)[ _-](call\w*|use|choice|definitions?)"
        r"|(?<!build |other |these )(?<!line |both )(?<!all |cli )tools(?!/)",
        option="--replay",
        placeholder="FILE",
        may_mean_a_turn=True,
    ),
    _Feature(
        r"concurren\w+|batched|(parallel|simultaneous|multiple) (request|user|slot|decod)\w*",
        option="--concurrency",
        placeholder="N",
    ),
)


def check_features(
    project: ProjectReader, invocation: ReportedCommand, own: OwnWords, reading: ReportReading
) -> None:
    """Doubt a report whose complaint may depend on a feature that the run lacks, and name the others."""
    report = project.report
    has_command = bool(reading.args or invocation.models)
    unused = []
    needed = []
    for feature in _FEATURES:
        word = _word_for(feature, report.prose)
        if not word or _run_has(feature, project, own, reading):
            continue
        has_no_flag = any(subject in project.subjects_without_flags for subject in feature.subjects)
        if feature.option == "--replay":
            is_a_chat = "chat" in (own.options.workload, reading.options.get("--workload"))
            is_needed = _depends_on_requests(feature, report, is_a_chat=is_a_chat)
        else:
            deciding_text = _deciding_text(feature, report, has_command=has_command)
            is_needed = bool(_word_for(feature, deciding_text))
        if own.has_flags or has_no_flag or not is_needed:
            unused.append(word)
        elif feature.option:
            reason = f'The report speaks of "{word}". Give {feature.option}, or end with `--` to go without.'
            if feature.option == "--replay":
                reason = f'The report speaks of "{word}". {ASK_FOR_A_REPLAY} Or end with `--` to go without.'
            reading.doubt_option(feature.option, feature.placeholder, reason)
        else:
            needed.append(f'"{word}"')
    if needed:
        reading.doubt_flags(
            f"The report speaks of {listed(needed)}, which nothing in the command stands for."
        )
    reading.name_unused("settings that it names in words", unused)


def _run_has(feature: _Feature, project: ProjectReader, own: OwnWords, reading: ReportReading) -> bool:
    if feature.option == "--replay" and own.options.request:
        return True  # Its fields may be those that the report means.
    if feature.option:
        return bool(getattr(own.options, feature.option.removeprefix("--")))
    workloads = (reading.options.get("--workload"), own.options.workload)
    if FlagTopic.EMBEDDINGS in feature.subjects and "embeddings" in workloads:
        return True
    return any(project.stands_for(word, feature.subjects) for word in (*reading.args, *own.options.args))


def _depends_on_requests(feature: _Feature, report: ReportText, *, is_a_chat: bool) -> bool:
    """Tell whether the complaint may depend on something in the requests, which no command shows."""
    sentences = report.sentences
    if is_a_chat and feature.may_mean_a_turn:
        sentences = list(filter(_OF_GENERATION.search, sentences))
    complaints = report.complaints
    for sentence in without_ruled_out(sentences).splitlines():
        text = _FLAG_OR_FILE.sub("", sentence.lower())
        thing = rf"(\w+ )?({feature.words})"
        if _IS_FINE.search(text) and re.search(rf"\b(without|remov\w+) {thing}\b", text):
            return True
        if first_undenied(feature.words if sentence in complaints else rf"(with|when \w+ \w+) {thing}", text):
            return True
    return False


def _deciding_text(feature: _Feature, report: ReportText, *, has_command: bool) -> str:
    """Return the sentences in which naming the feature means that the complaint may depend on it."""
    # Beside a command, the text may well tell of what else was tried. But no command shows its requests.
    if has_command and not feature.option:
        return report.conditions
    if feature.is_minor:
        return report.complaints
    in_use = without_ruled_out(report.sentences)
    return in_use if feature.option else f"{report.conditions}\n{in_use}"


def _word_for(feature: _Feature, text: str) -> str | None:
    found = re.search(rf"\b(?:{feature.words})\b", _FLAG_OR_FILE.sub("", text.lower()))
    return found[0] if found else None
