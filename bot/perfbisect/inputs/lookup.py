"""Finds the commit that one name means, with no other text around it.

A name is a ref, a hash, a pull request, a build number, a release, "latest" or a date.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time, timedelta
from enum import Enum

from perfbisect.errors import BadInput
from perfbisect.git.naming import HASH, Naming, VersionFile, build_numbers, pull_request_of
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.releases import LONGEST_GAP, stated_versions
from perfbisect.git.remotes import fetch_advice, old_clone_advice
from perfbisect.git.repository import Repository

LATEST = r"latest|newest|current"
_WITH_ANCESTRY = re.compile(r"(.+?)((?:\^\{(?:commit)?\}|[~^]\d{0,6})+)")
_PULL_REQUEST = re.compile(r"(?:#|(?:pr|pull request|pull)[ #/-]*)(\d{1,9})", re.I)
_PACKAGED_BUILD = re.compile(r"v?0\.0\.(\d{1,6})|v(\d{3,6})")
_PLAIN_RELEASE = re.compile(r"\d{1,6}(\.\d{1,6})+")
_REF_FOLDERS = ("tags", "heads", "remotes", "remotes/origin", "remotes/upstream")
# Only these are passed to git, which would read a short name as hex and `:/word` as a search.
_OTHER_REF = re.compile(r"\w[\w.+-]*(/[\w.+-]+)+|[A-Z_]+_HEAD|stash")
_REFLOG_NAME = re.compile(r"(?P<ref>(?:\w[\w./+-]*)?)@\{(?P<selector>[^{}]+)\}")
_PULL_REF = re.compile(r"(?:refs/)?((?:pull|merge-requests)/\d{1,9}/(?:head|merge))")

_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_COUNTS = {"a": 1} | {word: count for count, word in enumerate(_NUMBERS, 1)}
_DAYS = {"day": 1, "week": 7, "month": 30, "year": 365}
_AGO = re.compile(rf"(\d{{1,4}}|{'|'.join(_COUNTS)}) ?({'|'.join(_DAYS)})s? ago")
_NAMED_DAYS = {"today": "0 days ago", "yesterday": "1 day ago"}
_DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%B %Y", "%b %Y", "%Y %B", "%Y %b")


class RefKind(Enum):
    TAG = "tag"
    BRANCH = "branch"


@dataclass(frozen=True)
class Resolved:
    """The commit that a name turned out to mean."""

    sha: str
    how: str  # This tells the user how it was found, as in "tag b2".
    notices: tuple[str, ...] = ()
    date: datetime | None = None  # If a date named it, it is the last commit by this time.
    ref_kind: RefKind | None = None  # This is set if a tag or a branch named it.


def look_up(repository: Repository, name: str, naming: Naming, bad: Resolved | None) -> Resolved | None:
    """Return the commit that a name means. To look up GOOD, give the other end as `bad`.

    Returns None if the name has no known form, or if it is not there and there is no more to say.
    """
    start, ancestry = split_ancestry(name)
    found = _by_any_form(repository, start, naming, bad)
    if not found or not ancestry:
        return found
    if sha := repository.find_commit(found.sha + ancestry):
        return Resolved(sha, f"reached by {ancestry} from {start}", found.notices)
    raise BadInput(f"{name!r} leads out of the history of {repository.name}. {fetch_advice(repository)}")


def split_ancestry(name: str) -> tuple[str, str]:
    """Split a name such as `main~2^` into `main` and `~2^`. The second part may be empty."""
    found = _WITH_ANCESTRY.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")


def any_of(patterns: Iterable[str]) -> str:
    """Return a regular expression that matches what one of the patterns does, and nothing without any."""
    alternatives = "|".join(filter(None, patterns))
    return f"(?:{alternatives})" if alternatives else "(?!)"


def project_names(naming: Naming) -> str:
    """Return a regular expression for the names of projects that may stand before a version."""
    return any_of(spelling.project_name for spelling in naming.spellings)


def _by_any_form(repository: Repository, name: str, naming: Naming, bad: Resolved | None) -> Resolved | None:
    lower = name.lower()
    if name in ("HEAD", "@"):
        return _head(repository)
    if re.fullmatch(r"[0-9a-f]{40}", lower):
        return _by_hash(repository, lower)
    if found := by_ref(repository, name):
        return found
    if found := _by_other_ref(repository, name):
        return found
    if lower == "head":
        return _head(repository)
    if pull_request := _PULL_REQUEST.fullmatch(name):
        return _by_pull_request(repository, int(pull_request[1]))
    if printed := re.fullmatch(rf"b(\d{{1,6}})-({HASH})", lower):
        return _by_printed_build(repository, printed[1], printed[2], naming)
    if found := _by_build(repository, lower, naming):
        return found
    if found := _by_release(repository, lower, naming):
        return found
    packaged = _PACKAGED_BUILD.fullmatch(lower)
    if packaged and naming.build_numbers:
        return _by_any_form(repository, f"b{packaged[1] or packaged[2]}", naming, bad)
    if described := re.fullmatch(rf"\S+-\d+-g({HASH})(?:-dirty)?", lower):
        return _by_hash(repository, described[1])
    if re.fullmatch(r"[0-9a-f]{4,39}", lower):
        return _by_hash(repository, lower)
    if found := _by_latest(repository, name, naming):
        return found
    return _by_date(repository, name, bad)


# Refs


def _head(repository: Repository) -> Resolved | None:
    return Resolved(repository.clone.head, "HEAD") if repository.clone.head else None


def by_ref(repository: Repository, name: str) -> Resolved | None:
    """Return the commit of the tag or the branch with this name, in any case. A tag comes first."""
    refs = [name, *(f"refs/{folder}/{name}" for folder in _REF_FOLDERS)]
    refs += [f"refs/remotes/{name}/HEAD", f"refs/{name}"]
    if repository.clone.url and name.lower().startswith("origin/"):
        refs.append(f"refs/heads/{name[len('origin/') :]}")
    by_lower_case = {ref.lower(): ref for ref in repository.refs}
    in_other_case = [by_lower_case.get(ref.lower(), "") for ref in refs]
    for ref in refs + in_other_case:
        if ref not in repository.refs:
            continue
        if sha := repository.find_commit(repository.refs[ref]):
            _, folder, short_name = ref.split("/", 2)
            kind = RefKind.TAG if folder == "tags" else RefKind.BRANCH
            return Resolved(sha, f"{kind.value} {short_name}", ref_kind=kind)
    return None


def _by_first_ref(repository: Repository, *names: str) -> Resolved | None:
    for name in names:
        if found := by_ref(repository, name):
            return found
    return None


def is_local_ref(name: str) -> bool:
    """Tell whether only a working clone can have such a ref, as with `main@{1}` or `FETCH_HEAD`."""
    return bool(_REFLOG_NAME.fullmatch(name) or re.fullmatch(r"[A-Z_]+_HEAD", name))


def is_pull_ref(name: str) -> bool:
    return bool(_PULL_REF.fullmatch(name))


def _by_other_ref(repository: Repository, name: str) -> Resolved | None:
    """Look up a ref that only the user's clone or the server has.

    It is not copied to our clone, where it would pass for part of the project's history.
    """
    pull = _PULL_REF.fullmatch(name)
    folder = repository.clone.given
    if not folder:
        if pull and repository.clone.url:
            return _ask_server(repository, repository.clone.url, f"refs/{pull[1]}")
        if is_local_ref(name):
            raise BadInput(f"Only a clone has {name}, and --repo is a URL. Give the clone's folder instead.")
        return None
    if not (_OTHER_REF.fullmatch(name) or _REFLOG_NAME.fullmatch(name)):
        return None
    try:
        target = _ask_users_clone(Git(folder, bare=False, as_user=True), name)
    except GitFailed as failure:
        raise BadInput(f"git cannot find {name} in {repository.name}: {failure.reason}.") from None
    sha = repository.find_commit(target) if target else None
    if sha:
        return Resolved(sha, f"{name} of the clone")
    if pull:
        raise BadInput(
            f"{repository.name} has no {name}. Run `git fetch origin {pull[1]}:refs/{pull[1]}` in it, "
            "or give the project's URL as --repo."
        )
    if is_local_ref(name):
        raise BadInput(f"{repository.name} has no {name}. See `git reflog` and `git stash list` there.")
    return None


def _ask_users_clone(git: Git, name: str) -> str | None:
    reflog = _REFLOG_NAME.fullmatch(name)
    if reflog and not re.fullmatch(r"-?\d{1,6}|u|upstream|push", reflog["selector"], re.I):
        return _reflog_entry_by_date(git, reflog["ref"] or "HEAD", reflog["selector"])
    try:
        return git.ask("rev-parse", "--verify", "--quiet", name)
    except GitFailed as failure:
        if failure.stderr:
            raise
        return None  # The reflog is shorter than that.


def _reflog_entry_by_date(git: Git, ref: str, date: str) -> str | None:
    """Return where the ref was then. For a date before the reflog starts, git would give its oldest entry."""
    log = git.text("log", "--walk-reflogs", "--date=unix", "--format=%H %gd", ref, "--")
    when = parse_moment(date, datetime.now(UTC))
    if not when:
        return None
    entries = re.findall(r"^(\w+) .*@\{(\d+)\}$", log, re.MULTILINE)
    return next((sha for sha, seconds in entries if int(seconds) <= when.timestamp()), None)


def _ask_server(repository: Repository, url: str, ref: str) -> Resolved:
    try:
        listing = Git(repository.git_dir, as_user=True).text("ls-remote", "--", url, ref)
    except GitFailed as failure:
        raise BadInput(f"Cannot ask {repository.name} for {ref}: {failure.reason}.") from None
    found = re.search(rf"^([0-9a-f]{{40}})\t{ref}$", listing, re.MULTILINE)
    sha = repository.fetch_commit(found[1]) if found else None
    if not sha:
        raise BadInput(
            f"{repository.name} has no {ref}. Check the number, and that this is the right repository."
        )
    return Resolved(sha, f"{ref} of the server")


# Hashes, pull requests and builds


def _by_hash(repository: Repository, digits: str) -> Resolved | None:
    if len(digits) < 40:
        objects = repository.git("rev-parse", f"--disambiguate={digits}").split()
    elif repository.fetch_commit(digits):
        objects = [digits]
    else:
        return None
    commits = sorted(set(filter(None, map(repository.find_commit, objects))))
    if len(commits) > 1:
        some = ", ".join(sha[:12] for sha in commits[:5])
        raise BadInput(f"More than one commit starts with {digits}: {some}. Give more of the SHA.")
    return Resolved(commits[0], "commit") if commits else None


def _by_pull_request(repository: Repository, number: int) -> Resolved:
    search = ("--format=%H %s", "--extended-regexp", f"--grep=#{number}([^0-9]|$)", "--reverse")
    # The default branch comes first, since other branches hold copies of its commits.
    for revisions in (repository.default_tip, "--all"):
        rows = repository.git("log", *search, revisions, "--").split("\n")
        merged = [row[:40] for row in rows if pull_request_of(row[41:]) == number]
        if len(merged) > 1:
            # A fork's numbers collide with those of the project that it merges, so its own come first.
            first_parents = set(repository.git("rev-list", "--first-parent", revisions, "--").split())
            merged.sort(key=lambda sha: sha not in first_parents)
        if merged:
            return Resolved(merged[0], f"pull request #{number}")
    raise BadInput(
        f"No commit of {repository.name} says that it merged pull request #{number}. "
        f"If it is not merged, give pull/{number}/head or its full SHA. {fetch_advice(repository)}"
    )


def _by_printed_build(repository: Repository, number: str, digits: str, naming: Naming) -> Resolved | None:
    """Go by the hash alone. The number is only a count, which is wrong in a fork or a shallow clone."""
    found = _by_hash(repository, digits)
    if not found and naming.build_numbers:
        raise BadInput(
            f"{repository.name} has no commit {digits}. {fetch_advice(repository)} "
            f"If that build came from a fork, b{number} names the commit with its number here."
        )
    return found


def _by_build(repository: Repository, name: str, naming: Naming) -> Resolved | None:
    build = re.fullmatch(rf"(?:{project_names(naming)}[ -])?(?:(?:build|version)[ :=#]*)?b?(\d{{1,6}})", name)
    if not build:
        return None
    if found := _by_first_ref(repository, f"b{build[1]}", f"v{build[1]}"):
        return found
    # A short bN is never taken for hex, though b2132 is also the start of an unrelated commit's SHA.
    if naming.build_numbers and not re.fullmatch(HASH, name):
        return _by_count(repository, int(build[1]))
    return None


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


# Releases


def _by_release(repository: Repository, name: str, naming: Naming) -> Resolved | None:
    lead = rf"(?:welcome to )?(?:{project_names(naming)})?[ :_-]*(?:version|release)?[ :]*v?"
    release = re.fullmatch(rf"{lead}(\d+(?:\.\w[\w-]*)*)", name)
    if not release:
        return None
    numbers = _full_numbers(release[1], naming)
    for number in numbers:
        if found := _by_first_ref(repository, f"v{number}", number):
            return found

    file = naming.version_file
    plain_numbers = list(filter(_PLAIN_RELEASE.fullmatch, numbers))
    if not file or not plain_numbers:
        return None
    stated = stated_versions(repository, file)
    for number in plain_numbers:
        if number in stated:
            return _by_stated_version(repository, number, file)
    wanted = plain_numbers[-1]
    if not stated or not wanted.startswith(f"{naming.major}."):
        return None
    ordered = sorted({*filter(_PLAIN_RELEASE.fullmatch, stated), wanted}, key=_version_key)
    position = ordered.index(wanted)
    neighbours = ordered[:position][-1:] + ordered[position + 1 :][:1]
    raise BadInput(
        f"{repository.name} has no tag v{wanted}, and no commit that sets {file.variable} "
        f"to it. Did you mean {' or '.join(neighbours)}? {fetch_advice(repository)}"
    )


def _full_numbers(number: str, naming: Naming) -> list[str]:
    """Return what a release may be called: as written, with its major version, and without a last zero."""
    numbers = []
    if "." in number:
        numbers.append(number)
    if naming.major is not None and re.fullmatch(r"[1-9]\d{1,2}(\.\d{1,2})?", number):
        numbers.append(f"{naming.major}.{number}")
    shortened = [each.removesuffix(".0") for each in numbers if re.fullmatch(r"\d+\.\d+\.0", each)]
    return numbers + shortened


def _by_stated_version(repository: Repository, version: str, file: VersionFile) -> Resolved:
    stated = stated_versions(repository, file)[version]
    notices = []
    # The number often changes when work on a release starts, weeks before it is made.
    if stated.last != stated.first:
        notices.append(
            f"{version} was set on {repository.time(stated.first):%Y-%m-%d}, and may have been released as "
            f"late as {repository.time(stated.last):%Y-%m-%d}. For the last commit that calls itself "
            f"{version}, give {stated.last[:9]}."
        )
    if not stated.is_exact:
        notices.append(
            f"The clone lacks {file.path} as it was before {stated.first[:9]}, "
            f"so {version} may have been set earlier."
        )
    how = f"the commit that set {file.variable} to {version}, since there is no tag v{version}"
    return Resolved(stated.first, how, tuple(notices))


def _latest_release(repository: Repository, naming: Naming) -> Resolved:
    tip = repository.default_tip
    pattern = r"b\d{1,6}" if naming.build_numbers else rf"v?{_PLAIN_RELEASE.pattern}"
    tags = [tag for tag in repository.git("tag", "--merged", tip).split() if re.fullmatch(pattern, tag)]
    newest_tag = max(tags, key=_version_key, default="")
    tagged = by_ref(repository, newest_tag) if newest_tag else None
    if naming.build_numbers and (not tagged or repository.count(tip, after=tagged.sha) > LONGEST_GAP):
        return Resolved(tip, "the newest build, since the tags of the latest releases are not here")
    if file := naming.version_file:
        stated = stated_versions(repository, file)
        later = [version for version in stated if _version_key(version) > _version_key(newest_tag)]
        # One version past the newest tag is the one being worked on. With more, the clone lacks tags.
        if len(later) > 1 or (later and not tagged):
            return _by_stated_version(repository, max(later, key=_version_key), file)
    if not tagged:
        raise BadInput(f"{repository.name} has no tag of a release. Give `latest` for its newest commit.")
    return Resolved(tagged.sha, f"{tagged.how}, the newest release")


def _version_key(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


# Times


def _by_latest(repository: Repository, name: str, naming: Naming) -> Resolved | None:
    latest = re.fullmatch(rf"(?:{LATEST})(?:[ -](\S+))?", name, re.I)
    if not latest:
        return None
    what = latest[1] or "commit"
    ref = by_ref(repository, what)
    if what.lower() in ("release", "stable", "tag"):
        found = _latest_release(repository, naming)
    elif what.lower() in ("commit", "build", "version"):
        branch = repository.default_branch or "HEAD"
        found = Resolved(repository.default_tip, f"the newest commit of {branch}")
    elif ref and ref.ref_kind == RefKind.BRANCH:
        found = Resolved(repository.branch_tip(what) or ref.sha, f"the newest commit of {what}")
    elif what.lower() in ("master", "main"):
        # People say either of any default branch.
        return _by_latest(repository, "latest", naming)
    else:
        return None
    return _with_age_of_clone(repository, name, found)


def _by_date(repository: Repository, name: str, bad: Resolved | None) -> Resolved | None:
    """Return the last commit by a date. GOOD is looked for on BAD's history, and its month has not begun."""
    now = datetime.now(UTC)
    remark = ""
    if month := parse_month(name):
        start, when = month
        if bad and start.year > 1:
            when = start - timedelta(seconds=1)
        remark = f", so that the range holds {'all' if bad else 'the end'} of {start:%B %Y}"
    elif day := parse_moment(name, now):
        start = day
        when = day
    else:
        return None
    if start.date() > now.date():
        raise BadInput(f"{name!r} is in the future. Dates are read as year-month-day, in UTC.")

    tip = repository.default_tip
    history = repository.default_branch or "HEAD"
    if bad and bad.sha != tip and repository.time(bad.sha) > when:
        tip = bad.sha
        history = "BAD's history"
    no_later = f"--min-age={max(int(when.timestamp()), 0)}"
    sha = repository.git("rev-list", "-1", "--first-parent", no_later, tip, "--")
    if not sha:
        advice = fetch_advice(repository) if repository.shallow else "Give a later date."
        raise BadInput(f"{history} has no commit as old as {name!r}. {advice}")
    found = Resolved(sha, f"the last commit of {history} by {when:%Y-%m-%d %H:%M %Z}{remark}", date=when)
    if sha == tip and when.date() > repository.time(tip).date():
        return _with_age_of_clone(repository, name, found)
    return found


def _with_age_of_clone(repository: Repository, name: str, found: Resolved) -> Resolved:
    """Add a notice if the clone has fallen so far behind that the name may mean a newer commit."""
    if advice := old_clone_advice(repository, found.sha):
        return replace(found, notices=(*found.notices, f"{name!r} may mean a newer commit. {advice}"))
    return found


def parse_moment(text: str, now: datetime) -> datetime | None:
    """Return the time that a date stands for, or None if the text is no date.

    A day means its end in UTC, so that "a week ago" names one commit all day and a run can resume.
    Git's own reader takes any text for some date, so it is not used.
    """
    words = _normalised(text)
    words = _NAMED_DAYS.get(words, words)
    words = re.sub(r"^last (\w+)$", r"a \1 ago", words)
    if ago := _AGO.fullmatch(words):
        count = _COUNTS[ago[1]] if ago[1] in _COUNTS else int(ago[1])
        with suppress(OverflowError):
            return _end_of(now - timedelta(days=count * _DAYS[ago[2]]))
    for day_format in _DAY_FORMATS:
        with suppress(ValueError):
            return _end_of(datetime.strptime(words, day_format))
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", text):
        with suppress(ValueError):
            exact = datetime.fromisoformat(re.sub(r" (?=[+-]\d)", "", text))
            return exact if exact.tzinfo else exact.replace(tzinfo=UTC)
    return None


def parse_month(text: str) -> tuple[datetime, datetime] | None:
    """Return the first and the last second of a month, or None if the text is no month."""
    for month_format in _MONTH_FORMATS:
        with suppress(ValueError, OverflowError):
            first = datetime.strptime(_normalised(text), month_format).replace(tzinfo=UTC)
            next_month = (first + timedelta(days=31)).replace(day=1)
            return first, next_month - timedelta(seconds=1)
    return None


def _normalised(text: str) -> str:
    """Return the text in lower case, without punctuation and without the endings of ordinal numbers."""
    words = " ".join(re.sub(r"[.,]|(?<=\d)(st|nd|rd|th)\b", " ", text.lower()).split())
    return re.sub(r"\bsept\b", "sep", words)


def _end_of(day: datetime) -> datetime:
    return datetime.combine(day.date(), time(23, 59, 59), UTC)
