import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from perfbisect.config.load import load_config
from tests.support.bot import CULPRIT, plant_slowdown

ROOT = Path(__file__).parents[2]
COPIES = {
    ".github/workflows/perfbisect.yml": "workflows/perfbisect.yml",
    ".github/actions/perfbisect/action.yml": "workflows/perfbisect/action.yml",
}
WORKFLOWS = sorted([*ROOT.glob("workflows/*.yml"), *ROOT.glob(".github/workflows/*.yml")])
ACTION = ROOT / "workflows/perfbisect/action.yml"
# In place of actions/upload-artifact, which act would have to download.
UPLOAD = """\
name: upload
description: Copy a folder to where the test's server finds it.
inputs: {name: {description: name}, path: {description: path}, overwrite: {description: overwrite}}
runs:
  using: composite
  steps:
    - shell: bash
      run: cp -r "${{ inputs.path }}" "$UPLOADS/.${{ inputs.name }}" && mv "$UPLOADS/"{.,}"${{ inputs.name }}"
"""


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


def test_the_example_config_loads():
    targets = load_config(ROOT / "config.toml").targets.values()
    assert {target.backend for target in targets if target.runs_on} == {"cuda", "hip", "cpu"}
    assert max(len(target.devices) for target in targets) > 1


def test_from_a_comment_through_two_targets_to_the_answer(tool, github, repo, tmp_path):
    commits = plant_slowdown(repo, {copy: (ROOT / source).read_text() for copy, source in COPIES.items()})
    repo.git("remote", "add", "origin", f"{github.url}/org/project")
    comment = github.add_comment(
        "maintainer", "/perfbisect `v1`..`v5` —target narrow —target wide\r\nThanks!"
    )
    (tmp_path / "event.json").write_text(json.dumps(github.event(comment)))
    uploads, stand_in = tmp_path / "uploads", tmp_path / "upload-action"
    uploads.mkdir()
    stand_in.mkdir()
    (stand_in / "action.yml").write_text(UPLOAD)

    def notice_uploads(request):
        for target in ("narrow", "wide"):
            result = uploads / f"perfbisect-{target}/result.json"
            if not result.exists():
                github.set_job(target, "in_progress")
            elif github.jobs[target]["status"] != "completed":
                github.upload(target, {"result.json": result.read_text()})

    github.before_request = notice_uploads
    pinned = re.search(r"actions/upload-artifact@\w+", (ROOT / "workflows/perfbisect.yml").read_text())[0]
    variables = {
        "GITHUB_API_URL": github.url,
        "GITHUB_SERVER_URL": github.url,
        "GITHUB_REPOSITORY": "org/project",
        "PERFBISECT_PYTHON": sys.executable,
        "UPLOADS": uploads,
    }
    log = run(
        *(tool("act"), "issue_comment", "--eventpath", tmp_path / "event.json", "--concurrent-jobs=4"),
        *(f"--platform={label}=-self-hosted" for label in ("ubuntu-latest", "self-hosted")),
        *("--action-offline-mode", "--pull=false", "--no-cache-server", "--container-daemon-socket=-"),
        *("--cache-server-addr=127.0.0.1", "--artifact-server-addr=127.0.0.1"),
        *(f"--action-cache-path={tmp_path / 'act'}", f"--local-repository={pinned}={stand_in}"),
        "--secret=GITHUB_TOKEN=workflow-token",
        *(f"--env={name}={value}" for name, value in variables.items()),
        cwd=repo.path,
        env={
            **{name: os.environ[name] for name in ("PATH", "TMPDIR")},
            "HOME": str(tmp_path / "user"),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "DOCKER_HOST": f"unix://{tmp_path}/none.sock",
        },
        timeout=300,
    )

    assert len(github.bodies()) == 2, log
    answer, reply = github.bodies()
    culprit = commits[CULPRIT][:9]
    assert f"| `narrow` | `{culprit}` |" in answer and f"| `wide` | `{culprit}` |" in answer, log
    assert "```mermaid" in answer
    assert "@someone" not in re.sub("`[^`]*`", "", answer)
    assert "@maintainer perfbisect has finished" in reply
    assert github.reactions == [(comment["id"], "eyes")]
    assert "The report job will post the rest." in log
