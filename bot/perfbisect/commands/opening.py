"""From a request as it was typed to the one that is run, with its commits. Needs no compiler."""

from dataclasses import replace

from perfbisect.commands.reach import within_reach
from perfbisect.errors import BadInput
from perfbisect.projects.commit_range import CommitRange, open_range
from perfbisect.projects.kinds import read_command
from perfbisect.request import Request


def open_request(request: Request, *, ordered: bool = True) -> tuple[Request, CommitRange]:
    request, commits = with_pasted_command(request, open_versions(request, ordered=ordered))
    return request, within_reach(request, commits) if request.looks_back else commits


def open_versions(request: Request, *, ordered: bool = True) -> CommitRange:
    """With one version, the line is all of its past."""
    if request.looks_back and request.options.sweep:
        raise BadInput("--sweep compares two versions. Give GOOD as well, or leave it out.")
    if not (request.looks_back and request.good == request.bad):
        return open_range(request, ordered=ordered)
    commits = open_range(request, ordered=False)
    line = commits.repository.git("rev-list", "--first-parent", "--reverse", commits.bad, "--").split()
    if len(line) < 2:
        fix = (
            "Run `git fetch --unshallow` in the clone." if commits.repository.shallow else "Give a later one."
        )
        raise BadInput(f"There is no commit before {commits.label(commits.bad)} to compare it with. {fix}")
    return commits.along(line)


def with_pasted_command(request: Request, commits: CommitRange) -> tuple[Request, CommitRange]:
    options, notices = request.options, list[str]()
    if read_pasted := commits.project.read_pasted:
        options, notices = read_pasted(read_command(options.args), options, commits.repository, commits.bad)
    return replace(request, options=options), replace(commits, notices=commits.notices + notices)
