"""Reads what a report is mainly about: speed, a failure, or wrong output."""

import re
from dataclasses import dataclass

from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.report_denials import first_undenied
from perfbisect.inputs.report_reading import OwnWords, ReportReading
from perfbisect.inputs.report_text import ReportText
from perfbisect.inputs.symptom_words import (
    FAILED_BUILD,
    FAILED_BUILD_IN_A_LOG,
    FAILURE,
    FAILURE_IN_A_LOG,
    VAGUE_FAILURE,
    WRONG_OUTPUT,
)
from perfbisect.sought import SYMPTOMS, Find

FLAG = re.compile(r"(?<!\w)--?[a-z][\w-]*")
OF_SPEED = re.compile(
    r"slow|speed|perf(?!ect)|latency|faster|t/s|"
    r"tps\b|tk/s|tok\w* ?(/|per )s|throughput|\b(tg|pp)\d*\b|(as|much) long"
)
_FALL = re.compile(r"regress|degrad|drop|halved|\bfell\b|decreas|lower\b")
_OF_EVALUATION = re.compile(
    r"t/s|tps\b|tk/s|tok\w* ?(/|per )|generat|prompt proc|prefill|decod|inferenc|\b(tg|pp)\d*\b|throughput"
)
_TITLES_OF_METRICS = {
    "peak_vram": r".*\b(vram|(gpu|video|device) mem|compute buffer)",
    "peak_ram": r".*\b((more|high(er)?|increased?|excessive|doubles?) (\w+ )?(ram|memory)"
    r"|(ram|memory) (us|consum|incr|footprint|regress))",
    "load_time": r"(?=.*\b(load(ing|s)?|initiali[sz]\w+|start-?up)\b).*\b(slow|long|speed|time|minutes)",
}


@dataclass(frozen=True)
class _Subject:
    """Something that a report may complain of, and that a run can look for."""

    find: Find
    name: str
    words: str


_SPEED = _Subject(
    "slower",
    "speed",
    r"slow\w*|sluggish|speed|perf|performance|latency|throughput|t/s|tps|tk/s|tok\w* ?(/|per )s\w*"
    r"|(as|much) long\w*",
)
_FAILURE = _Subject("failure", "a crash or an error", FAILURE)
_OUTPUT = _Subject("output", "wrong output", WRONG_OUTPUT)
_SUBJECTS = (_SPEED, _FAILURE, _OUTPUT)
# The subject that each value of --find looks into.
_SUBJECT_OF = {"slower": _SPEED, "faster": _SPEED, "failure": _FAILURE, "fix": _FAILURE, "output": _OUTPUT}


def read_subject(report: ReportText, own: OwnWords, reading: ReportReading) -> None:
    """Set what the run is to find, and say how to ask for anything else that the report tells of."""
    if own.has_find or own.options.metric:
        reading.find = own.options.find
    else:
        subject, word = _main_subject(report)
        reading.find = subject.find
        if subject.find in SYMPTOMS:
            reading.options["--find"] = subject.find
            reading.notices.append(f'The report is about {subject.name} ("{word}"), so that is sought.')

    for subject in _SUBJECTS:
        if subject is _SUBJECT_OF[reading.find]:
            continue
        if other_word := _word_in(report.prose, subject.words):
            reading.notices.append(
                f'Not used: the report also speaks of {subject.name} ("{other_word}"). '
                f"To look for that instead, give --find {subject.find}."
            )


def _main_subject(report: ReportText) -> tuple[_Subject, str]:
    """Return the subject of the title, or else of most sentences, with the reporter's word for it."""
    if _word_in(report.title, FAILED_BUILD):
        return _SPEED, ""  # The report is refused, whatever is sought.
    candidates = [subject for subject in _SUBJECTS if _word_in(report.title, subject.words)]
    if not candidates and metric_in_title(report.title.lower()):
        return _SPEED, ""
    if not candidates:
        candidates = [subject for subject in _SUBJECTS if _sentences_about(subject, report)]
    if candidates:
        subject = min(candidates, key=lambda subject: _rank(subject, report))
        return subject, _word_in(report.prose, subject.words) or ""

    if not is_about_speed(report) and not failed_build(report):
        logged = FAILURE_IN_A_LOG.search(report.whole.lower())
        if word := _word_in(report.prose, VAGUE_FAILURE) or (logged and logged[0][:40]):
            return _FAILURE, word
    return _SPEED, ""


def _rank(subject: _Subject, report: ReportText) -> tuple[int, int]:
    """Rank first what most sentences tell of, and of equals what is named first."""
    word = _word_in(report.prose, subject.words) or ""
    return -_sentences_about(subject, report), report.prose.lower().find(word)


def _sentences_about(subject: _Subject, report: ReportText) -> int:
    """Count the sentences that complain of it. A log that shows a failure counts as one."""
    sentences = [sentence for sentence in report.sentences if _word_in(sentence, subject.words)]
    if subject is _SPEED:
        # Any report may mention its speed in passing.
        return sum(_complains_of_speed(sentence.lower()) for sentence in sentences)
    is_logged = subject is _FAILURE and sentences and FAILURE_IN_A_LOG.search(report.whole.lower())
    return len(sentences) + bool(is_logged)


def _complains_of_speed(sentence: str) -> bool:
    return bool(re.search(r"slow|sluggish|(as|much) long", sentence) or _FALL.search(sentence))


def _word_in(text: str, words: str) -> str | None:
    return first_undenied(words, FLAG.sub("", text.lower()))


def failed_build(report: ReportText) -> str | None:
    """Return the words that tell of a build that failed, unless the title is about something else."""
    if word := _word_in(report.title, FAILED_BUILD):
        return word
    if any(_word_in(report.title, subject.words) for subject in _SUBJECTS):
        return None
    logged = FAILED_BUILD_IN_A_LOG.search(report.whole.lower())
    return _word_in(report.prose, FAILED_BUILD) or (logged[0] if logged else None)


def title_is_about(report: ReportText, find: Find) -> bool:
    """Tell whether the title names what the run is to find."""
    if find in SYMPTOMS:
        return bool(_word_in(report.title, any_of([_SUBJECT_OF[find].words, VAGUE_FAILURE])))
    return bool(OF_SPEED.search(report.title.lower()))


def is_about_speed(report: ReportText) -> bool:
    """Tell whether the title or a complaint is about speed. Any report may mention it in passing."""
    title = report.title.lower()
    prose = report.prose.lower()
    if OF_SPEED.search(title) or "slow" in prose:
        return True
    if any(
        _FALL.search(sentence) and OF_SPEED.search(sentence) for sentence in map(str.lower, report.sentences)
    ):
        return True
    has_timings = re.search(any_of(["t/s", *report.vocabulary.benchmark_programs]), report.whole, re.I)
    return bool(_FALL.search(title) and (has_timings or OF_SPEED.search(prose)))


def metric_in_title(title: str) -> str | None:
    """Return the metric that the title is about, or None if that is the speed of prompts or generation."""
    metric = next((metric for metric, words in _TITLES_OF_METRICS.items() if re.match(words, title)), None)
    # A slowdown "when the model exceeds VRAM" is still one of speed.
    if _OF_EVALUATION.search(title) or (metric != "load_time" and OF_SPEED.search(title)):
        return None
    return metric
