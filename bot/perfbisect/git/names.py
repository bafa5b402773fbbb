"""From one name, with no other text around it, to a commit."""

import re

from perfbisect.errors import BadInput
from perfbisect.git.advice import fetch_advice
from perfbisect.git.by_time import by_date, by_latest
from perfbisect.git.naming import HASH, STEPS, Naming, Resolved
from perfbisect.git.numbering import build_numbers, pull_request_of
from perfbisect.git.refs import by_other_ref, by_ref
from perfbisect.git.releases import by_release
from perfbisect.git.repository import Repository

_PULL_REQUEST = re.compile(r"(?:#|(?:pr|pull request|pull)[ #/-]*)(\d{1,9})", re.I)
_BUILD = re.compile(r"(?:llama(?:\.cpp)?[ -])?(?:(?:build|version)[ :=#]*)?b?(\d{1,6})")
_PACKAGED_BUILD = re.compile(r"v?0\.0\.(\d{1,6})|v(\d{3,6})")


def find(repository: Repository, name: str, naming: Naming, bad: Resolved | None) -> Resolved | None:
    """None if the name has no known form, or is not there and there is no more to say."""
    steps = re.fullmatch(rf"(.+?)({STEPS})", name)
    found = _find(repository, steps[1] if steps else name, naming, bad)
    if not (found and steps):
        return found
    if sha := repository.find_commit(found.sha + steps[2]):
        return Resolved(sha, f"reached by {steps[2]} from {steps[1]}", found.notices)
    raise BadInput(f"{name!r} leads out of the history of {repository.name}. {fetch_advice(repository)}")


def _find(repository: Repository, name: str, naming: Naming, bad: Resolved | None) -> Resolved | None:
    lower = name.lower()
    if name in ("HEAD", "@"):
        return Resolved(repository.clone.head, "HEAD") if repository.clone.head else None
    if re.fullmatch(r"[0-9a-f]{40}", lower):
        return _by_hash(repository, lower)
    if found := by_ref(repository, name) or by_other_ref(repository, name):
        return found
    if lower == "head":
        return _find(repository, "HEAD", naming, bad)
    if pull := _PULL_REQUEST.fullmatch(name):
        return _by_pull_request(repository, int(pull[1]))
    if printed := re.fullmatch(rf"b(\d{{1,6}})-({HASH})", lower):
        return _by_printed_hash(repository, printed[2], printed[1], naming)
    if build := _BUILD.fullmatch(lower):
        if found := by_ref(repository, f"b{build[1]}") or by_ref(repository, f"v{build[1]}"):
            return found
        # A short bN is never taken for hex: b2132 is also the start of an unrelated commit's SHA.
        if naming.build_numbers and not re.fullmatch(HASH, lower):
            return _by_count(repository, int(build[1]))
    if found := by_release(repository, lower, naming):
        return found
    if naming.build_numbers and (packaged := _PACKAGED_BUILD.fullmatch(lower)):
        return _find(repository, f"b{packaged[1] or packaged[2]}", naming, bad)
    if described := re.fullmatch(rf"\S+-\d+-g({HASH})(?:-dirty)?", lower):
        return _by_hash(repository, described[1])
    if re.fullmatch(r"[0-9a-f]{4,39}", lower):
        return _by_hash(repository, lower)
    return by_latest(repository, name, naming) or by_date(repository, name, bad)


def _by_hash(repository: Repository, digits: str) -> Resolved | None:
    if len(digits) == 40:
        matches = [digits] if repository.fetch_commit(digits) else []
    else:
        matches = repository.git("rev-parse", f"--disambiguate={digits}").split()
    commits = sorted({sha for match in matches if (sha := repository.find_commit(match))})
    if len(commits) > 1:
        some = ", ".join(sha[:12] for sha in commits[:5])
        raise BadInput(f"More than one commit starts with {digits}: {some}. Give more of the SHA.")
    return Resolved(commits[0], "commit") if commits else None


def _by_printed_hash(repository: Repository, digits: str, number: str, naming: Naming) -> Resolved | None:
    """The number is only a count, which is wrong in a fork or a shallow clone."""
    found = _by_hash(repository, digits)
    if not found and naming.build_numbers:
        raise BadInput(
            f"{repository.name} has no commit {digits}. {fetch_advice(repository)} "
            f"If that build came from a fork, b{number} names the commit with its number here."
        )
    return found


def _by_count(repository: Repository, number: int) -> Resolved:
    if repository.shallow:
        raise BadInput(
            f"There is no tag b{number}, and a shallow clone cannot count commits to find that build. "
            "Run `git fetch --unshallow --tags` in it, or give the commit's SHA."
        )
    builds = build_numbers(repository)
    if number in builds:
        return Resolved(builds[number], f"build {number}, by counting commits")
    if number > max(builds):
        raise BadInput(
            f"There is no build {number}: the newest is b{max(builds)}. {fetch_advice(repository)}"
        )
    raise BadInput(f"No commit of {repository.name} has the build number {number}. Give the commit's SHA.")


def _by_pull_request(repository: Repository, number: int) -> Resolved:
    search = ("--format=%H %s", "--extended-regexp", f"--grep=#{number}([^0-9]|$)", "--reverse")
    # The default branch first: other branches hold copies of its commits.
    for where in (repository.default_tip, "--all"):
        rows = repository.git("log", *search, where, "--").split("\n")
        merged = [row[:40] for row in rows if pull_request_of(row[41:]) == number]
        if len(merged) > 1:  # a fork's numbers collide with those of the project that it merges
            first_parents = set(repository.git("rev-list", "--first-parent", where, "--").split())
            merged = [sha for sha in merged if sha in first_parents] or merged
        if merged:
            return Resolved(merged[0], f"pull request #{number}")
    raise BadInput(
        f"No commit of {repository.name} says that it merged pull request #{number}. "
        f"If it is not merged, give pull/{number}/head or its full SHA. {fetch_advice(repository)}"
    )
