"""From a version as people write it to a commit, and back."""

import re

from perfbisect.errors import BadInput
from perfbisect.git.labels import describe, label
from perfbisect.git.names import find
from perfbisect.git.naming import Naming, Resolved
from perfbisect.git.pages import WRAPPING, name_in_url, split_range
from perfbisect.git.readings import read, without_subject
from perfbisect.git.repository import Repository
from perfbisect.system.secrets import without_credentials

__all__ = ["Naming", "Resolved", "describe", "label", "resolve", "split_range"]

MAX_LENGTH = 600
# What `git show` and `git bisect` print below a commit's hash.
_REST_OF_COMMIT = re.compile(r"(?<=[0-9a-f)]) (?:Merge:[ 0-9a-f]+)?Author: .*")


def resolve(repository: Repository, text: str, naming: Naming, bad: Resolved | None = None) -> Resolved:
    """For GOOD, give the other end as `bad`: what a date means depends on it."""
    if beyond := re.fullmatch(r"[<>]([\w.~^-]{1,60})", text.strip()):
        raise BadInput(
            f"{beyond[0]!r} names no one commit. Give `{beyond[1]}` itself, or `{beyond[1]}~1` before it."
        )
    name = without_credentials(_REST_OF_COMMIT.sub("", " ".join(text.strip(WRAPPING).split())))
    if not name:
        raise BadInput("A version is empty. Give a tag, a branch, a commit or a date.")
    if len(name) > MAX_LENGTH or not name.isprintable():
        raise BadInput(f"{name[:40]!r}… is not a version. Give a tag, a branch, a commit or a date.")
    if name.startswith("-") and not name.startswith("- "):
        raise BadInput(
            f"{name!r} is not a version, since it starts with '-'. Workload arguments go after `--`."
        )
    name = without_subject(repository, name.removeprefix("- ")).strip()
    if split_range(name):
        raise BadInput(f"{name!r} is a range. Give its two ends as GOOD and BAD.")
    name = name_in_url(name)
    return find(repository, name, naming, bad) or read(repository, name, naming, bad)
