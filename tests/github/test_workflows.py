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
WORKFLOWS = sorted([*ROOT.glob("workflows/*.yml"), *ROOT.glob(".github/workflows/*.yml")])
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


def test_the_runners_job_can_write_nothing_and_no_event_text_is_pasted():
    workflow = yaml.safe_load((ROOT / "workflows/perfbisect.yml").read_text())
    bisect = workflow["jobs"].pop("bisect")
    assert workflow["permissions"] == {} and "env" not in workflow
    assert bisect["permissions"] == {"contents": "read"}
    assert not re.search("secrets|token|environment", json.dumps(bisect), re.IGNORECASE)
    assert {job["runs-on"] for job in workflow["jobs"].values()} == {"ubuntu-latest"}
    for path in (*ROOT.glob("workflows/*.yml"), ACTION):
        assert not re.search(r"\$\{\{[^}]*github\.event\.", path.read_text())


def test_each_post_job_queues_behind_its_own_target_and_before_the_report():
    """act ignores concurrency groups, so this reads the file."""
    jobs = yaml.safe_load((ROOT / "workflows/perfbisect.yml").read_text())["jobs"]
    bisect, post = jobs["bisect"], jobs["post"]
    assert (post["strategy"], post["concurrency"]) == (bisect["strategy"], bisect["concurrency"])
    assert "github.run_id" in post["concurrency"] and "matrix.target" in post["concurrency"]
    assert post["needs"] == ["gate", "check"] and jobs["check"]["needs"] == bisect["needs"]
    assert {"bisect", "check", "post"} <= set(jobs["report"]["needs"])


def test_the_relay_makes_no_public_deployment():
    (job,) = yaml.safe_load((ROOT / "workflows/perfbisect-relay.yml").read_text())["jobs"].values()
    assert job["environment"] == {"name": "perfbisect", "deployment": False}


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
    assert "@maintainer perfbisect has finished" in reply
    assert github.reactions == [(comment["id"], "eyes")]
    assert log.count("Later jobs will post the rest.") == 3, log
