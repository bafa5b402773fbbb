"""GOOD and BAD resolved together, since each can change what the other means."""

from dataclasses import dataclass

from perfbisect.errors import BadInput
from perfbisect.git.advice import old_clone_advice
from perfbisect.git.naming import Naming, Resolved
from perfbisect.git.packages import named_backend, packages_in
from perfbisect.git.repository import Repository
from perfbisect.git.versions import resolve
from perfbisect.system.secrets import without_credentials

_LONGEST_SHOWN = 120


@dataclass(frozen=True)
class Ends:
    good: str
    bad: str
    resolutions: list[str]
    notices: list[str]


def resolve_ends(repository: Repository, good: str, bad: str, naming: Naming, *, ordered: bool) -> Ends:
    """Unless `ordered`, GOOD may be the newer, and one name given twice is one commit."""
    last = resolve(repository, bad, naming)
    first = last if good == bad and not ordered else resolve(repository, good, naming, last)
    if ordered:
        _check_date(repository, good, first, last)
    resolutions = [resolution(good, first), resolution(bad, last)]
    notices = [*first.notices, *last.notices, *_other_package(good, bad, last)]
    return Ends(first.sha, last.sha, list(dict.fromkeys(resolutions)), list(dict.fromkeys(notices)))


def resolution(text: str, end: Resolved) -> str:
    return f"{_shown(text)} is {end.sha[:9]} ({end.how})."


def _shown(text: str) -> str:
    words = without_credentials(text).split()
    line = " ".join(words)
    line = line if len(line) <= _LONGEST_SHOWN else f"{line[:_LONGEST_SHOWN]}…"
    return f'"{line}"' if len(words) > 3 else line


def _check_date(repository: Repository, text: str, good: Resolved, bad: Resolved) -> None:
    if good.by and good.by >= (made := repository.time(bad.sha)):
        advice = old_clone_advice(repository, bad.sha) if good.sha == repository.default_tip else None
        raise BadInput(
            f"GOOD ({_shown(text)}) means {good.by:%Y-%m-%d}, and BAD ({bad.sha[:9]}, of {made:%Y-%m-%d}) "
            f"is no newer. {advice or 'Give an earlier date or a later BAD.'}"
        )


def _other_package(good: str, bad: str, end: Resolved) -> list[str]:
    """Both ends are built alike here, so what the packaging did would not show."""
    one, other = named_backend(good), named_backend(bad)
    old, new = (next((p.cuda for p in packages_in(text) if p.cuda), None) for text in (good, bad))
    if one and other and one != other:
        what, cause = f"backends differ: GOOD names {one} and BAD {other}", "backend"
    elif old and new and old != new:
        what, cause = f"toolkits differ: GOOD names CUDA {old} and BAD CUDA {new}", "toolkit"
    else:
        return []
    return [
        f"The two {what}. The gap may be the {cause}'s and no commit's, and this run builds both ends "
        f"alike. To compare the {cause}s, give the config a target for each and run "
        f"`perfbisect compare {end.sha[:9]} --target ONE --target OTHER`."
    ]
