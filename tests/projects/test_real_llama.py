"""Whole runs that launch the real llama-bench and llama-server on the generated model."""

import json
import re
from pathlib import Path

import pytest

from tests.support import ggufs
from tests.support.real_llama import RealLlama

# conda-forge's build uses no AVX, so a token is dear: a launch computes as few as it can.
BENCH = "--prompt-tokens 0 --gen-tokens 1 -- -t 1 -r 1 --no-warmup"
SERVER = "--workload server --prompt-tokens 2 --gen-tokens 2 -- -t 1 --no-warmup"
TWO_ROUNDS = "[search]\nmax_launches = 4\n"


@pytest.fixture
def llama(repo, tool):
    tool("c++")
    return RealLlama(repo, tool("llama-bench"), tool("llama-server"))


@pytest.fixture
def run(repo, cli):
    def run(command, words, config=""):
        Path("config.toml").write_text(config)
        return cli(*command, "--repo", repo.path, "--backend", "cpu", "--json", *words.split())

    return run


@pytest.mark.slow
def test_a_bisect_with_llama_bench_blames_the_slow_commit(llama, run):
    good = llama.commit("Start")
    llama.commit("Tidy")
    culprit = llama.commit("Stall", slowdown=4)
    bad = llama.commit("Tidy again", slowdown=4)

    # Far above a busy machine's noise and far below the step, so that few launches settle it.
    ran = run([good, bad], BENCH, "[search]\nmin_effect = 0.5\nfalse_blame = 0.05\n")

    assert (ran.status, ran.blamed) == (0, [[culprit]]), ran.err
    assert (ran.result["project"], ran.target["findings"][0]["metric"]) == ("llama.cpp", "tg1")
    assert ran.target["model"]["generated"]


def test_a_model_that_does_not_load_is_reported_with_llama_cpps_reason(llama, run):
    ggufs.write(Path("m.gguf"), "unheard-of")

    ran = run([llama.commit("Start"), llama.commit("Tidy")], f"--model m.gguf {BENCH}")

    assert ran.status == 3 and re.search("cannot load the model .*unheard-of", ran.target["error"])


def test_a_context_that_does_not_fit_is_logged_with_llama_cpps_reason(llama, repo, cli, tool):
    wrapper = json.dumps([str(tool("prlimit")), f"--as={4 << 30}"])
    Path("config.toml").write_text(
        f'[targets.local]\nbackend = "cpu"\nwrapper = {wrapper}\n[workload]\ntimeout = "20s"\n'
    )
    ends = llama.commit("Start"), llama.commit("Tidy")
    words = "--find failure --layers 1 -- -p 20000000 -n 0"

    ran = cli(*ends, "--repo", repo.path, *words.split())

    assert "failed to allocate" in ran.out + ran.err


def test_pasted_spellings_take_effect_in_llama_bench(llama, run):
    ends = llama.commit("Start"), llama.commit("Tidy")

    ran = run(["compare", *ends], f"{BENCH} -fa on --ubatch_size=8 --gpu-layers all -nkvo", TWO_ROUNDS)

    assert (ran.status, [change["metric"] for change in ran.target["metrics"]]) == (0, ["tg1"]), ran.err
    wanted = {"n_threads": 1, "flash_attn": 1, "n_ubatch": 8, "n_gpu_layers": 999, "no_kv_offload": 1}
    assert [{name: row[name] for name in wanted} for row in llama.bench_rows()] == [wanted] * 4


@pytest.mark.slow
def test_the_server_gets_flags_and_request_fields_and_shows_a_moved_default(llama, run):
    ends = llama.commit("Start"), llama.commit("Shorten the context", env={"LLAMA_ARG_CTX_SIZE": "256"})
    words = f"--request narrow --metric peak_ram {SERVER} -fa 1 --parallel=1 -mmp 0 --log-disable"

    ran = run(["compare", *ends], words, f"{TWO_ROUNDS}[requests.narrow]\ntop_k = 7\n")

    assert ran.status == 0, ran.err
    changes = {change["metric"]: change for change in ran.target["metrics"]}
    assert set(changes) == {"pp2", "tg2", "peak_ram"}
    # The cache for the model's whole context takes 256 MiB.
    assert changes["peak_ram"]["before"] - changes["peak_ram"]["after"] > 100
    logs = llama.server_logs()
    assert len(logs) == 4
    wanted = {"n_threads": "1", "flash_attn": "enabled", "n_seq_max": "1", "mmap": "false", "top_k": "7"}
    for log in logs:
        assert {name: set(re.findall(rf"\b{name} += (\w+)", log)) for name in wanted} == {
            name: {value} for name, value in wanted.items()
        }


@pytest.mark.slow
def test_a_server_of_another_commit_is_not_measured(llama, run, small_shapes):
    ends = llama.commit("Start", own_commit=False), llama.commit("Tidy", own_commit=False)

    ran = run(["compare", *ends], f"{SERVER} -c 256 -np 1")

    assert ran.status == 3
    assert f"commit {llama.real_commit}" in ran.target["error"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{BENCH} --top-k 7", "llama-bench has no `--top-k`"),
        (f"{BENCH} --flash-atn 1", "did you mean `--flash-attn`"),
        (f"{SERVER} --n-depth 8", "llama-server has no --n-depth"),
    ],
    ids=["the server's", "misspelt", "llama-bench's"],
)
def test_a_flag_that_the_program_lacks_is_refused_before_any_build(llama, run, words, message):
    ran = run([llama.commit("Start"), llama.commit("Tidy")], words)

    assert (ran.status, llama.built) == (2, False)
    assert message in " ".join(ran.err.split())


@pytest.mark.parametrize(
    ("words", "metrics", "logged"),
    [
        (
            "--workload server --concurrency 3 --gen-tokens 2 --prompt-tokens 2",
            ["pp2 x3", "tg2 x3"],
            r"id +2 \| task",
        ),
        ("--workload server --prompt-file text --gen-tokens 0", ["pp_file"], r"task.n_tokens = 5\b"),
        (
            "--workload server --prompt-file text --gen-tokens 0 --prompt-tokens 9",
            ["pp9"],
            r"task.n_tokens = 9\b",
        ),
        ("--workload embeddings --prompt-tokens 4", ["embd4"], "/v1/embeddings"),
    ],
    ids=["concurrent", "a whole file", "a file to a size", "embeddings"],
)
@pytest.mark.slow(keep=1)
def test_the_server_takes_each_shape_of_workload(llama, run, small_shapes, words, metrics, logged):
    Path("text").write_text("\ufeffthe the the")
    ends = llama.commit("Start"), llama.commit("Tidy")

    ran = run(["compare", *ends], f"{words} -- llama-server -t 1 --no-warmup -c 1024 -np 3", TWO_ROUNDS)

    assert (ran.status, [change["metric"] for change in ran.target["metrics"]]) == (0, metrics), ran.err
    assert all(re.search(logged, log) for log in llama.server_logs()), llama.server_logs()[0][-3000:]


def fixed_times(slowdown):
    """Keep the real log's graphs and calls, with times that a busy machine cannot move."""
    repetition = slowdown * 250_000_000
    return [
        (rb'"samples_ns": \[.*\]', b'"samples_ns": %a' % ([repetition] * 3)),
        (rb" x \S+ us", b" x 10 us"),
        (rb"(q6_K .*) x 10 us", rb"\1 x %d us" % (slowdown * 100_000)),
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("small_shapes")
def test_vulkans_timing_log_is_read_for_the_timed_repetitions(llama, repo, cli, tool, monkeypatch):
    programs = Path(tool("vulkaninfo")).parent
    monkeypatch.setenv("VK_DRIVER_FILES", str(next(programs.parent.glob("share/vulkan/icd.d/lvp_icd*.json"))))
    Path("bin").mkdir()
    for name in ("vulkaninfo", "glslc"):
        Path("bin", name).symlink_to(tool(name))
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    llama.files["CMakeLists.txt"] += 'option(GGML_VULKAN "" OFF)\n'
    ends = llama.commit("Start", edits=fixed_times(1)), llama.commit("Slower", edits=fixed_times(2))

    words = "--backend vulkan --devices 0 --model generated:dense-q4_0 --json -- -p 0 -n 2 -r 3 -t 1"
    ran = cli("compare", *ends, "--repo", repo.path, *words.split())

    profile, [kernel] = (ran.target["explanation"][key] for key in ("profile", "kernels"))
    assert (profile["profiler"], profile["work"]) == ("ggml's timing log", 4)
    # The output layer runs once for each of the timed tokens, and for none of the warm-up's.
    assert (kernel["name"], kernel["calls_before"], kernel["calls_after"]) == ("MUL_MAT_VEC<Q6_K>", 4, 4)
    assert (kernel["before"], kernel["after"]) == pytest.approx((0.4, 0.8))
    rows = [kernel, profile["others"], profile["outside"]]
    assert 4 / sum(row["after"] for row in rows) == pytest.approx(ran.target["metrics"][0]["after"])


@pytest.mark.slow
def test_a_real_server_keeps_the_replies_of_a_recorded_chat_in_its_cache(llama, run, small_shapes):
    ends = llama.commit("Start"), llama.commit("Keep nothing", env={"LLAMA_ARG_CACHE_PROMPT": "0"})
    first = [{"role": "user", "content": "the river"}]
    second = [
        *first,
        {"role": "assistant", "content": "Another model's."},
        {"role": "user", "content": "why"},
    ]
    Path("mine.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in (first, second)))
    words = "--replay mine.jsonl --model generated:qwen3 --gen-tokens 6 -- -t 1 -c 1024 --no-warmup"

    ran = run(["compare", *ends], words, TWO_ROUNDS)

    assert ran.status == 0, ran.err
    changes = {change["metric"]: change for change in ran.target["metrics"]}
    assert set(changes) == {"ttft_first", "ttft_later", "tg_replay", "reread_later"}
    assert changes["reread_later"]["before"] == pytest.approx(1)
    assert changes["reread_later"]["after"] > 12
