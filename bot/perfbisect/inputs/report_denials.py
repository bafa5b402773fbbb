"""Tells what a reporter speaks of from what they name only to say that it plays no part."""

import re

_NOT = r"(?:\b(?:no|without|never|not|neither)|n['’]t)\b(?! (?:only|just)\b)"
_DENIAL = (
    r"(?:\b(?:nothing to do with|unrelated to|independent of)"
    rf"|{_NOT}(?: us(?:e|ing)| send(?:ing)?| (?:related|due|specific) to| caused by| because of| about)?)"
)
# These words start another clause, and so end a list.
_CLAUSE = r"(?:i|it|is|are|was|were|gets?|got|takes?|but|and|n?or|so|when|with|now|just|only|still)\b"
_ITEM = rf"(?:(?:an?|any|the) )?(?!{_CLAUSE})[\w-]+(?:[ /](?!{_CLAUSE})[\w-]+){{0,2}}"
# After "and" a new clause is likely, so there the list has to end its own.
_LIST = rf"{_ITEM}(?:, {_ITEM}){{0,6}}(?:(?:,? n?or {_ITEM}){{1,5}}| and {_ITEM}(?=[,.)]|$))"
_NEXT_WORDS = r"(?:(?!and |but )\w+[ /]){0,2}\w"
_DENIED = re.compile(rf"{_DENIAL}(?= ({_LIST}|{_NEXT_WORDS}))", re.MULTILINE)
_DENIED_AFTERWARDS = re.compile(
    r"( \w+)? (is|are)((n['’]t| not) (the (problem|issue|cause)|involved|related|affected)"
    r"| (unrelated|unaffected|irrelevant))\b"
)


def first_undenied(words: str, text: str) -> str | None:
    """Return the first match of a pattern in a text in lower case, of those that no denial covers."""
    matches = list(re.finditer(rf"\b(?:{words})\b", text))
    if not matches:
        return None
    denied = {position for denial in _DENIED.finditer(text) for position in range(*denial.span(1))}
    for found in matches:
        if found.start() not in denied and not _DENIED_AFTERWARDS.match(text, found.end()):
            return found[0][:40]
    return None
