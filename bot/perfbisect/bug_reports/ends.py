"""GOOD and BAD, chosen from the versions that a report names.

A range that is too wide costs a build or two, and one that is too narrow misses the culprit. So the ends
are the oldest and the newest version, unless the report says otherwise of those.
"""

import re
from collections.abc import Sequence

from perfbisect.bug_reports.versions import Version
from perfbisect.errors import BadInput

_THE_LATEST = re.compile(r"\b(latest|newest|master|current)\b", re.IGNORECASE)


def ends_among(versions: Sequence[Version], title: str) -> tuple[Version | None, Version | None]:
    """No GOOD means that it has to be looked for, and no BAD that it is the newest."""
    named = [each for each in versions if not each.said("fixed") and _counts(each, versions)]
    if not named:
        return None, None
    good = [each for each in named if each.said("good") and not each.said("first bad")]
    if good == named[-1:] and (slow := next((each for each in named[:-1] if each.said("suspect")), None)):
        raise BadInput(
            f"The report seems to say that {slow.name} is slow and the newer {good[0].name} fast. Before "
            f"--from, give `{slow.name}` to find what slowed it, or both with --find faster to find the fix."
        )
    if len(named) > 1 and named[-1].is_the_subject:
        good = [each for each in good if each is not named[-1]]
    oldest = [*good, *named][0]
    later = [each for each in named if each.age > oldest.age]
    not_good = [each for each in later if each not in good]
    in_the_field = [each for each in named if each.stands_in("first bad")]
    # A newer one that is only mentioned may be the one with the fix.
    if any(each.is_called_slow for each in not_good):
        not_good = [x for x in not_good if x.is_called_slow or x.said("first bad") or x in in_the_field]
    bad = not_good[-1] if not_good else None
    if good:
        return oldest, bad
    if len(named) == 1 and not _is_surely_slow(oldest):
        if not _THE_LATEST.search(title):
            raise BadInput(
                f"The report names only {oldest.name}, and does not make clear whether it is fast or slow. "
                f"Give `{oldest.name}` before --from if it is slow, or `{oldest.name} latest` if not."
            )
        return oldest, None
    if not bad or (oldest.said("first bad") and in_the_field in ([], [oldest])):
        return None, oldest
    if any(each.said("first bad") or each in in_the_field for each in later):
        return oldest, bad
    # Looking back from the newest is right whether the oldest is the last fast one or the first slow one.
    is_in_doubt = oldest.said("suspect") or oldest.said("unclear") or oldest in in_the_field
    return None if is_in_doubt else oldest, bad


def _is_surely_slow(version: Version) -> bool:
    said_so = any(each.is_printed or each.role in ("suspect", "first bad") for each in version.mentions)
    return said_so or version.is_the_subject or all(each.is_pull_request for each in version.mentions)


def _counts(version: Version, versions: Sequence[Version]) -> bool:
    """Reports cite pull requests for many reasons."""
    if not all(mention.is_pull_request for mention in version.mentions):
        return True
    surer = [each for each in versions if not all(mention.is_pull_request for mention in each.mentions)]
    if version.stands_in("first bad"):
        return not any(each.stands_in("first bad") for each in surer)
    return not surer and any(x.role in ("first bad", "suspect", "unclear") for x in version.mentions)
