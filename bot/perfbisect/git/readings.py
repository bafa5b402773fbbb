"""From a line of text to the one commit that its parts agree on, or to a list of what it may mean."""

import re
from dataclasses import replace

from perfbisect.errors import BadInput
from perfbisect.git.advice import unknown_version
from perfbisect.git.mentions import Kind, Mention, mentions_in
from perfbisect.git.names import find
from perfbisect.git.naming import HASH, Naming, Resolved
from perfbisect.git.packages import packages_in
from perfbisect.git.repository import Repository

_MOST_MENTIONS = 8  # each may cost a search or a fetch


def without_subject(repository: Repository, text: str) -> str:
    """git prints a commit's subject beside its hash, and a subject may name any other version."""
    for digits in re.findall(rf"\b{HASH}\b", text)[:_MOST_MENTIONS] if " " in text else ():
        if sha := repository.find_commit(digits):
            subject = repository.git("log", "-1", "--format=%s", sha, "--").split()
            # Its end may have been cut off. One word may as well be chance.
            for length in range(len(subject), 1, -1):
                start = re.escape(" ".join(subject[:length]).rstrip("`'\""))
                if found := re.search(rf"(?<![\w#]){start}(?!\w)( ?\S*(…|\.\.\.))?", text):
                    rest = text[: found.start()] + text[found.end() :]
                    return rest if digits in rest else text
    return text


def read(repository: Repository, text: str, naming: Naming, bad: Resolved | None) -> Resolved:
    mentions = mentions_in(repository, text, naming)
    if all(mention.kind == Kind.LATEST for mention in mentions):
        _refuse_unversioned(text, naming)
    if not mentions:
        raise BadInput(unknown_version(repository, text))
    if len(mentions) > _MOST_MENTIONS:
        raise BadInput(f"{text[:40]!r}… names {len(mentions)} versions. Give one.")
    found: dict[Mention, Resolved] = {}
    failed: dict[Mention, str] = {}
    for mention in mentions:
        try:
            found[mention] = _needed(repository, mention.name, naming, bad)
        except BadInput as error:
            failed[mention] = str(error)
    # A hash is exact, so what else the clone lacks is no reason to doubt it.
    by_hash = any(mention.kind == Kind.HASH for mention in found)
    for mention, reason in failed.items():
        if not found:
            raise BadInput(reason)
        if mention.kind == Kind.HASH or (mention.kind != Kind.LOOSE and not by_hash):
            raise BadInput(f"{reason} The rest of {text!r} may mean:{_listed(repository, found)}")
    if len({end.sha for end in found.values()}) > 1 or any(mention.relation for mention in found):
        raise BadInput(f"{text!r} can be read in more than one way. Give one:{_listed(repository, found)}")
    mention = min(found, key=lambda mention: mention.kind != Kind.HASH)
    unknown = "".join(f"; {other.name} names no commit here" for other in failed if other.kind != Kind.LOOSE)
    return replace(found[mention], how=found[mention].how + unknown)


def _needed(repository: Repository, name: str, naming: Naming, bad: Resolved | None) -> Resolved:
    if found := find(repository, name, naming, bad):
        return found
    raise BadInput(unknown_version(repository, name))


def _listed(repository: Repository, found: dict[Mention, Resolved]) -> str:
    rows = []
    for mention, end in found.items():
        rows.append(f"`{mention.name}` for {end.sha[:9]} ({end.how})")
        if mention.relation and (parents := repository.parents(end.sha)):
            rows.append(f"`{mention.name}~1` for {parents[0][:9]} (the commit before it)")
    return "".join(f"\n  {row}" for row in dict.fromkeys(rows))


def _refuse_unversioned(text: str, naming: Naming) -> None:
    """Floating tags, digests and some files have one name for every build."""
    names = [package.name for package in packages_in(text) if not package.version]
    names = [name for name in names if not re.search(r"(?i)koboldcpp[_-]v?\d", name)]
    names += re.findall(r"\S+:latest\b|\S*sha256:\w+|\bkoboldcpp\.exe\b", text, re.I)
    if names:
        version = (
            "build that `llama-server --version` prints in it, such as b9144"
            if naming.build_numbers
            else "version that it prints when it starts"
        )
        raise BadInput(
            f"{names[0]} names no build by itself. Give the {version}, or the day that you got it, "
            "or `latest` for the newest commit."
        )
