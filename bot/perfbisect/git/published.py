"""The commits that have a release."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfbisect.git.labels import tags_of
from perfbisect.git.naming import Naming
from perfbisect.git.numbering import build_numbers
from perfbisect.git.repository import Repository

# llama.cpp has never gone so many commits without a release.
LONGEST_GAP = 50
NEAR = 8  # releases that are tried one by one in place of an unusable one


def release_tags(repository: Repository, naming: Naming) -> dict[str, str]:
    """By commit. A tag does not prove that anything was published under it."""
    return _usual_tags(repository, naming) | repository.asked_tags


def note_asked_tag(repository: Repository, naming: Naming, commit: str, texts: Sequence[str]) -> None:
    """Each release of one commit has files of its own, so the one that `texts` name is the one to fetch."""
    tags = [tag for tag in tags_of(repository, commit) if re.fullmatch(_tag_form(naming), tag)]
    if len(tags) < 2:
        return
    for text in texts:
        for tag in tags:
            number = tag.lstrip("bv")
            if text == number.removeprefix(f"{naming.major}.") or _names(text, number):
                repository.asked_tags[commit] = tag
                return


def _names(text: str, number: str) -> bool:
    """Whether the text holds this whole version, as `v1.40..v1.41` does and `v1.40.1` does not for 1.40."""
    return bool(re.search(rf"(?<!\d)(?<!\d\.){re.escape(number)}(?!\w|\.\w|-rc)", text))


def _tag_form(naming: Naming) -> str:
    return r"b\d+" if naming.build_numbers else r"v?\d+\.\d[\w.-]*"


@functools.lru_cache(maxsize=4)
def _usual_tags(repository: Repository, naming: Naming) -> dict[str, str]:
    form = f"refs/tags/({_tag_form(naming)})"
    found = ((re.fullmatch(form, ref), commit) for ref, commit in sorted(repository.refs.items()))
    tags = {commit: tag[1] for tag, commit in found if tag}
    if naming.build_numbers and not repository.shallow:
        # Forks often lack the later tags, or all.
        newest = max((int(tag[1:]) for tag in tags.values()), default=0)
        return {commit: f"b{n}" for n, commit in build_numbers(repository).items() if n > newest} | tags
    return tags


@dataclass(frozen=True)
class ReleaseLine:
    """Oldest first. Each leads to the next."""

    before: list[str]  # the nearest ones outside the range
    inside: list[str]  # its ends count
    after: list[str]


def releases_around(repository: Repository, tags: Mapping[str, str], line: list[str]) -> ReleaseLine:
    good, bad = line[0], line[-1]

    def listed(*args: str) -> list[str]:
        return repository.git("rev-list", "--topo-order", *args, "--").split()

    def nearest(commits: list[str]) -> list[str]:
        released = [(distance, commit) for distance, commit in enumerate(commits) if commit in tags]
        return [commit for distance, commit in released if distance < LONGEST_GAP or commit == released[0][1]]

    def chain(commits: list[str], last: str) -> list[str]:
        """Without the releases of side branches."""
        kept = [last]
        for commit in commits:
            if on_line >= {commit, kept[-1]} or repository.is_ancestor(commit, kept[-1]):
                kept.append(commit)
        return kept[:0:-1]

    on_line = set(line)
    inside = [commit for commit in (*listed("--ancestry-path", f"{good}..{bad}"), good) if commit in tags]
    later = nearest(listed("--ancestry-path", "--reverse", f"{bad}..{repository.default_tip}"))
    return ReleaseLine(nearest(listed(good)[1:])[::-1], chain(inside, bad), later)
