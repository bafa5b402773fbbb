"""The user's --patch files, each applied wherever it applies."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from perfbisect.git.repository import Repository
from perfbisect.git.trees import check_patch, patched


class Patches:
    def __init__(self, repository: Repository, paths: Sequence[Path]) -> None:
        self._repository, self._paths = repository, paths
        self.texts = [check_patch(repository, path) for path in paths]
        self.apply = cache(self._apply)

    def tree(self, treeish: str) -> str:
        return self.apply(treeish)[0]

    def _apply(self, treeish: str) -> tuple[str, list[str]]:
        """The tree to build for this one, and the names of the patches that applied."""
        tree, applied = self._repository.tree(treeish), list[str]()
        for path, text in zip(self._paths, self.texts, strict=True):
            if changed := patched(self._repository, tree, text):
                tree, applied = changed, [*applied, path.name]
        return tree, applied
