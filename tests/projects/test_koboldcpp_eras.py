"""Whole runs on the stand-in, dressed as KoboldCpp's eras and backends."""

import json

import pytest

from perfbisect.system.home import home
from tests.support import llama_standin as llama
from tests.support.kobold_standin import (
    BATCHING,
    FLASH_ATTENTION,
    HIP,
    MAKEFILE,
    TODAY,
    VULKAN,
    kobold_files,
    script,
)

pytestmark = pytest.mark.usefixtures("cxx_and_make")

TAKES_DEVICE_0 = {"expose.cpp": 'vulkan_info_str = "0";'}


@pytest.fixture
def run(repo, cli, tmp_path):
    model = llama.model(tmp_path)
    return lambda *words, args=(): cli(*words, "--repo", repo.path, "--model", model, "--json", "--", *args)


def speeds(ran):
    assert ran.status == 0, ran.err
    return {change["metric"]: [change["before"], change["after"]] for change in ran.target["metrics"]}


def test_continuous_batching_is_measured_phase_by_phase(repo, run):
    old = repo.commit("Start", kobold_files(100) | {"koboldcpp.py": script(BATCHING)})
    new = repo.commit("Slow down", {"adapter.c": kobold_files(200)["adapter.c"]})

    measured = speeds(run("compare", old, new, args=["--parallelrequests", "2"]))

    assert measured["pp128"] == pytest.approx([2000, 1000], rel=0.2)
    assert measured["tg32"] == pytest.approx([500, 250], rel=0.2)


def test_a_batched_request_that_failed_is_no_reading(repo, run):
    old = repo.commit("Start", kobold_files() | {"koboldcpp.py": script(BATCHING)})
    new = repo.commit("Break", {"koboldcpp.py": script(BATCHING, ("Stop:0", "Stop:-2"))})

    ran = run("compare", old, new, args=["--parallelrequests", "2"])

    assert ran.status == 3 and "failed to process the prompt" in ran.out


def test_a_targets_compiler_flags_reach_the_build(repo, run, tmp_path):
    (tmp_path / "config.toml").write_text(
        '[targets.a]\nenv = { CFLAGS = "-DCOST=100" }\n[targets.b]\nenv = { CFLAGS = "-DCOST=200" }\n'
    )
    commit = repo.commit("Start", kobold_files("COST"))

    measured = speeds(run("compare", commit, "--target", "a", "--target", "b"))

    assert measured["pp128"] == pytest.approx([2000, 1000], rel=0.2)


def test_functions_start_on_a_cache_line(repo, run):
    files = kobold_files("(long) &cost % 64 ? 1000 : 100")
    padding = '__asm__(".text\\n.balign 64\\n.skip 32");\n'
    old = repo.commit("Start", kobold_files(100))
    new = repo.commit("Shift the code", {"adapter.c": padding + files["adapter.c"]})

    measured = speeds(run("compare", old, new))

    assert measured["pp128"] == pytest.approx([2000, 2000], rel=0.2)


def test_hip_kernels_are_compiled_by_rocms_clang_in_both_eras(repo, run, tmp_path, monkeypatch):
    rocm = tmp_path / "rocm"
    (rocm / "llvm/bin").mkdir(parents=True)
    tools = {"hipconfig": f"echo {rocm}", "llvm/bin/clang": 'exec cc "$@"', "llvm/bin/clang++": "echo clang"}
    for name, text in tools.items():
        (rocm / name).write_text(f"#!/bin/sh\n{text}\n")
        (rocm / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(rocm), prepend=":")
    monkeypatch.delenv("ROCM_PATH", raising=False)
    (tmp_path / "config.toml").write_text(
        '[targets.local]\nbackend = "hip"\nwrapper = ["env"]\nenv = { GPUS = "1", CCACHE_DISABLE = "1" }\n'
    )
    files = kobold_files() | {"koboldcpp.py": script("", ("koboldcpp_cublas", "koboldcpp_hipblas"))}
    old = repo.commit("Start", files | {"Makefile": MAKEFILE + HIP.format(compiler="CXX")})
    slower = {"adapter.c": kobold_files(200)["adapter.c"], "Makefile": MAKEFILE + HIP.format(compiler="HCXX")}

    measured = speeds(run("compare", old, repo.commit("Give the kernels a compiler", slower)))

    assert measured["tg128"] == pytest.approx([500, 250], rel=0.2)


@pytest.fixture
def vulkan(repo):
    old = repo.commit("Start", kobold_files() | TAKES_DEVICE_0 | {"koboldcpp.py": script(VULKAN)})
    return old, repo.commit("Use every GPU", {"expose.cpp": "", "adapter.c": kobold_files(200)["adapter.c"]})


def test_an_exported_vulkan_device_is_used_on_both_sides(run, vulkan, monkeypatch, server_output):
    monkeypatch.setenv("CARDS", "Integrated,Discrete")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "1")

    ran = run("compare", *vulkan, "--backend", "vulkan")

    assert ran.status == 0 and "Vulkan0: Discrete" in server_output()
    assert "choose with --devices" not in ran.out


def test_llvmpipe_is_no_gpu(run, vulkan, monkeypatch):
    monkeypatch.setenv("CARDS", "llvmpipe (LLVM 15.0.6)")

    ran = run("compare", *vulkan, "--backend", "vulkan")

    assert ran.status == 3 and "llvmpipe" in ran.target["error"]


def test_vulkan_devices_that_the_ends_would_choose_differently(run, vulkan):
    assert "runs on Vulkan device 0" in run("plan", *vulkan, "--backend", "vulkan").out
    tenth = run("plan", *vulkan, "--backend", "vulkan", "--devices", "10")
    assert tenth.status == 2 and "cannot choose Vulkan device 10" in tenth.err


@pytest.mark.parametrize(
    ("files", "words", "args", "message"),
    [
        ({"Makefile": "koboldcpp: ggml.o\n"}, [], [], "Start from v1.41"),
        ({}, ["--backend", "hip"], [], "has no hip backend yet"),
        ({"koboldcpp.py": script(VULKAN)}, ["--backend", "vulkan"], ["--lowvram"], "has no --lowvram"),
    ],
)
def test_what_an_era_lacks_is_refused_before_any_build(repo, run, files, words, args, message):
    ends = repo.commit("Start", kobold_files() | files), repo.commit("Later", {"adapter.c": ""})

    ran = run("plan", *ends, *words, args=args)

    assert ran.status == 2 and message in ran.err


def test_a_long_generation_gets_a_context_that_koboldcpp_will_fill(repo, run):
    ends = repo.commit("Start", kobold_files()), repo.commit("Later", {"adapter.c": ""})

    assert "--contextsize 4096" in run("plan", *ends, "--gen-tokens", "1800").out


def test_no_secret_is_kept_or_shown(repo, run, tmp_path, monkeypatch):
    names = ("file-password", "file-horde", "variable", "password", "admin", "hordekey", "hordeconfig")
    secret = {name: f"s3cret-{name}" for name in names}
    saved = {
        "password": secret["file-password"],
        "hordeconfig": ["m", "80", "512", secret["file-horde"], "w"],
    }
    (tmp_path / "mine.kcpps").write_text(json.dumps(saved | {"threads": 2}))
    monkeypatch.setenv("STANDIN_PASSWORD", secret["variable"])
    declared = 'parser.add_argument("--hordeconfig", nargs="+")'
    old = repo.commit("Start", kobold_files() | {"koboldcpp.py": script(declared)})
    new = repo.commit("Crash", {"koboldcpp.py": script(declared, ("if args.onready:", "if os._exit(1):"))})
    args = ["mine.kcpps", "--password", secret["password"], f"--adminpassword={secret['admin']}"]
    args += ["--hordekey", secret["hordekey"], "--hordeconfig", "m", "80", "512", secret["hordeconfig"], "w"]

    ran = run("compare", old, new, "--out", tmp_path / "out", args=args)

    written = b"".join(
        f.read_bytes() for top in (home(), tmp_path / "out") for f in top.rglob("*") if f.is_file()
    )
    assert ran.status == 3 and b"threads=2" in written
    assert b"s3cret" not in written + (ran.out + ran.err).encode()


@pytest.mark.slow
def test_koboldcpps_defaults_go_down_to_llama_cpp(repo, run):
    """The slowdown shows only with flash attention, which is KoboldCpp's default and not llama-bench's."""
    # This llama-bench takes -d, and is given 128 for generation alone.
    deep = llama.BENCH.replace('arg == "-ngl"', 'arg == "-d"').replace(
        r"\"samples_ns\"", r"\"n_depth\": %d, \"samples_ns\""
    )
    deep = deep.replace("2 * ns, ns", "sizes[0] ? 0 : 128, 2 * ns, ns")
    repo.commit("Start", llama.files() | {"tools/llama-bench/llama-bench.cpp": deep})
    repo.git("branch", "upstream")
    today = {"koboldcpp.py": script(FLASH_ATTENTION + TODAY)}
    good = repo.commit("Fork", kobold_files(100) | today)
    repo.git("checkout", "-q", "upstream")
    inner = repo.commit("Rework", llama.speed(1000, "flash_attention ? 60 : 100"))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "upstream")
    repo.commit("Merge upstream", kobold_files(160) | today)

    ran = run(good, "main", args=["--usemmap"])

    prompt, generation = sorted(ran.target["findings"], key=lambda finding: finding["metric"])
    assert (generation["upstream"]["metric"], generation["upstream"]["commits"]) == ("tg32 @ d128", [inner])
    assert "upstream" not in prompt and "no change in pp128" in prompt["notes"][0]
    assert any("without mmap" in note for note in generation["notes"])
