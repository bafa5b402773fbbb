"""What the words around a version say of it."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Literal

# A suspect is spoken of as slow. "After X" is unclear: X may be the last fast one or the first slow one.
Role = Literal["good", "first bad", "suspect", "unclear", "fixed", ""]

CONTEXT = 100
_EMPTY_WORDS = r"the|release|build|version|commit|tag|pr|is|was|at|koboldcpp|llama\.cpp"
_GAP = r"[^\w.,;!?]*"  # within one clause
_FILLER = rf"{_GAP}(?:(?:{_EMPTY_WORDS})\b{_GAP}){{0,6}}$"
_LINK = re.compile(r"https?://\S*$")  # of which the version is the end
_BEFORE: dict[Role, str] = {
    "fixed": r"\b(fix(ed)?|resolved|solved|gone)( again| now)?( (in|by|with|as of))?",
    "good": r"\b(good|last working|(fine|well|normal|fast) (on|in|with|under)|until|between|old(er)?|previous"
    r"|prior(?! to)|baseline|before ?[:(]|(revert|downgrad)\w* to|back to|(updat|upgrad|mov|go)\w* from"
    r"|(slower|worse|lower|less)\b.{0,30} than)",
    "first bad": r"\b(introduced (in|by|with)|caused by|bisect\w*.{0,40} to|first (bad|slow)|culprit)",
    "suspect": r"\b(since|(start|beginn?|began)\w* (from|with|at|in)|as of|bad)",
    "unclear": r"\b(after|post|before|prior to)",
}
_AFTER: dict[Role, str] = {
    "fixed": rf"{_GAP}(fixe[sd] (it|this)|is (fine|good|fast) again)",
    "good": rf"{_GAP}((is|was|still|seems?|runs?|ran) )*(good|fine|ok|okay|normal|fast(er)?|work(s|ed|ing)?"
    r"|(to )?not? (have|affected|issue|problem)|and (earlier|older|before))\b(?!:| than|.{0,12}\bbut| ?slow)",
    "suspect": rf"{_GAP}((is|was) )?(bad|slow(er)?|broken)\b(?!:)",
    "first bad": r"\W*(onwards?|(and|or) (later|newer|above|up)|is the first bad|(-|to) latest)|\+(?!\w)",
}
# Of a version that has a line to itself.
BLAME = r"regress|slow|drop|degrad|decreas|worse|introduc|\bcaus|revert|offending|\bbr(oke|eak)"
PRAISE = r"\b(better|faster|fine|normal|no (issue|problem)s?)\b"
_ON_ITS_LINE: dict[Role, str] = {
    "first bad": r"git bisect|\bbisected\b",
    "unclear": rf"^(?=.*({BLAME})).*{PRAISE}|{PRAISE}.{{0,40}}\b(before|previous|earlier|older)"
    rf"|\b(before|previous|earlier|older).{{0,60}}{PRAISE}",
    "suspect": BLAME,
    "good": PRAISE,
}


def role_of(line: str, span: range, field: str, *, is_alone: bool) -> Role:
    """`line` is in lower case. The nearest words count first."""
    before, after = (
        _LINK.sub("", line[max(0, span.start - CONTEXT) : span.start]),
        line[span.stop :][:CONTEXT],
    )
    prose = re.sub(r"https?://\S+", "", line)
    roles: Iterator[Role] = chain(
        (role for role, words in _AFTER.items() if re.match(words, after)),
        (role for role, words in _BEFORE.items() if re.search(words + _FILLER, before)),
        ["first bad"] * bool(field == "first bad" and is_alone and re.match(_FILLER, before)),
        (role for role, words in _ON_ITS_LINE.items() if is_alone and re.search(words, prose)),
    )
    return next(roles, "")
