"""Which commits the bot may build. Any fork's commit can be fetched, so existing proves nothing."""

from collections.abc import Iterable
from contextlib import suppress

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.clones import fetch_commit
from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository
from perfbisect.github.actions import web_address
from perfbisect.github.plan import JobPlan
from perfbisect.projects.commit_range import KOBOLDCPP_BRANCH, open_repository_for
from perfbisect.request import Request


def open_history(config: Config, repository: str, pull_head: str | None) -> Repository:
    """The project's history, with the head of a pull request of `repository` if one is given."""
    history = open_repository_for(Request("", "", config))
    if pull_head and not history.find_commit(pull_head):
        # If it stays missing, the message comes when it is resolved.
        with suppress(GitFailed):
            fetch_commit(history.git_dir, web_address(repository), pull_head)
    return history


def check_ends(history: Repository, config: Config, ends: Iterable[str], pull_head: str | None) -> None:
    tips = allowed_tips(history, config)
    for end in ends:
        if config.github.pull_requests and end == pull_head:
            continue
        if not history.find_commit(end) or not any(history.is_ancestor(end, tip) for tip in tips.values()):
            way = "name its head by the full hash, in a comment on it"
            raise BadInput(
                f"{end[:9]} is not on {' or '.join(tips)}, and the bot builds nothing else. "
                "Add its branch to github.branches; or, for a pull request, "
                + (f"{way}." if config.github.pull_requests else f"set github.pull_requests and {way}.")
            )


def check_plan(history: Repository, config: Config, plan: JobPlan) -> None:
    """The runner's own check of every commit that it might build."""
    check_ends(history, config, (plan.good, plan.bad), plan.pull_head)
    between = unmerged(history, config, [plan.bad]) if plan.verb == "run" else []
    if unseen := [sha for sha in between if sha not in (plan.pull_head, *plan.accepted)]:
        raise BadInput(f"{unseen[0][:9]} is on no allowed branch, and was not accepted. Comment again.")


def unmerged(history: Repository, config: Config, ends: Iterable[str]) -> list[str]:
    """The commits that lead to `ends` and are on no allowed branch, oldest first."""
    tips = allowed_tips(history, config).values()
    return history.git("rev-list", "--topo-order", "--reverse", *ends, "--not", *tips, "--").split()


def allowed_tips(history: Repository, config: Config) -> dict[str, str]:
    tips = {name: history.branch_tip(name) for name in config.github.branches}
    if not tips:
        # These workflows always check out their repository's default branch.
        tip = history.default_tip if config.project.repo else history.clone.head
        tips["the default branch"] = tip
        if tip and history.exists(tip, "koboldcpp.py"):
            tips[KOBOLDCPP_BRANCH] = history.branch_tip(KOBOLDCPP_BRANCH)
    found = {name: tip for name, tip in tips.items() if tip}
    if not found:
        raise BadInput(
            f"{history.name} has no branch {' or '.join(tips)}. "
            "Correct github.branches, or delete it to allow the default branch."
        )
    return found
