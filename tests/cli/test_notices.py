"""A run says when it answers from the past, or another question than may be meant."""

from datetime import UTC, datetime

from tests.support.messages import gives


def test_a_replayed_verdict_says_when_it_was_measured(toy, cli):
    toy.history(100, 50)
    day = datetime.now(UTC).date().isoformat()
    assert cli("compare", *toy.ends, "--json").result["notices"] == []
    (notice,) = cli("compare", *toy.ends, "--json").result["notices"]
    assert "measured earlier" in notice and day in notice


def test_fresh_goes_on_with_its_own_stopped_run_until_that_ends(toy, cli):
    toy.history(100, 50)
    toy.configure("[search]\nmax_launches = 8\n")
    runs = [cli(*toy.ends, "--fresh", "--json")]
    while runs[-1].target.get("stopped"):
        runs.append(cli(*toy.ends, "--fresh", "--json"))
        assert runs[-1].result["run"] == runs[0].result["run"] and len(runs) < 8
    assert len(runs) > 1 and runs[-1].status == 0
    assert cli(*toy.ends, "--fresh", "--json").result["run"] != runs[0].result["run"]


def test_comparing_a_modified_checkout_that_is_behind(toy, cli):
    fork, _ = toy.history(100, 50)
    toy.repo.git("checkout", "-q", "-b", "mine", fork)
    toy.add(100)
    (toy.repo.path / "bench.sh").write_text("echo speed: 900")
    modified, behind = cli("compare", "main", "HEAD", "--json").result["notices"]
    assert "1 modified file" in modified
    assert gives(behind, ("behind main", "1 commit", fork[:9]))
    assert cli("compare", fork, toy.commits[-1], "--json").result["notices"] == []
