"""From versions as typed to the commits to search. Needs no compiler and no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.git.clones import uncommitted
from perfbisect.git.ends import resolve_ends
from perfbisect.git.labels import label
from perfbisect.git.line import line_between
from perfbisect.git.published import note_asked_tag
from perfbisect.git.repository import Repository, open_repository
from perfbisect.projects.custom import CUSTOM
from perfbisect.projects.kinds import KINDS, KNOWN
from perfbisect.projects.project import Project
from perfbisect.request import Request
from perfbisect.system.home import home

KOBOLDCPP_BRANCH = "concedo_experimental"


@dataclass(frozen=True)
class CommitRange:
    repository: Repository
    project: Project
    line: list[str]  # GOOD first; each is a parent of the next
    count: int  # in GOOD..BAD, on the line or not
    resolutions: list[str]  # what each end resolved to
    notices: list[str]
    limit: str | None = None  # with one version: why no commit before the line can be tried

    @property
    def good(self) -> str:
        return self.line[0]

    @property
    def bad(self) -> str:
        return self.line[-1]

    def label(self, sha: str) -> str:
        return label(self.repository, sha, self.project.naming) or sha[:9]

    def along(self, line: list[str]) -> "CommitRange":
        """Another line in the same repository."""
        return replace(self, line=line, count=self.repository.count(line[-1], after=line[0]))

    def between(self, good: str, bad: str) -> "CommitRange":
        return self.along(line_between(self.repository, good, bad, self.is_own).commits)

    def is_own(self, commit: str) -> bool:
        return self.project.is_own(self.repository, commit)


def open_repository_for(request: Request) -> Repository:
    source = request.options.repo or request.config.project.repo
    named = _named_kind(request)
    if source:
        return open_repository(source, home())
    try:
        here = open_repository(str(Path.cwd()), home())
    except BadInput:
        if not (named and named.home_url):
            raise
    else:
        if not (named and named.home_url) or named.is_own(here, here.default_tip):
            return here
        here.close()
    return open_repository(named.home_url, home())


def open_range(request: Request, *, ordered: bool = True) -> CommitRange:
    """Unless `ordered`, the ends may be any two commits, and the line is just those."""
    repository = open_repository_for(request)
    project = project_at(request, repository, repository.default_tip)
    naming = (project or CUSTOM).naming
    ends = resolve_ends(repository, request.good, request.bad, naming, ordered=ordered)
    good, bad = ends.good, ends.bad
    # One repository may hold two projects, so the ends decide, not the branch.
    project = project_at(request, repository, bad)
    if not project:
        raise BadInput(
            f"{repository.name} is neither llama.cpp nor KoboldCpp. Run this in a clone of one, "
            'pass --repo or --project, or describe it in a config.toml with project.kind = "custom".'
        )
    if foreign := next((sha for sha in (good, bad) if not project.is_own(repository, sha)), None):
        raise BadInput(f"{foreign[:9]} holds no {project.kind}. Check the version, --repo and --project.")
    # A resumed run has hashes for its ends, and the names only among its words.
    note_asked_tag(repository, project.naming, good, [request.good, *request.words])
    note_asked_tag(repository, project.naming, bad, [request.bad, *request.words])
    notices = repository.notices + ends.notices
    notices += _uncommitted(repository, {request.good: good, request.bad: bad})
    if not ordered:
        notices += _behind(repository, request, good, bad)
        count = repository.count(bad, after=good)
        return CommitRange(repository, project, [good, bad], count, ends.resolutions, notices)
    line = line_between(repository, good, bad, lambda commit: project.is_own(repository, commit))
    return CommitRange(
        repository, project, line.commits, line.total, ends.resolutions, notices + line.notices
    )


def _uncommitted(repository: Repository, ends: Mapping[str, str]) -> list[str]:
    """Who names their own checkout may well mean the files as they are."""
    names = [text.strip() for text, sha in ends.items() if sha == repository.clone.head]
    branch, count = uncommitted(repository.clone) if names else ("", 0)
    name = next((name for name in names if name.upper() in ("HEAD", "@") or name == branch), None)
    if not (name and count):
        return []
    files = "1 modified file" if count == 1 else f"{count} modified files"
    return [f"{name} is measured as committed, without the {files} in the clone. Commit to include changes."]


def _behind(repository: Repository, request: Request, first: str, second: str) -> list[str]:
    """A difference is read as the second's doing, which holds only if it has all that the first has."""
    lacking = repository.count(first, after=second)
    if not lacking:
        return []
    one, other, base = request.good.strip(), request.bad.strip(), repository.merge_base(first, second)
    own = f" To measure only {other}'s own commits, compare {base[:9]} with it." if base else ""
    return [
        f"{other} is behind {one} by {lacking} commit{'s' * (lacking > 1)}, so a difference may come from "
        f"what it lacks.{own if base != second else ' It has no commit of its own.'}"
    ]


def _named_kind(request: Request) -> Project | None:
    table = request.config.project
    kind = request.options.project or table.kind or ("custom" if table.build else None)
    return KINDS[kind] if kind else None


def project_at(request: Request, repository: Repository, commit: str) -> Project | None:
    return _named_kind(request) or next((each for each in KNOWN if each.is_own(repository, commit)), None)
