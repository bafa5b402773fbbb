"""Failures of the built-in projects: in lean and full builds, in releases, and in a merge from upstream."""

import sys

import pytest

from tests.support import llama_standin as llama
from tests.support.kobold_standin import kobold_files, script
from tests.support.messages import one_gives

pytestmark = [
    pytest.mark.usefixtures("cxx_and_make"),
    pytest.mark.skipif(sys.platform != "linux", reason="builds are lean only there"),
]

CRASH = "(*(volatile int *) 0)"
# A launch runs in its build's folder, where only a lean build has this file.
IS_LEAN = '!system("test -f lean-parts.json")'


@pytest.fixture
def find(repo, cli, tmp_path):
    model = llama.model(tmp_path)
    return lambda *words: cli(*words, "--repo", repo.path, "--model", model, "--json")


def history(repo, *speeds):
    commits = [repo.commit("Start", llama.files() | {"src/models/unused.cpp": "void unused() {}\n"})]
    for number, speed in enumerate(speeds):
        commits.append(repo.commit(f"Change {number}", llama.speed(1000 + number, speed)))
    return commits


def test_a_crash_is_confirmed_on_full_builds_of_two_commits_and_has_a_backtrace(repo, find):
    commits = history(repo, 100, CRASH, CRASH, CRASH)
    ran = find(commits[0], commits[-1], "--find", "failure")

    assert (ran.status, ran.blamed) == (0, [[commits[2]]])
    symptom = ran.target["findings"][0]["symptom"]
    assert symptom["kind"] == "signal" and symptom["on_full_builds"]
    assert symptom["backtrace"].startswith("speed")
    built = [probe for probe in ran.target["probes"] if "same_build_as" not in probe]
    assert ran.target["builds"] <= len(built) + 2


@pytest.mark.parametrize(
    ("speeds", "culprit"),
    [
        ([f"{IS_LEAN} ? {CRASH} : 100", f"{IS_LEAN} ? {CRASH} : 100", CRASH], 3),
        ([f"{IS_LEAN} ? {CRASH} : 100"], None),
        ([100, f"{IS_LEAN} ? 100 : {CRASH}"], 2),
    ],
    ids=["lean ones crash earlier", "only lean ones crash", "only full ones crash"],
)
@pytest.mark.slow(keep=1)
def test_full_builds_have_the_last_word(repo, find, speeds, culprit):
    commits = history(repo, *speeds)
    ran = find(commits[0], commits[-1], "--find", "failure")

    assert ran.blamed == ([[commits[culprit]]] if culprit else [])
    assert one_gives(ran.target["notices"], "that of full builds")


@pytest.mark.slow
def test_an_exception_that_koboldcpp_only_prints_is_told_from_another(repo, find):
    def printing(words):
        start = "    def generate(self, tokens, fields):\n"
        failing = f"{start}        print({words!r}, flush=True)\n        return self.reply(None)\n"
        return {"koboldcpp.py": script("", (start, failing))}

    good = repo.commit("Start", kobold_files())
    other = repo.commit("Break", printing("division by zero"))
    bad = repo.commit("Break otherwise", printing("no such seed"))
    ran = find(good, bad, "--find", "failure")

    assert ran.blamed == [[other, bad]] and "no such seed" in ran.target["symptom"]["summary"]


@pytest.mark.slow
def test_a_crash_that_koboldcpp_merged_is_followed_upstream(repo, find):
    llama.start(repo)
    repo.git("branch", "upstream")
    good = repo.commit("Fork", kobold_files())
    repo.git("checkout", "-q", "upstream")
    repo.commit("Tune", llama.speed(1000, 90))
    culprit = repo.commit("Break", llama.speed(1000, CRASH))
    repo.commit("Tune again", llama.speed(1001, CRASH))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "upstream")
    merge = repo.commit("Merge upstream", kobold_files(cost=CRASH))

    ran = find(good, merge, "--find", "failure")

    [finding] = ran.target["findings"]
    assert (finding["commits"], finding["upstream"]["commits"]) == ([merge], [culprit])


@pytest.mark.slow
def test_a_wrong_output_that_koboldcpp_merged_is_followed_upstream(repo, find):
    llama.start(repo)
    repo.git("branch", "upstream")
    good = repo.commit("Fork", kobold_files())
    repo.git("checkout", "-q", "upstream")
    repo.commit("Round", llama.speed(1000, 100, perplexity=7.51))
    culprit = repo.commit("Break", llama.speed(1000, 100, perplexity=900))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "upstream")
    garbled = script("", ("return tokens[-count:]", "return ['GGG'] * count"))
    merge = repo.commit("Merge upstream", {"koboldcpp.py": garbled})

    ran = find(good, merge, "--find", "output")

    [finding] = ran.target["findings"]
    assert (finding["commits"], finding["upstream"]["commits"]) == ([merge], [culprit])
