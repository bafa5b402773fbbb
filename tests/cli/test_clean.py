"""What `clean` shows, what each form deletes, and what it leaves."""

import os
import re
import signal
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from perfbisect.journal.journal import Journal
from perfbisect.models.choice import TargetMemory, choose_model
from perfbisect.models.storage import keep_in_use, resolve_model, stored_models
from perfbisect.system.home import home, run_folder
from tests.journal.test_migration import sql
from tests.release.scene import HERE
from tests.support import ggufs
from tests.support.toy import finish, spawn, wait_for

FORMS = [(), ("--all",), ("--models",), ("--model", "twin:m.gguf"), ("--run", "last")]


def twin(source, layers=None, named=None):
    """Stores one as a run does."""
    choice = choose_model(source, named or {}, layers, TargetMemory(is_gpu=False, host=10**9))
    path = resolve_model(choice, lambda _: None).path
    keep_in_use(path, choice.asked_as).close()
    return path


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in home().rglob("*")}


def listed(cli):
    return [run["run"] for run in cli("runs", "--json").result]


@pytest.fixture
def model():
    return twin(f"twin:{ggufs.write(Path('m.gguf')).name}")


@pytest.fixture
def run(toy, cli):
    toy.history(100, 100, 50)
    return cli(*toy.ends, "--json").result["run"]


def test_it_says_what_went_and_what_stays(cli, run, model):
    went, stays = cli("clean").out.split("Kept")
    assert re.search(r"Deleted, .*\n.*kB  builds\n", went, re.DOTALL) and not (home() / "builds").exists()
    assert re.search(rf"models +clean --models, or --model NAME\n +[\d.]+ kB  {model.name}\n", stays)
    assert re.search(rf"runs +clean --run RUN\n +[\d.]+ kB  {run}\n", stays)
    assert re.search("clones +clean --all", stays) and re.search("journal +clean --all", stays)
    assert all(len(line) <= 80 for line in stays.splitlines()[:-1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow(keep=1)
def test_a_dry_run_changes_nothing_and_says_what_would_go(cli, run, model, form):
    before = snapshot()
    dry = cli("clean", *form, "--dry-run")
    assert dry.status == 0 and snapshot() == before
    went = re.split("Kept|Freed|CCACHE", cli("clean", *form).out)[0]
    assert dry.out.startswith(went.replace("Deleted", "Would delete")) and "Deleted" in went


def test_a_dry_run_makes_no_home_and_upgrades_no_journal(cli):
    assert [cli("clean", *form, "--dry-run").status for form in FORMS] == [0, 0, 0, 2, 2]
    assert not home().exists()
    with tarfile.open(HERE / "66031b0/home.tar.gz") as archive:
        archive.extractall(home(), filter="data")
    before = snapshot()
    assert [cli("clean", *form, "--dry-run").status for form in FORMS] == [0, 0, 0, 2, 0]
    assert snapshot() == before


def test_a_damaged_journal_stays_in_a_dry_run_and_its_runs_can_go_later(cli, run):
    os.truncate(home() / "journal.sqlite", 20000)
    before = snapshot()
    assert "would be set aside" in cli("clean", "--dry-run").out and snapshot() == before
    assert "damaged journals" in cli("clean").out
    assert cli("clean", "--run", run).status == 0 and not run_folder(run).exists()


def test_while_a_run_goes_on(toy, cli, run, model, tmp_path):
    stuck = tmp_path / "stuck"
    go = tmp_path / "go"
    toy.add(25, build=f"touch {stuck}; until test -e {go}; do sleep 0.1; done")
    process = spawn(*toy.commits[-2:], "--json")
    try:
        wait_for(stuck.exists)
        for form in FORMS:
            ran = cli("clean", *form, "--dry-run")
            assert ran.status == 0 and re.search("is running|is going on", ran.out)
        refused = cli("clean", "--run", "last")
        assert refused.status == 2 and "is going on" in refused.err
        assert cli("clean").status == 2 and cli("clean", "--run", run).status == 0
    finally:
        go.touch()
        ran = finish(process)
    assert ran.blamed == [toy.commits[-1:]] and listed(cli) == [ran.result["run"]]


def test_a_killed_run_can_be_dropped(toy, cli, tmp_path):
    stuck = tmp_path / "stuck"
    toy.add(100)
    toy.add(50, build=f"touch {stuck}; while test -e {stuck}; do sleep 0.1; done")
    process = spawn(*toy.ends)
    wait_for(stuck.exists)
    process.send_signal(signal.SIGKILL)
    stuck.unlink()
    finish(process)
    before = {path: content for path, content in snapshot().items() if "journal" in path.name}
    assert "Would drop run" in cli("clean", "--run", "last", "--dry-run").out
    assert cli("clean", "--dry-run").status == 0 and before.items() <= snapshot().items()
    assert cli("clean", "--run", "last").status == 0 and listed(cli) == []


@pytest.mark.slow
def test_a_dropped_run_is_measured_anew_with_the_same_builds(toy, cli, tmp_path):
    toy.add("$(cat $HERE/speed)")
    toy.add(50)
    toy.configure(f'[targets.box]\nenv = {{HERE = "{tmp_path}"}}')
    words = (*toy.ends, "--target", "box", "--json")
    for speed, verdict, more in (
        (100, "culprit", ()),
        (50, "not_reproduced", ()),
        (100, "culprit", ["--fresh"]),
    ):
        (tmp_path / "speed").write_text(str(speed))
        result = cli(*words, *more).result
        assert result["targets"][0]["verdict"] == verdict and not result.get("notices")
        assert cli("resume", "--json").result["run"] == result["run"]
        with closing(Journal()) as journal:
            journal.remember(result["run"], "of the run itself", True)
        assert cli("clean", "--run", result["run"][:5]).status == 0
        assert not run_folder(result["run"]).exists()
        assert not any(
            sql(f"SELECT * FROM {each}") for each in ("runs", "rounds", "launches", "trials", "work")
        )
        assert not sql("SELECT * FROM remembered WHERE owner = ?", result["run"])
    assert sorted(toy.noted("built")) == [0, 1]


@pytest.mark.slow
def test_fresh_after_a_drop_is_another_run(toy, cli, run):
    cli("clean", "--run", run)
    again, fresh = (cli(*toy.ends, "--json", *more).result["run"] for more in ([], ["--fresh"]))
    assert listed(cli) == [again, fresh]
    cli("clean", "--run", fresh)
    assert cli(*toy.ends, "--json").result["run"] not in (run, again, fresh)


def test_a_build_that_failed_in_a_dropped_run_is_tried_again(toy, cli, tmp_path):
    toy.add(100)
    toy.add(50, build=f"test -e {tmp_path / 'header'}")
    toy.add(50)
    assert cli(*toy.ends, "--json").target["verdict"] == "range"
    (tmp_path / "header").touch()
    cli("clean", "--run", "last")
    assert cli(*toy.ends, "--json").blamed == [[toy.commits[1]]]


@pytest.mark.parametrize(
    ("verb", "dropped_on", "kept_on"), [("run", "ab", "ac"), ("compare", "ab", "a"), ("compare", "a", "ab")]
)
@pytest.mark.slow(keep=1)
def test_a_run_that_shares_a_target_is_not_harmed(toy, cli, verb, dropped_on, kept_on):
    def run_on(targets):
        return cli(verb, *toy.ends, *(f"--target={name}" for name in targets), "--json").result["run"]

    toy.configure("[targets.a]\n[targets.b]\n[targets.c]")
    toy.history(100, 50)
    dropped = run_on(dropped_on)
    kept = run_on(kept_on)
    launches = (run_folder(kept) / "launches.csv").read_text()
    launched = toy.noted("launched")

    assert f"launches on a stay, as run {kept}" in cli("clean", "--run", dropped).out

    # Each target that is reused launches one fresh pair.
    assert cli("resume", kept).status == 0 and len(toy.noted("launched")) == len(launched) + 2 * len(kept_on)
    toy.journal.write_text("")
    assert (run_folder(kept) / "launches.csv").read_text() == launches
    again = run_on(dropped_on)
    assert (len(toy.noted("launched")) > 2 * len(dropped_on)) == ("b" in dropped_on)
    assert [cli("clean", "--run", each).status for each in (kept, again)] == [0, 0]
    assert not sql("SELECT * FROM launches")


def test_conflicting_forms_and_empty_values_lose_nothing(cli, run, model):
    before = snapshot()
    forms = FORMS[1:]
    conflicts = [(*first, *second) for first in forms for second in forms if first != second]
    for words in (*conflicts, ("--run", ""), ("--run", " "), ("--model", ""), ("--run", "../models")):
        ran = cli("clean", *words)
        assert ran.status == 2 and re.search("one of them|is empty|No runs match", ran.err)
    assert snapshot() == before


@pytest.mark.parametrize("spelling", ["twin:../m.gguf", "TWIN:{}/m.gguf", "twin:big", "alike"])
def test_any_spelling_of_its_source_names_a_twin(cli, model, tmp_path, monkeypatch, spelling):
    twin("twin:other", layers=2, named={"other": str(tmp_path / "m.gguf")})
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    unrelated = twin(f"twin:./{ggufs.write(Path('m.gguf'), 'qwen2').name}", layers=1)
    Path("config.toml").write_text('[models]\nbig = "../m.gguf"\nalike = "twin:../m.gguf"')
    assert cli("clean", "--model", spelling.format(tmp_path)).status == 0
    assert [each.parts[0] for each in stored_models()] == [unrelated] and (tmp_path / "m.gguf").exists()


def test_a_twin_is_found_when_its_source_has_gone_and_the_config_is_broken(cli, model, tmp_path):
    Path("m.gguf").unlink()
    Path("config.toml").write_text("[models]\nnonsense")
    assert cli("clean", "--model", "twin:~nobody-at-all/m.gguf").status == 2
    assert cli("clean", "--model", f"twin:{tmp_path}/m.gguf").status == 0 and not model.exists()
