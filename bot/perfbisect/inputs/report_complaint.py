"""Reads whether any workload can show what a report complains of, and which one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.report_denials import first_undenied
from perfbisect.inputs.report_reading import ASK_FOR_A_REPLAY, OwnWords, ReportReading
from perfbisect.inputs.report_subject import (
    FLAG,
    OF_SPEED,
    failed_build,
    is_about_speed,
    metric_in_title,
    title_is_about,
)
from perfbisect.inputs.report_text import ReportText, Vocabulary, without_ruled_out
from perfbisect.inputs.report_workload import ReportedCommand


@dataclass(frozen=True)
class _Topic:
    """Something that a report may complain of, and that plain requests cannot show."""

    name: str
    words: str
    why_unseen: str
    # These words also stand in lists of settings, so they count only in a complaint.
    words_in_a_complaint: str = ""
    may_be_an_aside: bool = False  # It is one in a report whose title is about what the run seeks.
    may_be_ruled_out: bool = False  # Many say that they tried it in vain.
    shows_in_a_replay: bool = False


_TOPICS = (
    _Topic(
        "images or sound",
        r"(?<!attached )(images|pictures?|photos?)(?! (below|above|attached))|vision|multi-?modal|mtmd|mmproj"
        r"|image (encod|process|input|gen|decod|slice|recog)\w*|an image"
        r"|llava|audio|whisper|tts|stable diffusion",
        "plain requests have only text",
        shows_in_a_replay=True,
    ),
    _Topic(
        "a change outside the project",
        r"(driver|mesa|kernel|bios|windows|macos|os) (update|upgrade|downgrade)"
        r"|(old|new|updat|upgrad|downgrad)\w* (the |my )?(\w+ )?(driver|mesa|toolkit)s?",
        "every build of a run has the same driver and toolchain",
        may_be_ruled_out=True,
    ),
    _Topic(
        "trouble that comes with use",
        r"after (a while|some time|idl\w+|(\w+ ){1,2}(hours|minutes|requests))|until (a )?restart"
        r"|(when|while) idle|leak\w*",
        "each launch is fresh and short",
        words_in_a_complaint="over time",
    ),
)
_TURN = r"(turn|message|request|prompt|question|answer|repl(y|ie)|response|quer(y|ie)|round|exchange)s?"
_LATER_TURNS = (
    rf"(second|2nd|third|3rd|next|later|subsequent|further|consecutive|successive|follow[ -]?up)"
    rf" (chat )?{_TURN}",
    r"follow[ -]?ups|multi-?turn|(every|each) (chat |new )?(turn|message)|turn (2|two)|per turn",
    rf"{_TURN} (after (that|the first)|that follows?)|after the (very )?(first|1st) {_TURN}",
    rf"(between|across) (\w+ )?{_TURN}",
    rf"(first|1st) {_TURN} (is|was) (\w+ )?(fast|quick|fine|ok|instant|normal)",
    rf"(grows?|longer|slower|increases?|rises?) (with|after|on) (each|every) (\w+ )?{_TURN}",
    r"(conversation|chat|history) (grows|goes on|gets longer)|longer (the|a|my) (conversation|chat)",
    r"re-?generat(e|es|ing|ion)|swip(e|es|ing)|re-?roll\w*|edit\w* (\w+ ){1,2}(message|reply)",
)
_PROMPT = r"(prompt|context|history|conversation|chat|prefix|everything)s?"
_READS = r"(read|process|evaluat|comput|ingest|prefill)\w*"
_READ_AGAIN = (
    r"re-?(process|read|evaluat|ingest|prefill)\w*",
    r"(read|evaluated|processed|computed) ((\w+ )?again|(each|every) time)",
    rf"{_READS} (\w+ ){{0,3}}{_PROMPT} (\w+ ){{0,2}}(again|anew|(each|every) time)",
    rf"{_READS} (the |my )?(whole|entire|full) (\w+ )?{_PROMPT} (on|for|with|at|after) (each|every)",
    rf"re-?(comput|calculat|buil)\w* (\w+ ){{0,3}}({_PROMPT}|kv)",
    rf"{_PROMPT} (is|gets) re-?(comput|calculat)\w*",
    rf"(start\w*|{_READS}|{_PROMPT}) (\w+ ){{0,4}}from (scratch|zero|the (beginning|start))",
    r"starts? (all )?over",
)
_CACHE = r"(?<!build )(?<!shader )(?<!page )(?<!file )(?<!disk )cach(e|ing)"
_LOST = r"lost|cleared|dropped|discarded|reset|wiped|erased|evicted|flushed|invalidated|ignored|broken?"
_NO_MORE = r"(not|\w+n['’]t|never|no longer|stop(s|ped)|fail(s|ed)? to)"
# Those with a negation start at it, and so it does not count as their denial.
_LOST_CACHE = (
    r"cache[ _-](reuse|miss\w*|hits?|invalidat\w+)|(prompt|prefix|context)[- ]cach\w+|cached (prompt|tokens)",
    rf"checkpoints?|cache_prompt|{_CACHE} (\w+ ){{0,3}}({_LOST})",
    rf"(los(es|ing|t)|clears|drops|discards|resets|wipes|forgets|throws away) (the |its )?(kv[ -])?{_CACHE}",
    rf"{_NO_MORE} (\w+ )?re-?us(ed?|es|ing)|{_CACHE} (\w+ )?{_NO_MORE} (being )?(work\w*|used|kept|hit)",
    rf"({_NO_MORE} (hit|keep)\w*|(does not|doesn['’]t|no longer|stopped) us\w+) (\w+ ){{0,2}}{_CACHE}",
    rf"no (\w+ )?cache[ -](reuse|hits?)|{_NO_MORE} (being )?cach(ed|es|ing)",
)
_DRAFTS = r"(draft|token) acceptance|accept(ance|ed) (rates?|ratio|drafts?)|drafts (\w+ )?accepted"
# A chat also times a first prompt and generation, so to choose one in vain costs less than to miss one.
_NEEDS_A_CHAT = _Topic(
    "later turns, a reused prompt or accepted drafts",
    any_of([*_LATER_TURNS, *_READ_AGAIN, *_LOST_CACHE, _DRAFTS]),
    "each plain request is a new text",
    words_in_a_complaint=r"context ?shift\w*|fast ?forward\w*|cache[ -]ram|smart ?cache|chat template|jinja",
)
_OTHER_WORK = (
    r"web ?ui|tokeniz\w+|power (draw|usage|consumption)|(compil\w+|build) times?|download\w* (speed|is)"
    r"|quantizing|imatrix|model (switch|swap)\w*"
)
_OF_CONTAINERS = re.compile(r"docker|podman|ghcr\.io|container")
_OF_PICTURES = re.compile(r"--mmproj|mtmd|(encoding|processing) image|-vl-")
_QUOTED_IN_A_SENTENCE = re.compile(r"""^(?:[a-z',]+ ){2,30}[a-z]*:? ?[`"]([^`"]+)""")
_STOPPED_WORKING = re.compile(r"\b(not|stop\w*|broke\w*)\b|n['’]t")


def read_conversation(
    report: ReportText, invocation: ReportedCommand, own: OwnWords, reading: ReportReading
) -> None:
    """Choose --workload chat if the report tells of something that only a conversation shows."""
    word = _word_for_topic(report, _NEEDS_A_CHAT) or _quoted_reading_again(report)
    if not word or own.options.workload == "chat" or own.options.replay:
        return
    speaks = f'The report speaks of {_NEEDS_A_CHAT.name} ("{word}")'
    workload = reading.options.get("--workload", "server")
    if own.options.workload or own.has_command or own.options.concurrency or workload != "server":
        reading.notices.append(f"{speaks}, but {_NEEDS_A_CHAT.why_unseen}. --workload chat can show that.")
    elif invocation.is_benchmark and reading.args:
        reason = f"{speaks}, but its command is a benchmark's. Give --workload, or a command after `--`."
        reading.doubt_option("--workload", "WORKLOAD", reason)
    else:
        reading.options["--workload"] = "chat"
        reading.notices.append(f"{speaks}, so the run holds a chat.")


def _quoted_reading_again(report: ReportText) -> str | None:
    """Return the word with which a line of a log tells of a lost cache, if a sentence quotes that line."""
    lines = (line.text.lower() for line in report.lines if not line.is_fenced)
    quoted = [quote for line in lines for quote in _QUOTED_IN_A_SENTENCE.findall(line)]
    return first_undenied(any_of(_READ_AGAIN), "\n".join(quoted))


def read_complaint(report: ReportText, own: OwnWords, reading: ReportReading) -> None:
    """Refuse a complaint that no run can show, and set --metric if the title is about loading or memory."""
    # Whoever gives a workload or a metric has chosen what to measure, whatever the report is about.
    is_chosen = bool(own.options.workload or own.options.replay or own.options.metric or own.has_command)
    metric = None if reading.seeks_symptom else metric_in_title(report.title.lower())
    reasons = _read_topics(report, own, reading, is_chosen=is_chosen)
    word = failed_build(report)
    if word and is_chosen:
        reading.notices.append(f'Not used, since no run can show a build that fails: "{word}".')
    elif word:
        reasons.append(f'The report speaks of a build that fails ("{word}"), but a run skips such commits.')
    # To read a prompt again is to be slow, in whatever words.
    is_a_chat = reading.options.get("--workload") == "chat"
    has_subject = own.has_find or reading.seeks_symptom or metric or is_a_chat or is_about_speed(report)
    if not (reasons or is_chosen or has_subject):
        reasons.append(
            "The report does not speak of speed or memory, a crash or wrong output. --find says what to seek."
        )
    if reasons:
        options = "--workload" if reading.seeks_symptom else "--workload or --metric"
        reasons[-1] += f" To measure plain requests all the same, give {options}."
        reading.reasons = reasons + reading.reasons

    if not metric:
        return
    if not own.options.metric and not own.options.workload:
        _read_metric(metric, report, own, reading)
    elif metric != own.options.metric:
        reading.name_unused("the metric that the title suggests", [metric])


def _topics(vocabulary: Vocabulary) -> Iterator[_Topic]:
    yield from _TOPICS
    yield _Topic(
        "something other than the model's evaluation",
        any_of([_OTHER_WORK, *vocabulary.tools]),
        "a run times only loading, prompts and generation",
        may_be_an_aside=True,
    )


def _read_topics(report: ReportText, own: OwnWords, reading: ReportReading, *, is_chosen: bool) -> list[str]:
    """Return a reason to refuse for each topic that the report is about, and add notices of the others."""
    title = report.title.lower()
    reasons = []
    for topic in _topics(report.vocabulary):
        word = _word_for_topic(report, topic)
        if not word or (topic.shows_in_a_replay and own.options.replay):
            continue
        is_aside = title_is_about(report, reading.find) and not first_undenied(topic.words, title)
        if is_chosen or (topic.may_be_an_aside and is_aside):
            shown_by = "only --replay" if topic.shows_in_a_replay else "no run"
            reading.notices.append(f'Not used, since {shown_by} can show {topic.name}: "{word}".')
            continue
        reason = f'The report speaks of {topic.name} ("{word}"), but {topic.why_unseen}.'
        reasons.append(f"{reason} {ASK_FOR_A_REPLAY}" if topic.shows_in_a_replay else reason)
    return reasons


def _word_for_topic(report: ReportText, topic: _Topic) -> str | None:
    """Return the reporter's own word for the topic, or None if they do not speak of it."""
    sentences = [report.title, *report.sentences]
    text = without_ruled_out(sentences) if topic.may_be_ruled_out else "\n".join(sentences)
    text = FLAG.sub("", text.lower())
    whole = report.whole.lower()
    if _OF_CONTAINERS.search(whole) and not _OF_PICTURES.search(whole):
        text = re.sub(r"\b(images|an image)\b", "", text)
    if word := first_undenied(topic.words, text):
        return word
    if not topic.words_in_a_complaint:
        return None
    complaints = [report.complaints, *filter(_STOPPED_WORKING.search, report.sentences)]
    return first_undenied(topic.words_in_a_complaint, "\n".join(complaints).lower())


def _read_metric(metric: str, report: ReportText, own: OwnWords, reading: ReportReading) -> None:
    if problem := _problem_with_metric(metric, report, own, reading):
        reason = f"The title is about {metric}, {problem}. Give --metric, or --workload to measure speed."
        reading.doubt_option("--metric", "METRIC", reason)
    else:
        reading.options["--metric"] = metric
        reading.notices.append(f"The title is about {metric}, so that is what is bisected.")


def _problem_with_metric(
    metric: str, report: ReportText, own: OwnWords, reading: ReportReading
) -> str | None:
    """Return the end of a sentence that says why the title's metric is in doubt, or None if it is not."""
    backend = own.options.backend or reading.options.get("--backend")
    if metric == "load_time":
        is_a_benchmark = reading.args and "--workload" not in reading.options
        return "which needs a server's command" if is_a_benchmark else None
    if metric == "peak_vram" and not own.options.target and backend not in ("cuda", "hip"):
        return "which is measured only with CUDA and HIP"
    if (
        metric == "peak_ram"
        and backend not in (None, "cpu")
        and not re.search(r"\bRAM\b", report.title, re.I)
    ):
        return "or the GPU's memory"
    if OF_SPEED.search(report.prose.lower()):
        return "and the text about speed"
    return None
