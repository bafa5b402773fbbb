"""An open pull request, fetched into our own clone."""

import re
from typing import NamedTuple

from perfbisect.errors import BadInput
from perfbisect.git.clones import fetch_commit
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.remotes import remotes_of
from perfbisect.git.repository import Repository
from perfbisect.system.secrets import without_credentials

_NAMED = re.compile(r"(?:#|pr[ #-]*|(?:refs/|\S+/)?pulls?/)?(\d{1,9})(?:/\S*|[?#]\S*)?", re.IGNORECASE)
_PAGE = re.compile(r"(?:https?://)?([^/\s]+\.[^/\s]+/[^/\s]+/[^/\s]+)/pulls?/")


class Pull(NamedTuple):
    head: str
    base: str  # the tip of the branch that it is for, which the user's clone may not have yet


def pull_number(name: str) -> int | None:
    found = _NAMED.fullmatch(name.strip())
    return int(found[1]) if found else None


def fetch_pull(repository: Repository, name: str, number: int) -> Pull | None:
    """None if no remote has it. A fork's pull requests are upstream's, so that remote is asked first."""
    urls, ref = repository.clone.submodule_bases[::-1], f"refs/pull/{number}"
    if page := _PAGE.match(name.strip()):
        urls = tuple(url for url in urls if _path(url) == _path(page[1]))
        if not urls:
            raise BadInput(f"{page[1]} is no remote of {repository.name}. Give its address as --repo.")
    elif repository.web_url:
        urls = tuple(url for url in urls if _path(url) == _path(repository.web_url))
    settings = next((remote.settings for remote in remotes_of(repository)), ())
    for url in urls:
        try:
            asked = "ls-remote", "--", url, "HEAD", f"{ref}/head", f"{ref}/merge"
            rows = Git(repository.git_dir, as_user=True, settings=settings).text(*asked).splitlines()
            refs = {listed: sha for sha, listed in map(str.split, rows)}
            if not (head := refs.get(f"{ref}/head")):
                continue
            for sha in (sha for sha in refs.values() if not repository.find_commit(sha)):
                fetch_commit(repository.git_dir, url, sha, settings)
        except GitFailed as failure:
            where = without_credentials(url)
            raise BadInput(f"Cannot fetch pull request #{number} from {where}: {failure.reason}.") from None
        # GitHub's trial merge is the only ref that tells which branch it is for.
        merged = repository.parents(refs[f"{ref}/merge"]) if f"{ref}/merge" in refs else []
        return Pull(head, merged[0] if merged else refs.get("HEAD", repository.default_tip))
    return None


def _path(url: str) -> list[str]:
    return re.split("[/:]", url.lower().rstrip("/").removesuffix(".git"))[-2:]
