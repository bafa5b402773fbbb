"""Reads what a report complains of, and whether any workload can show that."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.report_denials import first_undenied
from perfbisect.inputs.report_reading import ASK_FOR_A_REPLAY, OwnWords, ReportReading
from perfbisect.inputs.report_text import ReportText, Vocabulary, without_ruled_out
from perfbisect.inputs.report_workload import ReportedCommand


@dataclass(frozen=True)
class _Symptom:
    """Something that a report may complain of, and that plain requests cannot show."""

    name: str
    words: str
    why_unseen: str
    # These words also stand in lists of settings, so they count only in a complaint.
    words_in_a_complaint: str = ""
    may_be_an_aside: bool = False  # It is one in a report whose title is about speed.
    may_be_ruled_out: bool = False  # Many say that they tried it in vain.
    shows_in_a_replay: bool = False


_IGNORES_FAILURES = "perfbisect measures speed and memory, and goes around commits that fail"
_SYMPTOMS = (
    _Symptom(
        "a crash or an error",
        r"crash\w*|seg\w* ?faults?|sig(segv|abrt|ill)|core dumped|abort(s|ed)|assert\w*|dies|hangs?|freez\w+"
        r"|deadlock|device ?lost|compile bug|oom|out of (\w+ )?memory"
        r"|fail(s|ed|ure)? to(?! (re-?use|hit|cache|keep)\b)"
        r"|(cannot|can't|unable to) (load|run|start|build)",
        _IGNORES_FAILURES,
        may_be_an_aside=True,
    ),
    _Symptom(
        "wrong output",
        r"garbage|gibberish|garbled|nonsens\w+|incoherent|corrupt\w*|perplexity|nans?|quality|accuracy"
        r"|(wrong|incorrect|broken|bad|empty|repeat\w+) (output|answer|result|response)s?",
        "a bisect compares speeds, and does not judge what is written",
        may_be_an_aside=True,
    ),
    _Symptom(
        "images or sound",
        r"(?<!attached )(images|pictures?|photos?)(?! (below|above|attached))|vision|multi-?modal|mtmd|mmproj"
        r"|image (encod|process|input|gen|decod|slice|recog)\w*|an image"
        r"|llava|audio|whisper|tts|stable diffusion",
        "plain requests have only text",
        shows_in_a_replay=True,
    ),
    _Symptom(
        "a change outside the project",
        r"(driver|mesa|kernel|bios|windows|macos|os) (update|upgrade|downgrade)"
        r"|(old|new|updat|upgrad|downgrad)\w* (the |my )?(\w+ )?(driver|mesa|toolkit)s?",
        "every build of a run has the same driver and toolchain",
        may_be_ruled_out=True,
    ),
    _Symptom(
        "a slowdown that comes with use",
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
_NEEDS_A_CHAT = _Symptom(
    "later turns, a reused prompt or accepted drafts",
    any_of([*_LATER_TURNS, *_READ_AGAIN, *_LOST_CACHE, _DRAFTS]),
    "each plain request is a new text",
    words_in_a_complaint=r"context ?shift\w*|fast ?forward\w*|cache[ -]ram|smart ?cache|chat template|jinja",
)
_OTHER_WORK = (
    r"web ?ui|tokeniz\w+|power (draw|usage|consumption)|(compil\w+|build) times?|download\w* (speed|is)"
    r"|quantizing|imatrix|model (switch|swap)\w*"
)
_CRASH_IN_A_LOG = re.compile(r"core dumped|segmentation fault|ggml_assert.{0,200} failed|cuda error: \w+")
_OF_CONTAINERS = re.compile(r"docker|podman|ghcr\.io|container")
_OF_PICTURES = re.compile(r"--mmproj|mtmd|(encoding|processing) image|-vl-")
_FALL = re.compile(r"regress|degrad|drop|halved|\bfell\b|decreas|lower\b")
_QUOTED_IN_A_SENTENCE = re.compile(r"""^(?:[a-z',]+ ){2,30}[a-z]*:? ?[`"]([^`"]+)""")
_FLAG = re.compile(r"(?<!\w)--?[a-z][\w-]*")
_STOPPED_WORKING = re.compile(r"\b(not|stop\w*|broke\w*)\b|n['’]t")
_OF_EVALUATION = re.compile(
    r"t/s|tps\b|tk/s|tok\w* ?(/|per )|generat|prompt proc|prefill|decod|inferenc|\b(tg|pp)\d*\b|throughput"
)
_OF_SPEED = re.compile(
    r"slow|speed|perf|latency|faster|t/s|"
    r"tps\b|tk/s|tok\w* ?(/|per )s|throughput|\b(tg|pp)\d*\b|(as|much) long"
)
_TITLES_OF_METRICS = {
    "peak_vram": r".*\b(vram|(gpu|video|device) mem|compute buffer)",
    "peak_ram": r".*\b((more|high(er)?|increased?|excessive|doubles?) (\w+ )?(ram|memory)"
    r"|(ram|memory) (us|consum|incr|footprint|regress))",
    "load_time": r"(?=.*\b(load(ing|s)?|initiali[sz]\w+|start-?up)\b).*\b(slow|long|speed|time|minutes)",
}


def read_conversation(
    report: ReportText, invocation: ReportedCommand, own: OwnWords, reading: ReportReading
) -> None:
    """Choose --workload chat if the report tells of something that only a conversation shows."""
    word = _word_for_symptom(report, _NEEDS_A_CHAT) or _quoted_reading_again(report)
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
    title = report.title.lower()
    metric = _metric_in_title(title)
    reasons = _read_symptoms(report, own, reading, is_chosen=is_chosen)
    if not reasons and not is_chosen:
        # To read a prompt again is to be slow, in whatever words.
        is_a_chat = reading.options.get("--workload") == "chat"
        if not _OF_SPEED.search(title) and _CRASH_IN_A_LOG.search(report.whole.lower()):
            reasons.append(f"The report's log shows a crash, but {_IGNORES_FAILURES}.")
        elif not (metric or is_a_chat or _is_about_speed(report)):
            reasons.append("The report does not speak of speed or memory, which is what a run measures.")
    if reasons:
        reasons[-1] += " To measure plain requests all the same, give --workload or --metric."
        reading.reasons = reasons + reading.reasons

    if not metric:
        return
    if not own.options.metric and not own.options.workload:
        _read_metric(metric, report, own, reading)
    elif metric != own.options.metric:
        reading.name_unused("the metric that the title suggests", [metric])


def _symptoms(vocabulary: Vocabulary) -> Iterator[_Symptom]:
    yield from _SYMPTOMS
    yield _Symptom(
        "something other than the model's evaluation",
        any_of([_OTHER_WORK, *vocabulary.tools]),
        "a run times only loading, prompts and generation",
        may_be_an_aside=True,
    )


def _read_symptoms(
    report: ReportText, own: OwnWords, reading: ReportReading, *, is_chosen: bool
) -> list[str]:
    """Return a reason to refuse for each symptom that the report is about, and add notices of the others."""
    title = report.title.lower()
    reasons = []
    for symptom in _symptoms(report.vocabulary):
        word = _word_for_symptom(report, symptom)
        if not word or (symptom.shows_in_a_replay and own.options.replay):
            continue
        is_title_of_speed_alone = _OF_SPEED.search(title) and not first_undenied(symptom.words, title)
        if is_chosen or (symptom.may_be_an_aside and is_title_of_speed_alone):
            shown_by = "only --replay" if symptom.shows_in_a_replay else "no run"
            reading.notices.append(f'Not used, since {shown_by} can show {symptom.name}: "{word}".')
            continue
        reason = f'The report speaks of {symptom.name} ("{word}"), but {symptom.why_unseen}.'
        reasons.append(f"{reason} {ASK_FOR_A_REPLAY}" if symptom.shows_in_a_replay else reason)
    return reasons


def _word_for_symptom(report: ReportText, symptom: _Symptom) -> str | None:
    """Return the reporter's own word for the symptom, or None if they do not speak of it."""
    sentences = [report.title, *report.sentences]
    text = without_ruled_out(sentences) if symptom.may_be_ruled_out else "\n".join(sentences)
    text = _FLAG.sub("", text.lower())
    whole = report.whole.lower()
    if _OF_CONTAINERS.search(whole) and not _OF_PICTURES.search(whole):
        text = re.sub(r"\b(images|an image)\b", "", text)
    if word := first_undenied(symptom.words, text):
        return word
    if not symptom.words_in_a_complaint:
        return None
    complaints = [report.complaints, *filter(_STOPPED_WORKING.search, report.sentences)]
    return first_undenied(symptom.words_in_a_complaint, "\n".join(complaints).lower())


def _is_about_speed(report: ReportText) -> bool:
    """Tell whether the title or a complaint is about speed. Any report may mention it in passing."""
    title = report.title.lower()
    prose = report.prose.lower()
    if _OF_SPEED.search(title) or "slow" in prose:
        return True
    if any(
        _FALL.search(sentence) and _OF_SPEED.search(sentence) for sentence in map(str.lower, report.sentences)
    ):
        return True
    has_timings = re.search(any_of(["t/s", *report.vocabulary.benchmark_programs]), report.whole, re.I)
    return bool(_FALL.search(title) and (has_timings or _OF_SPEED.search(prose)))


def _metric_in_title(title: str) -> str | None:
    """Return the metric that the title is about, or None if that is the speed of prompts or generation."""
    metric = next((metric for metric, words in _TITLES_OF_METRICS.items() if re.match(words, title)), None)
    # A slowdown "when the model exceeds VRAM" is still one of speed.
    if _OF_EVALUATION.search(title) or (metric != "load_time" and _OF_SPEED.search(title)):
        return None
    return metric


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
    if _OF_SPEED.search(report.prose.lower()):
        return "and the text about speed"
    return None
