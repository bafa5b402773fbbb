"""Finds a repository that holds a submodule's commit, preferring one that the user already has."""

import re
import threading
from collections.abc import Iterator
from pathlib import Path

from perfbisect.errors import BadInput, Broken
from perfbisect.git.clones import is_url
from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository, open_repository

_opening = threading.Lock()


def open_submodule(repository: Repository, tree: str, path: str, sha: str) -> Repository:
    problem = "none of its branches has that commit"
    for source in _sources(repository, *_declared(repository, tree, path), path):
        try:
            with _opening:
                if source not in repository.submodules:
                    repository.submodules[source] = open_repository(source, repository.home)
            if repository.submodules[source].fetch_commit(sha):
                return repository.submodules[source]
        except BadInput as error:
            problem = str(error)
    raise Broken(f"submodule {path} cannot be checked out at {sha[:9]}", problem)


def _declared(repository: Repository, tree: str, path: str) -> tuple[str, str]:
    """The submodule's name and URL."""
    try:
        listing = repository.git("config", "--list", "-z", f"--blob={tree}:.gitmodules")
    except GitFailed as failure:
        raise Broken(f"submodule {path} has no readable .gitmodules", failure.stderr) from None
    values = dict(entry.partition("\n")[::2] for entry in listing.split("\0"))
    for key, value in values.items():
        if (found := re.fullmatch(r"submodule\.(.+)\.path", key)) and value.rstrip("/") == path:
            return found[1], values.get(f"submodule.{found[1]}.url", "")
    raise Broken(f"submodule {path} is not in .gitmodules")


def _sources(repository: Repository, name: str, url: str, path: str) -> Iterator[str]:
    clone = repository.clone
    if clone.theirs and ".." not in name.split("/"):
        for place in (clone.theirs / f"modules/{name}", clone.theirs.parent / path / ".git"):
            if (place / "HEAD").is_file():
                yield str(place)
    relative = url.startswith(("./", "../"))
    on_this_machine = not clone.url or clone.url.startswith("file:")
    for source in [_joined(base, url) for base in clone.submodule_bases] if relative else [url]:
        # A repository from elsewhere has no business naming this machine's folders.
        local = source.startswith("file:") or bool(Path(source).anchor)
        if on_this_machine if local else is_url(source):
            yield source


def _joined(base: str, relative: str) -> str:
    base, separator = base.rstrip("/"), "/"
    while relative.startswith(("./", "../")):
        step, _, relative = relative.partition("/")
        if step == ".." and (found := re.fullmatch(r"(.*)([/:])[^/:]*", base)):
            base, separator = found[1], found[2]
    return base + separator + relative
