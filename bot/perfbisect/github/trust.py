"""Decide which commits the bot may build.

Any fork's commit can be fetched, so that a commit exists proves nothing. It must be on an allowed branch, or
belong to a pull request whose code the maintainer has been shown and has accepted.
"""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.clones import fetch_commit
from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository
from perfbisect.github.actions import web_address
from perfbisect.github.command import ACCEPT, Command, Trigger
from perfbisect.github_client import GitHubClient
from perfbisect.projects.commit_range import CommitRange, open_repository_for
from perfbisect.projects.kinds import development_branches
from perfbisect.quantities import plural
from perfbisect.report.document import one_line
from perfbisect.report.markdown import code, fence
from perfbisect.request import Request

_MOST_TO_ACCEPT = 50
# A head that was pushed at least this long before the comment is the one that the maintainer has read.
_TIME_TO_READ = timedelta(minutes=10)


@dataclass(frozen=True)
class PullRequest:
    repository: str
    head: str
    # Its page of "Files changed" is measured against this commit.
    base: str | None
    # This is the last push to any branch of the head's repository. Unlike a commit's date, GitHub sets it.
    pushed_at: str | None


class NotAccepted(Exception):
    """The maintainer has to read some code first. The text says in Markdown what, and how to accept it."""


def open_history(config: Config, repository: str, pull_head: str | None) -> Repository:
    """Open the project's history, with the head of a pull request of `repository` if one is given."""
    history = open_repository_for(Request("", "", config))
    if pull_head and not history.find_commit(pull_head):
        # If the head stays missing, the user is told when it is resolved.
        with suppress(GitFailed):
            fetch_commit(history.git_dir, web_address(repository), pull_head)
    return history


def allowed_tips(history: Repository, config: Config) -> dict[str, str]:
    """Return the tip of each branch that the bot may build, by the branch's name."""
    if config.github.branches:
        tips = {name: history.branch_tip(name) for name in config.github.branches}
    else:
        tips = _default_tips(history, config)
    found = {name: tip for name, tip in tips.items() if tip}
    if not found:
        raise BadInput(
            f"{history.name} has no branch {' or '.join(tips)}. "
            "Correct github.branches, or delete it to allow the default branch."
        )
    return found


def _default_tips(history: Repository, config: Config) -> dict[str, str | None]:
    # The workflows always check out their own repository's default branch.
    tip = history.default_tip if config.project.repo else history.clone.head
    tips: dict[str, str | None] = {"the default branch": tip}
    if tip:
        for branch in development_branches(history, tip):
            tips[branch] = history.branch_tip(branch)
    return tips


def unmerged_commits(history: Repository, config: Config, ends: Iterable[str]) -> list[str]:
    """Return the commits that lead to `ends` and are on no allowed branch, oldest first."""
    tips = allowed_tips(history, config).values()
    return history.git("rev-list", "--topo-order", "--reverse", *ends, "--not", *tips, "--").split()


def check_ends_allowed(
    history: Repository, config: Config, ends: Iterable[str], pull_head: str | None
) -> None:
    """Raise `BadInput` unless each end is on an allowed branch, or is a pull request's head that may run."""
    tips = allowed_tips(history, config)
    for end in ends:
        if config.github.pull_requests and end == pull_head:
            continue
        if history.find_commit(end) and any(history.is_ancestor(end, tip) for tip in tips.values()):
            continue
        advice = "name its head by the full hash, in a comment on it"
        if not config.github.pull_requests:
            advice = f"set github.pull_requests and {advice}"
        raise BadInput(
            f"{end[:9]} is not on {' or '.join(tips)}, and the bot builds nothing else. "
            f"Add its branch to github.branches; or, for a pull request, {advice}."
        )


def named_pull_request(
    command: Command, trigger: Trigger, config: Config, api: GitHubClient
) -> PullRequest | None:
    """Return the pull request that the comment is on, if the command names its head.

    Only the full hash will do, since a name could move after the maintainer has read the code.
    """
    hashes = [end.lower() for end in command.ends if re.fullmatch(r"[0-9a-fA-F]{40}", end)]
    if not (config.github.pull_requests and hashes):
        return None
    pull = _fetch_pull_request(trigger, api)
    if pull and pull.head in hashes:
        return pull
    return None


def pull_request_to_check(
    command: Command, trigger: Trigger, config: Config, api: GitHubClient
) -> PullRequest:
    """Return the pull request of a `check`. Raise `NotAccepted` if its head may not have been read."""
    pull = _fetch_pull_request(trigger, api)
    if pull is None:
        raise BadInput("check is for pull requests. Here, name two versions to compare or to bisect.")
    if not config.github.pull_requests:
        raise BadInput(
            "check builds the pull request's code on the runners. Set github.pull_requests to allow that."
        )
    if command.ends:
        if command.ends[0].lower() == pull.head:
            return pull
        reason = f"{code(command.ends[0])} is not the full hash of this pull request's head."
    else:
        if _had_time_to_read(pull, trigger):
            return pull
        reason = "The head may have moved since you read it."
    comment = replace(command, ends=[pull.head]).as_comment()
    raise NotAccepted(
        f"**perfbisect did nothing yet.** {reason} It is now {_commit_link(pull, pull.head)}. "
        f"Once you have read that, comment:\n\n{fence(comment)}"
    )


def _had_time_to_read(pull: PullRequest, trigger: Trigger) -> bool:
    if not (pull.pushed_at and trigger.written_at):
        return False
    age = datetime.fromisoformat(trigger.written_at) - datetime.fromisoformat(pull.pushed_at)
    return age >= _TIME_TO_READ


def _fetch_pull_request(trigger: Trigger, api: GitHubClient) -> PullRequest | None:
    """Return the pull request that the comment is on, or None if it is on an issue."""
    path = f"/repos/{trigger.repository}"
    if not api.get(f"{path}/issues/{trigger.issue}").get("pull_request"):
        return None

    def fetch() -> PullRequest:
        pull = api.send("GET", f"{path}/pulls/{trigger.issue}")
        fork = pull["head"].get("repo") or {}
        base = pull.get("base", {}).get("sha")
        return PullRequest(trigger.repository, pull["head"]["sha"], base, fork.get("pushed_at"))

    return api.call(fetch)


def accepted_commits(pull: PullRequest, command: Command, commits: CommitRange, config: Config) -> list[str]:
    """Return the commits that need the maintainer's acceptance. Raise `NotAccepted` unless they have it.

    They need it if the command would build any code that the page of "Files changed" does not show.
    """
    history = commits.repository
    unmerged = unmerged_commits(history, config, (commits.good, commits.bad))
    if not unmerged:
        return []
    builds_only_the_head = command.verb != "run" or unmerged == [pull.head]
    if builds_only_the_head and not _is_on_another_branch(pull, history, config):
        return []
    if len(unmerged) > _MOST_TO_ACCEPT:
        raise BadInput(
            f"{len(unmerged)} commits of this range are on no allowed branch, and at most {_MOST_TO_ACCEPT} "
            "can be accepted. Once you have read them, push them to a branch of github.branches."
        )
    acceptance = hashlib.sha256(" ".join(sorted(unmerged)).encode()).hexdigest()[:16]
    if command.options.get(ACCEPT, "").lower() == acceptance:
        return unmerged

    lead = "**perfbisect did nothing yet.** "
    if ACCEPT in command.options:
        lead += f"That {code(ACCEPT)} is not for these commits. "
    lead += 'This would build and run code that "Files changed" may not show, '
    lead += f"from {plural(len(unmerged), 'commit')}:"
    paragraphs = [
        lead,
        "\n".join(_commit_item(history, pull, sha) for sha in unmerged),
        "Read each of them. To accept them, comment:",
        fence(command.as_comment({ACCEPT: acceptance})),
    ]
    raise NotAccepted("\n\n".join(paragraphs))


def _is_on_another_branch(pull: PullRequest, history: Repository, config: Config) -> bool:
    """Tell whether the base is on no allowed branch. Then even the head has code that its page hides."""
    if not pull.base:
        return False
    return not history.find_commit(pull.base) or bool(unmerged_commits(history, config, [pull.base]))


def _commit_item(history: Repository, pull: PullRequest, sha: str) -> str:
    subject = one_line(history.git("log", "-1", "--format=%s", sha, "--"), 100)
    return f"- {_commit_link(pull, sha)} {code(subject)}"


def _commit_link(pull: PullRequest, sha: str) -> str:
    return f"[{code(sha[:9])}]({web_address(f'{pull.repository}/commit/{sha}')})"
