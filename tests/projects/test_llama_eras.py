"""What changed in llama.cpp over the years, through the command line."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import llama_standin as llama
from tests.support.gpus import Card, Machine

BENCH = "tools/llama-bench/llama-bench.cpp"
INTEGERS = "auto p = split<int>(argv[++i]);"
SWITCH = "auto p = split<bool>(argv[++i]);"
OLD = {"-b": INTEGERS, "-t": INTEGERS, "-ngl": INTEGERS, "-fa": SWITCH, "-mmp": SWITCH, "-dio": SWITCH}
OLD |= {"-r": "params.reps = std::stoi(argv[++i]);", "-sm": 'm = argv[++i]; m == "layer"; m == "row";'}
NEW = OLD | {"-ub": INTEGERS, "-lm": "argv[++i];", "-fa": "argv[++i]; FLASH_ATTN_TYPE_AUTO;"}
NO_SPLIT_BUFFERS = {"src/llama-model.cpp": '"device %s does not support split buffers"'}


def parser(branches):
    rpc = 'if (llama_supports_rpc() && (arg == "-rpc" || arg == "--rpc")) { argv[++i]; }'
    return " else ".join([*(f'if (arg == "{name}") {{ {body} }}' for name, body in branches.items()), rpc])


@pytest.fixture
def plan(repo, cli):
    def run(files, words):
        good = repo.commit("Start", llama.files() | files)
        return cli("plan", good, repo.commit("Later"), "--repo", repo.path, "--json", *words.split())

    return run


@pytest.fixture
def compare(repo, cli, tmp_path, cxx_and_make):
    """Two commits of the stand-in, whose llama-bench lists these GPUs."""

    def run(option, backend, gpus, *words):
        good = repo.commit("Start", llama.files() | llama.cmake(option))
        bad = repo.commit("Slow down", llama.speed(1000, 70))
        Path("config.toml").write_text(
            f'[targets.local]\nenv = {{ STANDIN_BACKEND = "{backend}", STANDIN_GPUS = "{gpus}" }}\n'
            "[search]\nmax_launches = 4"
        )
        model = llama.model(tmp_path)
        return lambda: cli("compare", good, bad, "--repo", repo.path, "--model", model, "--json", *words)

    return run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


@pytest.mark.parametrize(
    ("branches", "typed", "passed"),
    [
        (OLD, "-ub 256 -b 1024", "-b 256"),
        (OLD, "-b 128 -ub 64,256,512", "-b 64,128"),
        (OLD, "-t 1-8*2 -ngl 0,all", "-t 1,2,4,8 -ngl 0,999"),
        (OLD, "-r 2 -r 3 -t 1 -t 1", "-r 3 -t 1"),
        (OLD, "-lm dio", "-mmp 0 -dio 1"),
        (NEW, "-mmp 0 -dio 1", "-lm dio"),
        (NEW, "-mmp 1 -dio 0 -lm mmap", "-lm mmap"),
        (NEW, "-fa auto -ub 256 -b 1024", "-fa auto -ub 256 -b 1024"),
    ],
)
def test_flags_make_the_tests_that_were_meant(plan, branches, typed, passed):
    ran = plan({BENCH: parser(branches)}, f"-- {typed}")
    assert ran.result["targets"][0]["workload"].endswith(f" {passed}"), ran.out


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("-fa auto", "silently read `-fa auto` as off"),
        ("-ngl auto", "misread `-ngl auto`"),
        ("-b 2k", "misread `-b 2k`"),
        ("-t 0-8*2", "from 1 to 1000 numbers"),
        ("-sm tensor", "only layer, row"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(plan, typed, message):
    ran = plan({BENCH: parser(OLD)}, f"-- {typed}")
    assert ran.status == 2 and message in ran.err


def test_rpc_needs_its_build_option(plan):
    assert "no CMake option GGML_RPC" in plan({BENCH: parser(NEW)}, "-- --rpc a:1,b:2").err
    ran = plan({BENCH: parser(NEW), "ggml/CMakeLists.txt": 'option(GGML_RPC "" OFF)'}, "-- --rpc a:1,b:2")
    assert ran.status == 0


@pytest.mark.parametrize(
    ("text", "status"),
    [("if (GGML_CUDA_CUB_3DOT2)", 0), ("# if (GGML_CUDA_CUB_3DOT2)\nmessage(GGML_CUDA_CUB_3DOT2)", 2)],
)
def test_an_option_need_only_be_read_somewhere(plan, text, status):
    files = {"ggml/src/ggml-cuda/CMakeLists.txt": text}
    assert plan(files, "--cmake GGML_CUDA_CUB_3DOT2=ON").status == status


def test_row_split_is_refused_where_the_model_would_not_load(plan):
    ran = plan(NO_SPLIT_BUFFERS, "--backend cuda -- -sm row")
    assert ran.status == 2 and "has no `-sm row` any more" in ran.err
    has_them = {"ggml/src/ggml-cuda/ggml-cuda.cu": '"ggml_backend_split_buffer_type"'}
    assert plan(has_them, "--backend cuda -- -sm row").status == 0


@pytest.mark.slow
def test_a_sweep_leaves_out_a_row_split_that_is_gone(repo, machine, compare, monkeypatch):
    machine.nvidia(Card("G"), Card("G", uuid="GPU-b", bus="00000000:19:00.0"))
    monkeypatch.setenv("CUDACXX", "cc")
    repo.commit("Remove the row split", NO_SPLIT_BUFFERS)
    ran = compare("GGML_CUDA", "CUDA", "G, G", "--sweep")()
    settings = {change.get("setting") or "" for change in ran.target["metrics"]}
    assert "-fa 0 -b 16" in settings and not any("-sm" in setting for setting in settings)


def test_llvmpipe_is_no_gpu_unless_it_is_named(machine, compare, monkeypatch):
    machine.program("glslc", {"--version": "shaderc"})
    run = compare("GGML_VULKAN", "Vulkan", "llvmpipe (LLVM 15.0.7, 256 bits)", "--backend", "vulkan")
    ran = run()
    assert ran.status == 3 and "llvmpipe" in ran.target["error"]
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    assert run().status == 0


def test_an_amd_card_with_no_name_is_measured(machine, compare, monkeypatch):
    machine.program("rocminfo", {"": "Agent 1\n Name: gfx90a\n Marketing Name:\n Device Type: GPU\n"})
    machine.script("hipconfig", f"echo {machine.folder / 'bin'}")
    machine.script("clang", 'exec cc "$@"')
    machine.script("clang++", 'exec c++ "$@"')
    monkeypatch.setenv("CCACHE_COMPILERTYPE", "other")
    ran = compare("GGML_HIP", "ROCm", "")()
    assert ran.status == 0, ran.target.get("error")


@pytest.mark.parametrize("order", ["LITTLE", "BIG"])
def test_a_model_is_whole_only_with_its_last_byte(plan, order):
    writer = gguf.GGUFWriter("m.gguf", "llama", endianess=gguf.GGUFEndian[order])
    writer.add_custom_alignment(128)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("first", np.ones(7, np.float32))
    writer.add_tensor("last", np.ones((2, 64), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert plan({}, "--model m.gguf").status == 0
    Path("m.gguf").write_bytes(Path("m.gguf").read_bytes()[:-1])
    assert "cut short" in plan({}, "--model m.gguf").err
