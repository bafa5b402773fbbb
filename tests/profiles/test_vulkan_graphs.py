"""The timed graphs of ggml's Vulkan log are the same whenever its lines arrive."""

import random
import sys

import pytest

from perfbisect.profiles.vulkan import TimingLog, read_log
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Timed


def graph(tokens, products=7, mark="ROPE"):
    """`mark` is an operation that the test looks for."""
    kind = "MUL_MAT_VEC" if tokens <= 8 else "MUL_MAT"
    return (
        f"Vulkan Timings:\n{kind} q4_0 m=64 n={tokens} k=64: {products} x 10 us = 70 us\n"
        f"MUL_MAT_ID q4_0 m=64 n=4 k=64 n_expert=8: 9 x 1 us\n{mark}: 1 x 5 us = 5 us\nTotal time: 84 us.\n"
    )


def timed(tokens, products=7):
    return graph(tokens, products, mark="TIMED")


@pytest.mark.parametrize(
    ("log", "stretch", "metric"),
    [
        ([graph(1)] * 3 + [timed(1)] * 4, Timed(1, 4), "tg2"),
        ([graph(512), graph(88)] * 2 + [timed(512), timed(88)] * 2, Timed(1, 1200), "pp600"),
        ([graph(1), graph(1, 8)] * 3 + [timed(1), timed(1, 8)] * 4, Timed(1, 4), "tg2"),
        ([graph(64), graph(64, 4)] * 2 + [timed(64), timed(64, 4)] * 2, Timed(1, 128), "pp64"),
        ([graph(32), graph(1), graph(1)] + [timed(32), timed(1), timed(1)] * 2, Timed(1, 68), "pp32+tg2"),
        ([graph(512), graph(1), timed(1), timed(1)], Timed(1, 2), "tg2 @ d512"),
        (
            ["Vulkan Timings:\nADD: 1 x 1 us\n"] + ["Vulkan Timings:\nTIMED: 50 x 1 us\n"] * 2,
            Timed(1, 100, "run"),
            "ADD",
        ),
        ([graph(16), graph(1), timed(64), *[graph(1)] * 70], Timed(1, 64, over_by=5), "pp64"),
        ([graph(64), graph(1), *[timed(1)] * 8, graph(64)], Timed(1, 8, over_by=5), "tg8"),
        ([graph(64), graph(1), timed(3), timed(1), timed(1), timed(3)], Timed(1, 6, over_by=5), "tg6"),
    ],
    ids=[
        "tokens",
        "batches",
        "two GPUs",
        "two GPUs' prompts",
        "both",
        "depth",
        "ops",
        "a request",
        "its tokens",
        "drafts",
    ],
)
def test_the_timed_graphs_are_found_by_count(log, stretch, metric):
    chance = random.Random(1)
    for _ in range(20):
        arrivals = sorted(chance.uniform(0, 10) for _ in log)
        trace = read_log([(arrival, text.encode()) for arrival, text in zip(arrivals, log, strict=True)])
        calls = trace.by_name(trace.count, trace.within(stretch, metric))
        every = trace.by_name(trace.count, trace.count > 0)
        assert calls["TIMED"] == every["TIMED"]
        assert calls.keys().isdisjoint({"ROPE", "ADD"})


def test_a_later_wave_of_short_prompts_is_not_the_timed_one():
    log = [graph(16), timed(128), graph(16), graph(2), graph(2)]
    trace = read_log([(arrival, text.encode()) for arrival, text in enumerate(log)])
    calls = trace.by_name(trace.count, trace.within(Timed(1, 128, over_by=1.5), "pp64"))
    assert "TIMED" in calls and "ROPE" not in calls


def test_other_output_that_comes_amid_a_graph_does_not_cut_it(tmp_path):
    program = f"""
import sys, time
for line in {timed(1)!r}.splitlines():
    for text, stream in (line, sys.stderr), ("[", sys.stdout):
        print(text, file=stream, flush=True)
        time.sleep(0.01)
"""

    def launch(shell):
        return shell.run([sys.executable, "-c", program], tmp_path, timeout=60)

    _, trace = TimingLog(Shell(), tmp_path).trace(None, launch, Shell())
    assert list(trace.count) == [7, 9, 1]
