"""Where the next pass of a series starts, whatever has become of the branch since the last."""

from collections.abc import Sequence

from perfbisect.history.repository import Repository
from perfbisect.series import Pass


def is_on(repository: Repository, commit: str, tip: str) -> bool:
    return bool(repository.find_commit(commit)) and repository.is_ancestor(commit, tip)


def start_of(repository: Repository, earlier: Sequence[Pass], tip: str) -> tuple[str, str, list[str]]:
    """The last commit of `tip`'s past that has been judged, the anchor, and notices."""
    last, judged = earlier[-1], [each.judged or each.start for each in reversed(earlier)]
    # After a force push the old tip may be gone, but an earlier one is not.
    known = filter(repository.find_commit, judged)
    start = next(filter(None, (repository.merge_base(commit, tip) for commit in known)), None)
    if not start:
        return (
            tip,
            tip,
            ["The branch shares no commit with the one that was watched, so the watch begins anew."],
        )
    anchor = last.anchor if is_on(repository, last.anchor, start) else start
    rewritten = f"The branch was rewritten, so it is judged again from {start[:9]}."
    return start, anchor, [rewritten] * (start != judged[0])
