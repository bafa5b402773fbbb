"""Whether the older of a report's two versions, which has no label, is there as the one to compare with.

There are endless ways to say that it is slow too, so a sentence about it must be of a known, harmless kind.
"""

import re

from perfbisect.bug_reports.labels import BLAME
from perfbisect.bug_reports.mentions import Mention
from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.versions import Version

_NEUTRAL = re.compile(
    r"(?:\W|\b(?:i|have|had|a|the|my|of|with|on|for|using|here|is|are|was|results?|logs?|output|benchmarks?"
    r"|builds?|version|release|commit|tag|koboldcpp|llama\.cpp)\b)*"
)
_PAST_AND_PRESENT = re.compile(r"\b(had|got|gave|was|were|used to|ran|did)\b.*\b(now|today)\b")
_CONTRAST = re.compile(r"\b(but|while|whereas|now)\b")
_ALIKE = re.compile(
    r"\b(too|also|as well|still|both|either|already|even|persist|affect|tried|tested|confirm|reproduc|first"
    r"|problem|issue|bug|slow|same (thing|result|speed|behavio))"
)
_SENTENCE_END = re.compile(r"[.!?]\s")
_CAPTION_WITHIN = 25  # lines


def is_the_baseline(report: ReportText, older: Version, newer: Version) -> bool:
    is_a_hash = all(re.fullmatch(r"[0-9a-f]{7,}", mention.names[-1]) for mention in older.mentions)
    if is_a_hash and BLAME.search(report.prose.lower()):
        return False
    return all(_is_harmless(report, mention, newer) for mention in older.mentions)


def _is_harmless(report: ReportText, mention: Mention, newer: Version) -> bool:
    line = report.lines[mention.line]
    if line.field == "first bad":
        return False
    before = line.text[: mention.span.start].lower()
    after = line.text[mention.span.stop :].lower()
    sentence = f"{_SENTENCE_END.split(before)[-1]} {_SENTENCE_END.split(after)[0]}"
    if not line.is_prose or _NEUTRAL.fullmatch(sentence):
        return not _hints_at_slow(f"{_sentence_above(report, mention.line)} {after if line.is_prose else ''}")
    if re.search(r"\bcompared (to|with)\W*(\w+ )?$", before) and re.search(r"slower|drop", sentence):
        return True
    if _hints_at_slow(sentence):
        return False
    for other in newer.mentions:
        first, second = sorted((mention.span, other.span), key=lambda span: span.start)
        if other.line == mention.line and _CONTRAST.search(line.text[first.stop : second.start].lower()):
            return True
    return bool(_PAST_AND_PRESENT.search(f"{sentence} {after}"))


def _sentence_above(report: ReportText, number: int) -> str:
    """A log or a bare name is spoken of by the sentence that leads to it."""
    field = report.lines[number].field
    for line in reversed(report.lines[max(0, number - _CAPTION_WITHIN) : number]):
        if line.is_prose and line.field == field and line.text.strip():
            return _SENTENCE_END.split(line.text.lower())[-1]
    return ""


def _hints_at_slow(text: str) -> bool:
    return bool(_ALIKE.search(text) or BLAME.search(text))
