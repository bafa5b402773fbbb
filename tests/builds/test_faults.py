"""Output that was cut is not read, and a quotation is not taken for the machine's complaint."""

import subprocess

import pytest

from perfbisect.errors import Broken, MachineFailure
from perfbisect.machine.faults import check_build_failure
from perfbisect.system.home import home
from perfbisect.system.shell import Shell


@pytest.mark.parametrize(
    ("command", "read"),
    [
        ("ulimit -f 1; seq 1000 | tail -n 1000", "".join(f"{n + 1}\n" for n in range(1000))),
        ("echo 100; echo 200 > /dev/stdout", "100\n200\n"),
        ("echo 100; printf 2; (sleep 60; echo 00) &", "100\n"),
        ("printf 100", "100"),
    ],
    ids=["size limit", "reopened", "still writing", "no newline"],
)
def test_output_is_read_whole_or_not_at_all(tmp_path, command, read):
    assert Shell().run(command, tmp_path, timeout=20).stdout == read


def test_nothing_is_kept_of_a_launch_on_a_full_disk(toy, cli, tmp_path):
    small = tmp_path / "tmp"
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", small], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a small disk")
    try:
        toy.history(100, 50)
        assert cli("compare", *toy.ends).status == 0
        (small / "ballast").write_bytes(bytes(1020 * 1024))
        ran = cli(*toy.ends, "--json")
        assert (ran.status, ran.target["launches"]) == (3, 0) and "full" in ran.target["error"]
        (small / "ballast").unlink()
        assert cli(*toy.ends).status == 0
    finally:
        subprocess.run(["umount", "-l", small], check=True)


def test_a_commit_whose_compiler_quotes_such_words_is_skipped(toy, cli, tool):
    source = "#error No space left on device\nint main(void) { return 1 2; } // Cannot allocate memory\n"
    toy.add(100)
    toy.add(100, build=f"{tool('cc')} -fsyntax-only a.c", files={"a.c": source})
    toy.history(100, 50)
    assert cli(*toy.ends, "--json").blamed == [[toy.commits[3]]]


@pytest.mark.parametrize(
    ("log", "is_the_machine"),
    [
        ("a.c:1:9: error: expected ';'\n  f(); /* Cannot allocate memory */\n      ^\n", False),
        ("a.cu(3): error: static assertion failed: Disk quota exceeded\n", False),
        ('  File "a.py", line 1\n    x = y  # No space left on device\nNameError: y\n', False),
        ('cc -DWHY="Cannot allocate memory" a.c\n', False),
        ("a.c:9:1: fatal error: error writing to /tmp/a.s: No space left on device\n", True),
        ("OSError: [Errno 28] No space left on device: 'a'\n", True),
        ("c++: fatal error: Killed signal terminated program cc1plus\n", True),
        ("virtual memory exhausted: Cannot allocate memory\n", True),
        ("make: *** [Makefile:2: a.o] Killed\n", True),
    ],
)
def test_whose_words_they_are(log, is_the_machine):
    home().mkdir()
    try:
        check_build_failure(Broken("the build exited with status 1", f"$ make\n{log}"))
    except MachineFailure:
        assert is_the_machine
    else:
        assert not is_the_machine


@pytest.mark.parametrize("marks", ["??", "\ufffd\ufffd\ufffd"])
def test_a_compiler_that_cannot_spell_the_home_is_no_fault_of_the_commit(marks, tmp_path, monkeypatch):
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / "性能 home"))
    home().mkdir()
    log = "$ ninja\ngcc: error: {}/work/ggml.c: No such file or directory\n"
    check_build_failure(Broken("ninja failed", log.format(home())))
    with pytest.raises(MachineFailure, match="PERFBISECT_HOME"):
        check_build_failure(Broken("ninja failed", log.format(tmp_path / f"{marks} home")))
