"""Takes a search's marks through a real `git bisect`, and returns a log that anyone can replay.

The marks that git can use are chosen from the graph of the commits. Git then takes them all in one
`git bisect replay`, since a command for each mark would walk the whole range each time.
"""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from perfbisect.errors import PerfbisectError
from perfbisect.git.clones import make_git_dir
from perfbisect.git.process import Git, GitFailed, as_text
from perfbisect.git.repository import CommitGraph, Repository

Word = Literal["good", "bad", "skip"]


def write_bisect_log(
    repository: Repository, good: str, bad: str, marks: Sequence[tuple[str, Word]], answer: Sequence[str]
) -> str:
    """Return the log of a bisect from `good` to `bad`. Raise an error if git does not arrive at `answer`.

    `answer` is the culprit alone, or broken commits and then the first working one. It is empty if the
    search has none yet.
    """
    graph = repository.graph(good, bad)
    script = _Script(graph, good, bad)
    latest_marks = dict(marks)  # Of two marks on a commit, the later one counts.
    if answer:
        latest_marks = _agreeing_marks(graph, latest_marks, answer)
    for commit, word in latest_marks.items():
        script.offer(commit, word)
    expected = _add_closing_marks(repository, script, answer) if answer else set()

    log, named = _replay(repository, script)
    if answer and not (named == expected and named.issuperset(answer)):
        reached = ", ".join(sorted(sha[:9] for sha in named)[:5]) or "no single commit"
        raise PerfbisectError(
            f"git bisect arrives at {reached}, not at {answer[-1][:9]} as the search did. "
            "This is a bug in perfbisect: please report it with the command that you ran."
        )
    # Nothing in a subject may end its comment line, for git or for any other reader.
    return "".join(" ".join(line.splitlines()) + "\n" for line in log.split("\n") if line)


class _Script:
    """The commands of a bisect, and the commits that git will still suspect after them."""

    def __init__(self, graph: CommitGraph, good: str, bad: str) -> None:
        self._graph = graph
        self._suspects = set(graph)
        self.bad = bad
        self.goods = [good]
        self.skipped: set[str] = set()
        # The ends are marks of their own, because a replay stops at a start that already decides something.
        self.commands = [
            "git bisect start '--no-checkout'",
            f"git bisect bad {bad}",
            f"git bisect good {good}",
        ]

    def offer(self, commit: str, word: Word) -> None:
        """Mark the commit if git still suspects it. Any other mark is idle, or contradicts an earlier one."""
        if commit not in self._suspects or commit == self.bad:
            return
        if word == "skip" and commit in self.skipped:
            return
        self.mark(commit, word)

    def mark(self, commit: str, word: Word) -> None:
        self.commands.append(f"git bisect {word} {commit}")
        if word == "good":
            self.goods.append(commit)
            self._suspects -= _ancestors(self._graph, commit, within=self._suspects)
        elif word == "bad":
            self.bad = commit
            self._suspects = _ancestors(self._graph, commit, within=self._suspects)
        else:
            self.skipped.add(commit)


def _agreeing_marks(graph: CommitGraph, marks: dict[str, Word], answer: Sequence[str]) -> dict[str, Word]:
    """Return the marks without those that would lead git away from the answer."""
    cannot_be_good = _descendants(graph, answer[0])
    may_be_bad = _descendants(graph, answer[-1])
    agreeing = {}
    for commit, word in marks.items():
        if word == "good":
            agrees = commit not in cannot_be_good
        elif word == "bad":
            agrees = commit in may_be_bad
        else:
            agrees = commit != answer[-1]
        if agrees:
            agreeing[commit] = word
    return agreeing


def _add_closing_marks(repository: Repository, script: _Script, answer: Sequence[str]) -> set[str]:
    """Add the marks that git still needs for the answer, and return the commits that it should name."""
    first = answer[0]
    last = answer[-1]
    # A range also holds any branch that both forks and merges inside it.
    commits = [first]
    if first != last:
        commits += repository.git(
            "rev-list", "--ancestry-path", "--reverse", f"{first}..{last}", "--"
        ).split()
    script.offer(last, "bad")
    for commit in commits:
        for parent in repository.parents(commit):
            if parent not in commits:
                script.offer(parent, "good")
    for commit in commits:
        script.offer(commit, "skip")
    # When a good commit is no ancestor of the culprit, git wants the place where they fork marked too.
    for base in repository.merge_bases(script.bad, *script.goods):
        if base not in script.goods:
            script.mark(base, "good")
    return set(commits)


def _replay(repository: Repository, script: _Script) -> tuple[str, set[str]]:
    """Run the script. Return git's log, and the commits that git names, which are none if it goes on."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_git_dir(folder, repository.git_dir, script.bad, with_refs=False)
        (folder / "config").write_bytes(b"[core]\n\tbare = true\n")
        (folder / "script").write_bytes("".join(f"{command}\n" for command in script.commands).encode())
        git = Git(folder, settings=repository.clone.settings)
        failure = None
        try:
            git.run("bisect", "replay", "script")
        except GitFailed as error:
            failure = error
        listing = git.text("rev-list", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*", "--")
        suspects = set(listing.split())
        has_ended = script.bad in suspects and suspects <= {script.bad, *script.skipped}
        # Git fails when it ends on a range, and when it lacks the files to show the culprit's diff.
        if failure and not has_ended:
            raise failure
        log = as_text((folder / "BISECT_LOG").read_bytes())
    return log, suspects if has_ended else set()


def _ancestors(graph: CommitGraph, commit: str, within: Collection[str]) -> set[str]:
    """Return the commit and its ancestors, as far as they can be reached through commits `within`."""
    found = set()
    waiting = [commit]
    while waiting:
        current = waiting.pop()
        if current in within and current not in found:
            found.add(current)
            waiting += graph[current]
    return found


def _descendants(graph: CommitGraph, commit: str) -> set[str]:
    """Return the commit and its descendants in the graph."""
    found = {commit}
    for current in reversed(list(graph)):
        if not found.isdisjoint(graph[current]):
            found.add(current)
    return found
