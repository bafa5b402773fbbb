"""perfbisect check, through the command line."""

import json
import re
from contextlib import closing

import pytest

from perfbisect.journal.journal import Journal
from tests.support import llama_standin as llama
from tests.support.repos import Repo


def edit(toy, speed, name="bench.sh"):
    (toy.repo.path / name).write_text(f"echo speed: {speed}\n")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def forked(toy):
    """`topic` leaves main at 100.00, and main has doubled since."""
    base = toy.add("100.00")
    toy.add("200.00")
    toy.repo.git("checkout", "-q", "-b", "topic", base)
    return base


def test_uncommitted_changes_fail_it_and_nothing_of_the_users_is_touched(toy, forked, cli):
    edit(toy, "90.00")
    toy.repo.git("add", "bench.sh")
    (toy.repo.path / "bench.sh").write_text("sh out/new.sh\n")
    edit(toy, "50.00", "new.sh")
    before = contents(toy.repo.path)

    ran = cli("check")

    headline = ran.out.splitlines()[0]
    assert ran.status == 1 and headline.startswith("Slower")
    assert "working tree" in headline and forked[:9] in headline
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in ran.out.split("\n") if row[:1] == "|"]
    assert rows[0] == ["Test", "t/s before", "t/s after", "Speedup", "95% interval"]
    assert rows[2] == ["speed", "100", "50", "0.50", "0.50 to 0.50"]
    assert "included: new.sh" in ran.out and contents(toy.repo.path) == before
    launched = len(toy.noted("launched"))
    assert (cli("check").status, cli("resume").status, len(toy.noted("launched"))) == (1, 1, 3 * launched)
    edit(toy, "100.00", "new.sh")
    assert cli("check").status == 0


def test_a_branch_is_not_blamed_for_what_main_gained_or_it_merged(toy, forked, cli):
    toy.add("100.00")
    ran = cli("check", "topic", "--json")
    assert (ran.status, ran.result["good"], ran.result["kind"]) == (0, forked, "check")
    assert cli("check", "main", "--base", "main~1").status == 0

    toy.repo.git("checkout", "-q", "-b", "other", forked)
    toy.repo.commit("Comment", {"notes.txt": "a comment"})
    toy.repo.git("checkout", "-q", "main")
    slow = toy.add("20.00")
    toy.repo.git("checkout", "-q", "other")
    toy.repo.git("merge", "--no-commit", "main")
    ran = cli("check", "--json")
    assert (ran.status, ran.result["good"]) == (0, slow)


def test_a_head_that_is_a_merge_is_one_change(toy, forked, cli):
    toy.add("50.00")
    toy.repo.git("checkout", "-q", "-b", "outer", forked)
    head = toy.repo.merge("topic")
    ran = cli("check", "outer", "--json")
    assert (ran.status, ran.blamed) == (1, [[head]])


def test_unpushed_commits_on_main_are_a_change_and_a_clean_clone_has_none(toy, cli):
    toy.repo.git("update-ref", "refs/remotes/origin/main", toy.add("100.00"))
    ran = cli("check")
    assert (ran.status, toy.noted("built")) == (0, []) and ran.out.startswith("No change")
    ran = cli("check", "origin/main")
    assert ran.status == 2 and "nothing to check" in ran.err
    toy.add("50.00")
    assert cli("check").status == 1


@pytest.mark.parametrize("name", ["#7", "7", "pull/7/head"])
def test_a_pull_request_is_measured_against_the_servers_branch_not_a_stale_one(toy, cli, name, tmp_path):
    toy.add("100.00")
    toy.repo.git("clone", "-q", ".", str(tmp_path / "mine"))
    base = toy.add("50.00")
    head = toy.add("50.00")
    toy.repo.git("update-ref", "refs/pull/7/head", head)
    toy.repo.git("reset", "-q", "--hard", base)
    before = contents(tmp_path / "mine")
    ran = cli("check", name, "--repo", "mine", "--json")
    assert (ran.status, ran.result["good"], ran.result["bad"]) == (0, base, head)
    assert contents(tmp_path / "mine") == before


def test_what_the_user_ignores_stays_out_and_what_else_does_is_no_pass(toy, forked, cli, tmp_path):
    (tmp_path / "config/git").mkdir(parents=True)
    (tmp_path / "config/git/ignore").write_text("*.log\n")
    (toy.repo.path / "build.log").write_text("noise")
    (toy.repo.path / "model.gguf").write_bytes(bytes(17 << 20))
    said = cli("check").out
    assert said.startswith("No change") and f"--base {forked[:9]}~1" in said
    (toy.repo.path / "table.bin").write_bytes(bytes(17 << 20))
    Repo(toy.repo.path / "nested")
    ran = cli("check")
    assert ran.status == 4 and "nested/, table.bin" in ran.out.splitlines()[0] and not toy.noted("built")
    edit(toy, "101.00")
    assert (cli("check").status, cli("resume").status) == (4, 4)
    edit(toy, "50.00")
    assert cli("check").status == 1


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_is_told_to_overlook_counts(toy, forked, cli, mark):
    toy.repo.git("update-index", mark, "bench.sh")
    toy.repo.git("update-index", "--skip-worktree", "build.sh")
    (toy.repo.path / "build.sh").unlink()  # as in a sparse checkout
    edit(toy, "50.00")
    assert cli("check").status == 1


def test_a_subfolder_has_the_config_of_its_clone(toy, forked, cli, monkeypatch):
    config = (toy.folder / "config.toml").read_text().replace('repo = "repo"', "")
    toy.repo.commit("Configure", {"config.toml": config, "src/notes.txt": "text"})
    edit(toy, "50.00")
    monkeypatch.chdir(toy.repo.path / "src")
    assert cli("check").status == 1


def test_undecided_broken_and_mistyped(toy, forked, cli):
    edit(toy, "50.00")
    assert cli("check", "--budget", "0.001s").status == 4
    (toy.repo.path / "build.sh").write_text("echo no such header >&2; exit 1\n")
    ran = cli("check")
    assert ran.status == 3 and "The change" in ran.out and "no such header" in ran.out
    for words, advice in {
        "main..topic": "topic --base main",
        "main topic": "--base",
        "#9": "No remote",
    }.items():
        ran = cli("check", *words.split())
        assert ran.status == 2 and advice in ran.err


def test_explain_finds_the_lines_and_compares_the_output_of_a_faster_change(toy, cli):
    toy.configure(workload='check = "sh out/answer.sh"')
    toy.add("100.00", files={"answer.sh": "echo 42\n", "other.sh": "true\n"})
    edit(toy, "50.00")
    (toy.repo.path / "other.sh").write_text(": harmless\n")
    explanation = cli("check", "--explain", "--json").target["findings"][0]["explanation"]
    assert [hunk["path"] for hunk in explanation["hunks"]] == ["bench.sh"]
    assert explanation["same_output"]["status"] == "yes"
    edit(toy, "300.00")
    (toy.repo.path / "answer.sh").write_text("echo 0\n")
    ran = cli("check", "--explain")
    assert ran.status == 1 and ran.out.startswith("Other output")
    assert re.search(r"base\D+42\D+change\D+0", ran.out.splitlines()[0])


@pytest.mark.usefixtures("cxx_and_make", "small_shapes")
@pytest.mark.slow
def test_a_sweep_finds_a_slowdown_of_one_model_and_shares_false_blame(repo, cli):
    llama.start(repo)
    repo.git("checkout", "-q", "-b", "topic")
    repo.commit("Change", llama.speed(1000, 'MODEL("hybrid") && flash_attention ? 50 : 100'))
    ran = cli("check", "--repo", repo.path, "--sweep", "--json")
    cells = {(each["model"], each.get("setting")) for each in ran.target["metrics"]}
    slower = {(each["model"], each["setting"][:5], each["metric"]) for each in ran.target["findings"]}
    assert (ran.status, slower) == (1, {("generated:hybrid-q4_k_m", "-fa 1", "tg32")}) and len(cells) > 10
    assert "| Model " in cli("report", "last").out
    with closing(Journal()) as journal:
        alphas = [json.loads(terms)["alpha"] for (terms,) in journal.sql("SELECT terms FROM trials")]
    assert 0 < max(alphas) <= 0.01 / len(cells)
    passed = cli("check", "--repo", repo.path)
    assert passed.status == 0 and "--sweep" in passed.out and "--releases" not in passed.out
