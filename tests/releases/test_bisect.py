"""--releases through the command line, with no compiler."""

import json
import re
import shlex

import pytest

from tests.support import llama_standin as llama
from tests.support.messages import one_gives
from tests.support.published import Published, zipped
from tests.support.toy import finish, spawn, wait_for

pytestmark = pytest.mark.usefixtures("no_compiler")


def shown(cli, name="last"):
    return " ".join(cli("report", name).out.split())


def test_the_answer_is_a_range_its_suspects_and_the_command_that_finishes_it(history, run, cli, server):
    history.publish(1, 4, 7, 10, 13, 17, 20)
    ran = run("b1", "b20")
    (finding,) = ran.target["findings"]
    assert (ran.status, ran.target["verdict"], finding["metric"]) == (1, "range", "tg32")
    assert finding["commits"] == history.shas(11, 12, 13)
    assert finding["releases"]["could_matter"] == history.shas(12, 13)
    assert finding["releases"]["assets"] == [history.name(10), history.name(13)]
    finishing = shlex.split(finding["releases"]["command"])
    assert finishing[1:3] == [sha[:12] for sha in history.shas(10, 13)] and "--releases" not in finishing
    assert {probe["position"] for probe in ran.target["probes"]} >= {0, 9, 12, 19}
    text = shown(cli)
    assert finding["releases"]["command"] in text
    assert "--patch" not in text
    assert not any("Authorization" in each.headers for each in server.requests)
    assert len(server.downloads()) == ran.target["builds"]


def test_neighbouring_releases_name_a_commit(history, run, cli):
    history.publish(*range(1, 21))
    ran = run("b1", "b20", "--explain")
    assert (ran.status, ran.blamed) == (0, [history.shas(12)])
    assert ran.target["findings"][0]["explanation"]["lines"]["status"] == "unknown"
    assert one_gives(shown(cli).splitlines(), ("cause", "built"))


def test_a_commit_of_documents_is_never_blamed(history, run, cli):
    history.publish(1, 10, speed=100)
    history.publish(11, 20, speed=50)
    ran = run("b1", "b20")
    assert (ran.status, ran.target["findings"][0]["releases"]["packaging"]) == (1, True)
    assert re.match(r"Packaging\b.*b11.*b10", shown(cli))


def test_unusable_releases_are_stepped_over(history, run, server):
    history.publish(*range(1, 21))
    history.publish(10, commit=3)
    history.publish(11, more="sys.exit('libllama.so: cannot open shared object file')")
    server.publish("b12", history.name(12), b"<html>Not an archive")
    server.digests["b13", history.name(13)] = "sha256:" + "0" * 64
    server.publish("b14", history.name(14), zipped({"llama-server": b"", "llama-server.exe": b""}))
    ran = run("b1", "b20")
    assert ran.blamed == [history.shas(*range(10, 16))]
    skipped = {each["position"] + 1: each["skipped"] for each in ran.target["probes"] if "skipped" in each}
    causes = ["reports commit", "status 1", "unpacked", "SHA-256", "started"]
    assert [cause in skipped[10 + at] for at, cause in enumerate(causes)] == [True] * 5, skipped


def test_an_end_without_a_release_moves_outwards(history, run):
    history.publish(1, 8, 14, 20)
    history.publish(9, more="sys.exit(1)")
    ran = run("b10", "b12")
    assert ran.blamed == [history.shas(*range(9, 15))]
    assert [ran.target["releases"][end] for end in ("good", "bad")] == history.shas(8, 14)
    named = [re.findall(r"\bb\d+\b", text)[:2] for text in ran.target["notices"]]
    assert named == [["b8", "b10"], ["b14", "b12"]]


def test_releases_that_cover_part_of_the_range_do_not_acquit_the_rest(history, run, cli):
    history.publish(1, 4)
    ran = run("b1", "b12")
    assert (ran.status, ran.target["verdict"]) == (4, "inconclusive")
    assert ran.target["remaining"] == [dict(zip(("good", "bad"), history.shas(4, 12), strict=True))]
    assert "--releases" in shown(cli)


@pytest.mark.slow
def test_one_version_looks_back_through_releases(history, run):
    history.publish(*range(1, 21))
    ran = run("b20")
    assert ran.blamed == [history.shas(12)] and ran.target["look_back"]["good"] == history.commits[4]


def test_compare_and_plan(history, run, server):
    history.publish(1, 20)
    assert run("plan", "b1", "b20").result["forecast"]["builds"] == 7 and not server.requests
    ran = run("compare", "b1", "b20")
    assert [round(each["change"], 2) for each in ran.target["metrics"]] == [0, -0.5]
    assert re.search(r"\bb2\b", run("compare", "b2", "b20").target["error"])


@pytest.mark.slow
def test_a_clone_without_tags_goes_by_build_numbers(history, run, repo):
    history.publish(1, 10, 13, 20)
    repo.git("tag", "-d", *repo.git("tag").split())
    assert run("b1", "b20").blamed == [history.shas(11, 12, 13)]


def test_ends_that_both_fail_blame_the_machine_and_fetch_no_more(history, run, server):
    history.publish(*range(1, 21), more="sys.exit('libcurl.so.4: cannot open shared object file')")
    ran = run("b5", "b15")
    assert ran.status == 3 and "libcurl.so.4" in ran.target["error"] and len(server.downloads()) == 2


def test_nothing_for_this_machine_says_what_there_is(history, run):
    history.publish(1, 20, variant="win-cpu-riscv")
    ran = run("b1", "b20")
    assert ran.status == 2 and f"{history.platform} build" in ran.err


@pytest.mark.slow
def test_a_killed_run_goes_on_without_fetching_again(repo, server, tmp_path, cli):
    history, pause, model = Published(repo, server), tmp_path / "pause", llama.model(tmp_path)
    history.publish(1, 13, 20)
    history.publish(10, more=f"import time; os.path.exists({str(pause)!r}) and time.sleep(60)")
    pause.touch()
    process = spawn("b1", "b20", "--releases", "--repo", repo.path, "--model", model)
    wait_for(lambda: len(list(tmp_path.glob("home/builds/*/*/stamp.json"))) >= 3 and server.downloads("b10"))
    wait_for(lambda: not list(tmp_path.glob("home/downloads/*")))
    process.kill()
    finish(process)
    pause.unlink()
    assert cli("resume", "--json").blamed == [history.shas(11, 12, 13)]
    assert len(server.downloads("b20")) == 1


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--patch", "fix.diff"], "patch"),
        (["--asset", " "], "--asset"),
        (["--config", "c.toml"], "project.releases"),
    ],
)
def test_bad_input(history, run, tmp_path, words, complaint):
    (tmp_path / "c.toml").write_text('[project]\nreleases = "nowhere"')
    ran = run("b1", "b20", *words)
    assert ran.status == 2 and complaint in ran.err


def test_a_custom_project_has_none(toy, cli):
    toy.history(100, 50)
    ran = cli(*toy.ends, "--releases")
    assert ran.status == 2 and "--releases" in ran.err


def test_a_missing_compiler_points_to_releases(history, repo, cli, tmp_path):
    ran = cli("b1", "b20", "--repo", repo.path, "--model", llama.model(tmp_path))
    assert ran.status == 2 and "--releases" in ran.err
    assert "--releases" in cli("doctor", "--json").out and cli("doctor", "--releases").status == 0


@pytest.mark.slow
def test_the_reporter_runs_the_line_of_a_reply_and_sends_back_the_result(history, run, cli, repo, tmp_path):
    history.publish(1, 20, speed=100)
    (tmp_path / "config.toml").write_text("[targets.lab]")
    assert run("b1", "b20", "--target", "lab", "--gen-tokens", "8").target["verdict"] == "not_reproduced"
    report = next(tmp_path.glob("home/runs/*/report.md")).read_text("utf-8")
    (line,) = (line for line in report.splitlines() if "MODEL.gguf --out" in line)
    assert line == (
        "perfbisect b1 b20 --releases --project llama.cpp --gen-tokens 8 "
        "--model MODEL.gguf --out perfbisect-report"
    )

    history.publish(1, 10, 13, 20)
    with pytest.MonkeyPatch.context() as theirs:
        theirs.setenv("PERFBISECT_HOME", str(tmp_path / "their home"))
        theirs.chdir(repo.path)
        cli(*(llama.model(tmp_path) if word == "MODEL.gguf" else word for word in line.split()[1:]))
    sent = (repo.path / "perfbisect-report/result.json").read_text("utf-8")
    assert json.dumps(str(tmp_path))[1:-1] not in sent
    (tmp_path / "sent.json").write_text(sent, "utf-16")
    assert re.search(r"\bb10\b.*\bb13\b", shown(cli, "sent.json"))


def test_one_version_looks_past_releases_that_are_missing(history, run):
    history.publish(7, 15)
    assert run("b15").target["findings"][0]["releases"]["good"] == history.shas(7)[0]


@pytest.mark.slow
def test_good_never_stands_in_for_a_damaged_bad_and_a_repair_is_seen(history, run, server):
    history.publish(10, 20)
    damaged = {key: content for key, content in server.files.items() if key[0] == "b20"}
    for (tag, name), content in damaged.items():
        server.publish(tag, name, content[:100])
    ran = run("b10", "b20")
    assert ran.status == 2 and "cannot be unpacked" in ran.err
    history.publish(20)
    assert run("b10", "b20").target["findings"]
