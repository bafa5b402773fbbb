"""Each shipped config finds a planted regression in a stand-in for its project."""

import json
import os
import sys
from pathlib import Path

import pytest

from perfbisect.cli.main import main
from perfbisect.config import load_config
from perfbisect.errors import Broken
from perfbisect.system.shell import Shell
from perfbisect.workloads.command import launch_command

EXAMPLES = Path(__file__).parent.parent / "examples"
HARNESS = "vision/classification_and_detection"


@pytest.fixture(autouse=True)
def own_tools(monkeypatch):
    """The configs call python3 and cmake: those of this environment."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def bisect(repo, capsys):
    def run(example, history):
        commits = [repo.commit(f"Change {number}", files) for number, files in enumerate(history)]
        options = ["--repo", str(repo.path), "--config", str(EXAMPLES / example), "--json"]
        status = main([commits[0], commits[-1], *options])
        printed = capsys.readouterr()
        assert status == 0, printed
        (target,) = json.loads(printed.out)["targets"]
        return commits, target

    return run


def blamed(target):
    return {(finding["metric"], *finding["commits"]) for finding in target["findings"]}


def hgemm(tflops):
    script = f"""#!/bin/sh
echo 'gridDim (32 32) blockdim (64 4)'
echo 'TBlockX, TBlockY, MatM, MatN, MatK, elapsedMs, Problem Size(GFlops), TFlops/s'
echo '64, 4, 4096, 4096, 4096, 1.5, 137.439, {tflops}'
echo Finished!
"""
    return {"perf_hgemm": script}


def test_rocwmma(bisect):
    cmake = """cmake_minimum_required(VERSION 3.14)
project(stand_in NONE)
if(ROCWMMA_BUILD_SAMPLES)
  add_custom_target(perf_hgemm COMMAND mkdir -p samples COMMAND cp ${CMAKE_SOURCE_DIR}/perf_hgemm samples/)
endif()
"""
    never_ran = hgemm(420000)
    history = [
        {"CMakeLists.txt": cmake} | hgemm(90.1),
        hgemm(90.2),
        never_ran,
        hgemm(90.3),
        *map(hgemm, (61, 61.1)),
    ]
    commits, target = bisect("rocwmma.toml", history)
    assert blamed(target) == {("hgemm", commits[4])}
    assert (target["findings"][0]["before"], target["findings"][0]["after"]) == pytest.approx((90.3, 61))


def gemm_table(transposed_cost, version):
    """In the layout of the NVIDIA program."""
    rows = [
        f"{m:7}{n:7}{m:7}{a_t:7}{0:7}{'half':>13}{m * n // 100 * (transposed_cost if a_t else 10):20}"
        for m in (1024, 2560)
        for n in (16, 64, 7000, 48000)
        for a_t in (0, 1)
    ]
    header = "    m       n      k      a_t     b_t      precision        time (usec) "
    table = "\n".join([f"Running training benchmark {version}", "-" * 88, header, *rows])
    return {"code/nvidia/gemm_bench.sh": f"#!/bin/sh\ncat <<END\n{table}\nEND\n"}


def test_deepbench(bisect, cxx_and_make):
    makefile = {"code/nvidia/Makefile": "gemm:\n\tmkdir -p bin\n\tcp gemm_bench.sh bin/gemm_bench\n"}
    history = [makefile | gemm_table(cost, version) for version, cost in enumerate((10, 10, 14, 14, 14))]
    commits, target = bisect("deepbench.toml", history)
    assert len(target["metrics"]) == 16
    assert blamed(target) == {
        (f"time:m={m},n={n},k={m},a_t=1,b_t=0", commits[2])
        for m in (1024, 2560)
        for n in (16, 64, 7000, 48000)
    }


def test_deepbench_reads_the_amd_layout_too(tmp_path):
    header = "    m       n      k      a_t     b_t      time (usec) "
    (tmp_path / "table").write_text(f"{header}\n     35    700   2048      t      n          212\n")
    table = load_config(EXAMPLES / "deepbench.toml").workload.model_copy(update={"command": "cat table"})
    values = launch_command(table, tmp_path, Shell(), 20, ()).values
    assert {name: value.amount for name, value in values.items()} == {
        "time:m=35,n=700,k=2048,a_t=t,b_t=n": 212
    }


def harness(delay):
    pytest.importorskip("mlperf_loadgen")
    source = (Path(__file__).parent / "support" / "mlperf_harness.py").read_text()
    return {f"{HARNESS}/python/main.py": source, f"{HARNESS}/user.conf": str(delay)}


@pytest.mark.parametrize(
    ("example", "metrics"),
    [
        ("mlperf-offline.toml", {"throughput"}),
        ("mlperf-server.toml", {"latency:percentile=50", "latency:percentile=99"}),
    ],
)
@pytest.mark.slow
def test_mlperf(bisect, example, metrics):
    commits, target = bisect(example, [harness(0.025), {}, harness(0.1), {}])
    assert blamed(target) == {(metric, commits[2]) for metric in metrics}


@pytest.mark.parametrize(
    ("example", "args"),
    [
        ("mlperf-offline.toml", ["--time", "60000", "--qps", "1"]),
        ("mlperf-server.toml", ["--max-latency", "0.001"]),
    ],
)
def test_an_invalid_mlperf_run_is_a_failure(repo, example, args):
    repo.commit("Add the harness", harness(0.025))
    table = load_config(EXAMPLES / example).workload
    assert launch_command(table, repo.path, Shell(), 60, ()).values
    with pytest.raises(Broken, match="Result is : VALID") as failure:
        launch_command(table, repo.path, Shell(), 60, args)
    assert "Result is : INVALID" in failure.value.log
