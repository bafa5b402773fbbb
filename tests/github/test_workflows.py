import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from perfbisect.config import load_config
from tests.support.act import ROOT
from tests.support.bot import CULPRIT, plant_slowdown

COPIES = {
    ".github/workflows/perfbisect.yml": "workflows/perfbisect.yml",
    ".github/actions/perfbisect/action.yml": "workflows/perfbisect/action.yml",
    ".github/actions/perfbisect/requirements.txt": "workflows/perfbisect/requirements.txt",
}
SHIPPED = sorted(ROOT.glob("workflows/*.yml"))
WORKFLOWS = [*SHIPPED, *sorted(ROOT.glob(".github/workflows/*.yml"))]
ACTION = ROOT / "workflows/perfbisect/action.yml"


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("copy", COPIES)
def test_this_repository_runs_what_adopters_copy(copy):
    assert (ROOT / copy).read_text() == (ROOT / COPIES[copy]).read_text()


def test_actionlint(tool):
    assert run(tool("actionlint"), *WORKFLOWS, cwd=ROOT) == ""


def test_zizmor(tool, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert "No findings" in run(tool("zizmor"), "--offline", *WORKFLOWS, ACTION)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_job_on_a_users_runner_can_write_nothing_and_gets_no_secret(path):
    workflow = yaml.safe_load(path.read_text())
    assert workflow["permissions"] == {} and "env" not in workflow
    for job in workflow["jobs"].values():
        steps = {step.get("with", {}).get("step") for step in job["steps"]}
        if steps & {"bisect", "pass"}:
            assert job["permissions"] == {"contents": "read"}
            assert not re.search("secrets|token|environment", json.dumps(job), re.IGNORECASE)
        else:
            assert job["runs-on"] == "ubuntu-latest"


@pytest.mark.parametrize("path", [*SHIPPED, ACTION], ids=lambda path: path.name)
def test_no_text_of_an_event_is_pasted_into_an_expression(path):
    assert not re.search(r"\$\{\{[^}]*github\.event\.", path.read_text())


def test_the_example_config_loads():
    targets = load_config(ROOT / "config.toml").targets.values()
    assert {target.backend for target in targets if target.runs_on} == {"cuda", "hip", "cpu"}
    assert max(len(target.devices) for target in targets) > 1


def test_from_a_comment_through_two_targets_to_the_answer(act, github, repo):
    commits = plant_slowdown(repo, {copy: (ROOT / source).read_text() for copy, source in COPIES.items()})
    comment = github.add_comment(
        "maintainer", "/perfbisect `v1`..`v5` —target narrow —target wide\r\nThanks!"
    )

    def notice_uploads(request):
        for target in ("narrow", "wide"):
            result = act.uploads / f"perfbisect-{target}/result.json"
            if not result.exists():
                github.set_job(target, "in_progress")
            elif github.jobs[target]["status"] != "completed":
                github.upload(target, {"result.json": result.read_text()})

    github.before_request = notice_uploads
    log = act.run(repo, "org/project", github.event(comment))

    assert len(github.bodies()) == 2, log
    answer, reply = github.bodies()
    culprit = commits[CULPRIT][:9]
    assert f"| `narrow` | `{culprit}` |" in answer and f"| `wide` | `{culprit}` |" in answer, log
    assert "```mermaid" in answer
    assert "@someone" not in re.sub("`[^`]*`", "", answer)
    assert "@maintainer" in reply
    assert github.reactions == [(comment["id"], "eyes")]
    assert "Job failed" not in log
    for job in ("check", "post narrow", "post wide"):
        assert re.search(rf"/{job}\b.*Job succeeded", log), log
