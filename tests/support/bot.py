"""A small project with a planted slowdown, and the bot's steps run on it as the workflow runs them."""

import json
import os
from pathlib import Path
from unittest import mock

from perfbisect.cli import github_steps
from perfbisect.github.plan import JobPlan
from perfbisect.result import Commit, Finding, TargetResult

CONFIG = """\
[project]
kind = "custom"
build = "cat work.sh > bench && chmod +x bench"
keep = ["bench"]

[workload]
command = "./bench"

[[workload.metrics]]
name = "steps"
pattern = 'steps: (?P<value>[0-9.]+)'
better = "lower"

[models]
Small = "small.gguf"

[targets.narrow]
env = { WIDTH = "1" }
runs_on = ["self-hosted", "narrow"]

[targets.wide]
env = { WIDTH = "2" }
runs_on = ["self-hosted", "wide"]

[targets.laptop]

[github]
args = { "--size" = '.*' }
"""
# It counts its work instead of timing it, so that a busy machine cannot change the answer.
WORK = """\
#!/bin/sh
# version {version}
n=0
while [ $n -lt $((100 * WIDTH * {passes})) ]; do n=$((n + 1)); done
echo "steps: $n.$(($$ % 10))"
"""
CULPRIT = 3


def plant_slowdown(repo, files=None):
    """Five commits, tagged v1 to v5. Returns their hashes."""
    commits = []
    for index in range(5):
        work = WORK.format(version=index, passes=2 if index >= CULPRIT else 1)
        subject = "Do it twice (#7) for @someone" if index == CULPRIT else f"Change {index}"
        commits.append(repo.commit(subject, {"work.sh": work, "config.toml": CONFIG, **(files or {})}))
        repo.git("tag", f"v{index + 1}")
    return commits


class Bot:
    def __init__(self, github, repo, commits, folder):
        self.github = github
        self.repo = repo
        self.commits = commits
        self.folder = folder
        self.outputs = {}
        self.env = {
            "GITHUB_SERVER_URL": github.url,
            "GITHUB_REPOSITORY": "org/project",
            "GITHUB_RUN_ID": "500",
            "GITHUB_EVENT_PATH": str(folder / "event.json"),
            "GITHUB_OUTPUT": str(folder / "output"),
            "GITHUB_STEP_SUMMARY": str(folder / "summary"),
            "PERFBISECT_OUT": str(folder / "out"),
        }

    @property
    def plan(self):
        return JobPlan.decode(self.outputs["plan"])

    @property
    def answer(self):
        return [body for body in self.github.bodies() if body.startswith("<!-- perfbisect answer")][-1]

    def configure(self, lines):
        """Add to the [github] table, or after it."""
        (self.repo.path / "config.toml").write_text(f"{CONFIG}{lines}\n")

    def step(self, name, **env):
        with mock.patch.dict(os.environ, self.env | {"PERFBISECT_PLAN": self.outputs.get("plan", "")} | env):
            return github_steps.run_step([name])

    def deliver(self, event, step="gate", **env):
        """Returns the step's outputs."""
        Path(self.env["GITHUB_EVENT_PATH"]).write_text(json.dumps(event))
        output = Path(self.env["GITHUB_OUTPUT"])
        output.write_text("")
        kind = "workflow_dispatch" if "inputs" in event else "issue_comment"
        assert self.step(step, GITHUB_EVENT_NAME=kind, **env) == 0
        self.outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        return self.outputs

    def say(self, body, login="maintainer", issue=1, **env):
        self.event = self.github.event(self.github.add_comment(login, body, issue))
        return self.deliver(self.event, **env)

    def result(self, target):
        """Return what a runner that found the culprit would upload."""
        parent, culprit = self.commits[CULPRIT - 1 : CULPRIT + 1]
        change = {"metric": "steps", "unit": "", "better": "lower", "before": 100, "after": 200}
        change |= {"change": 1, "interval": (0.9, 1.1)}
        finding = Finding(kind="commit", commits=[culprit], parent=parent, share=1, bisect_log="", **change)
        result = self.plan.result(
            [TargetResult(name=target, verdict="culprit", findings=[finding], metrics=[change])]
        )
        result.commits = {culprit: Commit(subject="Do it twice (#7) for @someone", pull_request=7)}
        return result

    def finish(self, target, result=None):
        self.github.upload(target, {"result.json": (result or self.result(target)).model_dump_json()})
