"""What a report complains of, and whether any workload can show that."""

import re
from typing import NamedTuple

from perfbisect.bug_reports.reading import OwnWords, Reading
from perfbisect.bug_reports.text import RULED_OUT, ReportText


class Symptom(NamedTuple):
    name: str
    words: str
    why: str  # no workload shows it
    may_be_an_aside: bool = False  # in a report whose title is about speed
    features: str = ""  # words that also stand in lists of settings, and count only in a complaint
    may_be_ruled_out: bool = False  # many say that they tried it in vain


_NO_SPEED = "perfbisect measures speed and memory, and goes around commits that fail"
_SYMPTOMS = (
    Symptom(
        "a crash or an error",
        r"crash\w*|seg\w* ?faults?|sig(segv|abrt|ill)|core dumped|abort(s|ed)|assert\w*|dies|hangs?|freez\w+"
        r"|deadlock|device ?lost|compile bug|oom|out of (\w+ )?memory|fail(s|ed|ure)? to"
        r"|(cannot|can't|unable to) (load|run|start|build)",
        _NO_SPEED,
        may_be_an_aside=True,
    ),
    Symptom(
        "wrong output",
        r"garbage|gibberish|garbled|nonsens\w+|incoherent|corrupt\w*|perplexity|nans?|quality|accuracy"
        r"|(wrong|incorrect|broken|bad|empty|repeat\w+) (output|answer|result|response)s?",
        "a bisect compares speeds, and does not judge what is written",
        may_be_an_aside=True,
    ),
    Symptom(
        "later turns or a reused prompt",
        r"re-?process\w*|cache[ -](reuse|miss\w*|hits?|invalidat\w+)|prompt[- ]cach\w+|cached prompt"
        r"|(second|2nd|next|later|subsequent|follow-?up) (chat )?(turn|message|request|prompt)s?"
        r"|(every|each) (chat |new )?(turn|message)|multi-?turn|(not|never) reused|checkpoints?",
        "each request of a run is a new text",
        features=r"context ?shift\w*|fast ?forward\w*|cache[ -]ram",
    ),
    Symptom(
        "images or sound",
        r"(?<!attached )(images|pictures?|photos?)(?! (below|above|attached))|vision|multi-?modal|mtmd|mmproj"
        r"|image (encod|process|input|gen|decod|slice|recog)\w*|an image"
        r"|llava|audio|whisper|tts|stable diffusion",
        "a run sends only text",
    ),
    Symptom(
        "a change outside the project",
        r"(driver|mesa|kernel|bios|windows|macos|os) (update|upgrade|downgrade)"
        r"|(old|new|updat|upgrad|downgrad)\w* (the |my )?(\w+ )?(driver|mesa|toolkit)s?",
        "every build of a run has the same driver and toolchain",
        may_be_ruled_out=True,
    ),
    Symptom(
        "a slowdown that comes with use",
        r"after (a while|some time|idl\w+|(\w+ ){1,2}(hours|minutes|requests))|until (a )?restart"
        r"|(when|while) idle|leak\w*",
        "each launch is fresh and short",
        features="over time",
    ),
    Symptom(
        "something other than the model's evaluation",
        r"web ?ui|tokeniz\w+|power (draw|usage|consumption)|(compil\w+|build) times?|download\w* (speed|is)"
        r"|quantizing|llama-quantize|imatrix|chat template|model (switch|swap)\w*",
        "a run times only loading, prompts and generation",
        may_be_an_aside=True,
    ),
)
_FATAL = re.compile(r"core dumped|segmentation fault|ggml_assert.{0,200} failed|cuda error: \w+")
_OF_CONTAINERS = re.compile(r"docker|podman|ghcr\.io|container")
_OF_PICTURES = re.compile(r"--mmproj|mtmd|(encoding|processing) image|-vl-")
_A_FALL = re.compile(r"regress|degrad|drop|halved|\bfell\b|decreas|lower\b")
_DENIED = re.compile(r"\b(no|without|never|not|\w+n't)\b( \w+){0,2} $")
_OF_SPEED = re.compile(
    r"t/s|tps\b|tk/s|tok\w* ?(/|per )|generat|prompt proc|prefill|decod|inferenc|\b(tg|pp)\d*\b|throughput"
)
_SLOWER = re.compile(
    r"slow|speed|perf|latency|faster|t/s|"
    r"tps\b|tk/s|tok\w* ?(/|per )s|throughput|\b(tg|pp)\d*\b|(as|much) long"
)
_TIMINGS = re.compile(r"t/s|llama-bench", re.I)
_METRICS = {
    "peak_vram": r".*\b(vram|(gpu|video|device) mem|compute buffer)",
    "peak_ram": r".*\b((more|high(er)?|increased?|excessive|doubles?) (\w+ )?(ram|memory)"
    r"|(ram|memory) (us|consum|incr|footprint|regress))",
    "load_time": r"(?=.*\b(load(ing|s)?|initiali[sz]\w+|start-?up)\b).*\b(slow|long|speed|time|minutes)",
}


def read_complaint(report: ReportText, own: OwnWords, reading: Reading) -> None:
    """Whoever gives a workload or a metric has chosen what to measure, whatever the report is about."""
    is_chosen = bool(own.options.workload or own.options.metric or own.has_command)
    title = report.title.lower()
    reasons = []
    for symptom in _SYMPTOMS:
        word = _word_in(report, symptom)
        if not word:
            continue
        is_an_aside = (
            symptom.may_be_an_aside and _SLOWER.search(title) and not _word_for(symptom.words, title)
        )
        if is_chosen or is_an_aside:
            reading.notices.append(f'Not used, since no run can show {symptom.name}: "{word}".')
        else:
            reasons.append(f'The report speaks of {symptom.name} ("{word}"), but {symptom.why}.')
    if not (reasons or is_chosen or _SLOWER.search(title)) and _FATAL.search(report.whole.lower()):
        reasons.append(f"The report's log shows a crash, but {_NO_SPEED}.")
    metric = _metric_of(title)
    if not (reasons or metric or is_chosen or _is_about_speed(report)):
        reasons.append("The report does not speak of speed or memory, which is what a run measures.")
    if reasons:
        reasons[-1] += " To measure plain requests all the same, give --workload or --metric."
        reading.reasons[:0] = reasons
    if metric and not (own.options.metric or own.options.workload):
        _read_metric(metric, report, own, reading)
    elif metric and metric != own.options.metric:
        reading.name_unused("the metric that the title suggests", [metric])


def _is_about_speed(report: ReportText) -> bool:
    """Any report may mention speed in passing, so outside the title only a complaint counts."""
    title = report.title.lower()
    if _SLOWER.search(title) or "slow" in report.prose.lower():
        return True
    has_speeds = _SLOWER.search(report.prose.lower()) or _TIMINGS.search(report.whole)
    has_fallen = any(_A_FALL.search(x) and _SLOWER.search(x) for x in map(str.lower, report.sentences))
    return bool(has_fallen or (has_speeds and _A_FALL.search(title)))


def _word_in(report: ReportText, symptom: Symptom) -> str | None:
    sentences = [report.title, *report.sentences]
    if symptom.may_be_ruled_out:
        sentences = [sentence for sentence in sentences if not RULED_OUT.search(sentence)]
    text = re.sub(r"(?<!\w)--?[a-z][\w-]*", "", "\n".join(sentences).lower())
    whole = report.whole.lower()
    if _OF_CONTAINERS.search(whole) and not _OF_PICTURES.search(whole):
        text = re.sub(r"\b(images|an image)\b", "", text)
    if word := _word_for(symptom.words, text):
        return word
    if not symptom.features:
        return None
    denials = [
        sentence for sentence in report.sentences if re.search(r"\b(not|stop\w*|broke\w*)\b|n['’]t", sentence)
    ]
    return _word_for(symptom.features, "\n".join([report.complaints, *denials]).lower())


def _word_for(words: str, text: str) -> str | None:
    for found in re.finditer(rf"\b(?:{words})\b", text):
        if not _DENIED.search(text[max(0, found.start() - 40) : found.start()]):
            return found[0][:40]
    return None


def _metric_of(title: str) -> str | None:
    """Return None if the title is about the speed of prompts or generation."""
    metric = next((metric for metric, words in _METRICS.items() if re.match(words, title)), None)
    # A slowdown "when the model exceeds VRAM" is still one of speed.
    if _OF_SPEED.search(title) or (metric != "load_time" and _SLOWER.search(title)):
        return None
    return metric


def _read_metric(metric: str, report: ReportText, own: OwnWords, reading: Reading) -> None:
    backend = own.options.backend or reading.options.get("--backend")
    if metric == "peak_vram" and not (own.options.target or backend in ("cuda", "hip")):
        problem = "which is measured only with CUDA and HIP"
    elif (
        metric == "peak_ram"
        and backend not in (None, "cpu")
        and not re.search(r"\bRAM\b", report.title, re.I)
    ):
        problem = "or the GPU's memory"
    elif metric == "load_time" and reading.args and "--workload" not in reading.options:
        problem = "which needs a server's command"
    elif metric != "load_time" and _SLOWER.search(report.prose.lower()):
        problem = "and the text about speed"
    else:
        reading.options["--metric"] = metric
        reading.notices.append(f"The title is about {metric}, so that is what is bisected.")
        return
    reason = f"The title is about {metric}, {problem}. Give --metric, or --workload to measure speed."
    reading.doubt_option("--metric", "METRIC", reason)
