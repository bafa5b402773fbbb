import pytest

from perfbisect.config import GithubTable
from perfbisect.errors import BadInput
from perfbisect.github.arguments import allowed_arguments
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
        ("b1 b2 --taget x", "Did you mean --target"),
        ("b1 b2 -fa 1", "after a lone --"),
        ("b1 b2 --patch x.diff", "no option '--patch'"),
        ("b1 b2 --repo elsewhere", "no option '--repo'"),
        ("b1 b2 --model --fresh", "needs a value"),
        ("b1 b2 --model a --model b", "twice"),
        ("b1 b2 --budget 2", "with a unit"),
        ("b1 b2 --find slow", "slower"),
        ("b1 b2 --gen-tokens 9999999", "up to"),
        ("b1 b2 --metric=--out", "not the name of a metric"),
        ("b1 $(date)", "not a version"),
        ("b1 ':/text'", "not a version"),
        ("compare b1 b2 --explain", "Leave it out"),
        pytest.param("b1 b2 " + "--fresh " * 200, "1000 characters", id="long line"),
        pytest.param("b1 b2\n" + "log " * 10_000, "comment of their own", id="long comment"),
    ],
)
def test_typos_name_their_cause(line, message):
    with pytest.raises(BadInput, match=message):
        parse_command(f"/perfbisect {line}")


def allowed(line, program, **table):
    return " ".join(allowed_arguments(line.split(), program, GithubTable(**table)))


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("llama-bench", "-fa 0,1 -d 4096 -ngl -1 -ts 1/1.5 -ctk q8_0 -pg 512,128 --no-warmup"),
        ("llama-server", "-fa -c 8192 -ts 3,1 --no-mmap"),
        ("llama-server", r"-fit on -ngl auto -ot blk\.(1|2)\.=CUDA0,exps=CPU --temp 0.7 --jinja"),
        (
            "test-backend-ops",
            r"-o MUL_MAT,ADD(type=f32,ne=[1,2]) -p type_a=(f16|q4_0).*n=1,.*bs=\[1 -b CUDA0",
        ),
        ("koboldcpp.py", "--usecublas mmq rowsplit --tensor_split 1 1 2 --gpulayers 99 --flashattention"),
    ],
)
def test_settings_pass(program, line):
    assert allowed(line, program) == line


def test_flags_get_their_plain_spelling():
    assert allowed("--fa 1 -NGL=9 --threads=4", "llama-bench") == "-fa 1 -ngl 9 --threads 4"


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("llama-bench", "-m model.gguf"),
        ("llama-bench", "-hf owner/repo"),
        ("llama-bench", "--rpc 127.0.0.1:1"),
        ("llama-bench", "-fa 1;date"),
        ("llama-bench", "-t $HOME"),
        ("llama-bench", "-p 1-100000"),
        ("llama-bench", "-fa 1 extra"),
        ("llama-bench", "X=1 -fa 1"),
        ("llama-server", "--log-file x"),
        ("llama-server", "-ot exps=RPC[host:1]"),
        ("llama-server", "-md draft.gguf"),
        ("llama-server", "--no-mmap x"),
        ("test-backend-ops", "--test-file cases.txt"),
        ("test-backend-ops", "-o ADD;date"),
        ("test-backend-ops", "-p (.*)*x"),
        ("test-backend-ops", "-p .*.*.*.*.*x"),
        ("test-backend-ops", "-b RPC[host:1]"),
        ("koboldcpp.py", "--onready date"),
        ("koboldcpp.py", "--con x.kcpps"),
        ("koboldcpp.py", "--usecublas mmq model.gguf"),
        ("custom", "-fa 1"),
    ],
)
def test_all_else_is_refused(program, line):
    with pytest.raises(BadInput):
        allowed(line, program)


@pytest.mark.parametrize("value", ["a/b", "..", "~", "$HOME", "a;b", "https://example.invalid"])
def test_the_configs_patterns_admit_no_paths_either(value):
    assert allowed("--size 12", "custom", args={"--size": ".*"}) == "--size 12"
    with pytest.raises(BadInput, match="--size takes"):
        allowed(f"--size {value}", "custom", args={"--size": ".*"})


def test_tests_are_counted_across_commas_and_spellings():
    assert allowed("-fa 0,1 -d 0,512", "llama-bench")
    with pytest.raises(BadInput, match="make 12 tests"):
        allowed("-fa 0,1 -d 0,512 --n-depth 1024", "llama-bench")
