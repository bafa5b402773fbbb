"""What has to hold on Linux, macOS and Windows alike. Needs only Python and git."""

import ctypes
import json
import sys

import pytest

from perfbisect.errors import Broken, FailureKind
from perfbisect.system import native
from perfbisect.system.files import remove
from perfbisect.system.locks import try_lock
from perfbisect.system.shell import Shell
from tests.support.toy import finish, lives, spawn, wait_for

PYTHON = native.join_words([sys.executable, "-IS"])
# Starts a child that leaves its group, and notes both in the file that it is given.
FAMILY = """import os, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
open(sys.argv[1], "w").write(f"{os.getpid()} {child.pid}")
time.sleep(60)
"""
BENCH = """import json, os, sys
with open(os.environ["HEARD"], "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
print("speed:", {speed})
"""


def family_in(file):
    return wait_for(lambda: file.exists() and file.read_text().split())


@pytest.fixture
def project(tmp_path, monkeypatch, repo):
    """Make a custom project in which no path is plain, and give a function that commits benchmarks to it."""
    repo.path = repo.path.rename(tmp_path / "мой проект (性能) & co")
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / "дом of ö"))
    monkeypatch.setenv("HEARD", str(tmp_path / "heard"))
    build = f"{PYTHON} -m py_compile bench.py\n{PYTHON} -c pass"
    command = f"{PYTHON} bench.py"
    (tmp_path / "config.toml").write_text(
        f"[project]\nrepo = '{repo.path}'\nbuild = {json.dumps(build)}\nkeep = ['bench.py', 'данные/*']\n"
        f"[workload]\ncommand = {json.dumps(command)}\n"
        "[[workload.metrics]]\nname = 'speed'\npattern = 'speed: (?P<value>.+)'\nbetter = 'higher'\n",
        "utf-8",
    )
    return lambda *texts: [
        repo.commit("Änderung", {"bench.py": x, "данные/ü": str(n)}) for n, x in enumerate(texts)
    ]


def test_a_custom_project_is_bisected_with_its_arguments_intact(project, cli, tmp_path):
    commits = project(
        *(BENCH.format(speed=speed) for speed in ("100.0", "100.0", "1 +", "100.0", "50.0", "50.0"))
    )
    words = ["a b", 'say "x" & y', "100%", "$HOME", "^|<>", "C:\\dir with space\\", "ю", ""]
    # wine's cmd, unlike Microsoft's, expands a variable whose signs are escaped.
    is_wine = sys.platform == "win32" and hasattr(ctypes.cdll.ntdll, "wine_get_version")
    if not is_wine:
        words.append("%PATH%")
    ran = cli(commits[0], commits[-1], "--json", "--out", "отчёт 1", "--", *words)
    assert (ran.status, ran.blamed) == (0, [[commits[4]]])
    assert {*(tmp_path / "heard").read_text().splitlines()} == {json.dumps(words)}
    assert (tmp_path / "отчёт 1" / ran.target["findings"][0]["bisect_log"]).exists()
    assert cli("resume", "--json").target["launches"] == ran.target["launches"]
    assert cli("clean", "--all").status == 0 and not list(tmp_path.glob("дом of ö/builds"))


def test_a_killed_run_leaves_no_process_and_no_lock(project, cli, tmp_path):
    commits = project(FAMILY, FAMILY)
    noted = tmp_path / "pids"
    process = spawn(*commits, "--", noted)
    pids = family_in(noted)
    assert cli("clean").status == 2
    # On Windows, a virtual environment's Python is a launcher, which ends the real one with itself.
    process.kill()
    finish(process)
    wait_for(lambda: cli("clean").status == 0)
    if sys.platform != "win32":  # where the next run ends them
        cli(*commits, "--budget", "1s", "--", tmp_path / "other")
    wait_for(lambda: not any(map(lives, pids)))


def test_a_time_limit_ends_the_whole_tree(tmp_path):
    noted = tmp_path / "pids"
    with Shell().start([sys.executable, "-c", FAMILY, str(noted)], tmp_path, timeout=0) as process:
        pids = family_in(noted)
        assert set(map(int, pids)) <= {process.pid, *native.descendants(process.pid)}
        with pytest.raises(Broken) as raised:
            process.wait(0.01)
    assert raised.value.kind is FailureKind.TIME_LIMIT
    wait_for(lambda: not any(map(lives, pids)))


def test_much_output_arrives_whole_and_a_crash_is_named(tmp_path):
    talk = "import sys; sys.stdout.write('x' * 3_000_000 + '\\n'); print('end', file=sys.stderr)"
    finished = Shell().run([sys.executable, "-c", talk], tmp_path, timeout=60)
    assert (len(finished.stdout), finished.stderr) == (3_000_001, "end\n")
    crash = "ctypes.windll.kernel32.ExitProcess(0xC0000135)" if sys.platform == "win32" else "os.abort()"
    with pytest.raises(Broken, match=r"DLL|signal"):
        Shell().run([sys.executable, "-c", f"import ctypes, os; {crash}"], tmp_path, timeout=60).checked("it")


def test_shared_locks_keep_out_an_exclusive_one_and_not_a_rename(tmp_path):
    folder = tmp_path / "held"
    folder.mkdir()
    with try_lock(folder, shared=True), try_lock(folder, shared=True):
        assert try_lock(folder) is None
    with try_lock(folder):
        assert try_lock(folder, shared=True) is None
        native.rename(folder, tmp_path / "moved")
    with pytest.raises(FileNotFoundError):
        try_lock(folder)


def test_removing_takes_read_only_files_and_spares_what_a_link_leads_to(tmp_path):
    for name in ("doomed", "spared"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch(0o444)
    native.link_folder(tmp_path / "doomed/link", tmp_path / "spared")
    remove(tmp_path / "doomed")
    assert not (tmp_path / "doomed").exists() and (tmp_path / "spared/file").exists()


def test_gits_variables_do_not_reach_its_commands(project, cli, monkeypatch):
    commits = project(BENCH.format(speed=1), BENCH.format(speed=2))
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", "nowhere")
    assert cli("plan", *commits, "--json").result["commits"] == 1
