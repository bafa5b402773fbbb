"""Flags, and the tables that say which of them a comment may pass."""

import re

import pytest

from perfbisect.errors import BadInput
from perfbisect.flags import FlagTable, is_flag, split_flags
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS, SettingFlag, ValuedFlag
from perfbisect.projects.koboldcpp.user_settings import read_settings
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS, OPS_FLAGS, SERVER_FLAGS, Role
from perfbisect.system.secrets import without_secrets

CUSTOM_FLAGS = FlagTable("the workload")
each_table = pytest.mark.parametrize(
    "table", [BENCH_FLAGS, SERVER_FLAGS, OPS_FLAGS, KOBOLDCPP_FLAGS], ids=lambda table: table.program
)


@pytest.mark.parametrize(
    ("typed", "flags"),
    [
        ("-t 2 --fa", [("-t", ["2"]), ("--fa", [])]),
        ("--split=a=b c", [("--split", ["a=b", "c"])]),
        ("-ngl -1,99 --bias -1e-5", [("-ngl", ["-1,99"]), ("--bias", ["-1e-5"])]),
        ("program file -t", [("", ["program", "file"]), ("-t", [])]),
        ("--password -x -t", [("--password", ["-x"]), ("-t", [])]),
        ("--3d", [("--3d", [])]),
    ],
)
def test_words_become_flags_with_their_values(typed, flags):
    assert [(flag.name, flag.values) for flag in split_flags(typed.split())] == flags


def test_only_secrets_are_changed():
    harmless = "a --gen-tokens=4 --nobostoken --sort-key name -- x"
    assert without_secrets(f"{harmless} -hft s".split()) == f"{harmless} -hft ***".split()


def allowed(table, line, configured=None):
    return " ".join(table.check_comment(line.split(), configured or {}, max_tests=8))


@pytest.mark.parametrize(
    ("table", "line"),
    [
        (BENCH_FLAGS, "-fa 0,1 -d 4096 -ngl -1 -ts 1/1.5 -ctk q8_0 -pg 512,128 --no-warmup --no-mmap"),
        (SERVER_FLAGS, "-fa -c 8192 -ts 3,1 --no-mmap"),
        (SERVER_FLAGS, r"-fit on -ngl auto -ot blk\.(1|2)\.=CUDA0,exps=CPU --temp 0.7 --jinja"),
        (OPS_FLAGS, r"-o MUL_MAT,ADD(type=f32,ne=[1,2]) -p type_a=(f16|q4_0).*n=1,.*bs=\[1 -b CUDA0"),
        (KOBOLDCPP_FLAGS, "--usecublas mmq rowsplit --tensor_split 1 1 2 --gpulayers 99 --flashattention"),
    ],
)
def test_a_comment_may_pass_settings(table, line):
    assert allowed(table, line) == line


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("-t 4", {"threads": "4"}),
        ("--quantkv 3", {"quantkv": "3"}),
        ("-ngl 9 -ts 3,1 -nofa", {"gpulayers": "9", "tensor_split": "3 1", "flashattention": "off"}),
        ("--noblas --threads -1 --usecuda all", {}),
    ],
)
def test_a_comment_takes_the_spellings_and_values_of_koboldcpps_command_line(line, settings):
    assert read_settings(allowed(KOBOLDCPP_FLAGS, line).split()).settings == settings


def test_a_comment_may_pass_each_koboldcpp_setting_that_is_no_free_text():
    refused = set()
    for row in KOBOLDCPP_FLAGS.rows:
        if not isinstance(row, SettingFlag):
            continue
        values = row.example.split() if isinstance(row, ValuedFlag) else []
        for spelling in filter(is_flag, row.spellings):
            try:
                KOBOLDCPP_FLAGS.check_comment([spelling, *values], {})
            except BadInput:
                refused.add(row.setting)
    assert refused == {"overridekv", "draftmodel", "mmproj"}


def test_flags_get_their_plain_spelling():
    assert allowed(BENCH_FLAGS, "--fa 1 -NGL=9 --threads=4") == "-fa 1 -ngl 9 --threads 4"
    assert allowed(OPS_FLAGS, "perf -o ADD") == "-o ADD"


@pytest.mark.parametrize(
    ("table", "line"),
    [
        (BENCH_FLAGS, "-m model.gguf"),
        (BENCH_FLAGS, "-hf owner/repo"),
        (BENCH_FLAGS, "--rpc 127.0.0.1:1"),
        (BENCH_FLAGS, "-fa 1;date"),
        (BENCH_FLAGS, "-t $HOME"),
        (BENCH_FLAGS, "-p 1-100000"),
        (BENCH_FLAGS, "-fa 1 extra"),
        (BENCH_FLAGS, "X=1 -fa 1"),
        (SERVER_FLAGS, "--log-file x"),
        (SERVER_FLAGS, "-ot exps=RPC[host:1]"),
        (SERVER_FLAGS, "-md draft.gguf"),
        (SERVER_FLAGS, "--chat-template-file x"),
        (SERVER_FLAGS, "--no-mmap x"),
        (OPS_FLAGS, "--test-file cases.txt"),
        (OPS_FLAGS, "-o ADD;date"),
        (OPS_FLAGS, "-p (.*)*x"),
        (OPS_FLAGS, "-p .*.*.*.*.*x"),
        (OPS_FLAGS, "-b RPC[host:1]"),
        (KOBOLDCPP_FLAGS, "--onready date"),
        (KOBOLDCPP_FLAGS, "--con x.kcpps"),
        (KOBOLDCPP_FLAGS, "--config x.kcpps"),
        (KOBOLDCPP_FLAGS, "--usecublas mmq model.gguf"),
        (KOBOLDCPP_FLAGS, "-nommq"),
        (CUSTOM_FLAGS, "-fa 1"),
    ],
)
def test_a_comment_may_pass_nothing_else(table, line):
    with pytest.raises(BadInput):
        allowed(table, line)


@each_table
@pytest.mark.parametrize(
    "value", ["/tmp/a", "../a", "a/b.gguf", r"C:\a", "~", "${HOME}", "%HOME%", "https://a.invalid", "a:1"]
)
def test_no_flag_takes_a_path_an_address_or_a_variable_from_a_comment(table, value):
    for row in table.rows:
        for spelling in row.spellings:
            with pytest.raises(BadInput):
                table.check_comment([spelling, value], {})


def test_a_comment_may_pass_no_server_flag_that_is_dropped_or_names_a_file():
    for row in SERVER_FLAGS.rows:
        for flag in filter(SERVER_FLAGS.comment_may_pass, row.spellings):
            assert not SERVER_FLAGS.has_role(flag, Role.DROPPED)
            assert not SERVER_FLAGS.has_role(flag, Role.NAMES_FILE)


@each_table
def test_no_spelling_is_in_two_rows(table):
    spellings = [spelling for row in table.rows for spelling in row.spellings]
    assert len(spellings) == len(set(spellings))


@pytest.mark.parametrize("value", ["a/b", "..", "~", "$HOME", "a;b", "https://example.invalid"])
def test_the_configs_patterns_admit_no_paths_either(value):
    configured = {"--size": re.compile(".*")}
    assert allowed(CUSTOM_FLAGS, "--size 12", configured) == "--size 12"
    with pytest.raises(BadInput, match="--size"):
        allowed(CUSTOM_FLAGS, f"--size {value}", configured)


def test_tests_are_counted_across_commas_and_spellings():
    assert allowed(BENCH_FLAGS, "-fa 0,1 -d 0,512")
    with pytest.raises(BadInput, match="12 tests"):
        allowed(BENCH_FLAGS, "-fa 0,1 -d 0,512 --n-depth 1024")
