import json

import pytest

from perfbisect.config import WorkloadTable, load_config
from perfbisect.errors import BadInput, Broken
from perfbisect.system.shell import Shell
from perfbisect.workloads.command import launch_command
from perfbisect.workloads.row_notes import RowNotes

SPEED = {"name": "speed", "pattern": r"speed: (?P<value>\S+)$", "unit": "t/s", "better": "higher"}


@pytest.fixture
def launch(tmp_path):
    def run(output=b"", *, command="cat printed", args=(), must_match=None, **metric):
        (tmp_path / "printed").write_bytes(output if isinstance(output, bytes) else output.encode())
        table = {"command": command, "must_match": must_match, "metrics": [SPEED | metric]}
        reading = launch_command(WorkloadTable.model_validate(table), tmp_path, Shell(), 20, args)
        return {name: value.amount for name, value in reading.values.items()}

    return run


@pytest.mark.parametrize(
    "output",
    [
        b"speed: 12.5",
        b"loading\r\nspeed: 12.5\r\n",
        b"50%\rspeed: \x1b[1;32m12.5\x1b[0m\x1b(B\n",
        b"\x1b]0;title\x07speed: 12.5\x1b]8;;\x1b\\\n",
        b"\xef\xbb\xbfspeed: 12.5\n",
        b"\xff\xfe\x00\nspeed: \x0012.5\xc3\x00\n",
        "speed: 12.5\r\n".encode("utf-16"),
    ],
)
@pytest.mark.parametrize("source", [{}, {"command": "cp printed summary", "file": "summary"}])
def test_untidy_output_reads_like_clean(launch, output, source):
    assert launch(output, pattern=r"^speed: (?P<value>[0-9.]+)$", **source) == {"speed": 12.5}


def test_stderr_is_output_too(launch):
    assert launch("speed: 3", command="printf start; cat printed >&2") == {"speed": 3}


def test_rows_are_labelled_and_repeats_give_their_median(launch):
    table = "16 n 5\n16 t 7\n16 n 100\n16 n 6\n"
    pattern = r"^(?P<m>\d+) (?P<a_t>[nt]) (?P<value>\d+)"
    assert launch(table, name="time", pattern=pattern) == {"time:m=16,a_t=n": 6, "time:m=16,a_t=t": 7}


def test_the_documented_pattern_takes_the_last_match(launch):
    assert launch("speed: 1\nspeed: 2\nspeed: 9\n", pattern=r"(?s)\A.*speed: (?P<value>[0-9.]+)") == {
        "speed": 9
    }


@pytest.mark.parametrize(
    ("document", "metric", "expected"),
    [
        ({"a": {"b": 1.5e3}}, {"json": "a.b"}, {"speed": 1500}),
        ({"a.b": [4, "1,333.5"]}, {"json": ["a.b", "1"]}, {"speed": 1333.5}),
        ([1, 2, 9], {"json": "*"}, {"speed": 2}),
        ({"x": {"t": 1}, "y": {"t": 2}}, {"json": "*.t"}, {"speed:key=x": 1, "speed:key=y": 2}),
        (
            {"runs": [{"n": 8, "t": 1}, {"n": 16, "t": 2}, {"n": 32}]},
            {"json": "runs.*.t", "labels": ["n"]},
            {"speed:n=8": 1, "speed:n=16": 2},
        ),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_among_other_lines(launch, document, metric, expected, indent):
    output = f'[info] start\n{{"broken\n{json.dumps(document, indent=indent)}\ndone\n'
    assert launch(output, pattern=None, **metric) == expected


def test_json_lines(launch):
    lines = '{"test": "a", "t": 1}\r\n{"test": "b", "t": 2}\r\n'
    assert launch(lines, pattern=None, json="t", labels=["test"]) == {"speed:test=a": 1, "speed:test=b": 2}


def test_wall_time_is_in_seconds_and_lower_is_better(tmp_path):
    table = WorkloadTable.model_validate(
        {"command": "sleep 0.05", "metrics": [{"name": "t", "wall_time": True}]}
    )
    value = launch_command(table, tmp_path, Shell(), 20, ()).values["t"]
    assert value.amount >= 0.05
    assert (value.unit, value.better) == ("s", "lower")


def test_a_file_left_by_an_earlier_launch_is_never_read(launch):
    assert launch("speed: 5", command="cp printed summary", file="summary") == {"speed": 5}
    assert launch("speed: 9", command="cat printed >> summary", file="summary") == {"speed": 9}
    with pytest.raises(Broken, match="`summary`"):
        launch(command="true", file="summary")


def test_nothing_is_removed_through_a_link(launch, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "summary").write_text("speed: 1")
    (tmp_path / "link").symlink_to(outside)
    with pytest.raises(Broken, match="`link/summary`"):
        launch(file="link/summary")
    assert (outside / "summary").exists()


def test_arguments_reach_the_command_as_they_are(launch, tmp_path):
    args = ["a b", "$(touch made); *", "speed: 2"]
    assert launch(command="printf '%s\\n' > summary\n", args=args, file="summary") == {"speed": 2}
    assert (tmp_path / "summary").read_text().splitlines() == args


@pytest.mark.parametrize(
    ("output", "options", "reason"),
    [
        ("speed: 5", {"command": "cat printed; exit 3"}, "status 3"),
        ("speed: 5", {"must_match": "^Finished"}, "`^Finished`"),
        ("rate: 5", {}, SPEED["pattern"]),
        ("speed: 0.000", {}, "zero"),
        ("speed: -5", {}, "negative"),
        ("speed: nan", {}, "`nan`"),
        ("speed: 1e999", {}, "inf"),
        ("speed: 511519", {"plausible": [1, 5000]}, "1 to 5000"),
        ("speed: 1,333", {}, "`numbers`"),
        ("a 1 b -1", {"pattern": r"(?P<row>\w) (?P<value>-?\d)"}, "`row=b`"),
        ('{"t": NaN}', {"pattern": None, "json": "t"}, "nan"),
        ('{"t": true}', {"pattern": None, "json": "t"}, "`true`"),
        ('{"u": 1}', {"pattern": None, "json": "t"}, "`t`"),
    ],
)
def test_a_failed_launch_names_the_cause_and_keeps_the_output(launch, output, options, reason):
    with pytest.raises(Broken) as failure:
        launch(output, **options)
    assert reason in failure.value.reason
    assert output in failure.value.log


def test_row_notes_read_back_as_they_were_stored(tmp_path):
    (tmp_path / "printed").write_text("encode 5\ndecode 0\nencode_stddev 1\n")
    metric = {"name": "time", "pattern": r"(?P<value>\d+)$", "better": "lower"}
    table = WorkloadTable.model_validate({"command": "cat printed", "metrics": [metric]})

    notes = launch_command(table, tmp_path, Shell(), 20, ()).row_notes

    assert notes.zeros == {"time:row=decode"} and notes.summaries and notes.identities
    assert RowNotes.from_stored(json.loads(json.dumps(notes.stored()))) == notes


def test_too_many_rows_are_refused(launch):
    with pytest.raises(Broken, match="5000"):
        launch(command="seq 100000", pattern=r"^(?P<n>(?P<value>\d+))$")


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("pattern = '(?P<value>[0-9'", "not a regular expression"),
        ("pattern = '(?<value>1)'", r"write a named group as \(\?P<name>"),
        ("pattern = '([0-9]+)'", "must mark its number"),
        ("", "exactly one of"),
        ("json = 'a'\nwall_time = true", "exactly one of"),
        ("json = 'a'\nfile = '../a'", "not a file in the folder"),
        ("json = 'a'\nfile = '/a'", "not a file in the folder"),
        ("json = 'a'\nplausible = [9, 1]", "lowest, highest"),
        ("pattern = '(?P<value>1)'\nlabels = ['n']", "labels go with json"),
        ("wall_time = true\nunit = 'ms'", "in seconds"),
        ("jsn = 'a'", "'json'"),
        ("json = 'a'\n[[workload.metrics]]\nname = 'speed'\nwall_time = true", "2 .*'speed'"),
    ],
)
def test_a_wrong_metric_is_refused_when_the_config_loads(tmp_path, metric, message):
    text = f"[[workload.metrics]]\nname = 'speed'\nbetter = 'higher'\n{metric}\n"
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        load_config(tmp_path / "config.toml")
