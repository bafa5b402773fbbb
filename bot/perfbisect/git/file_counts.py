"""The files of a change as git and GitHub count them: a rename is one."""

from dataclasses import dataclass

from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository


@dataclass(frozen=True)
class ChangedFile:
    paths: frozenset[str]  # two, for a rename
    added: int = 0
    removed: int = 0


def changed_files(repository: Repository, before: str | None, after: str) -> list[ChangedFile]:
    """`before` is None for a first commit."""
    diff = ("diff-tree", "-r", "-z", "--root", "--no-commit-id", *filter(None, (before, after)))
    try:
        fields = iter(repository.git(*diff, "-M", "--numstat", "--").split("\0"))
    except GitFailed:  # a partial clone may lack the contents, but it has the names
        names = repository.git(*diff, "--name-only", "--").split("\0")
        return [ChangedFile(frozenset([name])) for name in names if name]
    files = []
    for row in filter(None, fields):
        *lines, path = row.split("\t", 2)
        paths = [path] if path else [next(fields), next(fields)]
        files.append(ChangedFile(frozenset(paths), *(int(count) for count in lines if count != "-")))
    return files
