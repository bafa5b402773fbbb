"""A stand-in for MLPerf's ResNet-50 harness: the real LoadGen around a model that only waits.

The tests commit this file to a repository, beside a user.conf that holds the model's delay.
"""

import argparse
import os
import queue
import threading
import time
from pathlib import Path

import mlperf_loadgen as loadgen

parser = argparse.ArgumentParser()
for option in ("--profile", "--scenario", "--model", "--dataset-path", "--cache_dir", "--output"):
    parser.add_argument(option, required=True)
for option in ("--time", "--qps", "--max-latency"):
    parser.add_argument(option, type=float)
args = parser.parse_args()
delay = float(Path("user.conf").read_text())
issued = queue.SimpleQueue()


def answer():
    while True:
        due, samples = issued.get()
        time.sleep(max(0, due - time.monotonic()))
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(sample.id, 0, 0) for sample in samples])


# Time runs a thousand times as fast, so --time 20 is 20 ms.
settings = loadgen.TestSettings()
settings.scenario = getattr(loadgen.TestScenario, args.scenario)
settings.mode = loadgen.TestMode.PerformanceOnly
settings.min_duration_ms = int(args.time)
settings.min_query_count = 500
settings.offline_expected_qps = settings.server_target_qps = args.qps * (
    1 if args.max_latency is None else 1000
)
settings.server_target_latency_ns = int((args.max_latency or 0) * 1e9)

Path(args.output).mkdir(exist_ok=True)
os.chdir(args.output)
threading.Thread(target=answer, daemon=True).start()
system = loadgen.ConstructSUT(lambda samples: issued.put((time.monotonic() + delay, samples)), lambda: None)
library = loadgen.ConstructQSL(16, 16, lambda _: None, lambda _: None)
log = loadgen.LogSettings()
log.enable_trace = False
loadgen.StartTestWithLogSettings(system, library, settings, log)
loadgen.DestroyQSL(library)
loadgen.DestroySUT(system)
