import re

import pytest

from perfbisect.workloads.numbers import read_number

AFTER = r"speed: (?P<value>[0-9.]+)"
BEFORE = r"(?P<value>[0-9.]+) t/s"


def read(pattern, text, style=None):
    return read_number(re.search(pattern, text), style)


@pytest.mark.parametrize(
    "pattern",
    [AFTER, BEFORE, r"speed: (?P<value>\S+)", r"speed: (?P<value>\d+)"],
)
@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1333.08", 1333.08),
        ("1.333", 1.333),
        ("1,333.08", 1333.08),
        ("1,333,080", 1333080),
        ("13,33,080.5", 1333080.5),
        ("1'333.08", 1333.08),
        ("1_333", 1333),
        ("1.2e3", 1200),
        ("1.2E+03", 1200),
        ("5e-3", 0.005),
    ],
)
def test_the_whole_number_is_read_whatever_part_the_pattern_takes(pattern, written, value):
    assert read(pattern, f"speed: {written} t/s") == value


@pytest.mark.parametrize(
    ("pattern", "text", "value"),
    [
        (AFTER, "speed: 12.5.", 12.5),
        (AFTER, "speed: .5", 0.5),
        (AFTER, "speed: 12, 345 more", 12),
        (AFTER, "speed: 12.5ms", 12.5),
        (AFTER, "speed: 1\u202f333.08", 1333.08),
        (r"speed: (?P<value>[0-9.,]+)", "speed: 1,333.08, done", 1333.08),
        (BEFORE, "speed: -5.5 t/s", -5.5),
        (BEFORE, "run-5.5 t/s", 5.5),
        (r".*(?P<value>[0-9.]+) t/s", "speed: 1333.08 t/s", 1333.08),
        (r"speed: (?P<value>[0-9. ]+)", "speed: 1 333.08 t/s", 1333.08),
        (BEFORE, "pp512 333.08 t/s", 333.08),
        (BEFORE, "gpu0:333 t/s", 333),
        (r"speed\.+(?P<value>\d[\d.]*)", "speed.....12.5", 12.5),
        (r"^\d+ (?P<value>[0-9.]+)", "16 644", 644),
        (r"^(?:[^,]+,){2}(?P<value>[0-9.]+)", "128,2,39.0735,736.587", 39.0735),
        (r",(?P<value>[0-9.]+)$", "128,2,39.0735,94.25", 94.25),
    ],
)
def test_neighbours_are_not_part_of_the_number(pattern, text, value):
    assert read(pattern, text) == value


@pytest.mark.parametrize("pattern", [AFTER, BEFORE])
@pytest.mark.parametrize(
    "written", ["1,333", "12,5", "0,125", "1.333,08", "1.333.080", "1 333.08", "1:23.45", "1m2.5"]
)
def test_what_could_be_two_numbers_is_refused_by_name(pattern, written):
    with pytest.raises(ValueError, match=re.escape(f"`{written}`")):
        read(pattern, f"speed: {written} t/s")


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"^\d+,(?P<value>[0-9.]+)", "128,333.08"),
        (r"^(?P<value>[0-9.]+),", "1,333.08"),
        (BEFORE, "pp512,333.08 t/s"),
    ],
)
def test_fields_are_not_guessed_at(pattern, text):
    with pytest.raises(ValueError, match="`numbers`"):
        read(pattern, text)


@pytest.mark.parametrize(
    ("style", "written", "value"),
    [
        ("1,234.5", "1,333", 1333),
        ("1.234,5", "1,333", 1.333),
        ("1.234,5", "1.333", 1333),
        ("1.234,5", "1.333,08", 1333.08),
        ("1234.5", "128,333.08", 128),
        ("1234.5", "128 333.08", 128),
    ],
)
def test_a_stated_style_settles_it(style, written, value):
    assert read(AFTER, f"speed: {written}", style) == value


@pytest.mark.parametrize(
    ("style", "written"), [("1,234.5", "12,5"), ("1.234,5", "12.5"), ("1,234.5", "1 333.08")]
)
def test_a_number_in_another_style_is_refused(style, written):
    with pytest.raises(ValueError, match=f"`{written}`"):
        read(AFTER, f"speed: {written}", style)
