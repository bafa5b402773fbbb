"""Which commits are releases: by their tags, by their count, or by the version that their source states."""

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from perfbisect.git.naming import Naming, VersionFile, build_numbers, tags_of
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.repository import Repository

# A project that publishes its numbered builds has never gone so many commits without a release.
LONGEST_GAP = 50
# So many neighbouring releases are tried one by one in place of an unusable one.
MOST_SUBSTITUTES = 8


def release_tags(repository: Repository, naming: Naming) -> dict[str, str]:
    """Return the tag of each commit that may be a release. A tag does not prove that one was published."""
    return _usual_tags(repository, naming) | repository.asked_tags


def _tag_pattern(naming: Naming) -> str:
    return r"b\d+" if naming.build_numbers else r"v?\d+\.\d[\w.-]*"


@functools.lru_cache(maxsize=4)
def _usual_tags(repository: Repository, naming: Naming) -> dict[str, str]:
    tags = {}
    for ref, commit in sorted(repository.refs.items()):
        if tag := re.fullmatch(f"refs/tags/({_tag_pattern(naming)})", ref):
            tags[commit] = tag[1]
    if not naming.build_numbers or repository.shallow:
        return tags
    # Forks often lack the later tags, or all of them.
    newest = max((int(tag[1:]) for tag in tags.values()), default=0)
    builds = build_numbers(repository)
    counted = {commit: f"b{number}" for number, commit in builds.items() if number > newest}
    return counted | tags


def note_asked_tag(repository: Repository, naming: Naming, commit: str, texts: Sequence[str]) -> None:
    """Remember which of a commit's several releases `texts` name, since each has files of its own."""
    tags = [tag for tag in tags_of(repository, commit) if re.fullmatch(_tag_pattern(naming), tag)]
    if len(tags) < 2:
        return
    for text in texts:
        for tag in tags:
            number = tag.lstrip("bv")
            if text == number.removeprefix(f"{naming.major}.") or _holds_version(text, number):
                repository.asked_tags[commit] = tag
                return


def _holds_version(text: str, number: str) -> bool:
    """Tell whether the text holds this whole version. For 1.40, `v1.40..v1.41` does, but not `v1.40.1`."""
    return bool(re.search(rf"(?<!\d)(?<!\d\.){re.escape(number)}(?!\w|\.\w|-rc)", text))


@dataclass(frozen=True)
class ReleasesAround:
    """The releases in and near a range. Each list is oldest first, and each release leads to the next."""

    before: list[str]
    inside: list[str]  # The ends of the range count as inside it.
    after: list[str]


def releases_around(repository: Repository, tags: Mapping[str, str], line: list[str]) -> ReleasesAround:
    """Return the commits of `tags` that lie between the ends of `line`, and the nearest ones outside."""
    good = line[0]
    bad = line[-1]
    on_line = set(line)

    # Going back from BAD, only a release that leads to the one before is kept, so no side branch's is.
    inside = []
    newer = bad
    for commit in (*_list_commits(repository, "--ancestry-path", f"{good}..{bad}"), good):
        if commit in tags and ({commit, newer} <= on_line or repository.is_ancestor(commit, newer)):
            inside.append(commit)
            newer = commit

    earlier = _list_commits(repository, good)[1:]
    later = _list_commits(repository, "--ancestry-path", "--reverse", f"{bad}..{repository.default_tip}")
    return ReleasesAround(
        before=_nearest_releases(earlier, tags)[::-1],
        inside=inside[::-1],
        after=_nearest_releases(later, tags),
    )


def _list_commits(repository: Repository, *args: str) -> list[str]:
    return repository.git("rev-list", "--topo-order", *args, "--").split()


def _nearest_releases(commits: list[str], tags: Mapping[str, str]) -> list[str]:
    """Return the releases among the first commits, or else the first release however far away it is."""
    near = [commit for commit in commits[:LONGEST_GAP] if commit in tags]
    if near:
        return near
    return [commit for commit in commits if commit in tags][:1]


@dataclass(frozen=True)
class StatedVersion:
    """The first and the last of the commits whose source states one version."""

    first: str
    last: str
    is_exact: bool  # The file could be read just before `first`.


@functools.lru_cache(maxsize=4)
def stated_versions(repository: Repository, file: VersionFile) -> dict[str, StatedVersion]:
    """Return each version that the file has ever stated, with its commits."""
    own_tips = list(filter(None, map(repository.branch_tip, file.branches)))
    tips = [*own_tips, repository.default_tip]
    if repository.clone.head:
        tips.append(repository.clone.head)
    parents_of = _parents_by_commit(repository, tips)
    readable = _read_versions(repository, file, list(parents_of), tips)
    own_commits = set(_parents_by_commit(repository, own_tips) if own_tips else parents_of)

    version_at: dict[str, str | None] = {}
    set_by: dict[str, str] = {}  # This is the commit that set each commit's version.
    first_of_version: dict[str, str] = {}
    last_after: dict[str, str] = {}  # This is the last commit that kept the version which a commit set.
    for commit, parents in parents_of.items():
        version = readable.get(commit)
        if not version and parents:
            # A file that cannot be read most likely left the version alone.
            version = version_at[parents[0]]
        version_at[commit] = version
        if not version:
            continue
        first = next((set_by[parent] for parent in parents if version_at[parent] == version), commit)
        set_by[commit] = first
        # A version that was set, taken back and set again was released after the last time. But what a
        # fork sets again is a copy.
        if first == commit and (commit in own_commits or version not in first_of_version):
            first_of_version[version] = commit
        if commit in readable and (commit in own_commits or first not in own_commits):
            last_after[first] = commit

    versions = {}
    for version, first in first_of_version.items():
        unread = [parent for parent in parents_of[first] if parent not in readable]
        is_exact = not any(repository.exists(parent, file.path) for parent in unread)
        versions[version] = StatedVersion(first, last_after[first], is_exact)
    return versions


def _parents_by_commit(repository: Repository, tips: list[str]) -> dict[str, list[str]]:
    """Return the parents of each commit that leads to `tips`, the oldest commit first."""
    rows = repository.git("rev-list", "--parents", "--date-order", "--reverse", *tips, "--").splitlines()
    return {commit: parents for commit, *parents in map(str.split, rows)}


def _read_versions(
    repository: Repository, file: VersionFile, commits: list[str], tips: list[str]
) -> dict[str, str]:
    """Return the version at each commit whose file can be read. It is empty where the file states none."""
    # This leaves out a partial clone's settings, under which git would fetch the blobs one at a time.
    git = Git(repository.git_dir)
    if repository.clone.settings:
        _fetch_missing(repository, git, file.path, tips)
    names = "".join(f"{commit}:{file.path}\n" for commit in commits)
    blobs = git.text("cat-file", "--batch-check=%(objectname)", "--buffer", stdin=names.encode()).splitlines()
    assignment = re.compile(rf"\n{file.variable} *= *[\"']([^\"'\n]+)".encode())
    versions = {}
    try:
        for blob in dict.fromkeys(reversed(blobs)):
            if not blob.endswith(" missing"):
                found = assignment.search(b"\n" + git.get_object_data(blob)[3])
                versions[blob] = found[1].decode(errors="replace").lower() if found else ""
    finally:
        git.clear_cache()
    return {commit: versions[blob] for commit, blob in zip(commits, blobs, strict=True) if blob in versions}


def _fetch_missing(repository: Repository, git: Git, path: str, tips: list[str]) -> None:
    """Fetch, in one go, every version of a file that a partial clone lacks. Offline, do nothing."""
    with suppress(GitFailed):
        listing = git.text("rev-list", "--objects", "--missing=print", "--full-history", *tips, "--", path)
        if missing := re.findall(r"^\?(\w+)$", listing, re.MULTILINE):
            fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", "origin", "--filter=blob:none")
            quietly = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
            repository.git(*fetch, *quietly, "--stdin", stdin="\n".join(missing).encode())
