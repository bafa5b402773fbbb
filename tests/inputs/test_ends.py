"""What the two ends mean together, through the command line."""

from datetime import UTC, datetime

import pytest

from tests.support.messages import one_gives

CONFIG = """
[project]
build = "true"
keep = ["a"]
[workload]
command = "true"
[[workload.metrics]]
name = "speed"
pattern = '(?P<value>[0-9]+)'
unit = "t/s"
better = "higher"
"""


@pytest.fixture
def builds(repo):
    """b1 to b6, twice a month from 2024-01-10."""
    commits = []
    for month in (1, 2, 3):
        for day in (10, 20):
            repo.clock = int(datetime(2024, month, day, tzinfo=UTC).timestamp())
            commits.append(repo.commit("change", {"a": f"{month} {day}"}))
            repo.git("tag", f"b{len(commits)}")
    return commits


@pytest.fixture
def plan(cli, repo, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(CONFIG)

    def run(good, bad):
        done = cli("plan", good, bad, "--repo", str(repo.path), "--config", str(config))
        return done.status, done.out + done.err

    return run


def test_a_range_holds_the_whole_month(plan, builds):
    code, text = plan("2024-02", "February 2024")
    assert code == 0, text
    assert f"2024-02 is {builds[1][:9]}" in text
    assert f"February 2024 is {builds[3][:9]}" in text


def test_a_date_is_looked_up_on_the_history_of_bad(plan, builds, repo):
    repo.git("checkout", "-q", "-b", "side", builds[0])
    repo.clock = int(datetime(2024, 2, 1, tzinfo=UTC).timestamp())
    wanted = repo.commit("side", {"a": "side"})
    repo.clock = int(datetime(2024, 3, 1, tzinfo=UTC).timestamp())
    repo.commit("side", {"a": "later"})
    assert f"2024-02-25 is {wanted[:9]}" in plan("2024-02-25", "side")[1]


def test_an_old_clone_is_called_old(plan, builds):
    code, text = plan("last month", "main")
    assert code == 2
    assert "2024-03-20" in text and "git pull" in text
    code, text = plan("b1", "latest")
    assert code == 0
    assert "git pull" in text
    code, text = plan("2024-02-25", "b2")
    assert code == 2
    assert "2024-02-25" in text and "2024-01-20" in text and "git pull" not in text


@pytest.mark.parametrize(
    ("good", "bad", "notice"),
    [
        ("llama-b1-bin-win-cuda-12.4-x64.zip", "llama-b3-bin-win-vulkan-x64.zip", ("cuda", "vulkan")),
        ("server-cuda-b1", "server-cuda13-b3", ("CUDA 12", "CUDA 13")),
        ("llama-b1-bin-win-cuda-cu12.2.0-x64.zip", "server-cuda-b3", None),
        ("server-vulkan-b1", "b3", None),
    ],
)
@pytest.mark.slow(keep=1)
def test_packages_that_differ_get_a_notice(plan, builds, good, bad, notice):
    code, text = plan(good, bad)
    assert code == 0, text
    assert ("perfbisect compare" in text) == bool(notice)
    if notice:
        assert one_gives(text.splitlines(), ("GOOD", "BAD", *notice))
