"""A real Gitea on loopback, with one repository, one issue and a token.

with running_gitea(program) as gitea:
    subprocess.run(["perfbisect", "demo", "--issue", gitea.issue], env=os.environ | gitea.env)
    print(gitea.comments())
"""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests

SETTINGS = """\
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
PATH = {folder}/gitea.db
SQLITE_JOURNAL_MODE = MEMORY
[security]
INSTALL_LOCK = true
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
"""


@dataclass(frozen=True)
class Gitea:
    url: str
    token: str
    issue = "maintainer/project#1"

    @property
    def env(self):
        return {"GITHUB_API_URL": f"{self.url}/api/v1", "GITHUB_TOKEN": self.token}

    def ask(self, method, path, **body):
        headers = {"Authorization": f"token {self.token}"}
        reply = requests.request(method, f"{self.url}/api/v1{path}", headers=headers, json=body or None)
        reply.raise_for_status()
        return reply.json() if reply.content else None

    def comments(self):
        return self.ask("GET", "/repos/maintainer/project/issues/1/comments")


@contextmanager
def running_gitea(program):
    # Gitea does not run as root. Root starts it as `nobody`, from a folder that this user can reach.
    with tempfile.TemporaryDirectory(prefix="gitea-", dir="/tmp") as folder:
        account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            program = shutil.copy(program, folder)
        yield from _serve(program, Path(folder), account)


def _serve(program, folder, account):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "app.ini").write_text(SETTINGS.format(port=port, folder=folder))
    (folder / "app.ini").chmod(0o666)
    command = [str(program), "-c", str(folder / "app.ini")]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GITEA_WORK_DIR": str(folder), "USER": "gitea"}
    options = {"env": env, "cwd": folder, **account}

    def run(words):
        done = subprocess.run(command + words.split(), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("migrate")
    run(
        "admin user create --username maintainer --random-password --email maintainer@example.invalid "
        "--must-change-password=false"
    )
    token = run("admin user generate-access-token --username maintainer --scopes all --raw").split()[-1]
    gitea = Gitea(f"http://127.0.0.1:{port}", token)
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([*command, "web"], stdout=log, stderr=log, **options)
    try:
        _wait_until_up(gitea, server, folder / "log")
        gitea.ask("POST", "/user/repos", name="project")
        gitea.ask("POST", "/repos/maintainer/project/issues", title="It got slower")
        yield gitea
    finally:
        server.kill()
        server.wait()


def _wait_until_up(gitea, server, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            return gitea.ask("GET", "/version")
        except requests.ConnectionError:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
