"""What stays the same when a commit is rebased or amended."""

from perfbisect.digest import digest
from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository


def likeness(repository: Repository, commit: str) -> list[str]:
    """A digest of its author, date and subject, and one of its diff. Alike commits share either."""
    found = []
    try:
        found.append(digest(repository.git("log", "-1", "--format=%ae %at %s", commit, "--")))
        patch = repository.runner.run("diff-tree", "--patch", "--unified=0", commit, "--")
    except GitFailed:  # a partial clone may lack the contents
        return found
    return found + repository.git("patch-id", "--stable", stdin=patch).split()[:1]
