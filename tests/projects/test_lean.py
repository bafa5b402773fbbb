"""Lean builds of stand-ins, by real compilers and linkers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from perfbisect.system.home import home
from tests.support import kernels_standin as kernels
from tests.support import llama_standin as llama
from tests.support.kobold_standin import kobold_files

pytestmark = [
    pytest.mark.usefixtures("cxx_and_make"),
    pytest.mark.skipif(sys.platform != "linux", reason="lean builds need an ELF linker"),
]

GPU = """[search]
max_launches = {launches}
[targets.local]
backend = "cuda"
wrapper = ["env"]
env = {{ CUDACXX = "cc", STANDIN_GPUS = "Card", GPUS = "1" }}
"""
MODELS = """struct model { virtual ~model() {} virtual double factor(); };
struct base : model {};
struct alpha : base { double factor() override; };
struct beta : base { double factor() override; };
extern int n_tokens;
"""
# Like llama.cpp, it makes a model with an inline constructor, and casts it before any call.
LOADER = """#include "models/models.h"
double model::factor() { return 0; }
extern "C" double model_factor(int kind) {
    model *made = kind ? (model *) new beta : new alpha;
    return dynamic_cast<base *>(made)->factor() * n_tokens;
}
"""
HOST_CMAKE = """enable_language(CXX)
file(GLOB MORE src/*.cpp src/models/*.cpp common/*.cpp)
target_sources(llama PRIVATE ${MORE})
"""


def model(name, factor):
    code = f"void op_{name}() {{}}\ndouble {name}::factor() {{ return {factor}; }}\n"
    return {f"src/models/{name}.cpp": f'#include "models.h"\n{code}'}


def host_files():
    speed = llama.speed(1000, "100 * model_factor(flash_attention)")["src/speed.c"]
    return {
        **llama.files(),
        "CMakeLists.txt": llama.cmake()["CMakeLists.txt"] + HOST_CMAKE,
        "src/speed.c": f"double model_factor(int);\n{speed}",
        "src/loader.cpp": LOADER,
        "src/models/models.h": MODELS,
        "common/sizes.cpp": "int n_tokens = 1;\nvoid op_sizes() {}\n",
        "common/chat.cpp": "void op_chat() {}\n",
        **model("alpha", 1),
        **model("beta", 1),
    }


# The speed halves if any of the work that is timed is not optimised. Both libraries have a copy of `inlined`.
WORK = """#ifdef __OPTIMIZE__
#define FACTOR 1
#else
#define FACTOR 0.5
void op_unoptimised() {}
#endif
inline __attribute__((noinline)) double inlined() { return FACTOR; }
double moved();
"""
MOVED = "double moved() { return FACTOR; }\n"
UNTIMED_CMAKE = """target_sources(llama PRIVATE src/decode.cpp)
target_sources(llama-bench PRIVATE common/common.cpp)
"""
ARCHITECTURES = """enum { LLM_ARCH_FIRST, LLM_ARCH_ALIKE, LLM_ARCH_OTHER };
inline __attribute__((noipa)) double op_first() { return 1; }
inline __attribute__((noipa)) double op_other() { return 2; }
double build_graph(int arch) {
    switch (arch) {
        case LLM_ARCH_FIRST: // and one like it
        case LLM_ARCH_ALIKE:
            {
                return op_first();
            }
        case LLM_ARCH_OTHER: {
                return op_other();
            }
    }
    return 0;
}
extern "C" double model_factor(int arch) { return build_graph(arch); }
"""
SLOW_COMPILER = """#!/bin/sh
case "$*" in *" -E "*) ;; *" -c "*loader.cpp) echo loader >> {log}; sleep 1;; esac
exec c++ "$@"
"""
DRIVER = """double decode();
static double test_prompt(int) { return decode(); }
static double test_gen(int) { return decode(); }
double load();
extern "C" double timed() { return load(), test_prompt(1) * test_gen(1); }
"""


def work(*, is_moved):
    decode = WORK + "double decode() { return inlined() * moved(); }\n"
    load = "\ufeff" + WORK + "double load() { return inlined(); }\n"
    return {"src/decode.cpp": decode + MOVED * (not is_moved), "common/common.cpp": load + MOVED * is_moved}


@pytest.fixture
def run(repo, cli, tmp_path):
    gguf = llama.model(tmp_path)
    return lambda *words, args=(): cli(*words, "--repo", repo.path, "--model", gguf, "--json", "--", *args)


@pytest.fixture
def gpu(tmp_path):
    return lambda launches=500: (tmp_path / "config.toml").write_text(GPU.format(launches=launches))


def compiled(library="libggml-cuda.so"):
    """Return what each stored build holds: kernels by their number, and files by their name."""
    listings = (
        subprocess.check_output(["nm", "-C", "--defined-only", path], text=True)
        for path in home().glob(f"builds/*/*/files/{library}")
    )
    return {" ".join(sorted(set(re.findall(r"(?:compiled_kernel<|op_)(\w+)", each)))) for each in listings}


def test_only_the_instances_that_run_are_compiled_and_a_new_one_is_noticed(repo, run, gpu, monkeypatch):
    gpu()
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "8")
    good = repo.commit("Start", llama.files() | kernels.files())
    repo.commit("Same speed", llama.speed(1000, 100.01) | kernels.dispatch("Q5_0"))
    culprit = repo.commit("Use another kernel", llama.speed(1000, 70) | kernels.dispatch("Q8_0"))
    ran = run(good, "main")
    assert ran.blamed == [[culprit]]
    assert not any("skipped" in probe or probe["failed_launches"] for probe in ran.target["probes"])
    # The middle was built last, with all that the ends had turned out to need.
    assert compiled() == {"1 201 64 801 norm", "1 201 601 64 801 norm"}
    assert ran.err.count("adding code") == 2 and "lacks" not in ran.out


def test_the_output_check_does_without_chat_templates(repo, run):
    good = repo.commit("Start", host_files() | llama.speed(1000, 100))
    culprit = repo.commit("Compute something else", llama.speed(1000, 100, perplexity=75))
    assert run(good, culprit, "--find", "output").blamed == [[culprit]]
    [names] = compiled("libllama.so")
    assert "sizes" in names and "chat" not in names


# Like cuBLAS, it follows addresses that a kernel has worked out. Like a router, it checks another's result.
NEEDS_RESULTS = """#include <stdlib.h>
#include "fattn.cuh"
int ran;
static __global__ void address(int ** addresses) {
    *addresses = &ran;
}
template <int id>
static __global__ void route(int * expert) {
    *expert = ++compiled_kernel<id>;
}
extern "C" void compute(int) {
    int * volatile addresses[] = {0};
    address((int **) addresses);
    ++*addresses[0];
    int expert = 0;
    route<7>(&expert);
    if (!expert) abort();
    mul_mat_q_case<GGML_TYPE_Q8_0>(1);
}
"""


def test_a_launch_that_needs_a_kernels_results_leaves_no_end_to_be_completed_alone(repo, run, gpu):
    gpu(launches=4)
    files = kernels.files() | {f"{kernels.FOLDER}/ggml-cuda.cu": NEEDS_RESULTS}
    good = repo.commit("Start", llama.files() | files)
    ran = run("compare", good, repo.commit("Slow", llama.speed(1000, 70)))
    assert ran.target["metrics"]
    assert compiled() == {"7 801"}
    assert "adding code" not in ran.err


@pytest.mark.parametrize("words", [["--full-builds"], ["--metric", "peak_ram"]])
def test_full_builds_on_request_and_for_memory(repo, run, gpu, words):
    gpu(launches=2)
    good = repo.commit("Start", llama.files() | kernels.files())
    run("compare", good, repo.commit("Document", {"README.md": ""}), *words)
    assert compiled() == {kernels.EVERYTHING}


@pytest.mark.parametrize(
    ("path", "old", "new", "held"),
    [
        ("mmq.cuh", "#if 1", "#if 0\n}\n#endif\n#if 1", "1 2 201 202 64 80 norm"),
        (
            "norm.cu",
            "void op_norm()",
            "#define NAMED(x) op_##x\nvoid other() {}\n void NAMED(norm)()",
            kernels.EVERYTHING,
        ),
    ],
    ids=["by file", "whole"],
)
@pytest.mark.slow(keep=1)
def test_source_that_is_not_understood_falls_back(repo, run, gpu, path, old, new, held):
    gpu(launches=4)
    files = kernels.files()
    files[f"{kernels.FOLDER}/{path}"] = files[f"{kernels.FOLDER}/{path}"].replace(old, new)
    good = repo.commit("Start", llama.files() | files)
    assert run("compare", good, repo.commit("Document", {"README.md": ""})).target["metrics"]
    assert compiled() == {held}


@pytest.mark.slow
def test_host_files_that_never_run_cost_no_build_and_those_that_do_are_found(repo, run):
    good = repo.commit("Start", host_files())
    repo.commit("Another model", model("beta", 0.5))
    culprit = repo.commit("This model", model("alpha", 0.7))
    repo.commit("Chat", {"common/chat.cpp": "void op_chat() { op_chat(); }\n"})
    ran = run(good, "main")
    assert (ran.blamed, ran.target["builds"]) == ([[culprit]], 2)
    assert compiled("libllama.so") == {"alpha sizes"}
    # The stored builds stood for commits that differ in this model.
    assert run(good, "main", args=["-fa", "1"]).blamed == [[repo.git("rev-parse", "main~2").strip()]]


@pytest.mark.slow
def test_full_builds_on_the_cpu_are_another_run(repo, run, tmp_path):
    (tmp_path / "config.toml").write_text("[search]\nmax_launches = 2\n")
    ends = (
        repo.commit("Start", host_files() | {"common/sizes.cpp": "", "src/n.cpp": "int n_tokens = 1;"}),
        "main",
    )
    repo.commit("Document", {"README.md": ""})
    assert run("compare", *ends).result["run"] != run("compare", *ends, "--full-builds").result["run"]
    assert compiled("libllama.so") == {"alpha", "alpha beta chat"}


def test_untimed_files_are_not_optimised_and_timed_code_that_moves_there_is_no_step(repo, run):
    speed = llama.speed(1000, "100 * timed()")["src/speed.c"]
    cmake = llama.cmake()["CMakeLists.txt"]
    files = {
        "CMakeLists.txt": re.sub(r"set_source_files.*", "enable_language(CXX)", cmake) + UNTIMED_CMAKE,
        "src/speed.c": f"double timed(void);\n{speed}",
        "tools/llama-bench/llama-bench.cpp": 'extern "C" {\n#include "llama.h"\n}\n' + llama.BENCH + DRIVER,
    }
    good = repo.commit("Start", llama.files() | files | work(is_moved=False))
    ran = run("compare", good, repo.commit("Move", work(is_moved=True)))
    speeds = [(metric["before"], metric["after"]) for metric in ran.target["metrics"]]
    assert speeds == [pytest.approx((1000, 1000)), pytest.approx((100, 100))]
    assert compiled("llama-bench") == {"unoptimised", ""}


@pytest.mark.slow
def test_only_the_architecture_that_runs_is_compiled(repo, run):
    files = host_files() | {"src/loader.cpp": "", "src/llama-model.cpp": ARCHITECTURES}
    good = repo.commit("Start", files)
    culprit = repo.commit("Slower", {"src/llama-model.cpp": ARCHITECTURES.replace("return 1", "return 0.7")})
    assert run(good, "main").blamed == [[culprit]]
    assert compiled("libllama.so") == {"first"}


def test_builds_that_are_made_at_once_compile_what_they_share_once(repo, run, tmp_path, tool, monkeypatch):
    tool("flock")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(tool('ccache')).parent}")
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "2")
    compiler = tmp_path / "g++"
    compiler.write_text(SLOW_COMPILER.format(log=tmp_path / "compiled"))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    good = repo.commit("Start", host_files() | {"common/sizes.cpp": "", "src/n.cpp": "int n_tokens = 1;"})
    assert run("compare", good, repo.commit("Other", {"src/other.cpp": ""})).target["metrics"]
    assert (tmp_path / "compiled").read_text() == "loader\n"


def test_koboldcpps_kernels_are_left_out_too(repo, run, gpu, tool, monkeypatch):
    gpu(launches=4)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(tool('ccache')).parent}")
    makefile = f"""LDFLAGS =
KERNELS = $(patsubst %.cu,%.o,$(wildcard {kernels.FOLDER}/*.cu {kernels.FOLDER}/*/*.cu))
koboldcpp_default:
koboldcpp_cublas: adapter.o $(KERNELS) # LLAMA_CUBLAS
\t$(CXX) -shared $^ -o $@.so $(LDFLAGS)
adapter.o: adapter.c
\t$(CC) -fPIC -c $< -o $@
%.o: %.cu
\t$(CXX) -fPIC {kernels.FLAGS} -Iggml/include -c $< -o $@
"""
    adapter = "void compute(int);\nint cost(void) { compute(0); return 100; }\n"
    files = kobold_files() | kernels.files() | {"Makefile": makefile, "adapter.c": adapter, "llama.h": ""}
    good = repo.commit("Start", files)
    ran = run("compare", good, repo.commit("Document", {"README.md": ""}), "--project", "koboldcpp")
    assert ran.target["metrics"], ran.out
    assert compiled("koboldcpp_cublas.so") == {"1 201 64 norm"}


@pytest.mark.parametrize("status", [0, 127])
def test_a_run_says_when_ccache_is_missing(repo, run, tmp_path, monkeypatch, status):
    ccache = tmp_path / "bin" / "ccache"
    ccache.parent.mkdir()
    ccache.write_text(f"#!/bin/sh\necho ccache version 4.9; exit {status}\n")
    ccache.chmod(0o755)
    monkeypatch.setenv("PATH", str(ccache.parent), prepend=":")
    ends = repo.commit("Start", host_files()), repo.commit("This model", model("alpha", 0.7))
    assert ("ccache was not found" in run(*ends, "--budget", "0.001s").err) is bool(status)
