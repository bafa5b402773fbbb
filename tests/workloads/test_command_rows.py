"""Which rows are metrics, and which repeat one another."""

import json
import random
from statistics import median

import pytest

from perfbisect.errors import Broken
from tests.support.metrics import read_values

NAMED = r"^(?P<name>\S+) +(?P<value>[0-9.]+)"
TIME = r"time: +(?P<value>[0-9.]+)"


def amounts(text, **metric):
    text = text if isinstance(text, str) else json.dumps(text)
    values = read_values(text, unit="ms", **metric)
    return {name.removeprefix("m").removeprefix(":"): value.amount for name, value in values.items()}


def google(name, times, aggregates):
    common = {"run_name": name, "threads": 1, "time_unit": "ms"}
    rows = [
        {"name": name, "run_type": "iteration", "repetition_index": index, "real_time": time, **common}
        for index, time in enumerate(times)
    ]
    for statistic, time in aggregates.items():
        fields = {"name": f"{name}_{statistic}", "run_type": "aggregate", "aggregate_name": statistic}
        rows.append({**fields, "real_time": time, **common})
    return rows


@pytest.mark.parametrize(
    "spread", ["stddev", "cv", "mad", "variance", "error", "StdDev", "std_dev", "iqr", "BigO", "RMS", "sem"]
)
@pytest.mark.parametrize("separator", "_/:.-")
def test_a_spread_row_is_no_metric(spread, separator):
    text = f"BM_x{separator}mean 10\nBM_x{separator}{spread} 1\n"
    assert amounts(text, pattern=NAMED) == {f"name=BM_x{separator}mean": 10}


def test_a_spread_under_its_own_label_or_key_is_no_metric():
    text = "a mean: 10\na Std Dev: 1\na error: 2\n"
    assert amounts(text, pattern=r"^a (?P<stat>.+): (?P<value>\d+)") == {"stat=mean": 10}
    assert amounts({"mean": 10, "stddev": 0.5, "unit": "ms"}, json="*") == {"key=mean": 10}


@pytest.mark.parametrize("name", ["parse_error", "sort/std", "rms_norm", "BM_variance", "error_path", "std"])
def test_a_benchmark_that_only_sounds_like_a_spread_is_kept(name):
    assert amounts(f"parse 1\n{name} 2\nload 3", pattern=NAMED)[f"name={name}"] == 2


def test_an_error_beside_every_row_is_a_spread():
    assert amounts("a 10\na_error 1\nb 20\nb_error 2", pattern=NAMED) == {"name=a": 10, "name=b": 20}


def test_units_of_several_kinds_still_label_their_rows():
    found = amounts("BenchmarkX 100 12 ms/op 64 B/op", pattern=r"(?P<value>\d+) (?P<unit>\S+/op)")
    assert found == {"unit=ms/op": 12, "unit=B/op": 64}


def test_rows_of_json_are_named_by_the_first_field_that_tells_them_apart():
    rows = [{"name": name, "family_index": index, "t": index + 1} for index, name in enumerate("ab")]
    assert amounts(rows, json="*.t") == {"name=a": 1, "name=b": 2}
    assert amounts([{"simd": True, "t": 1}, {"simd": False, "t": 2}], json="*.t") == {
        "simd=True": 1,
        "simd=False": 2,
    }
    rows = [{"name": "a", "bytes": size, "t": size} for size in (64, 1000)]
    assert amounts(rows, json="*.t", labels=["name"]) == {"name=a,bytes=64": 64, "name=a,bytes=1000": 1000}


def test_a_config_that_selects_only_a_spread_gets_it():
    assert amounts("a_stddev 2", pattern=r"^(?P<name>\w+_stddev) (?P<value>\d)") == {"name=a_stddev": 2}


def test_google_benchmark_says_which_rows_are_aggregates():
    rows = google("BM_stddev", [1, 2, 9], {"mean": 4, "median": 2, "stddev": 4.4, "cv": 1.1, "own": 7})
    assert amounts(rows, json="*.real_time", labels=["name"]) == {
        "name=BM_stddev": 2,
        "name=BM_stddev_mean": 4,
        "name=BM_stddev_median": 2,
    }
    assert amounts(rows, json="*.real_time", labels=["run_name"]) == {"run_name=BM_stddev": 2}
    assert amounts(rows, json="*.real_time") == {"": 2}
    assert amounts(rows[3:], json="*.real_time") == {"": 2}


def test_aggregates_never_move_the_median_of_repetitions():
    chance = random.Random(4)
    for _ in range(100):
        times = {name: chance.sample(range(1, 999), chance.randrange(2, 6)) for name in ("BM_a/8", "BM_a/64")}
        rows = []
        for name, repeated in times.items():
            statistics = chance.sample(["mean", "median", "stddev", "cv", "max"], chance.randrange(6))
            rows += google(name, repeated, {statistic: chance.randrange(999) for statistic in statistics})
        chance.shuffle(rows)
        expected = {f"run_name={name}": median(repeated) for name, repeated in times.items()}
        assert amounts(rows, json="*.real_time", labels=["run_name"]) == expected
        console = "".join(f"{row['name']} {row['real_time']} ms\n" for row in rows)
        assert amounts(console, pattern=r"^(?P<run_name>BM_a/\d+)\S* (?P<value>\d+)") == expected
        assert sorted(amounts(console, pattern=r" (?P<value>\d+) ms").values()) == sorted(expected.values())


JMH = [
    {"benchmark": "hash", "params": {"size": size}, "primaryMetric": {"score": score, "scoreUnit": "ms/op"}}
    for size, score in (("1", 10), ("2", 20), ("3", 60))
]


@pytest.mark.parametrize("labels", [["benchmark", "params.size"], ["benchmark"]])
def test_rows_that_differ_in_a_nested_field_stay_apart(labels):
    assert amounts(JMH, json="*.primaryMetric.score", labels=labels) == {
        "benchmark=hash,params.size=1": 10,
        "benchmark=hash,params.size=2": 20,
        "benchmark=hash,params.size=3": 60,
    }


def test_a_label_that_is_nowhere_is_refused_with_those_that_exist():
    with pytest.raises(Broken, match=r"`size`.*params\.size"):
        amounts(JMH, json="*.primaryMetric.score", labels=["benchmark", "size"])


def test_a_label_may_have_a_dot_or_be_in_some_rows_only():
    rows = [{"a.b": "x", "t": 1}, {"a.b": "y", "args": [7], "t": 2}]
    assert amounts(rows, json="*.t", labels=["a.b", "args.0"]) == {"a.b=x": 1, "a.b=y,args.0=7": 2}


@pytest.mark.parametrize(
    ("text", "pattern", "expected"),
    [
        ("encode time: 1\ndecode time: 5\nencode time: 3", TIME, {"row=encode": 2, "row=decode": 5}),
        ("warmup time: 9\ntime: 1", TIME, {"row=warmup": 9, "": 1}),
        ("size=8 time: 1\nsize=64 time: 5", TIME, {"size=8": 1, "size=64": 5}),
        ("sort 64 time: 1\nsort 128 time: 5", TIME, {"sort=64": 1, "sort=128": 5}),
        ("fib 20   time: 1\nfib 25   time: 5", TIME, {"fib=20": 1, "fib=25": 5}),
        ("sort\n  time: 1\nhash\n  time: 5", TIME, {"row=sort": 1, "row=hash": 5}),
        (
            "Benchmark 1: a\n  Time (mean ± σ): 1 ms\nBenchmark 2: a\n  Time (mean ± σ): 5 ms",
            r"σ\): (?P<value>\d+)",
            {"Benchmark=1": 1, "Benchmark=2": 5},
        ),
        (
            "pkg: a\nBenchmarkX-8\t100\t1 ms/op\npkg: b\nBenchmarkX-8\t200\t5 ms/op",
            r"(?P<value>\d+) ms/op",
            {"row=a": 1, "row=b": 5},
        ),
        (
            "Benchmark  (size)  Mode  Score\nB.hash          1  avgt      1\nB.hash         10  avgt      5",
            r"avgt +(?P<value>\d+)",
            {"size=1": 1, "size=10": 5},
        ),
    ],
)
def test_different_things_under_one_name_are_told_apart(text, pattern, expected):
    assert amounts(text, pattern=pattern) == expected


@pytest.mark.parametrize(
    "line",
    [
        "time: {time}",
        "run {index}: time: {time} ms",
        "run{index} time: {time}",
        "iter={index} time: {time}",
        "[{index}/3] time: {time}",
        "2025-01-02 12:00:0{index}.5 INFO time: {time}",
        "Round #{index}\n  time: {time}",
        "load: {noise} ms, tokens={noise} time: {time} ms ({noise} t/s)",
        "/tmp/work{noise} a1b2c3d{index} time: {time}",
        "BenchmarkX-8 {noise} time: {time}",
        "time: {time} ms\naverage time: {noise} ms\nmax time: {noise} ms\nstandard deviation of time: 1",
    ],
)
def test_true_repetitions_give_their_median(line):
    lines = [line.format(index=index, time=time, noise=100 + time) for index, time in enumerate([9, 1, 2])]
    assert amounts("\n".join(lines), pattern=TIME) == {"": 2}


def test_true_repetitions_in_json_give_their_median():
    rows = [
        {"run": index, "id": f"a1b2c3d{index}", "date": f"2025-01-0{index}", "iterations": time, "t": time}
        for index, time in enumerate([9, 1, 2])
    ]
    assert amounts(rows, json="*.t") == {"": 2}


def test_a_zero_is_no_reading():
    assert amounts("a 5\nb 0.00\nc 0\nc 4\nd ≈ 10⁻⁴", pattern=r"^(?P<r>\w) \D*(?P<value>[\d.]+)") == {
        "r=a": 5,
        "r=c": 4,
    }
    with pytest.raises(Broken, match="zero"):
        amounts("a 0\nb 0.0", pattern=NAMED)
