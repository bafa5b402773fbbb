"""A pull request's commits are built only once the maintainer has been shown them and has accepted them."""

import hashlib
import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.repository import Repository
from perfbisect.github.actions import web_address
from perfbisect.github.api import GitHubClient
from perfbisect.github.command import ACCEPT, Command
from perfbisect.github.trigger import Trigger
from perfbisect.github.trust import unmerged
from perfbisect.projects.commit_range import CommitRange
from perfbisect.report.document import one_line, plural
from perfbisect.report.markdown import code, fence

MAX_SHOWN = 50
STANDING = timedelta(minutes=10)


@dataclass(frozen=True)
class PullRequest:
    repository: str
    head: str
    base: str | None  # what its "Files changed" is measured against
    pushed_at: str | None  # to any branch of the head's repository. By GitHub's clock, unlike a commit's date


class NotAccepted(Exception):
    """Its text is Markdown: what is to be read, and the comment that accepts it."""


def named_pull_request(
    command: Command, trigger: Trigger, config: Config, api: GitHubClient
) -> PullRequest | None:
    """Only the head's full hash will do: a name could move after the maintainer has read the code."""
    hashes = [end.lower() for end in command.ends if re.fullmatch(r"[0-9a-fA-F]{40}", end)]
    if not (config.github.pull_requests and hashes):
        return None
    pull = _commented_pull_request(trigger, api)
    return pull if pull and pull.head in hashes else None


def pull_request_to_check(
    command: Command, trigger: Trigger, config: Config, api: GitHubClient
) -> PullRequest:
    """Without a hash, only a head that had been standing on the page for a while before the comment."""
    if not (pull := _commented_pull_request(trigger, api)):
        raise BadInput("check is for pull requests. Here, name two versions to compare or to bisect.")
    if not config.github.pull_requests:
        raise BadInput(
            "check builds the pull request's code on the runners. Set github.pull_requests to allow that."
        )
    if command.ends:
        why = f"{code(command.ends[0])} is not the full hash of this pull request's head."
        is_seen = command.ends[0].lower() == pull.head
    else:
        why = "The head may have moved since you read it."
        pushed, written = (
            datetime.fromisoformat(x) if x else None for x in (pull.pushed_at, trigger.written_at)
        )
        is_seen = bool(pushed and written and written - pushed >= STANDING)
    if is_seen:
        return pull
    link = f"[{code(pull.head[:9])}]({web_address(f'{pull.repository}/commit/{pull.head}')})"
    again = fence(replace(command, ends=[pull.head]).written({}))
    raise NotAccepted(
        f"**perfbisect did nothing yet.** {why} It is now {link}. "
        f"Once you have read that, comment:\n\n{again}"
    )


def _commented_pull_request(trigger: Trigger, api: GitHubClient) -> PullRequest | None:
    address = f"/repos/{trigger.repository}"
    if not api.call(lambda: api.send("GET", f"{address}/issues/{trigger.issue}")).get("pull_request"):
        return None

    def fetch() -> PullRequest:
        pull = api.send("GET", f"{address}/pulls/{trigger.issue}")
        head, base = pull["head"], pull.get("base", {})
        return PullRequest(
            trigger.repository, head["sha"], base.get("sha"), (head.get("repo") or {}).get("pushed_at")
        )

    return api.call(fetch)


def accepted_commits(pull: PullRequest, command: Command, commits: CommitRange, config: Config) -> list[str]:
    """The commits on no allowed branch whose code "Files changed" does not show, or `NotAccepted`."""
    history = commits.repository
    built = unmerged(history, config, (commits.good, commits.bad))
    # On top of another branch, even the head holds code that the page leaves out.
    stacked = pull.base and (not history.find_commit(pull.base) or unmerged(history, config, [pull.base]))
    if not built or (not stacked and (command.verb != "run" or built == [pull.head])):
        return []
    if len(built) > MAX_SHOWN:
        raise BadInput(
            f"{len(built)} commits of this range are on no allowed branch, and at most {MAX_SHOWN} can be "
            "accepted. Once you have read them, push them to a branch of github.branches."
        )
    digest = hashlib.sha256(" ".join(sorted(built)).encode()).hexdigest()[:16]
    if command.options.get(ACCEPT, "").lower() == digest:
        return built
    changed = f"That {code(ACCEPT)} is not for these commits. " if ACCEPT in command.options else ""
    raise NotAccepted(
        "\n\n".join(
            [
                f"**perfbisect did nothing yet.** {changed}This would build and run code that "
                f'"Files changed" may not show, from {plural(len(built), "commit")}:',
                "\n".join(_listed(history, pull, sha) for sha in built),
                "Read each of them. To accept them, comment:",
                fence(command.written({ACCEPT: digest})),
            ]
        )
    )


def _listed(history: Repository, pull: PullRequest, sha: str) -> str:
    subject = one_line(history.git("log", "-1", "--format=%s", sha, "--"), 100)
    return f"- [{code(sha[:9])}]({web_address(f'{pull.repository}/commit/{sha}')}) {code(subject)}"
