"""llama-bench's flags and output across the years."""

import json

import pytest

from perfbisect.config import TargetTable
from perfbisect.errors import Broken
from perfbisect.machine.gpus import Gpu
from perfbisect.machine.targets import Target
from perfbisect.projects.llama_cpp.bench_flags import bench_words, translate
from perfbisect.projects.llama_cpp.bench_output import read_bench
from perfbisect.projects.llama_cpp.build import cmake_options, user_options
from perfbisect.projects.llama_cpp.programs import BenchParser
from perfbisect.system.shell import Finished


def dialect(*flags, more=""):
    branches = (" || ".join(f'arg == "{name}"' for name in flag.split()) for flag in flags)
    return BenchParser.of("".join(f"if ({branch}) {{ argv[++i]; }} else " for branch in branches) + more)


OLD = dialect("-b --batch-size", "-ngl", "-ts", "-mmp --mmap", "-fa --flash-attn", "-o", "-m --model")
NEW = dialect("-b", "-ub", "-sm --split-mode", "-lm --load-mode", more='if (arg == "-fa") { ++i; AUTO; }')


@pytest.mark.parametrize(
    ("commit", "typed", "passed"),
    [
        (OLD, "-fa on", "-fa 1"),
        (OLD, "--flash-attn", "-fa 1"),
        (OLD, "--flash_attn=off", "-fa 0"),
        (OLD, "-b 1 -b 2", "-b 1,2"),
        (OLD, "-ub 64", "-b 64"),
        (OLD, "--no-mmap -ngl -1 -ts 3,1", "-mmp 0 -ngl 999 -ts 3/1"),
        (OLD, "-lm none", "-mmp 0"),
        (OLD, "-sm row -o md", ""),
        (NEW, "--no-mmap", "-lm none"),
        (NEW, "-fa auto -ub 64 --split-mode row", "-fa auto -ub 64 -sm row"),
    ],
)
def test_flags_are_spelled_for_the_commit(commit, typed, passed):
    assert bench_words(translate(commit, typed.split())[0]) == passed.split()


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("-fa auto", "silently read"),
        ("-sm layer", "has no `-sm`"),
        ("--flash-atn 1", "did you mean `--flash-attn`"),
        ("--model x.gguf", "--model"),
        ("-b", "needs a value"),
        ("llama-bench -b 1", "follows no flag"),
    ],
)
def test_flags_that_would_be_misread_are_refused(typed, message):
    with pytest.raises(Broken, match=message):
        translate(OLD, typed.split())


MI50 = "AMD Instinct MI60 / MI50"


def on(backend, *names):
    gpus = tuple(Gpu(name, arch="90") for name in names)
    return Target("local", backend, TargetTable(), {}, gpus, "90")


def read(target, *rows, before=""):
    base = {"build_commit": "abc1234", "gpu_info": "", "n_prompt": 0, "n_gen": 8, "samples_ns": [9e9, 2e9]}
    return read_bench(
        Finished(0, before + json.dumps([base | row for row in rows]), "", 1, ""), "abc1234f", target
    )


def test_each_test_is_a_metric_without_its_cold_repetition():
    rows = [{"n_prompt": 16, "n_gen": 0}, {"n_depth": 64}, {"n_prompt": 2}]
    reading = read(on("cpu"), *rows, before="Vulkan0: a greeting\n")
    assert {name: value.amount for name, value in reading.values.items()} == {
        "pp16": 8,
        "tg8 @ d64": 4,
        "pp2+tg8": 5,
    }


def test_settings_that_vary_name_the_metric():
    reading = read(on("cpu"), {"flash_attn": False, "n_batch": 8}, {"flash_attn": True, "n_batch": 8})
    assert (list(reading.values), reading.settings) == (
        ["tg8 flash_attn=0", "tg8 flash_attn=1"],
        {"n_batch": "8"},
    )


@pytest.mark.parametrize(
    "row", [{"cuda": True, "gpu_info": "P40/P40"}, {"backends": "CUDA,BLAS", "gpu_info": "P40, P40"}]
)
def test_the_backend_is_recognised_in_every_era(row):
    assert read(on("cuda", "P40", "P40"), row).values


@pytest.mark.parametrize(
    ("target", "row"),
    [
        (on("hip", MI50), {"cuda": True, "gpu_info": MI50}),
        (on("hip", MI50, MI50), {"cuda": True, "gpu_info": f"{MI50}/{MI50}"}),
        (on("hip", "gfx90a"), {"cuda": True, "gpu_info": "AMD Instinct MI250X/MI250"}),
        (on("hip", MI50, MI50), {"backends": "ROCm", "gpu_info": f"{MI50}, {MI50}"}),
        (on("hip", "90", "90"), {"backends": "ROCm", "gpu_info": ", "}),
        (on("cuda", "Orin (nvgpu)"), {"backends": "CUDA", "gpu_info": "Orin"}),
        (on("cuda", "P40"), {"backends": "CUDA,RPC", "gpu_info": "P40, far:50052"}),
        (
            on("cuda", "P40"),
            {"backends": "CUDA", "gpu_info": "P40 (physical device 0, virtual device 0), P40"},
        ),
        (on("sycl"), {"cuda": False, "vulkan": False, "gpu_blas": True}),
        (on("sycl"), {"backends": "SYCL", "gpu_info": "Intel(R) Arc(TM) A770 Graphics"}),
        (on("metal"), {"backends": "MTL,BLAS", "gpu_info": "Apple M2"}),
        (on("vulkan"), {"backends": "Vulkan", "gpu_info": "AMD Ryzen 9 7950X 16-Core Processor (RADV)"}),
    ],
)
def test_a_healthy_gpu_passes_however_it_is_listed(target, row):
    assert read(target, row).values


@pytest.mark.parametrize(
    ("target", "row", "reason"),
    [
        (on("hip", MI50, MI50), {"cuda": True, "gpu_info": MI50}, "saw"),
        (on("hip", MI50), {"cuda": True, "gpu_info": f"{MI50}/{MI50}"}, "saw"),
        (on("hip", MI50), {"backends": "ROCm"}, "fell back"),
        (on("sycl"), {"vulkan": True, "gpu_blas": True}, "without the sycl"),
        (on("sycl"), {"sycl": False, "gpu_blas": True}, "without the sycl"),
        (on("sycl"), {"backends": "SYCL", "gpu_info": "13th Gen Intel(R) Core(TM) i7"}, "software driver"),
        (on("vulkan"), {"backends": "Vulkan", "gpu_info": "llvmpipe (LLVM 15.0.7)"}, "software driver"),
    ],
)
def test_other_devices_than_the_targets_fail(target, row, reason):
    with pytest.raises(Broken, match=reason):
        read(target, row)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"cuda": False}, "without the cuda backend"),
        ({"backends": "CPU"}, "without the cuda backend"),
        ({"cuda": True}, "fell back to the CPU"),
        ({"backends": "CUDA", "gpu_info": "P40"}, "saw P40, not P40, P40"),
        ({"build_commit": "fff0000"}, "reports commit fff0000"),
        ({"backends": "CUDA", "gpu_info": "P40, P40", "samples_ns": [0]}, "could not be read"),
    ],
)
def test_the_wrong_program_is_never_a_slowdown(row, reason):
    with pytest.raises(Broken, match=reason):
        read(on("cuda", "P40", "P40"), row)


@pytest.mark.parametrize(
    ("backend", "declared", "on_option"),
    [
        ("cuda", "LLAMA_CUBLAS", "LLAMA_CUBLAS"),
        ("cuda", "LLAMA_CUBLAS LLAMA_CUDA", "LLAMA_CUDA"),
        ("hip", "GGML_HIPBLAS GGML_CUDA", "GGML_HIPBLAS"),
        ("vulkan", "GGML_VULKAN", "GGML_VULKAN"),
        ("sycl", "LLAMA_SYCL", "LLAMA_SYCL"),
        ("metal", "GGML_METAL", "GGML_METAL"),
    ],
)
def test_the_backend_option_is_the_trees_own(backend, declared, on_option):
    options = cmake_options(set(declared.split()), on(backend), ccache=False, tool="bench")
    assert [name for name in declared.split() if options.get(name) == "ON"] == [on_option]


def test_a_users_option_follows_the_renaming():
    given = ["-DGGML_NATIVE=OFF", "CMAKE_C_FLAGS=-g", "GGML_GONE=ON"]
    applied = {"LLAMA_NATIVE": "OFF", "CMAKE_C_FLAGS": "-g"}
    assert user_options({"LLAMA_NATIVE"}, set(), given) == (applied, ["GGML_GONE"])
