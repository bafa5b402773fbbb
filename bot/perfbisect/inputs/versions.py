"""Resolves a version as people write it to one commit, and GOOD and BAD together to two."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from perfbisect.errors import BadInput
from perfbisect.git.naming import HASH, Naming
from perfbisect.git.remotes import old_clone_advice, unknown_version
from perfbisect.git.repository import Repository
from perfbisect.inputs.lookup import Resolved, any_of, look_up
from perfbisect.inputs.mentions import WRAPPING, Form, Mention, mentions_in_line, name_in_url, split_range
from perfbisect.inputs.packages import backend_of_packages, packages_in
from perfbisect.system.secrets import without_credentials

_LONGEST_VERSION = 600
_LONGEST_SHOWN = 120
_MOST_MENTIONS = 8  # Each may cost a search or a fetch.
# `git show` and `git bisect` print this below a commit's hash.
_REST_OF_COMMIT = re.compile(r"(?<=[0-9a-f)]) (?:Merge:[ 0-9a-f]+)?Author: .*")
_FLOATING_IMAGE = r"\S+:latest\b|\S*sha256:\w+"


def resolve(repository: Repository, text: str, naming: Naming, bad: Resolved | None = None) -> Resolved:
    """Return the one commit that the text names, or raise `BadInput`.

    To resolve GOOD, give the other end as `bad`, since what a date means depends on it.
    """
    name = _without_subject(repository, _checked_line(text)).strip()
    if split_range(name):
        raise BadInput(f"{name!r} is a range. Give its two ends as GOOD and BAD.")
    name = name_in_url(name) or name
    if found := look_up(repository, name, naming, bad):
        return found
    return _resolve_mentions(repository, name, naming, bad)


def _checked_line(text: str) -> str:
    """Return the text as one line without its wrapping, or raise `BadInput` if it can be no version."""
    if bound := re.fullmatch(r"[<>]([\w.~^-]{1,60})", text.strip()):
        raise BadInput(
            f"{bound[0]!r} names no one commit. Give `{bound[1]}` itself, or `{bound[1]}~1` before it."
        )
    line = " ".join(text.strip(WRAPPING).split())
    line = without_credentials(_REST_OF_COMMIT.sub("", line))
    if not line:
        raise BadInput("A version is empty. Give a tag, a branch, a commit or a date.")
    if len(line) > _LONGEST_VERSION or not line.isprintable():
        raise BadInput(f"{line[:40]!r}… is not a version. Give a tag, a branch, a commit or a date.")
    if line.startswith("-") and not line.startswith("- "):
        raise BadInput(
            f"{line!r} is not a version, since it starts with '-'. Workload arguments go after `--`."
        )
    return line.removeprefix("- ")


def _without_subject(repository: Repository, text: str) -> str:
    """Remove the subject that git prints beside a commit's hash, since it may name any other version."""
    if " " not in text:
        return text
    for digits in re.findall(rf"\b{HASH}\b", text)[:_MOST_MENTIONS]:
        sha = repository.find_commit(digits)
        if not sha:
            continue
        subject = repository.git("log", "-1", "--format=%s", sha, "--").split()
        # Its end may have been cut off. One word alone may be there by chance.
        for length in range(len(subject), 1, -1):
            start = re.escape(" ".join(subject[:length]).rstrip("`'\""))
            if found := re.search(rf"(?<![\w#]){start}(?!\w)( ?\S*(…|\.\.\.))?", text):
                rest = text[: found.start()] + text[found.end() :]
                return rest if digits in rest else text
    return text


def _resolve_mentions(repository: Repository, text: str, naming: Naming, bad: Resolved | None) -> Resolved:
    """Return the commit that all versions in a line agree on. If they differ, the error lists them."""
    mentions = mentions_in_line(repository, text, naming)
    if all(mention.form == Form.LATEST for mention in mentions):
        _refuse_unversioned_package(text, naming)
    if not mentions:
        raise BadInput(unknown_version(repository, text))
    if len(mentions) > _MOST_MENTIONS:
        raise BadInput(f"{text[:40]!r}… names {len(mentions)} versions. Give one.")

    found: dict[Mention, Resolved] = {}
    failures: dict[Mention, str] = {}
    for mention in mentions:
        try:
            if resolved := look_up(repository, mention.name, naming, bad):
                found[mention] = resolved
            else:
                failures[mention] = unknown_version(repository, mention.name)
        except BadInput as error:
            failures[mention] = str(error)
    if not found:
        raise BadInput(failures[mentions[0]])

    # A hash is exact, so what else the clone lacks is no reason to doubt it.
    hashes = [mention for mention in found if mention.form == Form.HASH]
    missing = [mention for mention in failures if mention.form != Form.LOOSE]
    for mention in missing:
        if mention.form == Form.HASH or not hashes:
            raise BadInput(f"{failures[mention]} The rest of {text!r} may mean:{_choices(repository, found)}")
    commits = {resolved.sha for resolved in found.values()}
    if len(commits) > 1 or any(mention.is_relative for mention in found):
        raise BadInput(f"{text!r} can be read in more than one way. Give one:{_choices(repository, found)}")
    surest = found[hashes[0] if hashes else next(iter(found))]
    remarks = "".join(f"; {mention.name} names no commit here" for mention in missing)
    return replace(surest, how=surest.how + remarks)


def _choices(repository: Repository, found: Mapping[Mention, Resolved]) -> str:
    """Return an indented list of what the user could type, with the commit of each."""
    rows = []
    for mention, resolved in found.items():
        rows.append(f"`{mention.name}` for {resolved.sha[:9]} ({resolved.how})")
        parents = repository.parents(resolved.sha)
        if mention.is_relative and parents:
            rows.append(f"`{mention.name}~1` for {parents[0][:9]} (the commit before it)")
    return "".join(f"\n  {row}" for row in dict.fromkeys(rows))


def _refuse_unversioned_package(text: str, naming: Naming) -> None:
    """Raise `BadInput` for a floating tag, a digest, or a file that has one name in every release."""
    packages = packages_in(text, naming.spellings)
    names = [package.name for package in packages if package.is_understood and not package.version]
    files = any_of(spelling.unversioned_files for spelling in naming.spellings)
    names += re.findall(f"{_FLOATING_IMAGE}|{files}", text, re.I)
    if names:
        raise BadInput(
            f"{names[0]} names no build by itself. Give the {naming.printed_version}, "
            "or the day that you got it, or `latest` for the newest commit."
        )


@dataclass(frozen=True)
class ResolvedEnds:
    good: str
    bad: str
    resolutions: list[str]  # These sentences say what each end resolved to.
    notices: list[str]


def resolve_ends(
    repository: Repository, good_text: str, bad_text: str, naming: Naming, *, ordered: bool
) -> ResolvedEnds:
    """Resolve GOOD and BAD together, since each can change what the other means.

    Unless `ordered` is set, GOOD may be the newer one, and one name that is given twice is one commit.
    """
    bad = resolve(repository, bad_text, naming)
    is_one_commit = good_text == bad_text and not ordered
    good = bad if is_one_commit else resolve(repository, good_text, naming, bad)
    if ordered:
        _check_date_of_good(repository, good_text, good, bad)
    resolutions = [_resolution(good_text, good), _resolution(bad_text, bad)]
    notices = [*good.notices, *bad.notices]
    if notice := _notice_of_different_packages(good_text, bad_text, bad.sha, naming):
        notices.append(notice)
    return ResolvedEnds(good.sha, bad.sha, list(dict.fromkeys(resolutions)), list(dict.fromkeys(notices)))


def _resolution(text: str, end: Resolved) -> str:
    return f"{_shown(text)} is {end.sha[:9]} ({end.how})."


def _shown(text: str) -> str:
    words = without_credentials(text).split()
    line = " ".join(words)
    if len(line) > _LONGEST_SHOWN:
        line = f"{line[:_LONGEST_SHOWN]}…"
    return f'"{line}"' if len(words) > 3 else line


def _check_date_of_good(repository: Repository, text: str, good: Resolved, bad: Resolved) -> None:
    if not good.date:
        return
    bad_date = repository.time(bad.sha)
    if good.date < bad_date:
        return
    advice = None
    if good.sha == repository.default_tip:
        advice = old_clone_advice(repository, bad.sha)
    raise BadInput(
        f"GOOD ({_shown(text)}) means {good.date:%Y-%m-%d}, and BAD ({bad.sha[:9]}, of {bad_date:%Y-%m-%d}) "
        f"is no newer. {advice or 'Give an earlier date or a later BAD.'}"
    )


def _notice_of_different_packages(good_text: str, bad_text: str, bad: str, naming: Naming) -> str | None:
    """Warn if the ends were packaged differently. A run builds both alike, so that would not show."""
    good_backend = backend_of_packages(good_text, naming.spellings)
    bad_backend = backend_of_packages(bad_text, naming.spellings)
    good_toolkit = _cuda_version(good_text, naming)
    bad_toolkit = _cuda_version(bad_text, naming)
    if good_backend and bad_backend and good_backend != bad_backend:
        cause = "backend"
        difference = f"GOOD names {good_backend} and BAD {bad_backend}"
    elif good_toolkit and bad_toolkit and good_toolkit != bad_toolkit:
        cause = "toolkit"
        difference = f"GOOD names CUDA {good_toolkit} and BAD CUDA {bad_toolkit}"
    else:
        return None
    return (
        f"The two {cause}s differ: {difference}. The gap may be the {cause}'s and no commit's, and this run "
        f"builds both ends alike. To compare the {cause}s, give the config a target for each and run "
        f"`perfbisect compare {bad[:9]} --target ONE --target OTHER`."
    )


def _cuda_version(text: str, naming: Naming) -> int | None:
    return next((package.cuda for package in packages_in(text, naming.spellings) if package.cuda), None)
