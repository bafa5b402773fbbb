import pytest

from perfbisect.errors import BadInput
from perfbisect.github.command import Command, command_line, parse_command


@pytest.mark.parametrize(
    "body",
    [
        "/perfbisect b1 b2 --target h100 --fresh -- -fa 1",
        "\r\n  /PerfBisect   b1\tb2 --Target h100 --FRESH -- -fa 1 \r\n\r\nIt's slow --since \"Monday",
        "/perfbisect `b1` `b2` --target=h100 --fresh -- `-fa 1`",
        "/perfbisect b1..b2 —target h100 —fresh — -fa 1",
        "/perfbisect `b1`..`b2` –target h100 –fresh – -fa\xa01",
        "/perfbisect: run “b1” ‘b2’ --fresh --target h100, -- -fa 1",
        "Thanks!\n/perfbisect b1 b2 --target h100 --fresh -- -fa 1\n/perfbisect cancel",
        "> /perfbisect b8\n\n```\n/perfbisect b8\n```\n/perfbisect b1 b2 --target h100 --fresh -- -fa 1",
        "/perfbisect b1…b2 --target h100 --fresh -- -fa 1",
        "/perfbisect https://example.invalid/org/project/compare/b1...b2 --target h100 --fresh -- -fa 1",
    ],
)
def test_commands_as_really_typed(body):
    assert parse_command(body) == Command("run", ["b1", "b2"], ["h100"], {"--fresh": ""}, ["-fa", "1"])


@pytest.mark.parametrize(
    "body",
    [
        "> /perfbisect b1 b2",
        "```\n/perfbisect b1 b2\n```",
        "`/perfbisect b1 b2`",
        "    /perfbisect b1 b2",
        "\t/perfbisect b1 b2",
        "Try this:\n~~~sh\n/perfbisect b1 b2\n~~~",
        "> They wrote\n/perfbisect b1 b2",
        "Try `this\n/perfbisect b1 b2`",
        "See <!--\n/perfbisect b1 b2\n-->",
        "<blockquote>\n\n/perfbisect b1 b2\n\n</blockquote>",
        "Try /perfbisect b1 b2",
        "<!-- /perfbisect b1 b2 -->",
        "/perfbisection b1 b2",
        "",
    ],
)
def test_text_that_is_no_command(body):
    assert command_line(body) is None


@pytest.mark.parametrize(
    ("line", "verb"),
    [("", "suggest"), ("Help", "help"), ("CANCEL.", "cancel"), ("Compare #12 v2", "compare")],
)
def test_verbs(line, verb):
    assert parse_command(f"/perfbisect {line}").verb == verb


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare b1", "two versions"),
        ("b1 b2 please", "later line"),
        ("b1 b2 it's slow", "later line"),
        ("b1 b2 --taget x", r"--target\?"),
        ("b1 b2 -fa 1", "lone --"),
        ("b1 b2 --patch x.diff", "no option '--patch'"),
        ("b1 b2 --repo elsewhere", "no option '--repo'"),
        ("b1 b2 --model --fresh", "needs a value"),
        ("b1 b2 --model a --model b", "twice"),
        ("b1 b2 --budget 2", "with a unit"),
        ("b1 b2 --find slow", "slower"),
        ("b1 b2 --gen-tokens 9999999", "up to"),
        ("b1 b2 --metric=--out", "'--out'.*metric"),
        ("b1 $(date)", "not a version"),
        ("b1 ':/text'", "not a version"),
        ("compare b1 b2 --explain", "Leave it out"),
        pytest.param("b1 b2 " + "--fresh " * 200, "1000 characters", id="long line"),
        pytest.param("b1 b2\n" + "log " * 10_000, "logs", id="long comment"),
    ],
)
def test_typos_name_their_cause(line, message):
    with pytest.raises(BadInput, match=message):
        parse_command(f"/perfbisect {line}")
