"""What to do when the clone lacks a version, or may."""

import difflib
from datetime import UTC, datetime, timedelta

from perfbisect.git.repository import Repository

_OLD = timedelta(days=14)


def fetch_advice(repository: Repository) -> str:
    if repository.clone.url:
        return repository.notices[0] if repository.notices else "Check that this is the right repository."
    if repository.shallow:
        return "This clone is shallow: run `git fetch --unshallow --tags` in it."
    return "If it is new, run `git fetch --tags` in the clone."


def unknown_version(repository: Repository, name: str) -> str:
    known = {ref.split("/", 2)[2] for ref in repository.refs if ref.count("/") > 1}
    close = difflib.get_close_matches(name, known, n=3, cutoff=0.7)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return (
        f"{name!r} is not a tag, branch, commit, pull request (#123) or date (2024-01-20) "
        f"of {repository.name}.{hint} {fetch_advice(repository)}"
    )


def old_clone_advice(repository: Repository, tip: str) -> str | None:
    """For a clone that may have fallen behind. One of a URL has just been fetched."""
    newest = max(map(repository.time, (tip, repository.default_tip)))
    age = datetime.now(UTC) - newest
    if repository.clone.url or age < _OLD:
        return None
    old = f"{age.days} days" if age.days < 60 else f"{age.days // 30} months"
    return (
        f"This clone's history ends on {newest:%Y-%m-%d}, so it is {old} old. "
        "Run `git pull` in it, or give the project's URL as --repo."
    )
