import re
from pathlib import Path

import pytest

from tests.support.llama_history import Planned, releases


@pytest.fixture
def commits(repo):
    return releases(repo)


@pytest.fixture
def plan(repo, cli):
    def plan(report, *words):
        """Plan a run from a report.

        The result's `command` is the one that is run, or the one that a refusal leaves to complete.
        `is_left_open` tells the second from the first, also where this machine cannot run the command.
        """
        Path("report.md").write_bytes(report if isinstance(report, bytes) else report.encode())
        ran = cli("plan", "--from", "report.md", "--repo", repo.path, "--json", *words)
        planned = Planned(ran)
        text = ran.err if ran.status else planned.plan["notices"][0]
        command = re.search(r"(?:^  perfbisect plan|: perfbisect) (.*)", text, re.MULTILINE)
        made = command[1] if command else ""
        planned.command = " ".join(made.replace(f"--repo {repo.path} --json", "").split())
        planned.is_left_open = "\n  perfbisect plan " in ran.err
        return planned

    return plan
