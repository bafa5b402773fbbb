"""The history that a shallow or single-branch clone lacks, fetched without writing to that clone.

It goes into a whole clone of the remote, which ours then borrows from as it does from the user's. So
nothing that was fetched depends on the user's objects, which the next job's checkout replaces.
"""

from contextlib import closing, suppress

from perfbisect.errors import BadInput
from perfbisect.git.clones import add_lender, clone_url, fetch_commit
from perfbisect.git.process import GitFailed
from perfbisect.git.remotes import Remote, remotes_of
from perfbisect.git.repository import Repository, open_repository

FETCH_ALL = (
    "Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'` in it, "
    "or give actions/checkout `fetch-depth: 0`."
)


def with_whole_history(repository: Repository) -> Repository:
    """Return it as it is unless it is shallow. Otherwise it is closed, and opened again."""
    if not repository.shallow:
        return repository
    remotes = remotes_of(repository)
    if not remotes:
        raise BadInput(f"{repository.name} is shallow, and has no remote to fetch the rest from. {FETCH_ALL}")
    return with_history_of(repository, remotes[0])


def with_history_of(repository: Repository, remote: Remote) -> Repository:
    """Close the repository, and open it again with every commit of the remote's branches and tags."""
    try:
        clone = clone_url(remote.url, repository.home / "clones", remote.settings)
    except BadInput as error:
        fix = FETCH_ALL if repository.shallow else f"Fetch the branch from {remote.name} yourself."
        raise BadInput(
            f"{repository.name} lacks history that {remote.name} could not be asked for. {fix} {error}"
        ) from None
    with closing(Repository(clone, repository.home)) as whole:
        # The trial merge of a pull request is on no branch, and the head that it merges need not be.
        for sha in repository.beyond_cut():
            if not whole.find_commit(sha):
                with suppress(GitFailed):
                    fetch_commit(clone.git_dir, remote.url, sha, remote.settings)
    add_lender(repository.git_dir, clone.git_dir)
    repository.close()
    return open_repository(str(repository.clone.given), repository.home)
