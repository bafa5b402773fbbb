"""Harnesses rescale their figures, so a number is read together with its unit."""

import json
import random
from decimal import Decimal

import pytest

from perfbisect.errors import Broken
from tests.support.metrics import read_values

AFTER = r"result: +(?P<value>[0-9.]+)"


@pytest.mark.parametrize(
    "pattern",
    [
        AFTER,
        r"result: +(?P<value>\S+)",
        AFTER + r" ?\S+",
        AFTER + r" ?(?P<unit>.+)",
        AFTER + r" ?(?P<unit>[^\s/]*)",
    ],
)
@pytest.mark.parametrize(
    ("printed", "unit", "amount"),
    [
        ("250.0 us", "ms", 0.25),
        ("250µs", "ms", 0.25),
        ("250 μs", "ns", 250_000),
        ("250 ps", "ns", 0.25),
        ("1.5 sec", "ms", 1500),
        ("1.5 Seconds", "msec", 1500),
        ("2 min", "s", 120),
        ("1m2.5s", "s", 62.5),
        ("1 min 30 s", "ms", 90_000),
        ("1h2m", "s", 3720),
        ("3 [us]", "ns", 3000),
        ("3 (ms)", "us", 3000),
        ("1.5e3 us", "ms", 1.5),
        ("12 us/op", "ns", 12_000),
        ("12 us", "ns/op", 12_000),
        ("12 ms per token", "t/s", 1000 / 12),
        ("2048 KiB", "MiB", 2),
        ("1.5 GB", "MB", 1500),
        ("1 MiB", "bytes", 2**20),
        ("512 kB/op", "B/op", 512_000),
        ("1.5 GiB/s", "MiB/s", 1536),
        ("800 Mbps", "MB/s", 100),
        ("8 Gbits/sec", "GBps", 1),
        ("413.5Mi/s", "MiB/s", 413.5),
        ("542.073k/s", "items/s", 542_073),
        ("500m/s", "items/s", 0.5),
        ("14.5 Melem/s", "items/s", 14.5e6),
        ("900 Kelem/s", "Melem/s", 0.9),
        ("1.2k ops/s", "ops/s", 1200),
        ("1.2 M ops/s", "kops/s", 1200),
        ("1.2k", "t/s", 1200),
        ("1.2M", "kops/s", 1200),
        ("3 ops/ms", "ops/s", 3000),
        ("4 ms/op", "ops/s", 250),
        ("2.50s/it", "it/s", 0.4),
        ("4.00it/s", "s/it", 0.25),
        ("950 GFLOPS", "TFlops/s", 0.95),
        ("1.2 kHz", "fps", 1200),
        ("2 Gwidgets/s", "Mwidgets/s", 2000),
        ("2 kcycles", "cycles", 2000),
        ("120 requests/min", "rps", 2),
        ("12 Tokens/s", "t/s", 12),
        ("12 T/s", "tokens/s", 12),
        ("12 TPS", "t/s", 12),
        ("12 Messages/s", "items/s", 12),
        ("12 keys/s", "ops/s", 12),
    ],
)
def test_a_unit_after_the_number_is_converted(pattern, printed, unit, amount):
    [(name, value)] = read_values(f"result: {printed}\n", pattern=pattern, unit=unit).items()
    assert (name, value.amount, value.unit) == ("m", pytest.approx(amount), unit)


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("result: 3.0 ± 0.1  us/op", 0.003),
        ("result: 3.0 ±(99.9%) 0.1 us/op [Average]", 0.003),
        ("result: 3.0 +/- 2% us", 0.003),
        ("result: 3.0/4.0/5.0 s", 3000),
        ("result: 3.0 s ± 20 ms", 3000),
        ("result: 3.0 s /     5 runs", 3000),
        ("result: 1,333.5 us, done", 1.3335),
        ("result: 3.0 | s |", 3000),
        ("result: 3.0 min: 2.0", 3),
        ("result: 3.0 s=2", 3),
        ("result: 3.0s: ok", 3000),
        ("result: 3.0 min 2.0 max 4.0", 3),
        ("result: 3.0 samples", 3),
        ("result: 3.0 250 us", 3),
        ("result: 3.0\ns", 3),
    ],
)
def test_only_the_numbers_own_unit_counts(text, amount):
    assert read_values(text, pattern=AFTER, unit="ms")["m"].amount == pytest.approx(amount)


PYTEST_BENCHMARK = """\
Name (time in {0})          Min                   Max            OPS (Kops/s)            Rounds
-----------------------------------------------------------------------------------------------
test_a                  7.8710 (1.0)         35.4030 (1.0)          124.6773 (1.0)        2325

Name (time in ms)          Min                   Max            OPS (Kops/s)            Rounds
-----------------------------------------------------------------------------------------------
test_b                  2.0000 (1.0)          3.0000 (1.0)            0.5000 (1.0)          20
"""


@pytest.mark.parametrize(
    ("text", "pattern", "unit", "amounts"),
    [
        (PYTEST_BENCHMARK.format("us"), r"^(?P<t>test\w+) +(?P<value>[\d.]+)", "us", [7.871, 2000]),
        (PYTEST_BENCHMARK.format("ns"), r"^(?P<t>test\w+) +(?P<value>[\d.]+)", "us", [0.007871, 2000]),
        (
            PYTEST_BENCHMARK.format("us"),
            r"^(?P<t>test\w+).* (?P<value>[\d.]+) \S+ +\d+$",
            "ops/s",
            [124677.3, 500],
        ),
        ("| Command | Mean [s] |\n|:--|--:|\n| `a` | 1.5 ± 0.1 |", r"\| (?P<value>[\d.]+) ±", "ms", [1500]),
        ("load (s)   time\n     1.5    7.0", r"(?P<value>[\d.]+)$", "ms", [7]),
        ("load (s)   time (us)\n     1.5         7.0", r"(?P<value>[\d.]+)$", "ms", [0.007]),
        ('name,real_time,cpu_time,time_unit\n"a,b",1.5,1.4,us', r'",(?P<value>[\d.]+)', "ns", [1500]),
        ("latency (ns) : 1500", r": (?P<value>\d+)", "us", [1.5]),
        ("time_us=1500", r"=(?P<value>\d+)", "ms", [1.5]),
        ("time in ms: 1500", r": (?P<value>\d+)", "s", [1.5]),
        ("real\t1m2.500s", r"\d+m(?P<value>[\d.]+)s", "s", [62.5]),
        ("a time: [2.86 µs 2.87 µs 2.88 µs]", r"\[\S+ \S+ (?P<value>\S+) (?P<u>\w+)", "ns", [2870]),
    ],
)
def test_a_unit_is_found_where_harnesses_put_it(text, pattern, unit, amounts):
    values = read_values(text, pattern=pattern, unit=unit)
    assert [value.amount for value in values.values()] == pytest.approx(amounts)
    assert not any("u=" in name for name in values)


@pytest.mark.parametrize(
    ("document", "path", "unit", "amount"),
    [
        ({"t": "250 us"}, "t", "ms", 0.25),
        ({"t": "1m2s"}, "t", "s", 62),
        ({"real_time": 2, "time_unit": "us", "aggregate_unit": "time"}, "real_time", "ns", 2000),
        ({"items_per_second": 2, "time_unit": "us"}, "items_per_second", "items/s", 2),
        ({"own_counter": 2, "time_unit": "us"}, "own_counter", "ms", 2),
        ({"p": {"score": 2, "scoreUnit": "ops/ms"}}, "p.score", "ops/s", 2000),
        ({"p": {"score": 2, "scoreUnit": "ms/op"}}, "p.score", "ops/s", 500),
        ({"p": {"rawData": [[1, 2, 3]], "scoreUnit": "us/op"}}, "p.rawData.*.*", "ns/op", 2000),
        ({"typical": {"estimate": 2, "unit": "us"}}, "typical.estimate", "ns", 2000),
        ({"unit": "s", "results": [{"mean": 2}]}, "results.*.mean", "ms", 2000),
        ({"throughput": 2, "latency": 3, "unit": "ms"}, "throughput", "ops/s", 2),
    ],
)
def test_a_unit_in_json_is_converted(document, path, unit, amount):
    value = read_values(json.dumps(document), json=path, unit=unit)["m"]
    assert (value.amount, value.unit) == (pytest.approx(amount), unit)


def test_plausible_is_in_the_metrics_unit():
    assert read_values("result: 2500 us", pattern=AFTER, unit="ms", plausible=[1, 10])["m"].amount == 2.5
    with pytest.raises(Broken, match=r"3000 .*plausible"):
        read_values("result: 3 s", pattern=AFTER, unit="ms", plausible=[1, 10])


@pytest.mark.parametrize("unit", ["", "ms"])
def test_repetitions_in_several_units_give_their_median(unit):
    value = read_values("result: 1.10 ms\nresult: 900 us\nresult: 950 us", pattern=AFTER, unit=unit)["m"]
    assert (value.amount, value.unit, value.last_digit) == (0.95, "ms", 0.001)


def test_a_unit_of_another_kind_is_shown_and_never_mixed():
    assert read_values("result: 3 MB", pattern=AFTER, unit="ms")["m"].unit == "MB"
    with pytest.raises(Broken, match=r"`ms`.*`MB`"):
        read_values("result: 3 ms\nresult: 3 MB", pattern=AFTER, unit="ms")


SCALES = [
    {"ps": "1e-12", "ns": "1e-9", "us": "1e-6", "µs": "1e-6", "ms": "1e-3", "s": "1", "min": "60"},
    {"B": "1", "KB": "1e3", "KiB": "1024", "MB": "1e6", "MiB": "1048576", "GiB": "1073741824"},
    {"ops/s": "1", "kops/s": "1e3", "Mops/s": "1e6", "ops/ms": "1e3", "ops/us": "1e6", "G/s": "1e9"},
]


def test_any_number_in_any_unit_keeps_its_worth_and_that_of_its_last_digit():
    chance = random.Random(1)
    for _ in range(500):
        scales = chance.choice(SCALES)
        printed, wanted = chance.choices(list(scales), k=2)
        last_digit = Decimal(10) ** -chance.randrange(4)
        number = chance.randrange(1, 10**5) * last_digit
        written = chance.choice(["{} {}", "{}{}", "{}   {}", "{} ({})", "{} [{}]"]).format(number, printed)
        if chance.random() < 0.5:
            values = read_values(f"result: {written}", pattern=AFTER, unit=wanted)
        else:
            values = read_values(json.dumps({"t": written}), json="t", unit=wanted)
        factor = Decimal(scales[printed]) / Decimal(scales[wanted])
        expected = pytest.approx((float(number * factor), float(last_digit * factor)), rel=1e-9, abs=0)
        assert (values["m"].amount, values["m"].last_digit) == expected, (written, wanted)


def test_a_time_for_each_item_keeps_its_precision_as_a_rate():
    chance = random.Random(2)
    for _ in range(100):
        hundredths = chance.randrange(1, 10**5)
        value = read_values(f"result: {hundredths / 100:.2f} ms/it", pattern=AFTER, unit="it/s")["m"]
        assert value.amount == pytest.approx(10**5 / hundredths)
        assert value.last_digit / value.amount == pytest.approx(1 / hundredths)


def test_any_text_after_a_number_is_read_or_refused():
    chance = random.Random(3)
    pieces = [*' /()[]±,|;"%-=:1.\tkMGTmsµbB', " per ", "ops", "Hz", "ps", "min", "\r"]
    read = 0
    for _ in range(2000):
        text = "a,b|c  d (" + "".join(chance.choices(pieces, k=3)) + "\nresult: 5"
        text += "".join(chance.choices(pieces, k=chance.randrange(7)))
        unit = "".join(chance.choices(pieces, k=chance.randrange(4)))
        try:
            value = read_values(text, pattern=AFTER, unit=unit)["m"]
        except Broken:
            continue
        assert value.amount > 0
        read += 1
    assert read > 1800
