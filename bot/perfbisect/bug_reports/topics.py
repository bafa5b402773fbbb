"""Settings that a report names in words, and that the run must therefore have."""

import re
from typing import NamedTuple

from perfbisect.bug_reports.reading import OwnWords, Reading
from perfbisect.bug_reports.text import ReportText


class Topic(NamedTuple):
    words: str
    flags: str = ""  # any of these in the command shows it
    option: str = ""  # otherwise only this option of perfbisect's does, with its placeholder


_FLAG_OR_FILE = re.compile(r"(?<!\w)--?[a-z][\w-]*|(?<!\S)\S{0,200}(?:gguf|\db-)\S*")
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
    Topic(r"mmap|mlock|direct[ -]?io", r".*(mmap|mlock|-mmp|-dio|-io|-lm|load-mode)"),
    Topic(r"\d+ (gpu )?layers|gpu layers", r"-ngl|--.*layers"),
    Topic(r"(?<!cores )(?<!cores, )(?<!cores/)\d+ threads|threads? ?[:=] ?\d+", r"-t|--threads"),
    Topic(r"batch[ -]sizes?|u-?batch", r"-u?b|--.*batch-?size"),
    Topic(
        r"sampl(er|ing)s?|top[ _-][kp]|penalt(y|ies)", r"--(temp.*|top-.|min-p|.*penalty|backend-sampling)"
    ),
    Topic(r"numa", r"--numa"),
    Topic(r"mmq|lowvram", r".*(mmq|lowvram)"),
    Topic(r"lora|rpc|rerank\w*"),
    Topic(r"embeddings?", r"--embeddings?|-embd"),
    Topic(
        r"grammars?|json[ _]schema|structured output|tool[ -]call\w*|logprobs|n_probs",
        option="--request NAME",
    ),
    Topic(
        r"concurren\w+|batched|(parallel|simultaneous|multiple) (request|user|slot|decod)\w*",
        option="--concurrency N",
    ),
)


def check_topics(report: ReportText, own: OwnWords, reading: Reading, *, has_command: bool) -> None:
    """Beside a command, only conditions count: the rest may well tell of what else was tried."""
    words = [*reading.args, *own.options.args]
    if "embeddings" in (reading.options.get("--workload"), own.options.workload):
        words.append("--embedding")
    unused = []
    prose = _FLAG_OR_FILE.sub("", report.prose.lower())
    conditions = _FLAG_OR_FILE.sub("", report.conditions.lower())
    for topic in _TOPICS:
        found = re.search(rf"\b(?:{topic.words})\b", prose)
        if not found or (topic.flags and any(re.fullmatch(topic.flags, word) for word in words)):
            continue
        option, _, placeholder = topic.option.partition(" ")
        if option and getattr(own.options, option.removeprefix("--")):
            continue
        is_a_condition = re.search(rf"\b(?:{topic.words})\b", conditions)
        reason = f'The report speaks of "{found[0]}", and nothing in the command stands for that.'
        if own.has_flags or (has_command and not is_a_condition and not option):
            unused.append(found[0])
        elif option:
            reading.doubt_option(
                option, placeholder, f"{reason} Give {option}, or end with `--` to go without."
            )
        else:
            reading.doubt_flags(reason)
    reading.name_unused("settings that it names in words", unused)
