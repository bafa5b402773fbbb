"""A search whose launches are long runs on a cheaper workload, and the user's own has the last word."""

from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import ggufs
from tests.support import llama_standin as llama
from tests.support.published import Published
from tests.support.release_server import ReleaseServer
from tests.support.toy import spawn, wait_for

pytestmark = pytest.mark.usefixtures("cxx_and_make")

FULL = 8192
# The first two launches only show that the ends' releases run.
STALLING_RELEASE = """import time
with open({counter!r}, "a") as counter: counter.write(".")
if os.path.getsize({counter!r}) == 3: time.sleep(40)"""


class Launch(NamedTuple):
    commit: str
    prompt: int
    model: str


class Scene:
    """A history of prompt speeds. The first launch stalls until it is cut off, so launches count as long."""

    def __init__(self, repo, cli, folder):
        self.repo = repo
        self.cli = cli
        self.notes = folder / "launches"
        self.notes.touch()
        self.model = llama.model(folder)
        self.commits = []
        self.stall(1)
        (folder / "config.toml").write_text('[search]\nlong_launch = "0.5s"\n')

    def stall(self, number):
        Path(f"{self.notes}.{number}").touch()

    def history(self, *speeds):
        for number, speed in enumerate(speeds):
            files = llama.files(pp=speed) | llama.speed(speed, 100, perplexity=number + 1)
            self.commits.append(self.repo.commit(f"Version {number}", files))
        return self.commits

    def words(self, *more, args=("-p", FULL)):
        given = "--repo", self.repo.path, "--model", self.model, "--json"
        return self.commits[0], self.commits[-1], *given, *more, "--", *args

    def run(self, *more, **args):
        return self.cli(*self.words(*more, **args))

    def launches(self):
        rows = map(str.split, self.notes.read_text().splitlines())
        return [Launch(commit, int(prompt), model) for commit, prompt, _, model in rows]

    def full_launches(self):
        """Return the number of each commit that was launched at full size, after the one that was cut off."""
        full = [each for each in self.launches()[1:] if each.prompt == FULL and "twin" not in each.model]
        short_hashes = [commit[: len(full[0].commit)] for commit in self.commits] if full else []
        return [short_hashes.index(each.commit) for each in full]


@pytest.fixture
def scene(repo, cli, tmp_path, monkeypatch):
    scene = Scene(repo, cli, tmp_path)
    monkeypatch.setenv("STANDIN_NOTES", str(scene.notes))
    return scene


def at_full_size(own, otherwise):
    return f"TOKENS == {FULL} ? {own} : {otherwise}"


def test_only_the_step_and_the_ends_are_launched_at_full_size(scene, cli):
    slow = at_full_size(500, 700)
    commits = scene.history(1000, 1000, slow, slow)

    first = scene.run("--first", "--metric", f"pp{FULL}")

    assert first.status == 0 and first.blamed == [[commits[2]]]
    assert sorted(scene.full_launches()) == [1, 2]

    whole = scene.run("--metric", f"pp{FULL}")

    assert whole.result["run"] == first.result["run"]
    assert sorted(scene.full_launches()) == [0, 1, 2, 3]
    [finding] = whole.target["findings"]
    assert (finding["metric"], finding["change"]) == (f"pp{FULL}", pytest.approx(-0.5))
    assert finding["interval"][0] < finding["change"] < finding["interval"][1]
    assert finding["share"] == pytest.approx(1)
    assert finding["cheaper"]["change"] == pytest.approx(-0.3)
    assert finding["explanation"]["profile"]["metric"] == finding["cheaper"]["metric"] != finding["metric"]
    assert whole.target["cheaper"]["workload"] in cli("report", "last").out.replace("\n", " ")
    assert f"-p {FULL}" in whole.target["workload"]

    assert scene.run("--metric", f"pp{FULL}").blamed == [[commits[2]]]
    assert len(scene.full_launches()) == 4


def test_a_commit_that_slows_only_the_cheaper_workload_is_never_named(scene):
    commits = scene.history(1000, at_full_size(1000, 500), 500)

    ran = scene.run()

    assert ran.blamed == [[commits[2]]] and ran.target["cheaper"]["went_on"] == "not_shown"
    assert "Version 1" not in ran.err


@pytest.mark.slow
def test_what_the_cheaper_workload_leaves_over_is_sought_at_full_size(scene):
    commits = scene.history(1000, 700, 700, at_full_size(400, 700))

    ran = scene.run()

    assert ran.blamed == [[commits[1]], [commits[3]]] and ran.target["cheaper"]["went_on"] == "leftover"
    assert "Withdrawn" not in ran.err


@pytest.mark.slow
@pytest.mark.parametrize(("least_tokens", "is_cheaper"), [(1024, True), (FULL, False)])
def test_larger_workloads_are_tried_until_one_shows_the_gap(scene, least_tokens, is_cheaper):
    commits = scene.history(1000, f"TOKENS >= {least_tokens} ? 500 : 1000")

    ran = scene.run(args=("-p", FULL, "-r", 2))

    assert ran.blamed == [[commits[1]]] and len(ran.target["cheaper"]["tried"]) > 1
    assert ("workload" in ran.target["cheaper"]) == is_cheaper


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("args", "is_cut"), [((), True), (("-ngl", "20"), False)])
def test_a_twin_has_fewer_layers_unless_they_are_placed_one_by_one(scene, tmp_path, args, is_cut):
    scene.model = ggufs.write(tmp_path / "large.gguf", layers=[ggufs.DENSE] * 32)
    with (tmp_path / "config.toml").open("a") as config:
        config.write('[targets.local]\nbackend = "cuda"\nwrapper = ["env"]\n')
        config.write('env = { CUDACXX = "cc", STANDIN_GPUS = "Card" }\n')
    commits = scene.history(1000, 500)

    ran = scene.run("--first", "--full-builds", args=("-p", FULL, *args))

    assert ran.blamed == [[commits[1]]] and ran.target["model"]["name"] == "large.gguf"
    assert any("twin" in launch.model for launch in scene.launches()) == is_cut
    assert ("model" in ran.target["cheaper"]) == is_cut
    assert sorted(scene.full_launches()) == [0, 1]


@pytest.mark.slow
def test_a_killed_run_goes_on_with_the_same_workload(scene):
    commits = scene.history(1000, 1000, 500)
    for launches_until_killed in (4, 12):
        number = len(scene.launches()) + launches_until_killed
        scene.stall(number)
        with spawn(*scene.words()) as process:
            wait_for(lambda number=number: len(scene.launches()) == number)
            process.kill()

    ran = scene.run()

    assert ran.blamed == [[commits[2]]] and sorted(scene.full_launches()) == [0, 1, 2, 2]


@pytest.mark.slow
def test_a_step_that_the_budget_left_unchecked_is_not_named(scene, tmp_path):
    commits = scene.history(1000, 500)
    config = (tmp_path / "config.toml").read_text()
    assert scene.run("--first").status == 0
    launches_before_the_check = len(scene.launches()) - 3
    scene.stall(len(scene.launches()) + 1)
    (tmp_path / "config.toml").write_text(f"{config}max_launches = {launches_before_the_check}\n")

    ran = scene.run("--fresh")

    assert (ran.status, ran.blamed) == (4, []) and "Confirmed" not in ran.err
    assert ran.target["remaining"] == [{"good": commits[0], "bad": commits[1]}]
    assert scene.run("--fresh").blamed == [[commits[1]]]


@pytest.mark.slow
def test_the_stage_can_be_turned_off(scene):
    commits = scene.history(1000, 500)
    assert "cheaper" in scene.run("--first").target
    earlier = len(scene.launches())

    ran = scene.run("--full-launches")

    assert ran.blamed == [[commits[1]]] and "cheaper" not in ran.target
    assert {launch.prompt for launch in scene.launches()[earlier:]} == {FULL}


@pytest.mark.slow
def test_the_explanation_takes_no_full_launch(scene):
    commits = scene.history(1000, 500, 500)

    ran = scene.run("--explain")

    explanation = ran.target["findings"][0]["explanation"]
    assert ran.blamed == [[commits[1]]] and len(scene.full_launches()) == 4
    assert explanation["revert"]["status"] != "no" and explanation["same_output"]["status"] == "no"


@pytest.mark.slow
def test_releases_and_then_the_source_are_searched_cheaply(scene, repo, cli, monkeypatch):
    with ReleaseServer() as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        history = Published(repo, server)
        stall = STALLING_RELEASE.format(counter=f"{scene.notes}.releases")
        history.publish(1, 10, speed=700, more=stall)
        history.publish(14, 20, speed=350, more=stall)

        given = "--repo", repo.path, "--model", scene.model, "--gen-tokens", 1024
        ran = cli("b1", "b20", *given, "--releases", "--first", "--json")

    assert ran.status == 0 and ran.blamed == [history.shas(12)] and ran.target["cheaper"]["workload"]
    [finding] = ran.target["findings"]
    assert finding["metric"] == finding["releases"]["measured"]["metric"] == "tg1024"
    assert finding["cheaper"]["metric"] != "tg1024"
