"""Settings that a report names in words, and that the run must therefore have."""

import re
from typing import NamedTuple

from perfbisect.bug_reports.reading import OwnWords, Reading, listed
from perfbisect.bug_reports.settings import Settings
from perfbisect.bug_reports.text import RULED_OUT, ReportText
from perfbisect.projects.names import KOBOLDCPP_PROGRAM


class Topic(NamedTuple):
    words: str
    flags: str = ""  # any of these in the command shows it
    option: str = ""  # otherwise only this option of perfbisect's does, with its placeholder
    is_minor: bool = False  # many name it in passing, so it counts only in a complaint


_FLAG_OR_FILE = re.compile(r"(?<!\w)--?[a-z][\w-]*|(?<!\S)\S{0,200}(?:gguf|\db-)\S*")
_KERNELS = Topic(r"mmq|lowvram", r".*(mmq|lowvram)", is_minor=True)  # only KoboldCpp has flags for them
_TOPICS = (
    Topic(r"flash[ _-]?att\w+|fa|fattn", r"-fa|--flash-attn|--(no)?flashattention"),
    Topic(
        r"(quanti[sz]ed|i?q\d\w*) (kv|k|v)|(kv|cache)[ -](cache )?(quant\w*|types?|i?q\d\w*)",
        r"-ct[kv]|--cache-type-.|--quantkv",
    ),
    Topic(r"speculati\w+|draft\w*|mtp|eagle\d?|dflash|n-?gram", r"--spec-.*|--usemtp"),
    Topic(r"row[ -]?split|split[ -]mode|tensor[ -]parallel\w*", r"-sm|--split-?mode|rowsplit"),
    Topic(
        r"partial\w* (gpu )?offload\w*|(cpu|expert|moe)[ -]offload\w*|offload\w* to (the )?(cpu|ram)",
        r"-ngl|-ot|-n?cmoe|--.*(layers|moe|moecpu|tensors?)",
    ),
    Topic(r"mmap|mlock|direct[ -]?io", r".*(mmap|mlock|-mmp|-dio|-io|-lm|load-mode)", is_minor=True),
    Topic(r"\d+ (gpu )?layers|gpu layers", r"-ngl|--.*layers"),
    Topic(
        r"(?<!cores )(?<!cores, )(?<!cores/)\d+ threads|threads? ?[:=] ?\d+", r"-t|--threads", is_minor=True
    ),
    Topic(r"batch[ -]sizes?|u-?batch", r"-u?b|--.*batch-?size", is_minor=True),
    Topic(
        r"sampl(er|ing)s?|top[ _-][kp]|penalt(y|ies)",
        r"--(temp.*|top-.|min-p|.*penalty|backend-sampling)",
        is_minor=True,
    ),
    Topic(r"numa", r"--numa", is_minor=True),
    _KERNELS,
    Topic(r"lora|rpc|rerank\w*"),
    Topic(r"embeddings?", r"--embeddings?|-embd"),
    Topic(
        r"grammars?|json[ _]schema|structured output|tool[ -]call\w*|logprobs|n_probs",
        option="--request NAME",
        is_minor=True,
    ),
    Topic(
        r"concurren\w+|batched|(parallel|simultaneous|multiple) (request|user|slot|decod)\w*",
        option="--concurrency N",
    ),
)


def check_topics(report: ReportText, settings: Settings, own: OwnWords, reading: Reading) -> None:
    """Refuse a report whose complaint may depend on a setting that the run lacks, and name the others."""
    words = [*reading.args, *own.options.args]
    if "embeddings" in (reading.options.get("--workload"), own.options.workload):
        words.append("--embedding")
    has_command = bool(reading.args or settings.models)
    in_use = "\n".join(sentence for sentence in report.sentences if not RULED_OUT.search(sentence))
    unused = []
    needed = []
    for topic in _TOPICS:
        word = _word_for(topic, report.prose)
        if not word or (topic.flags and any(re.fullmatch(topic.flags, each) for each in words)):
            continue
        option, _, placeholder = topic.option.partition(" ")
        if option and getattr(own.options, option.removeprefix("--")):
            continue
        if option:
            # No command shows what was sent to it.
            deciding = report.complaints if topic.is_minor else in_use
        elif has_command:
            # The text may well tell of what else was tried.
            deciding = report.conditions
        else:
            deciding = report.complaints if topic.is_minor else f"{report.conditions}\n{in_use}"
        has_no_flag = topic is _KERNELS and settings.program != KOBOLDCPP_PROGRAM
        if own.has_flags or has_no_flag or not _word_for(topic, deciding):
            unused.append(word)
        elif option:
            reason = f'The report speaks of "{word}". Give {option}, or end with `--` to go without.'
            reading.doubt_option(option, placeholder, reason)
        else:
            needed.append(f'"{word}"')
    if needed:
        reading.doubt_flags(
            f"The report speaks of {listed(needed)}, which nothing in the command stands for."
        )
    reading.name_unused("settings that it names in words", unused)


def _word_for(topic: Topic, text: str) -> str | None:
    found = re.search(rf"\b(?:{topic.words})\b", _FLAG_OR_FILE.sub("", text.lower()))
    return found[0] if found else None
