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
        """The result's `command` is the one that is run, or the one that a refusal leaves to complete."""
        Path("report.md").write_bytes(report if isinstance(report, bytes) else report.encode())
        ran = cli("plan", "--from", "report.md", "--repo", repo.path, "--json", *words)
        planned = Planned(ran)
        text = ran.err if ran.status else planned.plan["notices"][0]
        command = re.search(r"(?:^  perfbisect plan|From the report: perfbisect) (.*)", text, re.MULTILINE)
        made = command[1] if command else ""
        planned.command = " ".join(made.replace(f"--repo {repo.path} --json", "").split())
        return planned

    return plan
