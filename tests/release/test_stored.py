"""What users stored with a release opens whole, renders and resumes."""

import json

import pytest

from tests.release.scene import FINISHED, HERE, JSON_COMMANDS, KILLED, KILLED_WHILE_BUILDING, recorded
from tests.support.messages import gives


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def holds(now, then):
    """Whether `now` is `then`, apart from new fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize(("release", "name"), recorded("bisect", "compare", "check", "watch", "koboldcpp"))
def test_a_result_file_opens_whole_and_renders(cli, release, tmp_path, name):
    result = stored(release, name)
    ran = cli("report", release / f"{name}.json", "--json", "--out", "out")
    assert ran.status == 0 and holds(ran.result, result)
    for report in ("report.md", "report.html"):
        assert result["good"][:7] in (tmp_path / "out" / report).read_text()


def test_a_finished_run_is_listed_and_reported_with_every_launch(scene, release):
    result = stored(release, "bisect")
    runs = {run["run"]: run["verdict"] for run in scene.json("runs").result}
    assert runs[result["run"]] == "culprit"
    assert [runs.pop(run["run"]) for run in stored(release, "runs")] == [
        run["verdict"] for run in stored(release, "runs")
    ]
    assert list(runs.values()) == ["unfinished"]

    reported = scene.json("report", result["run"], "--out", "out").result

    assert holds(reported["targets"][0]["findings"], result["targets"][0]["findings"])
    assert (scene.folder / "out/launches.csv").read_text() == (release / "launches.csv").read_text()
    assert (scene.folder / "out" / result["targets"][0]["findings"][0]["bisect_log"]).is_file()


def test_a_finished_run_is_answered_again_from_its_own_launches(scene, release):
    result = stored(release, "bisect")
    ran = scene.json(*FINISHED)
    assert (ran.status, ran.result["run"], ran.blamed) == (0, result["run"], [[scene.commits[4]]])
    kept = result["targets"][0]["launches"]
    assert kept <= ran.target["launches"] < 1.6 * kept
    # The recheck launches the ends and the step, and the old confirmation still names the culprit.
    assert set(scene.noted("launched")) >= {0, 3, 4, 8}
    now = (scene.home / "runs" / result["run"] / "launches.csv").read_text()
    then = (release / "launches.csv").read_text()
    confirming = f"confirm,{scene.commits[4]}"
    assert now.startswith(then) and now.count(confirming) == then.count(confirming) > 0


def test_a_killed_run_goes_on_where_it_stopped(scene):
    (killed,) = (run for run in scene.json("runs").result if run["verdict"] == "unfinished")
    ran = scene.json(*KILLED)
    assert (ran.status, ran.result["run"], ran.blamed) == (0, killed["run"], [[scene.commits[13]]])
    assert KILLED_WHILE_BUILDING in scene.noted("built")
    assert ran.target["launches"] > len(scene.noted("launched")) + 8


@pytest.mark.parametrize("release", [HERE / "6fc568c"], ids=["6fc568c"])
def test_a_watch_keeps_its_series_and_its_news(scene, release):
    ran = scene.json(*JSON_COMMANDS["watch"][:2], "--target", "local")
    assert ran.status == 0 and scene.notes.read_text() == ""
    assert [(news["commits"], news["is_new"]) for news in ran.result["news"]] == [([scene.commits[4]], False)]


def test_stored_times_feed_the_forecast(scene):
    forecast = scene.json("plan", "v0", "v8").result["forecast"]
    assert forecast["seconds"] > 0


def test_the_shipped_config_still_loads(cli, release, tmp_path):
    ran = cli("plan", "a", "b", "--config", release / "config.toml", "--repo", tmp_path / "nowhere")
    assert gives(ran.err, ("config.toml", "nowhere", "not a folder"))
