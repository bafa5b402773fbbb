"""perfbisect deletes and overwrites nothing that it did not write, wherever its home is."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from perfbisect.system.home import home, run_folder
from tests.cli.test_clean import twin
from tests.models.test_hub import server  # noqa: F401
from tests.support import ggufs
from tests.support import llama_standin as llama
from tests.support.own_files import FORMS, LOOKALIKES, contents, plant, plant_everywhere
from tests.support.repos import Repo
from tests.support.toy import finish, spawn


@pytest.fixture
def bisect(toy, cli):
    toy.history(100, 100, 50)

    def run(*words):
        ran = cli(*toy.ends, "--json", *words)
        assert ran.blamed == [[toy.commits[2]]]
        return ran.result["run"]

    return run


def test_a_home_that_held_the_users_files_ends_as_it_began(bisect, toy, cli, monkeypatch):
    monkeypatch.delenv("CCACHE_DIR")
    plant(home(), LOOKALIKES)
    (home() / "demo").mkdir()
    before = contents(home())
    toy.configure('[cache]\nmax_size = "0.000001MB"')

    twin(f"twin:{ggufs.write(Path('m.gguf')).name}")
    bisect("--out", "out")
    assert "mine" not in cli("clean", "--all", "--dry-run").out
    assert cli("clean", "--run", "0123456789").status == 2
    assert cli("clean", "--model", "mine.gguf").status == 2
    assert [cli("clean", *form).status for form in FORMS] == [0] * len(FORMS)

    assert contents(home()) == before


def test_files_put_among_ours_stay_and_all_else_goes(bisect, cli):
    twin(f"twin:{ggufs.write(Path('m.gguf')).name}")
    run = bisect()
    [key] = home().glob("builds/*")
    shutil.copytree(key, home() / "builds" / key.name[::-1])
    shutil.copytree(run_folder(run), run_folder("0123456789"))
    (run_folder(run) / "report.md").write_text("my own summary")
    mine = {*plant_everywhere(home()), run_folder(run) / "report.md"}
    for copy in (home() / "builds" / key.name[::-1], run_folder("0123456789")):
        mine.update(filter(Path.is_file, copy.rglob("*")))

    assert [cli("clean", *form).status for form in FORMS] == [0] * len(FORMS)

    assert set(filter(Path.is_file, home().rglob("*"))) == mine


def test_an_edited_report_is_set_aside_when_it_is_written_again(bisect, cli):
    report = run_folder(bisect()) / "report.md"
    report.write_text("my own summary")
    assert cli("report", "last").status == 0 and "Version 2" in report.read_text()
    assert report.with_name("report.md.old-1").read_text() == "my own summary"


def test_folders_that_are_links_stay_and_so_does_what_the_user_has_there(bisect, cli, tmp_path):
    home().mkdir()
    for name in ("builds", "clones", "work", "runs", "models"):
        plant(tmp_path / "disk" / name, ["mine/0/file"])
        (home() / name).symlink_to(tmp_path / "disk" / name)
    before = contents(tmp_path / "disk"), contents(home())
    twin(f"twin:{ggufs.write(Path('m.gguf')).name}")
    bisect()
    assert contents(tmp_path / "disk") != before[0]
    assert cli("clean", "--all").status == 0
    assert (contents(tmp_path / "disk"), contents(home())) == before


def test_a_link_in_place_of_ours_is_not_followed(bisect, cli, tmp_path):
    model = twin(f"twin:{ggufs.write(Path('m.gguf')).name}")
    bisect()
    for path in (model, next(home().glob("builds/*/*/files"))):
        path.symlink_to(path.rename(tmp_path / path.name))
    before = contents(tmp_path / "files")
    assert cli("clean", "--all").status == 0
    assert model.is_file() and contents(tmp_path / "files") == before


def test_a_home_that_was_copied_is_still_ours(bisect, cli, toy, tmp_path, monkeypatch):
    twin(f"twin:{ggufs.write(Path('m.gguf')).name}")
    bisect()
    shutil.copytree(home(), tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / "copy"))
    assert cli("clean", "--all").status == 0 and contents(home()) == {}


def test_a_dry_run_gives_the_size_of_just_what_goes(bisect, cli):
    bisect()
    plant_everywhere(home(), size=100_000)
    said = re.search(r"Would free ([\d.]+) kB", cli("clean", "--dry-run").out)
    before = contents(home())
    cli("clean")
    gone = [data for name, data in before.items() if not (home() / name).exists() and "ledger" not in name]
    assert float(said[1]) * 1000 == pytest.approx(sum(map(len, gone)), rel=0.05, abs=500)


@pytest.mark.parametrize("place", ["repo", "."], ids=["the clone", "above the clone"])
def test_check_sees_new_files_wherever_the_home_is(toy, cli, tmp_path, monkeypatch, place):
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / place))
    toy.add("$(sh out/new.sh || echo 100)")
    (toy.repo.path / "new.sh").write_text("echo 50")
    for _ in range(2):
        ran = cli("check", "--json")
        assert ran.status == 1 and "included: `new.sh`." in json.dumps(ran.result)
    assert cli("clean", "--all").status == 0
    assert toy.repo.git("status", "--porcelain").strip() == "?? new.sh"


def test_check_sees_new_files_when_out_is_the_clone(toy, cli):
    toy.add("$(sh out/new.sh || echo 100)")
    (toy.repo.path / "new.sh").write_text("echo 50")
    assert cli("check", "--out", toy.repo.path).status == 1


def test_another_programs_database_is_refused_and_kept(toy, cli):
    toy.history(100, 50)
    home().mkdir()
    with closing(sqlite3.connect(home() / "journal.sqlite")) as db:
        db.execute("CREATE TABLE diary (day, text)")
    before = contents(home())
    ran = cli(*toy.ends)
    assert ran.status == 2 and "another program's database" in ran.err
    assert cli("clean", "--all").status == 0 and contents(home()) == before


def test_links_in_out_are_set_aside(bisect, cli, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("report.md", "local"):
        (tmp_path / "out" / name).symlink_to("/on/a/disk/that/is/away")
    bisect("--out", "out")
    assert len([path for path in (tmp_path / "out").glob("*.old-1") if path.is_symlink()]) == 2


@pytest.mark.slow
def test_a_shared_hub_cache_keeps_the_users_models(server, cli, tmp_path, cxx_and_make):  # noqa: F811
    cache = tmp_path / "cache"
    plant(cache, [f"models--owner--repo/snapshots/{'1' * 40}/mine.gguf", "models--me--x/blobs/a.incomplete"])
    (home() / "models").mkdir(parents=True)
    (home() / "models/hf").symlink_to(cache)
    before = contents(cache)
    repo = Repo(tmp_path / "llama")
    good = llama.start(repo)
    repo.commit("Slower", llama.speed(1000, 50))
    words = "--repo", repo.path, "--model", "hf:owner/repo", "--backend", "cpu", "--budget", "1s"

    finish(spawn(good, "main", *words))

    assert "m-Q4_K_M" in cli("clean", "--models", "--dry-run").out
    assert cli("clean", "--models").status == 0 and contents(cache) == before
