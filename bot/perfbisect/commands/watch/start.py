"""Finds the commits that a pass covers: the branch's tip, and where to start, whatever has become of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from perfbisect.errors import BadInput
from perfbisect.git.process import Git
from perfbisect.git.repository import Repository
from perfbisect.result import OpenSpan
from perfbisect.series import Pass, by_series

_ANCESTOR_DISTANCES = [2**power for power in range(11)]


@dataclass(frozen=True)
class Branch:
    name: str
    tip: str
    # If the clone's own branch has diverged, these are the remote that is followed and the clone's own tip.
    remote: str = ""
    left_behind: str = ""

    @property
    def divergence(self) -> str:
        return (
            f"The clone's `{self.name}`, at {self.left_behind[:9]}, has diverged from "
            f"`{self.remote}/{self.name}`, so the watch follows the remote's."
        )


@dataclass
class Start:
    commit: str  # This is the last commit in the tip's past that a pass has got to.
    anchor: str
    open_spans: list[OpenSpan] = field(default_factory=list)  # They lie before it, and are tried again.
    remarks: list[str] = field(default_factory=list)
    follows: str = ""  # This is the other watch that got there, if any.


def find_branch(repository: Repository, asked: str | None) -> Branch:
    """Return the branch with this name, or else the default one, at its newest tip."""
    name = (asked or repository.default_branch or "").strip().removeprefix("refs/heads/")
    if not asked and _is_gone_from_origin(repository, name):
        raise BadInput(
            f"origin no longer has its default branch {name!r}. Run `git remote set-head origin --auto` "
            "in the clone, or name the branch to watch."
        )
    for candidate in (name, name.removeprefix("origin/")):
        tip = repository.branch_tip(candidate)
        if tip:
            return _with_its_remote(repository, candidate, tip)
    message = f"{repository.name} has no branch {name!r}. Name the branch to watch."
    known = sorted(
        ref.removeprefix("refs/heads/") for ref in repository.refs if ref.startswith("refs/heads/")
    )
    if known:
        message += f" It has: {', '.join(known[:10])}."
    raise BadInput(message)


def _is_gone_from_origin(repository: Repository, name: str) -> bool:
    """Return whether origin's HEAD names a missing branch, as after a rename and `git fetch --prune`."""
    ref = f"refs/remotes/origin/{name}"
    if not repository.clone.given or ref in repository.refs:
        return False
    users_git = Git(repository.clone.given, bare=False, as_user=True)
    return users_git.ask("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD") == ref


def _with_its_remote(repository: Repository, name: str, tip: str) -> Branch:
    """Return the branch at a remote's tip, if that is ahead or has replaced the clone's.

    `git fetch` never moves the clone's own branch, so after a force push that one is a dead end.
    """
    branch = Branch(name, tip)
    if not repository.clone.given:
        return branch
    users_git = Git(repository.clone.given, bare=False, as_user=True)
    tracked = users_git.ask("config", "--get", f"branch.{name}.remote")
    refs = {remote: f"refs/remotes/{remote}/{name}" for remote in (tracked, "origin", "upstream") if remote}
    remotes = [remote for remote, ref in refs.items() if ref in repository.refs]
    for remote in remotes:
        remote_tip = repository.refs[refs[remote]]
        if repository.is_ancestor(remote_tip, branch.tip):
            continue
        if repository.is_ancestor(branch.tip, remote_tip):
            branch = Branch(name, remote_tip, branch.remote, branch.left_behind)
        elif remote == remotes[0] or _once_had(users_git, refs[remote], branch.tip):
            branch = Branch(name, remote_tip, remote, tip)
    return branch


def _once_had(users_git: Git, ref: str, commit: str) -> bool:
    """Return whether the ref's log holds the commit, which tells a force push from a fork's own commits."""
    return users_git.ask("merge-base", "--fork-point", ref, commit) == commit


def is_on(repository: Repository, commit: str, tip: str) -> bool:
    """Return whether the clone has both commits, and the first is the second or in its past."""
    if not repository.find_commit(commit) or not repository.find_commit(tip):
        return False
    return repository.is_ancestor(commit, tip)


def some_ancestors(repository: Repository, commit: str) -> list[str]:
    """Return those 1, 2, 4 and so on commits back. One of them outlives any likely force push."""
    past = repository.git(
        "rev-list", "--first-parent", f"-{_ANCESTOR_DISTANCES[-1] + 1}", commit, "--"
    ).split()
    return [past[distance] for distance in _ANCESTOR_DISTANCES if distance < len(past)]


def start_of(repository: Repository, earlier: Sequence[Pass], tip: str, accepted: str) -> Start:
    """Return where a series goes on. What is open up to the commit `accepted`, if any, is given up."""
    last = earlier[-1]
    commit = _newest_shared(repository, earlier, tip)
    if commit:
        anchor = last.anchor if is_on(repository, last.anchor, commit) else commit
        start = Start(commit, anchor, _spans_before(repository, last.open_spans, commit))
        if commit != last.reached:
            start.remarks.append(f"The branch was rewritten, so it is judged again from {commit[:9]}.")
    else:
        start = Start(tip, tip, _spans_without_history(repository, last, tip))
    if accepted:
        start.open_spans = [span for span in start.open_spans if not is_on(repository, span.bad, accepted)]
        if last.reached != last.tip and is_on(repository, start.commit, accepted):
            start.commit = accepted
            start.anchor = accepted
    return start


def _newest_shared(repository: Repository, earlier: Sequence[Pass], tip: str) -> str | None:
    """Return the newest commit that the tip's past shares with what these passes reached."""
    # After a force push the old tip may be gone, but an earlier commit is not.
    reached = [each.reached for each in reversed(earlier)]
    ancestors = next((each.ancestors for each in reversed(earlier) if each.ancestors), [])
    shared = [_first_merge_base(repository, commits, tip) for commits in (reached, ancestors)]
    return max(filter(None, shared), key=repository.count, default=None)


def _first_merge_base(repository: Repository, commits: Iterable[str], tip: str) -> str | None:
    for commit in filter(repository.find_commit, commits):
        base = repository.merge_base(commit, tip)
        if base:
            return base
    return None


def _spans_before(repository: Repository, spans: Sequence[OpenSpan], start: str) -> list[OpenSpan]:
    """Return the spans, cut at `start`, since the pass covers all that follows it anyway."""
    kept = []
    for span in spans:
        is_out_of_sight = repository.shallow and not repository.find_commit(span.bad)
        if is_out_of_sight or is_on(repository, span.bad, start):
            kept.append(span)
        elif span.kind == "history" or (span.good != start and is_on(repository, span.good, start)):
            kept.append(span.model_copy(update={"bad": start}))
    return kept


def _spans_without_history(repository: Repository, last: Pass, tip: str) -> list[OpenSpan]:
    """Return what is open when nothing links the tip to what was watched. One span covers all such nights."""
    first = last.reached
    earlier = [span for span in last.open_spans if span.good != last.reached]
    if earlier and earlier[-1].kind == "history" and earlier[-1].bad == last.reached:
        first = earlier.pop().good
    if repository.shallow:
        summary = (
            "The clone is shallow, and the rest of its history cannot be fetched. "
            "Run `git fetch --unshallow` in it."
        )
    else:
        summary = "The branch shares no commit with the one that was watched."
    return [*earlier, OpenSpan(good=first, bad=tip, kind="history", summary=summary)]


def start_after_another(
    repository: Repository, first: Pass, others: Iterable[tuple[str, list[Pass]]], accepted: str
) -> Start | None:
    """Return where another watch's most similar series has got to in the past of this first pass's tip.

    A watch gets a new name when its branch, origin or config does, and the commits in between are still due.
    """
    candidates = []
    for watch, stored in others:
        for passes in by_series(stored).values():
            if any(each.judged for each in passes):
                candidates.append((_likeness(passes[-1], first), watch, passes))
    for _, watch, passes in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        last = passes[-1]
        if is_on(repository, last.reached, first.tip):
            start = start_of(repository, passes, first.tip, accepted)
            start.follows = watch
            if last.name != first.name or not _may_share_a_config(last, first):
                start.open_spans = []  # They are another benchmark's.
            return start
    return None


def _likeness(last: Pass, first: Pass) -> tuple[bool, bool, bool, int]:
    """Rank a series. Being newest comes last, as another benchmark may have judged tonight's commits."""
    has_same_benchmark = last.benchmark == first.benchmark
    return last.name == first.name, has_same_benchmark, _may_share_a_config(last, first), last.number


def _may_share_a_config(last: Pass, first: Pass) -> bool:
    return last.benchmark == first.benchmark or last.config_name in ("", first.config_name)
