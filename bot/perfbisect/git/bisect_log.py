"""Takes a search's marks through a real `git bisect`, and returns a log that anyone can replay."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from perfbisect.errors import PerfbisectError
from perfbisect.git.clones import make_git_dir
from perfbisect.git.process import Git, GitFailed, as_text
from perfbisect.git.repository import Repository

Word = Literal["good", "bad", "skip"]
# Either "SHA is the first bad commit" or, when only skipped commits are left, one SHA a line.
_CULPRIT = re.compile(r"([0-9a-f]{40}) is the first \W?bad\W? commit")
_RANGE = re.compile(r"could be any of:\n((?:[0-9a-f]{40}\n)+)")


def write_bisect_log(
    repository: Repository, good: str, bad: str, marks: Sequence[tuple[str, Word]], answer: Sequence[str]
) -> str:
    """`answer` is the culprit, or broken commits and then the first working one, or empty if not known."""
    with tempfile.TemporaryDirectory() as folder:
        bisect = _Bisect(repository, Path(folder), good, bad)
        for commit, word in dict(marks).items():  # of two marks on a commit, the later counts
            if not answer or _agrees(repository, commit, word, answer):
                bisect.offer(commit, word)
        if answer:
            _finish(repository, bisect, answer)
        log = as_text((Path(folder) / "BISECT_LOG").read_bytes())
    # Nothing in a subject may end its comment line, for git or for any other reader.
    return "".join(" ".join(line.splitlines()) + "\n" for line in log.split("\n") if line)


class _Bisect:
    def __init__(self, repository: Repository, folder: Path, good: str, bad: str) -> None:
        make_git_dir(folder, repository.git_dir, bad)
        (folder / "packed-refs").unlink()  # thousands of tags would only slow each step
        self._git = Git(folder, settings=repository.clone.settings)
        self._git.run("config", "core.bare", "true")
        self.goods: list[str] = []
        self.bad = bad
        self.named: set[str] = set()
        self._skipped: set[str] = set()
        # The ends are marks of their own: a replay stops at a start that already decides something.
        self._git.run("bisect", "start", "--no-checkout")
        self.mark(bad, "bad")
        self.mark(good, "good")

    def offer(self, commit: str, word: Word) -> None:
        """Mark the commit if git still suspects it. Other marks are idle, or contradict earlier ones."""
        if (
            commit in self.suspects
            and commit != self.bad
            and not (word == "skip" and commit in self._skipped)
        ):
            self.mark(commit, word)

    def mark(self, commit: str, word: Word) -> None:
        if word == "good":
            self.goods.append(commit)
        elif word == "bad":
            self.bad = commit
        else:
            self._skipped.add(commit)
        self._step(word, commit)

    def _step(self, *args: str) -> None:
        try:
            self._read(self._git.run("bisect", *args))
        except GitFailed as failure:
            # Git fails when it ends on a range, and when it lacks the files to show the culprit's diff.
            self._read(failure.stdout)
            if not self.named:
                raise
        self.suspects = set(self._git.text("rev-list", self.bad, "--not", *self.goods, "--").split())

    def _read(self, printed: bytes) -> None:
        text = as_text(printed)
        found = _CULPRIT.match(text) or (text.startswith("There are only") and _RANGE.search(text))
        self.named = set(found[1].split()) if found else set()


def _agrees(repository: Repository, commit: str, word: Word, answer: Sequence[str]) -> bool:
    if word == "good":
        return not repository.is_ancestor(answer[0], commit)
    return repository.is_ancestor(answer[-1], commit) if word == "bad" else commit != answer[-1]


def _finish(repository: Repository, bisect: _Bisect, answer: Sequence[str]) -> None:
    """Add the marks that git still needs, and see that it arrives at the answer."""
    first, last = answer[0], answer[-1]
    # A range also holds any branch that both forks and merges inside it.
    span = [
        first,
        *repository.git("rev-list", "--ancestry-path", "--reverse", f"{first}..{last}", "--").split(),
    ]
    bisect.offer(last, "bad")
    for commit in span:
        for parent in repository.parents(commit):
            if parent not in span:
                bisect.offer(parent, "good")
    for commit in span:
        bisect.offer(commit, "skip")
    # When a good commit is no ancestor of the culprit, git wants the place where they fork marked too.
    for base in (repository.runner.ask("merge-base", "--all", bisect.bad, *bisect.goods) or "").split():
        if base not in bisect.goods:
            bisect.mark(base, "good")
    if bisect.named != set(span) or not bisect.named.issuperset(answer):
        reached = ", ".join(sorted(sha[:9] for sha in bisect.named)[:5]) or "no single commit"
        raise PerfbisectError(
            f"git bisect arrives at {reached}, not at {last[:9]} as the search did. "
            "This is a bug in perfbisect: please report it with the command that you ran."
        )
