"""The commits to search: those between a request's versions, and which of them could change a launch.

This needs no compiler and no GPU.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.git.history import changes_along, line_between
from perfbisect.git.naming import label
from perfbisect.git.releases import note_asked_tag
from perfbisect.git.repository import Repository, open_repository
from perfbisect.git.working_tree import uncommitted
from perfbisect.inputs.versions import resolve_ends
from perfbisect.options import Backend
from perfbisect.projects.kinds import KINDS, detect_project
from perfbisect.projects.names import built_in_titles
from perfbisect.projects.project import Project
from perfbisect.quantities import plural
from perfbisect.request import Request
from perfbisect.system.home import home

_NEVER_MATTERS = re.compile(
    r"(docs|media|tests|benches|pocs|prompts|grammars|models|requirements|gguf-py|ci|\.devops)/.*"
    r"|\.github/(?!workflows/|actions/).*|(examples|tools)/(?!llama-bench/|server/|mtmd/|llava/)[^/]+/.*"
    r"|.*\.(md|png|jpg|svg|embd)|convert[\w-]*\.py|flake\.\w+|LICENSE|AUTHORS|CODEOWNERS|\.gitignore|\.editorconfig"
)
_BACKEND_FILE = re.compile(
    r"(?:^|/)(?:ggml-)(cuda|hip|vulkan|metal|sycl|opencl|kompute|cann|musa|hexagon|webgpu|zdnn|openvino)\b"
)


@dataclass(frozen=True)
class CommitRange:
    repository: Repository
    project: Project
    line: list[str]  # GOOD comes first, and each commit is a parent of the next.
    count: int  # So many commits are in GOOD..BAD, on the line or not.
    resolutions: list[str]  # These sentences say what each end resolved to.
    notices: list[str]
    limit: str | None = None  # With one version, this says why no commit before the line can be tried.

    @property
    def good(self) -> str:
        return self.line[0]

    @property
    def bad(self) -> str:
        return self.line[-1]

    def label(self, sha: str) -> str:
        """Return what people call a commit, or else the start of its hash."""
        return label(self.repository, sha, self.project.naming) or sha[:9]

    def along(self, line: list[str]) -> "CommitRange":
        """Return the range along another line of the same repository."""
        return replace(self, line=line, count=self.repository.count(line[-1], after=line[0]))

    def between(self, good: str, bad: str) -> "CommitRange":
        """Return the range between two other commits of the same repository."""
        return self.along(line_between(self.repository, good, bad, self.is_own).commits)

    def is_own(self, commit: str) -> bool:
        return self.project.is_own(self.repository, commit)


def open_repository_for(request: Request) -> Repository:
    """Open the repository that the request names, else the current clone, else the named project's own."""
    if source := request.options.repo or request.config.project.repo:
        return open_repository(source, home())
    project = _named_project(request)
    if not project or not project.home_url:
        return open_repository(str(Path.cwd()), home())
    try:
        here = open_repository(str(Path.cwd()), home())
    except BadInput:
        return open_repository(project.home_url, home())
    if project.is_own(here, here.default_tip):
        return here
    here.close()
    return open_repository(project.home_url, home())


def open_range(request: Request, *, ordered: bool = True) -> CommitRange:
    """Open the request's repository, and return the commits between its two versions.

    Unless `ordered` is set, the ends may be any two commits, and the line is just those two.
    """
    repository = open_repository_for(request)
    project_of_tip = project_at(request, repository, repository.default_tip) or KINDS["custom"]
    ends = resolve_ends(repository, request.good, request.bad, project_of_tip.naming, ordered=ordered)
    good = ends.good
    bad = ends.bad
    project = _project_of_ends(request, repository, good, bad)
    # A resumed run has hashes for its ends, and their names only among its words.
    note_asked_tag(repository, project.naming, good, [request.good, *request.words])
    note_asked_tag(repository, project.naming, bad, [request.bad, *request.words])

    notices = repository.notices + ends.notices
    if notice := _notice_of_modified_files(repository, {request.good: good, request.bad: bad}):
        notices.append(notice)
    if ordered:
        line = line_between(repository, good, bad, lambda commit: project.is_own(repository, commit))
        notices += line.notices
        return CommitRange(repository, project, line.commits, line.total, ends.resolutions, notices)
    if notice := _notice_of_being_behind(repository, request, good, bad):
        notices.append(notice)
    count = repository.count(bad, after=good)
    return CommitRange(repository, project, [good, bad], count, ends.resolutions, notices)


def project_at(request: Request, repository: Repository, commit: str) -> Project | None:
    """Return the project that the request names, or else the built-in one that the commit holds."""
    return _named_project(request) or detect_project(repository, commit)


def _named_project(request: Request) -> Project | None:
    table = request.config.project
    if kind := request.options.project or table.kind:
        return KINDS[kind]
    return KINDS["custom"] if table.build else None


def _project_of_ends(request: Request, repository: Repository, good: str, bad: str) -> Project:
    """Return the project that both ends hold. One repository may hold two, so its branch cannot decide."""
    project = project_at(request, repository, bad)
    if not project:
        raise BadInput(
            f"{repository.name} is neither {built_in_titles('nor')}. Run this in a clone of one, "
            'pass --repo or --project, or describe it in a config.toml with project.kind = "custom".'
        )
    for end in (good, bad):
        if not project.is_own(repository, end):
            raise BadInput(f"{end[:9]} holds no {project.kind}. Check the version, --repo and --project.")
    return project


def _notice_of_modified_files(repository: Repository, ends: Mapping[str, str]) -> str | None:
    """Warn someone who names their own checkout, since they may well mean the files as they are."""
    names = [text.strip() for text, sha in ends.items() if sha == repository.clone.head]
    if not names:
        return None
    branch, count = uncommitted(repository.clone)
    name = next((name for name in names if name.upper() in ("HEAD", "@") or name == branch), None)
    if not name or not count:
        return None
    files = plural(count, "modified file")
    return f"{name} is measured as committed, without the {files} in the clone. Commit to include changes."


def _notice_of_being_behind(repository: Repository, request: Request, first: str, second: str) -> str | None:
    """Warn if the second commit lacks some of the first, since a difference is read as the second's doing."""
    lacking = repository.count(first, after=second)
    if not lacking:
        return None
    first_name = request.good.strip()
    second_name = request.bad.strip()
    commits = plural(lacking, "commit")
    notice = (
        f"{second_name} is behind {first_name} by {commits}, so a difference may come from what it lacks."
    )
    base = repository.merge_base(first, second)
    if base == second:
        return f"{notice} It has no commit of its own."
    if base:
        return f"{notice} To measure only {second_name}'s own commits, compare {base[:9]} with it."
    return notice


def could_matter(repository: Repository, commits: Sequence[str], backend: Backend) -> list[str]:
    """Return those of the commits after the first that could change a launch on this backend.

    This goes by their files' names alone. Where in doubt, a commit could.
    """
    changes = changes_along(repository, commits)
    return [commit for commit, paths in changes.items() if any(_matters(path, backend) for path in paths)]


def matters_anywhere(path: str) -> bool:
    """Tell whether a change of this file could change a launch on any backend."""
    return not _NEVER_MATTERS.fullmatch(path)


def _matters(path: str, backend: Backend) -> bool:
    if not matters_anywhere(path):
        return False
    found = _BACKEND_FILE.search(path)
    # HIP compiles CUDA's files.
    return not found or found[1] == backend or (found[1], backend) == ("cuda", "hip")
