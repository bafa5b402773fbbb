"""The numbers that name commits: pull requests, and llama.cpp's builds."""

import functools
import re
from collections.abc import Iterable

from perfbisect.git.repository import Repository

# So many squashed pull requests in a row are the project's own line, whichever branch holds them.
_STREAK = 5


def pull_request_of(subject: str) -> int | None:
    found = re.search(r"^Merge pull request #(\d{1,9})\b|\(#(\d{1,9})\)\s*$", subject)
    return int(found[1] or found[2]) if found else None


@functools.lru_cache(maxsize=4)
def build_numbers(repository: Repository) -> dict[int, str]:
    """Each build's commit. Its number is how many commits lead to it, itself included.

    Branches and forks have commits with the same counts. The project's own is the one with the fewest
    merges behind it, else one that leads to squashed pull requests, a numbered tag or the default branch.
    """
    listing = repository.git("log", "--all", "--topo-order", "--reverse", "--format=%H %P%x00%s", "--")
    first_parent: dict[str, str] = {}
    history: dict[str, int] = {}  # one bit for each commit that leads to it
    streak: dict[str, int] = {}
    merges = 0
    for index, row in enumerate(listing.split("\n")):
        names, _, subject = row.partition("\0")
        commit, *parents = names.split()
        first_parent[commit] = parents[0] if parents else ""
        history[commit] = 1 << index
        for parent in parents:
            history[commit] |= history[parent]
        if len(parents) > 1:
            merges |= 1 << index
        squashed = len(parents) == 1 and pull_request_of(subject)
        streak[commit] = streak[parents[0]] + 1 if squashed else 0

    def lines(tips: Iterable[str]) -> set[str]:
        found = set()
        for commit in tips:
            while commit in first_parent and commit not in found:
                found.add(commit)
                commit = first_parent[commit]
        return found

    tagged = lines(sha for ref, sha in repository.refs.items() if re.fullmatch(r"refs/tags/b\d+", ref))
    default = lines([repository.default_tip])
    upstream = lines(commit for commit, length in streak.items() if length >= _STREAK)
    best_last = sorted(
        tagged | default | upstream,
        key=lambda c: (
            -(history[c] & merges).bit_count(),
            c in upstream,
            c in tagged,
            c in default,
            streak[c],
            c,
        ),
    )
    return {history[commit].bit_count(): commit for commit in best_last}
