import json
import re
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken, FailureKind
from perfbisect.projects.llama_cpp.server import LlamaServer
from perfbisect.system.shell import Shell
from perfbisect.workloads import server
from perfbisect.workloads.prompt_text import fitted_prompt
from tests.support import server_standin
from tests.support.serving import workload_for

OFFLOADED = "offloaded 9/9 layers to GPU"
COMMON = '"-t", "--threads" "-c" "-b" "-np" "-ngl" "-ts" "--no-mmap" "--lora"'
OLD = {
    "examples/server/CMakeLists.txt": "set(TARGET server)",
    "examples/server/server.cpp": f"server_params_parse(argc) {COMMON}",
    "common/common.h": "int32_t n_ctx   = 512;",
}
MIDDLE = {
    "examples/server/CMakeLists.txt": "set(TARGET llama-server)",
    "examples/server/server.cpp": "",
    "common/arg.cpp": f'{COMMON} "-ub" "-sm" {{"-fa", "--flash-attn"}},\n string_format("enable")',
    "common/common.h": "int32_t n_ctx = 4096;",
}
NEW = {
    "tools/server/CMakeLists.txt": "set(TARGET llama-server)",
    "common/arg.cpp": f'{COMMON} "-ub" "-sm" {{ "-fa", "--flash-attn" }}, "[on|off]",\n string_format("set")',
    "common/log.h": "#define LOG_LEVEL_TRACE 4",
}

# The stand-in sleeps, and a busy machine wakes it late.
LONG = {"prompt_tokens": 320, "gen_tokens": 64}
TRUE_SPEEDS = pytest.approx({"pp320": 1000, "tg64": 200}, rel=0.2)


@pytest.fixture
def eras(repo):
    return [repo.commit("Change the server", files) for files in (OLD, MIDDLE, NEW)]


@pytest.fixture
def launch(repo, tmp_path):
    """Launch the stand-in with some variables, and check afterwards that nothing of it is left."""
    program = tmp_path / "llama-server"
    pids = tmp_path / "pids"
    program.write_text(f"#!{sys.executable} -S\n{Path(server_standin.__file__).read_text()}")
    program.chmod(0o755)

    def run(env=(), timeout=30, main="", **fields):
        commit = repo.commit("Add a server", NEW | {"tools/server/server.cpp": main})
        build = Build(tmp_path, commit, commit, "")
        shell = Shell({"PIDS": str(pids), **dict(env)})
        return workload_for(LlamaServer, repo, **fields).launch(build, shell, timeout)

    yield run
    started = pids.read_text().split() if pids.exists() else ()
    deadline = time.monotonic() + 5
    while any(map(is_running, started)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, started))


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def requests_in(log):
    return [json.loads(text) for text in re.findall(r"^request (.*)", log, re.MULTILINE)]


def speeds(reading):
    return {name: value.amount for name, value in reading.values.items()}


def test_speeds_are_timed_from_outside_and_proxies_are_ignored(launch, monkeypatch, server_output):
    with socket.create_server(("127.0.0.1", 0)) as mute_proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{mute_proxy.getsockname()[1]}")
        reading = launch({"FAULT": "early timer"}, request={"mirostat": 2}, **LONG)

    assert speeds(reading) == TRUE_SPEEDS
    _, warm_up, *measured = requests_in(server_output())
    assert warm_up["prompt"].split()[0] != measured[0]["prompt"].split()[0]
    assert [request["n_predict"] for request in measured] == [1, 1, 64]
    assert all(request.items() >= {"mirostat": 2, "ignore_eos": True}.items() for request in measured)


@pytest.mark.parametrize(
    "fault", ["library's timings", "recurrent", "slots take turns", "busy at times", "frees its slot late"]
)
def test_the_same_work_has_the_same_speed_however_a_server_counts_and_caches(launch, fault):
    assert speeds(launch({"FAULT": fault}, **LONG)) == TRUE_SPEEDS


def test_steps_that_a_server_takes_unasked_do_not_count_against_its_prompt(launch, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(program.read_text().replace("STEP_SECONDS = 0.005", "STEP_SECONDS = 0.06"))
    era = "slot.n_decoded += 1;\n slot.n_past += 1;"

    reading = launch({"FAULT": "counts steps"}, main=era, prompt_tokens=320, gen_tokens=0)

    # The three steps would make it 640, and two of them 840.
    assert speeds(reading) == pytest.approx({"pp320": 1000}, rel=0.15)


def test_one_generated_token_is_one_decode_step(launch, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(program.read_text().replace("STEP_SECONDS = 0.005", "STEP_SECONDS = 0.25"))
    assert speeds(launch(prompt_tokens=0, gen_tokens=1)) == pytest.approx({"tg1": 4}, rel=0.2)


def test_an_exported_key_does_not_lock_the_server(launch, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "hunter2")
    assert launch().values


@pytest.mark.parametrize(
    ("backend", "says"),
    [
        ("metal", "ggml_metal_init: allocating"),
        ("vulkan", f"WARNING: lavapipe is not conformant\nVulkan0 model buffer size = 1\n{OFFLOADED}"),
        ("vulkan", f"llama_prepare_model_devices: - device 0: Vulkan0 (A770)\n{OFFLOADED}"),
    ],
)
def test_a_healthy_server_passes_in_every_era(launch, backend, says):
    assert launch({"SAYS": says}, backend=backend).values


@pytest.mark.parametrize(
    ("backend", "says", "reason"),
    [
        ("metal", "ggml_metal_init: error\nfailed to initialize Metal backend", "ran on the CPU"),
        ("vulkan", f"ggml_vulkan: Using llvmpipe (LLVM 15)\n{OFFLOADED}", "software driver"),
        ("vulkan", f"using device Vulkan0 (llvmpipe)\nVulkan0 buffer size\n{OFFLOADED}", "software driver"),
    ],
)
def test_a_server_on_the_cpu_in_disguise_is_broken(launch, backend, says, reason):
    with pytest.raises(Broken, match=reason):
        launch({"SAYS": says}, backend=backend)


def test_a_prompt_that_is_over_too_soon_is_repeated_with_fresh_text(launch, server_output):
    launch(prompt_tokens=20, gen_tokens=0)

    requests = requests_in(server_output())[2:]
    assert len(requests) > 1 and {request["n_predict"] for request in requests} == {1}
    assert len({request["prompt"].split()[0] for request in requests}) == len(requests)


@pytest.mark.parametrize(("sizes", "metric"), [({"prompt_tokens": 0}, "tg32"), ({"gen_tokens": 0}, "pp128")])
def test_a_size_of_zero_leaves_that_test_out(launch, sizes, metric):
    assert list(launch(**sizes).values) == [metric]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("dies", "status 7"),
        ("dies while answering", "status 7"),
        ("busy", "503.*/completion"),
        ("html", "JSON"),
        ("uncounted", "prompt_n"),
        ("reuses", " 2 .* 128"),
        ("stops", " 1 .* 32"),
    ],
)
@pytest.mark.slow(keep=1)
def test_a_faulty_server_is_broken_with_its_log(launch, fault, reason):
    with pytest.raises(Broken, match=reason) as failure:
        launch({"FAULT": fault}, timeout=30)

    assert failure.value.kind is FailureKind.FAILED
    assert "starting" in failure.value.log


@pytest.mark.parametrize("fault", ["deaf", "hangs", "loading"])
@pytest.mark.slow(keep=2)
def test_a_server_that_never_answers_fails_at_its_time_limit(launch, fault):
    with pytest.raises(Broken) as failure:
        launch({"FAULT": fault}, timeout=1.5)

    assert failure.value.kind is FailureKind.TIME_LIMIT
    assert "starting" in failure.value.log


@pytest.mark.parametrize("fault", ["", "deaf"], ids=["it-tried-to-bind", "it-is-still-loading"])
def test_another_program_on_the_port_is_never_measured(launch, monkeypatch, fault):
    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Stranger) as stranger:
        threading.Thread(target=stranger.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(server, "free_port", lambda: stranger.server_port)
        with pytest.raises(Broken, match=r"another program has taken port|exited with status 1"):
            launch({"FAULT": fault})
        stranger.shutdown()


@pytest.mark.parametrize(
    ("says", "reason"),
    [
        ("offloaded 9/9 layers to GPU", "found no cuda device"),
        ("found 2 CUDA devices", "does not say that it offloaded"),
        ("found 1 CUDA devices: offloaded 9/9 layers to GPU", "1 of .*2 GPUs"),
        ("found 2 CUDA devices: offloaded 4/9 layers to GPU", "4 of 9"),
        ("build: 4000 (c02e5ab2) with cc", "c02e5ab2"),
        ('{"message":"build info","build":1445,"commit":"6e08281"}', "6e08281"),
        ("common_params_print_info: build 9 (1234abc) with GNU", "1234abc"),
    ],
)
def test_the_wrong_thing_running_is_broken(launch, says, reason):
    with pytest.raises(Broken, match=reason):
        launch({"SAYS": says}, backend="cuda", gpus=["first", "second"])


def test_a_partial_offload_that_was_asked_for_is_fine(launch):
    says = "load_tensors: offloaded 4/9 layers to GPU\nload_tensors: CUDA0 model buffer size = 1 MiB"

    assert set(launch({"SAYS": says}, backend="cuda", args="-ngl 4").values) == {"pp512", "tg128"}


def test_load_time_and_ram_are_measured_when_asked_for(launch):
    assert launch({"LOAD_SECONDS": "0.4"}, metric="load_time").values["load_time"].amount > 0.4
    lean, heavy = (launch({"MIB": size}, metric="peak_ram").values["peak_ram"] for size in ("0", "100"))
    assert heavy.amount - lean.amount == pytest.approx(100, abs=10)
    assert (heavy.unit, heavy.better) == ("MiB", "lower")


def test_flags_are_spelled_for_each_commit(repo, eras):
    workload = workload_for(LlamaServer, repo, "--threads=2 -fa 0 -ts 3/1 -mmp 0", backend="cuda")

    assert [workload.describe(commit).split("  #")[0] for commit in eras] == [
        "server -m tiny.gguf -ngl 999 -c 2048 -t 2 -ts 3,1 --no-mmap",
        "llama-server -m tiny.gguf -ngl 999 -t 2 -ts 3,1 --no-mmap",
        "llama-server -m tiny.gguf -ngl 999 -t 2 -fa off -ts 3,1 --no-mmap",
    ]
    assert "-ngl 999" in workload_for(LlamaServer, repo, "-ngl all").describe(eras[0])
    switched_on = workload_for(LlamaServer, repo, "-fa")
    assert [switched_on.describe(commit).split()[3:5] for commit in eras[1:]] == [["-fa", "#"], ["-fa", "on"]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"args": "-fa on"}, "-fa on"),
        ({"args": "-t $THREADS"}, "Write it out"),
        ({"metric": "embd16"}, "embd16"),
        ({"args": "--thread 2"}, "--thread"),
        ({"args": "-c 64"}, "64 tokens"),
        ({"args": "-c lots"}, "one whole number"),
        ({"args": "./llama-server -t 2"}, "neither a flag nor"),
        ({"request": {"n_predict": 5}}, "n_predict"),
        ({"metric": "peak_vram"}, "--metric peak_ram"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_building(repo, eras, fields, message):
    with pytest.raises(BadInput, match=message):
        workload_for(LlamaServer, repo, **fields).check(eras)


def test_secrets_paths_and_addresses_stay_out(repo, eras):
    args = "-m /home/me/a.gguf --api-key -hunter2 --hf-token=hunter2 --port 80 --lora /home/me/b.gguf"
    workload = workload_for(LlamaServer, repo, args)

    (notice,) = workload.check(eras)

    assert "-m, --api-key, --hf-token, --port" in notice
    assert workload.shown_args() == ("--lora", "b.gguf")
    assert not re.search("hunter2|/home", notice + workload.describe(eras[0]))


def test_moved_defaults_and_the_sweep(repo, eras):
    workload = workload_for(LlamaServer, repo)
    before = {"n_batch": "512", "n_ctx": "512"}
    after = {"n_batch": "2048", "n_ctx": "512", "flash_attn": "on"}

    found = workload.alternatives(before, after, eras[2])

    assert [each.args for each in found] == [("-b", "512"), ("-fa", "off")]
    assert {cell[0] for cell in workload.sweep(eras)} == {"-b", "-np"}
    assert {cell[0] for cell in workload.sweep(eras[1:])} == {"-fa", "-ub", "-np"}
    varied = workload_for(LlamaServer, repo, "--parallel 2").variations(eras[1:])
    assert {each.args[0] for each in varied} == {"-fa", "-ub"}


@pytest.mark.parametrize("tokens", [16, 129, 6000])
def test_a_prompt_fits_a_tokenizer_that_splits_words(tokens):
    def count(text):
        return len(re.findall(r"[a-z]{1,3}|\S", text)) + 1

    assert count(fitted_prompt(count, tokens, 1)) == tokens
