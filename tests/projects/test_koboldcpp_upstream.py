"""The llama-bench command that stands for a KoboldCpp launch."""

import pytest

from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.koboldcpp.upstream import merged_llama_cpp
from perfbisect.system import host
from tests.support import llama_standin as llama
from tests.support.kobold_standin import FLASH_ATTENTION, TODAY, kobold_files, script
from tests.support.serving import workload_for

LATER_FLAGS = ("-ub", "-mmp", "-ctk", "-ctv", "-dio", "-d")
BENCH = llama.BENCH + "".join(f'if (arg == "{flag}") {{ ++i; }} else ' for flag in LATER_FLAGS)
ADAPTER = """if(desiredBlasBatchSize<=0) { desiredBlasBatchSize = 1; }
llama_ctx_params.n_ubatch = kcpp_data->n_ubatch; model_params.use_direct_io = false;"""
MORE = 'parser.add_argument("--quantkv")\nparser.add_argument("--blasthreads")\n'


@pytest.fixture
def bench_for(repo):
    def translate(metric, args="", adapter=ADAPTER, options=FLASH_ATTENTION + TODAY):
        repo.commit("Start", llama.files() | {"tools/llama-bench/llama-bench.cpp": BENCH})
        repo.git("branch", "upstream")
        own = {"koboldcpp.py": script(MORE + options), "gpttype_adapter.cpp": adapter}
        parent = repo.commit("Fork", kobold_files() | own)
        repo.git("checkout", "-q", "upstream")
        repo.commit("Tune", llama.speed(1, 1))
        repo.git("checkout", "-q", "main")
        merge = repo.merge("upstream")
        server = workload_for(KoboldServer, repo, args)
        merged = merged_llama_cpp(server, parent, [merge], metric, {"threads": "3"})
        words = merged.benchmark.describe(merged.bad).split()[3:]
        return merged.metric, dict(zip(words[::2], words[1::2], strict=True))

    return translate


def test_generation_runs_at_the_prompts_depth_with_todays_defaults(bench_for):
    metric, flags = bench_for("tg32", "--quantkv 1 --blasthreads 8")

    assert metric == "tg32 @ d128"
    assert flags.items() >= {"-p": "0", "-n": "32", "-d": "128", "-t": "3", "-ub": "512"}.items()
    assert flags.items() >= {"-fa": "1", "-mmp": "0", "-dio": "0", "-ctk": "q8_0", "-ctv": "q8_0"}.items()


def test_the_prompt_has_its_own_threads_and_batch(bench_for):
    metric, flags = bench_for("pp128", "--blasthreads 8 --blasbatchsize -1")

    assert metric == "pp128" and "-d" not in flags
    assert flags.items() >= {"-p": "128", "-n": "0", "-t": "8", "-b": "1", "-ub": "1"}.items()


def test_a_pipeline_doubles_the_logical_batch(bench_for):
    pipeline = 'parser.add_argument("--nopipelineparallel", action="store_true")'

    _, flags = bench_for("pp128", adapter=ADAPTER + "kcpp_data->n_batch *= 2;", options=pipeline)

    assert (flags["-b"], flags["-ub"]) == ("1024", "512")


def test_old_defaults_are_pinned_too(bench_for):
    _, flags = bench_for("pp128", "--quantkv 2", adapter="int bbs = blasbatchsize;", options=FLASH_ATTENTION)

    batch = "512" if host.IS_MACOS else "8"
    assert flags.items() >= {"-fa": "0", "-mmp": "1", "-ctk": "q4_0", "-b": batch}.items()
    assert flags.keys().isdisjoint({"-ctv", "-ub", "-dio"})


@pytest.mark.slow
@pytest.mark.usefixtures("cxx_and_make")
def test_the_search_upstream_goes_on_while_one_commit_explains_too_little(repo, cli, tmp_path):
    llama.start(repo)
    repo.git("branch", "upstream")
    good = repo.commit("Fork", kobold_files(cost=100))
    repo.git("checkout", "-q", "upstream")
    larger = repo.commit("Rework", llama.speed(1000, 60))
    smaller = repo.commit("Rework again", llama.speed(1000, 42))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "upstream")
    repo.commit("Merge upstream", kobold_files(cost=240))

    ran = cli(
        good, "main", "--metric", "tg32", "--repo", repo.path, "--model", llama.model(tmp_path), "--json"
    )

    (finding,) = ran.target["findings"]
    assert finding["upstream"]["commits"] == [larger]
    assert any(smaller[:9] in note for note in finding["notes"])
