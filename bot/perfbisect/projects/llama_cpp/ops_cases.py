"""test-backend-ops's cases, such as `ADD(type=f32,ne=[4096,1,1,1])`, whose text changes over time."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

_PARAMETER = re.compile(r"(\w+)=(.*?)(?=,\w+=|$)")
# What a new parameter is in the cases that were there before it: off, one, unquantised or unpermuted.
_NEUTRAL = re.compile(r"[01.,\[\]]*|\[0,1,2,3\]|false|f16|f32")


def operation(case: str) -> str:
    return case.partition("(")[0]


def parameter_text(case: str) -> str:
    """What -p is matched against."""
    return case.partition("(")[2].removesuffix(")")


@lru_cache(maxsize=1 << 14)
def _parameters(case: str) -> Mapping[str, str]:
    return dict(_PARAMETER.findall(parameter_text(case)))


def pattern_for(cases: Iterable[str]) -> str:
    """For -p. It rules out other values and demands no parameter, so it serves commits with more or fewer."""

    def ruling_out(case: str) -> str:
        others = (f"{name}=(?!{_escaped(value)}(?:,|$))" for name, value in _parameters(case).items())
        return f"(?!(?:.*,)?(?:{'|'.join(others)}))" if _parameters(case) else ""

    return f"^(?:{'|'.join(map(ruling_out, cases))})"


def _escaped(text: str) -> str:
    """`re.escape` also escapes characters that some C++ libraries then refuse."""
    return re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", text)


def fits(case: str, asked: str) -> bool:
    """A commit that lacks a parameter has only the plain form of a case, and none of its later variants."""
    lacked = {*_parameters(asked).values()} - {*_parameters(case).values()}
    return case == asked or (_extra_values(case, asked) is not None and all(map(_NEUTRAL.fullmatch, lacked)))


def counterparts(cases: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Each of `cases` that is among `others`, as it is or in another commit's words, with its text there."""
    found = {case: case for case in cases if case in others}
    free = [other for other in others if other not in found]
    pairs = [
        (extra, case, other)
        for case in cases
        if case not in found
        for other in free
        if (extra := _extra_values(case, other)) is not None
    ]
    choices = Counter(text for _, *pair in pairs for text in pair)
    for extra, case, other in sorted(pairs, key=lambda pair: (len(pair[0]), pair)):
        is_clear = choices[case] == choices[other] == 1 or all(map(_NEUTRAL.fullmatch, extra))
        if is_clear and case not in found and other not in found.values():
            found[case] = other
    return found


def _extra_values(case: str, other: str) -> list[str] | None:
    """Those that only one of the two has. None unless parameters were merely added, dropped or renamed."""
    ones, others = _parameters(case), _parameters(other)
    if operation(case) != operation(other) or ones.keys() == others.keys():
        return None
    if any(others.get(name, value) != value for name, value in ones.items()):
        return None
    first = {value for name, value in ones.items() if name not in others}
    second = {value for name, value in others.items() if name not in ones}
    return sorted(first ^ second) if first <= second or second <= first else None
