"""Whole runs on a stand-in that CMake and Ninja really build."""

import csv
from pathlib import Path

import pytest

from perfbisect.system.home import home
from tests.support import llama_standin as llama
from tests.support.kobold_standin import kobold_files

pytestmark = pytest.mark.usefixtures("cxx_and_make")

GPU = """[targets.local]
backend = "cuda"
wrapper = ["env"]
env = {{ CUDACXX = "cc", STANDIN_GPUS = "{gpus}" }}
"""


@pytest.fixture
def run(repo, cli, tmp_path):
    model = llama.model(tmp_path)
    return lambda *words, args=(): cli(*words, "--repo", repo.path, "--model", model, "--json", "--", *args)


@pytest.fixture
def gpu(tmp_path):
    (tmp_path / "config.toml").write_text(GPU.format(gpus="Card"))


def test_each_test_is_its_own_metric_and_only_inputs_cost_builds(repo, run):
    good = llama.start(repo)
    for number in range(20):
        repo.commit("Document", {"README.md": str(number), "tools/other/main.c": str(number)})
        if number == 6:
            culprit = repo.commit("Slow down (#77)", llama.speed(1000, 80))
    ran = run(good, "main")
    assert ran.result["project"] == "llama.cpp"
    (finding,) = ran.target["findings"]
    assert (finding["metric"], finding["commits"]) == ("tg32", [culprit])
    assert {change["metric"] for change in finding["metrics"]} >= {"pp64", "tg32"}
    assert ran.result["commits"][culprit]["pull_request"] == 77
    assert ran.target["builds"] == 2


def test_a_header_that_only_the_compiler_knows_of_is_an_input(repo, run):
    good = repo.commit("Start", llama.files(tg='\n#include "../notes.txt"\n') | {"notes.txt": "100"})
    repo.commit("Document", {"README.md": "a"})
    culprit = repo.commit("Docs only", {"notes.txt": "50"})
    repo.commit("Document", {"README.md": "b"})
    assert run(good, "main").blamed == [[culprit]]


@pytest.mark.slow
def test_a_changed_default_is_measured_with_its_old_value(repo, run, cli):
    generation = 'strcmp(split, "row") ? 60 : 100'
    good = repo.commit("Start", llama.files(tg=generation))
    repo.commit("Split by layer", llama.speed(1000, generation, split="layer", perplexity=9))
    ran = run(good, "main", "--explain")
    (finding,) = ran.target["findings"]
    (remedy,) = finding["remedies"]
    assert (remedy["was"], remedy["now"], remedy["args"]) == ("row", "layer", "-sm row")
    assert remedy["recovers"] == pytest.approx(1)
    assert finding["explanation"]["same_output"]["status"] == "no"
    assert "-sm row recovers 100%" in cli("report", ran.result["run"]).out


def test_a_change_to_the_benchmark_itself_is_noted(repo, run):
    good = llama.start(repo)
    repo.commit("Time more", {"tools/llama-bench/llama-bench.cpp": llama.BENCH.replace("1e9", "2e9")})
    assert "changes the benchmark itself" in run(good, "main").target["findings"][0]["notes"][0]


@pytest.mark.slow
def test_a_sweep_shows_where_the_gap_is(repo, run):
    good = llama.start(repo)
    repo.commit("Slow with flash attention", llama.speed(1000, "flash_attention ? 50 : 100"))
    assert run(good, "main").target["verdict"] == "not_reproduced"
    moved = [c for c in run("compare", good, "main", "--sweep").target["metrics"] if c["change"] < -0.4]
    assert {change["setting"] for change in moved} == {"-fa 1 -b 16", "-fa 1 -b 512"}
    assert run(good, "main", args=["--flash-attn", "on"]).status == 0


@pytest.mark.parametrize(
    ("words", "args", "message"),
    [
        ([], ["-d", "4096"], "has no `-d`"),
        (["--cmake", "-DGGML_NOPE=ON"], [], "no CMake option GGML_NOPE"),
        (["--backend", "vulkan"], [], "no vulkan backend"),
        (["--metric", "peak_vram"], [], "uses no VRAM"),
    ],
)
def test_what_an_end_lacks_is_refused(repo, run, words, args, message):
    ran = run(llama.start(repo), repo.commit("Later"), *words, args=args)
    assert ran.status == 2 and message in ran.err
    assert not (home() / "work").exists()


def test_plan_needs_no_compiler_and_a_run_names_it(repo, run, monkeypatch):
    ends = llama.start(repo), repo.commit("Later")
    monkeypatch.setenv("CC", "no-such-cc")
    assert run("plan", *ends).result["candidates"] == 1
    ran = run(*ends)
    assert ran.status == 2 and "no-such-cc is missing" in ran.err


def test_a_renamed_backend_option_is_followed(repo, run, gpu):
    good = repo.commit("Start", llama.files() | llama.cmake("LLAMA_CUBLAS"))
    repo.commit("Rename", llama.cmake("GGML_CUDA"))
    culprit = repo.commit("Slow down", llama.speed(700, 100))
    assert run(good, "main").blamed == [[culprit]]


def test_a_fall_back_to_the_cpu_is_a_failure(repo, run, tmp_path):
    (tmp_path / "config.toml").write_text(GPU.format(gpus=""))
    ran = run(llama.start(repo), repo.commit("Slow down", llama.speed(700, 100)))
    assert ran.status == 3 and "fell back to the CPU" in ran.target["error"]


@pytest.mark.parametrize("upstream_speed", [60, 100])
@pytest.mark.slow(keep=1)
def test_a_koboldcpp_merge_is_followed_into_llama_cpp(repo, run, upstream_speed):
    llama.start(repo)
    repo.git("branch", "upstream")
    good = repo.commit("Fork", kobold_files(cost=100))
    repo.git("checkout", "-q", "upstream")
    repo.commit("Tune", llama.speed(1000.1, 100))
    inner = repo.commit("Rework", llama.speed(1000, upstream_speed))
    repo.commit("Tune", llama.speed(1000.2, upstream_speed))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "upstream")
    merge = repo.commit("Merge upstream", kobold_files(cost=160))

    assert [run("plan", good, "main").result[key] for key in ("commits", "candidates")] == [4, 1]
    ran = run(good, "main", "--metric", "tg32")

    (finding,) = ran.target["findings"]
    assert (ran.status, ran.result["project"], finding["commits"]) == (0, "koboldcpp", [merge])
    if upstream_speed == 60:
        assert finding["upstream"]["commits"] == [inner]
    else:
        assert "upstream" not in finding and "points at the merge itself" in finding["notes"][0]


@pytest.mark.slow
def test_the_example_for_eight_mi300x(repo, run, tmp_path, monkeypatch):
    tools = tmp_path / "rocm"
    tools.mkdir()
    scripts = {"hipconfig": f"echo {tools}", "clang": 'exec cc "$@"', "clang++": 'exec c++ "$@"'}
    agent = "Agent {0}\n  Name: gfx942\n  Marketing Name: AMD Instinct MI300X\n  Device Type: GPU\n"
    scripts["rocminfo"] = f"printf '{''.join(map(agent.format, range(8)))}'"
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=":")
    monkeypatch.setenv("STANDIN_BACKEND", "ROCm")
    monkeypatch.setenv("CCACHE_COMPILERTYPE", "other")
    good = repo.commit("Start", llama.files() | llama.cmake("GGML_HIP"))
    culprit = repo.commit("Slow the split", llama.speed(1000, 'strcmp(split, "layer") ? 100 : 70'))
    repo.commit("Tune", llama.speed(1000.1, 'strcmp(split, "layer") ? 100 : 70'))
    config = Path(__file__).parents[2] / "examples/llama-cpp-8xmi300x.toml"

    ran = run(good, "main", "--config", config, "--target", "one", "--target", "eight")

    one, eight = ran.result["targets"]
    assert one["verdict"] == "not_reproduced", one.get("error")
    assert [finding["commits"] for finding in eight["findings"]] == [[culprit]]
    assert one["builds"] + eight["builds"] == 3


def test_the_command_in_a_report_has_no_server_key(repo, run):
    server = {"tools/server/CMakeLists.txt": "# llama-server", "common/arg.cpp": '"-t"'}
    ends = repo.commit("Start", llama.files() | server), repo.commit("Later", llama.speed(900, 100))
    ran = run(*ends, "--workload", "server", args=["--api-key", "hunter2", "-t", "1"])
    assert ran.result["command"].endswith("--workload server -- -t 1") and "hunter2" not in ran.out


def test_the_search_drops_a_test_that_did_not_move_and_the_finding_still_has_it(repo, run):
    good = llama.start(repo, pp=10)
    repo.commit("Same speed", llama.speed(10, 100.01))
    culprit = repo.commit("Slow down", llama.speed(10, 70))
    ran = run(good, "main", "--out", "out")
    assert ran.blamed == [[culprit]]
    assert {change["metric"] for change in ran.target["findings"][0]["metrics"]} >= {"pp64", "tg32"}
    rows = list(csv.DictReader(Path("out/launches.csv").read_text().splitlines()))
    assert {(row["args"], row["metric"]) for row in rows if row["purpose"] == "confirm"} == {
        ("'-p 0 -r 2", "tg32")
    }
    assert {row["args"] for row in rows if row["purpose"] == "reproduce"} == {""}


@pytest.mark.parametrize("options", [[], ["--full-builds"]])
def test_code_that_an_edit_only_shifts_is_no_slower(repo, run, options):
    def with_padding(size):
        [(path, code)] = llama.speed(1000, "100 - (size_t) &speed % 64").items()
        return {path: f'__asm__(".text\\n.balign 64\\n.skip {size}");\n{code}'}

    base = repo.commit("Start", llama.files() | with_padding(64))
    change = repo.commit("Add code that never runs", with_padding(96))

    ran = run("check", change, "--base", base, *options)

    assert ran.status == 0
    assert {each["change"] for each in ran.target["metrics"]} == {0}
