"""From a day, a month or "latest" to a commit."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from perfbisect.errors import BadInput
from perfbisect.git.advice import fetch_advice, old_clone_advice
from perfbisect.git.dates import moment, month
from perfbisect.git.naming import Naming, Resolved
from perfbisect.git.refs import by_ref
from perfbisect.git.releases import latest_release
from perfbisect.git.repository import Repository

LATEST = r"latest|newest|current"


def by_latest(repository: Repository, name: str, naming: Naming) -> Resolved | None:
    latest = re.fullmatch(rf"(?:{LATEST})(?:[ -](\S+))?", name, re.I)
    if not latest:
        return None
    what = latest[1] or "commit"
    if what.lower() in ("release", "stable", "tag"):
        found = latest_release(repository, naming)
    elif what.lower() in ("commit", "build", "version"):
        found = _newest(repository.default_tip, repository.default_branch or "HEAD")
    elif (ref := by_ref(repository, what)) and ref.how.startswith("branch"):
        found = _newest(repository.branch_tip(what) or ref.sha, what)
    elif what.lower() in ("master", "main"):  # said of any default branch
        return by_latest(repository, "latest", naming)
    else:
        return None
    return _with_age(repository, name, found)


def by_date(repository: Repository, name: str, bad: Resolved | None) -> Resolved | None:
    """Given `bad`, this is GOOD: it is looked for on BAD's history, and a month is taken at its start."""
    now, whole = datetime.now(UTC), ""
    if period := month(name):
        start, end = period
        when = start - timedelta(seconds=1) if bad and start.year > 1 else end
        whole = f", so that the range holds {'all' if bad else 'the end'} of {start:%B %Y}"
    elif day := moment(name, now):
        start = when = day
    else:
        return None
    if start.date() > now.date():
        raise BadInput(f"{name!r} is in the future. Dates are read as year-month-day, in UTC.")
    tip, where = repository.default_tip, repository.default_branch or "HEAD"
    if bad and bad.sha != tip and repository.time(bad.sha) > when:
        tip, where = bad.sha, "BAD's history"
    before = f"--min-age={max(int(when.timestamp()), 0)}"
    sha = repository.git("rev-list", "-1", "--first-parent", before, tip, "--")
    if not sha:
        fix = fetch_advice(repository) if repository.shallow else "Give a later date."
        raise BadInput(f"{where} has no commit as old as {name!r}. {fix}")
    found = Resolved(sha, f"the last commit of {where} by {when:%Y-%m-%d %H:%M %Z}{whole}", by=when)
    past_the_end = sha == tip and when.date() > repository.time(tip).date()
    return _with_age(repository, name, found) if past_the_end else found


def _newest(tip: str, branch: str) -> Resolved:
    return Resolved(tip, f"the newest commit of {branch}")


def _with_age(repository: Repository, name: str, found: Resolved) -> Resolved:
    if advice := old_clone_advice(repository, found.sha):
        return replace(found, notices=(*found.notices, f"{name!r} may mean a newer commit. {advice}"))
    return found
