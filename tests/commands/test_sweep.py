"""--sweep on a bisect, on a stand-in whose speed depends on the model's name and the settings."""

from pathlib import Path

import pytest

from tests.support import chat_standin, ggufs
from tests.support import kernels_standin as kernels
from tests.support import llama_standin as llama
from tests.support.serving import llama_server

pytestmark = pytest.mark.usefixtures("cxx_and_make", "small_shapes")


@pytest.fixture
def history(repo, cli):
    """Each commit has the next of these speeds of generation. Gives them, and a way to run."""

    def make(*speeds, more=None):
        good = repo.commit("Start", llama.files() | (more or {}))
        commits = [repo.commit("Change", llama.speed(1000, speed)) for speed in speeds]
        return commits, lambda *words: cli(good, "main", "--repo", repo.path, "--json", *words)

    return make


def tried(ran):
    return [(cell.get("model"), cell["setting"]) for cell in ran.target["sweep"]["cells"]]


def test_the_clearest_gap_is_bisected_and_a_second_run_launches_nothing(history, cli):
    dense = 'MODEL("q8_0") ? 85 : 100'
    commits, run = history(dense, f'MODEL("bf16") ? 50 : {dense}', f'MODEL("bf16") ? 50.01 : {dense}')
    assert "--sweep, with" in cli("report", run().result["run"]).out
    assert "--sweep tries" in cli("plan", commits[0], "main", "--repo", "repo", "--sweep").out
    ran = run("--sweep")
    assert (ran.status, ran.blamed) == (0, [[commits[1]]])
    other_cells = ran.err[ran.err.index("sweep dense") : ran.err.index("reproduce,")]
    assert "t/s" not in other_cells
    sweep = ran.target["sweep"]
    assert [(x["model"], x["metric"]) for x in sweep["cells"] if x["chosen"]] == [
        ("generated:moe-bf16", "tg32")
    ]
    assert (
        sweep["untried"]
        and "moe-bf16" in ran.target["model"]["name"]
        and "moe-bf16" in ran.target["workload"]
    )
    report = cli("report", ran.result["run"]).out
    assert "with --model generated:moe-bf16" in report and "generated:hybrid-q4_k_m" in report
    assert "tg32 -15.0%" in report and "--model generated:dense-q8_0" in report
    again = run("--sweep")
    assert (again.target["launches"], again.target["sweep"]) == (ran.target["launches"], sweep)


@pytest.mark.slow
def test_a_gap_that_needs_a_shape_and_a_setting_is_found_with_the_kernels_that_it_needs(history):
    gpu = '[targets.local]\nbackend = "cuda"\nwrapper = ["env"]\nenv = {CUDACXX = "cc", STANDIN_GPUS = "G"}'
    Path("config.toml").write_text(gpu)
    commits, run = history('MODEL("moe") && flash_attention ? 150 : 100', more=kernels.files())
    ran = run("--sweep", "--find", "faster", "--layers", 2)
    assert ran.blamed == [commits] and "-fa 1" in ran.target["workload"]
    assert "moe-q4_k_m" in ran.target["model"]["name"]


def test_ends_that_differ_as_given_need_no_other_model(history):
    commits, run = history('MODEL("moe") ? 10 : 95')
    ran = run("--sweep")
    assert ran.blamed == [commits] and tried(ran) == [(None, "")]


def test_the_users_model_and_settings_stay_and_no_gap_is_said_so(history, cli):
    _, run = history("flash_attention ? 200 : 100.01")
    ggufs.write(Path("m.gguf"))
    ran = run("--sweep", "--model", "m.gguf", "--", "-p", "32")
    assert (ran.status, ran.target["verdict"]) == (1, "not_reproduced")
    assert tried(ran) == [(None, setting) for setting in ("", "-fa 1", "-fa 0", "-ub 8")]
    report = cli("report", ran.result["run"]).out
    assert "the other way" in report and "--sweep, with" not in report


def test_a_sweep_that_runs_out_says_so_and_goes_on(history):
    commits, run = history("flash_attention ? 50 : 100")
    ggufs.write(Path("m.gguf"))
    Path("config.toml").write_text("[search]\nmax_launches = 8")
    ran = run("--sweep", "--model", "m.gguf")
    assert ran.status == 4 and ran.target["sweep"]["untried"] and "same command" in ran.target["stopped"]
    Path("config.toml").unlink()
    assert run("--sweep", "--model", "m.gguf").blamed == [commits]


@pytest.mark.slow
def test_a_model_that_fails_is_stepped_over(history):
    commits, run = history('MODEL("dense") ? (abort(), 1) : MODEL("hybrid") ? 50 : 100')
    ran = run("--sweep")
    assert ran.blamed == [commits]
    assert "does not run" in ran.target["sweep"]["cells"][1]["skipped"]


@pytest.mark.slow
def test_a_gap_that_only_a_chat_shows_is_bisected_on_the_server(repo, cli):
    server = llama_server(chat_standin)
    cmake = {"CMakeLists.txt": llama.cmake()["CMakeLists.txt"] + "add_subdirectory(tools/server)\n"}
    good = repo.commit("Start", server | llama.files() | cmake)
    slower = llama_server(chat_standin, ("GOES_ON = True", "GOES_ON = False"))["tools/server/server.py"]
    culprit = repo.commit("Go back to a checkpoint", {"tools/server/server.py": slower})
    ggufs.write(Path("m.gguf"))
    Path("config.toml").write_text("[search]\nmin_effect = 0.5")  # The stand-in's short times are unsteady.

    ran = cli(good, "main", "--repo", repo.path, "--json", "--sweep", "--model", "m.gguf")

    [chosen] = [cell for cell in ran.target["sweep"]["cells"] if cell["chosen"]]
    assert (ran.blamed[0], chosen["workload"], chosen["metric"]) == ([culprit], "chat", "reread_later")
    assert "with --workload chat" in " ".join(cli("report", ran.result["run"]).out.split())
