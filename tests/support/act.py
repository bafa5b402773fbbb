"""Runs a repository's workflow files under act, against the stand-in for GitHub."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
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


class Act:
    def __init__(self, program, github, folder):
        self.program = program
        self.github = github
        self.folder = folder
        self.uploads = folder / "uploads"
        self.upload_action = folder / "upload-action"
        self.uploads.mkdir()
        self.upload_action.mkdir()
        (self.upload_action / "action.yml").write_text(UPLOAD)
        self.env = {"PERFBISECT_PYTHON": sys.executable, "PYTHONPATH": ROOT / "bot"}

    def run(self, repo, name, event, *, variables=None, secrets=None, runners=True):
        """Returns the log. Without `runners`, act skips the targets' jobs."""
        (self.folder / "event.json").write_text(json.dumps(event))
        workflows = self.folder / "workflows" / name
        workflows.mkdir(parents=True, exist_ok=True)
        for path in repo.path.glob(".github/workflows/*.yml"):
            if "inputs" in event and "watch" in path.name:
                continue  # GitHub dispatches one workflow by its name, and act all
            # A key that is newer than act. actionlint checks it.
            (workflows / path.name).write_text(path.read_text().replace("      deployment: false\n", ""))
        repo.git("config", "remote.origin.url", f"{self.github.url}/{name}")
        pinned = re.search(r"actions/upload-artifact@\w+", (ROOT / "workflows/perfbisect.yml").read_text())[0]
        env = self.env | dict.fromkeys(("GITHUB_API_URL", "GITHUB_SERVER_URL"), self.github.url)
        env |= {"GITHUB_REPOSITORY": name, "UPLOADS": self.uploads}
        secrets = {"GITHUB_TOKEN": "workflow-token"} | (secrets or {})
        if "schedule" in event:
            kind = "schedule"
        elif "inputs" in event:
            kind = "workflow_dispatch"
        else:
            kind = "issue_comment"
        labels = ["ubuntu-latest", "self-hosted"] if runners else ["ubuntu-latest"]
        command = [
            *(self.program, kind),
            *("--eventpath", self.folder / "event.json", "--workflows", workflows, "--concurrent-jobs=4"),
            *(f"--platform={label}=-self-hosted" for label in labels),
            *("--action-offline-mode", "--pull=false", "--no-cache-server", "--container-daemon-socket=-"),
            *("--cache-server-addr=127.0.0.1", "--artifact-server-addr=127.0.0.1"),
            f"--action-cache-path={self.folder / 'act'}",
            f"--local-repository={pinned}={self.upload_action}",
            *(f"--env={key}={value}" for key, value in env.items()),
            *(f"--secret={key}={value}" for key, value in secrets.items()),
            *(f"--var={key}={value}" for key, value in (variables or {}).items()),
        ]
        done = subprocess.run(
            command,
            cwd=repo.path,
            env={
                **{key: os.environ[key] for key in ("PATH", "TMPDIR")},
                "HOME": str(self.folder / "user"),
                "ACT_DISABLE_VERSION_CHECK": "1",
                "DOCKER_HOST": f"unix://{self.folder}/none.sock",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        return done.stdout
