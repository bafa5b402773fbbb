import re
import subprocess

import pytest

from perfbisect.errors import PerfbisectError
from perfbisect.git.bisect_log import write_bisect_log
from perfbisect.git.process import Git


@pytest.fixture
def named(repo):
    """a - b - c - d - m - e - f, where m merges s - t - u, which forks at b."""
    shas = {name: repo.commit(name, {name: name}) for name in "ab"}
    repo.git("checkout", "-q", "-b", "side")
    shas |= {name: repo.commit(name, {name: name}) for name in "stu"}
    repo.git("checkout", "-q", "main")
    shas |= {name: repo.commit(name, {name: name}) for name in "cd"}
    shas["m"] = repo.merge("side")
    return shas | {name: repo.commit(name, {name: name}) for name in "ef"}


def log_for(repository, named, ends, marks, answer):
    """`marks` is like "c+ e- d?", for good, bad and skip."""
    words = {"+": "good", "-": "bad", "?": "skip"}
    probes = [(named[name], words[sign]) for name, sign in marks.split()]
    return write_bisect_log(
        repository, *(named[end] for end in ends), probes, [named[name] for name in answer]
    )


def replayed(repo, log):
    """The commits that git names after a replay in the user's clone."""
    (repo.path / ".git/log").write_text(log)
    done = subprocess.run(
        ["git", "bisect", "replay", ".git/log"], cwd=repo.path, capture_output=True, text=True
    )
    return set(re.findall(r"^([0-9a-f]{40})(?: is the first .*)?$", done.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    ("ends", "marks", "answer", "reached"),
    [
        ("af", "d- b+ c+", "d", "d"),
        ("af", "", "b", "b"),
        ("ef", "", "f", "f"),
        ("af", "b- e+ c? c- f- a+ d?", "d", "d"),
        ("af", "d+ e- m-", "m", "m"),
        ("af", "d+ m- u- s+", "t", "t"),
        ("af", "d+ m-", "s", "s"),
        ("cf", "d+ m- t-", "s", "s"),
        ("cf", "d+ m- t+", "u", "u"),
        ("tf", "u+ m-", "m", "m"),
        ("ud", "", "c", "c"),
        ("af", "c+ d? m? e-", "dme", "dme"),
        ("af", "e?", "ef", "ef"),
        ("af", "m-", "bcdm", "bcdmstu"),
    ],
)
@pytest.mark.slow(keep=5)
def test_a_replay_arrives_at_the_answer(repo, opened, named, ends, marks, answer, reached):
    log = log_for(opened(repo), named, ends, marks, answer)
    assert not list(repo.path.glob(".git/BISECT*"))
    assert replayed(repo, log) == {named[name] for name in reached}


def test_an_unfinished_search_logs_the_marks_that_git_can_take(repo, opened, named):
    log = log_for(opened(repo), named, "af", "c- e- b+ a- m? c+", "")
    marks = re.findall(r"^git bisect (good|bad|skip) (\w+)", log, re.MULTILINE)
    assert marks[2:] == [("good", named["c"]), ("bad", named["e"]), ("skip", named["m"])]
    assert replayed(repo, log) == set()


@pytest.mark.parametrize(("ends", "answer"), [("cf", "b"), ("ad", "e"), ("af", "cs")])
def test_git_has_the_last_word(repo, opened, named, ends, answer):
    with pytest.raises(PerfbisectError, match="git bisect"):
        log_for(opened(repo), named, ends, "", answer)


def test_subjects_stay_comments_and_missing_files_do_not_matter(repo, opened, lose, odd_settings):
    good = repo.commit("good")
    culprit = repo.commit(
        f"x\rgit bisect bad {good}\u2028git bisect skip\ngit bisect reset", {"big": "weights"}
    )
    bad = repo.commit("bad")
    lose("HEAD:big")
    odd_settings()
    log = write_bisect_log(opened(repo), good, bad, [], [culprit])
    assert [line for line in log.splitlines() if line[0] != "#"][3:] == [f"git bisect bad {culprit}"]


def test_more_marks_start_no_more_processes(repo, opened, named, monkeypatch):
    repository = opened(repo)
    log_for(repository, named, "af", "", "d")
    commands = []
    run = Git.run

    def noting(git, *args, **options):
        commands.append(args[0])
        return run(git, *args, **options)

    monkeypatch.setattr(Git, "run", noting)
    log_for(repository, named, "af", "e- b+ m- c+ d-", "d")
    assert commands.count("bisect") == 1 and len(commands) <= 3
