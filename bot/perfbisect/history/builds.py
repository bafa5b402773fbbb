"""llama.cpp's build numbers: a commit's number is how many commits lead to it, itself included."""

import bisect
import functools

from perfbisect.history.repository import Repository


class BuildNumbers:
    """Counts along the default branch, from one listing of its history."""

    def __init__(self, repository: Repository) -> None:
        branch = repository.default_branch
        self.tip = (branch and repository.branch_tip(branch)) or repository.clone.head
        rows = repository.git("rev-list", "--parents", self.tip, "--").splitlines() if self.tip else []
        self._parents = {commit: parents for commit, *parents in map(str.split, rows)}
        self._counts: dict[str, int] = {}

    def number(self, commit: str) -> int | None:
        """None for a commit that the branch does not have: its count is another commit's number."""
        return self._count(commit) if commit in self._parents else None

    def commit(self, number: int) -> str | None:
        line = [self.tip] if self.tip else []
        while line and self._parents[line[-1]]:
            line.append(self._parents[line[-1]][0])
        line.reverse()
        at = bisect.bisect_left(line, number, key=self._count)
        return line[at] if at < len(line) and self._count(line[at]) == number else None

    def _count(self, commit: str) -> int:
        steps = 0
        while commit not in self._counts and len(self._parents[commit]) == 1:
            commit, steps = self._parents[commit][0], steps + 1
        if commit not in self._counts:
            seen, queue = {commit}, [commit]
            for child in queue:
                queue += (parent for parent in self._parents[child] if parent not in seen)
                seen.update(self._parents[child])
            self._counts[commit] = len(seen)
        return self._counts[commit] + steps


@functools.lru_cache(maxsize=4)
def build_numbers(repository: Repository) -> BuildNumbers:
    return BuildNumbers(repository)
