"""What a release wrote in a home is freed, and what the user keeps there is not."""

import json
import tarfile
from pathlib import Path

import pytest

from perfbisect.system.home import home
from perfbisect.system.ledger import end_ledger
from tests.cli.test_clean import twin
from tests.journal.test_migration import sql
from tests.release.scene import HERE
from tests.support import ggufs
from tests.support.messages import gives
from tests.support.own_files import LOOKALIKES, contents, plant


def unpack(release):
    with tarfile.open(release / "home.tar.gz") as archive:
        archive.extractall(home(), filter="data")


def files():
    return {name for name, content in contents(home()).items() if (home() / name).is_file()}


def test_clean_frees_all_of_it_and_nothing_else(cli, release):
    unpack(release)
    plant(home(), [*LOOKALIKES, "ccache/a/b/entry"])
    listed = cli("clean", "--all", "--dry-run").out
    assert all(kind in listed for kind in ("builds", "ccache", "journal", "83b240e4fd"))
    assert "mine" not in listed and "0123456789" not in listed
    assert cli("clean", "--all").status == 0 and files() == set(LOOKALIKES)


def test_what_it_wrote_after_a_clean_is_freed_too(cli, release):
    assert cli("clean").status == 0  # which begins the ledger, and does not shut that release out
    unpack(release)
    assert cli("runs").status == cli("clean", "--all").status == 0 and files() == set()


def test_the_users_own_ccache_in_the_home_stays(cli, release, monkeypatch):
    unpack(release)
    plant(home(), ["ccache/a/b/entry"])
    monkeypatch.setenv("CCACHE_DIR", str(home() / "ccache"))
    assert cli("clean", "--all").status == 0 and files() == {"ccache/a/b/entry"}


def test_clones_work_folders_and_twins_are_known_without_a_ledger(toy, cli):
    toy.history(100, 50)
    twin(f"twin:{ggufs.write(Path('m.gguf')).name}")
    assert cli(*toy.ends).status == 0
    end_ledger()
    assert cli("clean", "--all").status == 0 and files() == set()


@pytest.mark.parametrize("release", [HERE / "66031b0"], ids=["66031b0"])
def test_resume_replays_a_run_whose_command_was_not_kept_or_says_so(cli, release):
    unpack(release)
    result = json.loads((release / "bisect.json").read_text())
    ran = cli("resume", result["run"], "--json")
    assert ran.status == 0 and ran.blamed == [result["targets"][0]["findings"][0]["commits"]]

    result["targets"][0] |= {"verdict": "inconclusive", "findings": []}
    sql("UPDATE runs SET result = ? WHERE id = ?", json.dumps(result), result["run"])
    ran = cli("resume", result["run"])
    assert ran.status == 2 and gives(ran.err, (result["run"], "not keep", "command"))
