"""From the number of a release to a commit, tagged or not."""

import re

from perfbisect.errors import BadInput
from perfbisect.git.advice import fetch_advice
from perfbisect.git.naming import Naming, Resolved, VersionFile
from perfbisect.git.published import LONGEST_GAP
from perfbisect.git.refs import by_ref
from perfbisect.git.repository import Repository
from perfbisect.git.version_file import stated_versions

_RELEASE = re.compile(
    r"(?:welcome to )?(?:koboldcpp|kcpp|llama\.cpp)?[ :_-]*(?:version|release)?[ :]*v?(\d+(?:\.\w[\w-]*)*)"
)
_PLAIN = re.compile(r"\d{1,6}(\.\d{1,6})+")


def by_release(repository: Repository, name: str, naming: Naming) -> Resolved | None:
    release = _RELEASE.fullmatch(name)
    spellings = _spellings(release[1], naming) if release else []
    for number in spellings:
        if found := by_ref(repository, f"v{number}") or by_ref(repository, number):
            return found
    plain = [number for number in spellings if _PLAIN.fullmatch(number)]
    if not (naming.version_file and plain):
        return None
    stated = stated_versions(repository, naming.version_file)
    if known := next((number for number in plain if number in stated), None):
        return _by_statement(repository, known, naming.version_file)
    wanted = plain[-1]
    if not stated or not wanted.startswith(f"{naming.major}."):
        return None
    ordered = sorted({*filter(_PLAIN.fullmatch, stated), wanted}, key=_parts)
    at = ordered.index(wanted)
    near = " or ".join(ordered[max(at - 1, 0) : at] + ordered[at + 1 : at + 2])
    raise BadInput(
        f"{repository.name} has no tag v{wanted}, and no commit that sets {naming.version_file.variable} "
        f"to it. Did you mean {near}? {fetch_advice(repository)}"
    )


def latest_release(repository: Repository, naming: Naming) -> Resolved:
    tip = repository.default_tip
    form = r"b\d{1,6}" if naming.build_numbers else rf"v?{_PLAIN.pattern}"
    tags = [tag for tag in repository.git("tag", "--merged", tip).split() if re.fullmatch(form, tag)]
    newest = max(tags, key=_parts, default="")
    found = by_ref(repository, newest) if newest else None
    if naming.build_numbers and (not found or repository.count(tip, after=found.sha) > LONGEST_GAP):
        return Resolved(tip, "the newest build, since the tags of the latest releases are not here")
    if file := naming.version_file:
        later = [v for v in stated_versions(repository, file) if _parts(v) > _parts(newest)]
        # One version past the newest tag is the one being worked on. More, and the clone lacks tags.
        if len(later) > (1 if found else 0):
            return _by_statement(repository, max(later, key=_parts), file)
    if found:
        return Resolved(found.sha, f"{found.how}, the newest release")
    raise BadInput(f"{repository.name} has no tag of a release. Give `latest` for its newest commit.")


def _spellings(number: str, naming: Naming) -> list[str]:
    """As it is written, with the major version put back, and without a last zero."""
    found = [number] if "." in number else []
    if naming.major is not None and re.fullmatch(r"[1-9]\d{1,2}(\.\d{1,2})?", number):
        found.append(f"{naming.major}.{number}")
    return found + [long.removesuffix(".0") for long in found if re.fullmatch(r"\d+\.\d+\.0", long)]


def _by_statement(repository: Repository, version: str, file: VersionFile) -> Resolved:
    span = stated_versions(repository, file)[version]
    notices = []
    # The number often changes when work on a release starts, weeks before it is made.
    if span.last != span.first:
        notices.append(
            f"{version} was set on {repository.time(span.first):%Y-%m-%d}, and may have been released as "
            f"late as {repository.time(span.last):%Y-%m-%d}. For the last commit that calls itself "
            f"{version}, give {span.last[:9]}."
        )
    if not span.exact:
        notices.append(
            f"The clone lacks {file.path} as it was before {span.first[:9]}, "
            f"so {version} may have been set earlier."
        )
    how = f"the commit that set {file.variable} to {version}, since there is no tag v{version}"
    return Resolved(span.first, how, tuple(notices))


def _parts(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]
