"""Flags, models and output are read from the tree at hand, whether it is upstream's or a fork's."""

import sys

import pytest

from perfbisect.projects.llama_cpp.bench import LlamaBench
from tests.support import ggufs
from tests.support import llama_standin as llama
from tests.support.llama_history import Planned
from tests.support.serving import workload_for

BENCH = "tools/llama-bench/llama-bench.cpp"


def parser(branches):
    conditions = {names: " || ".join(f'arg == "{name}"' for name in names.split()) for names in branches}
    return "\n".join(f"if ({conditions[names]}) {{ {body} }}" for names, body in branches.items())


def one_of(*words):
    chain = "".join(f'if (word == "{word}") {{ take(); }} else ' for word in words)
    return f"CHECK_ARG {chain} {{ invalid_param = true; }}"


def server(branches, defaults=""):
    """A server whose parser is a chain of `if`s, however new it is."""
    usual = dict.fromkeys(("-c", "-ngl", "--rpc"), "CHECK_ARG")
    return {
        "examples/server/CMakeLists.txt": "set(TARGET llama-server)",
        "common/common.cpp": parser(usual | branches),
        "common/common.h": f"struct gpt_params {{ {defaults} }};",
        "ggml/CMakeLists.txt": 'option(GGML_RPC "" OFF)',
    }


OFF_BY_DEFAULT = server(
    {"-fa --flash-attn": "params.flash = true;", "-fmoe": "params.fused = true;"},
    "bool flash = false; bool fused = false;",
)
ON_BY_DEFAULT = server(
    {"-no-fa --no-flash-attn": "params.flash = false;", "-no-fmoe": "params.fused = false;"},
    "bool flash = true; bool fused = true;",
)
WITH_VALUES = server(
    {
        "-fa --flash-attn": one_of("on", "off", "auto"),
        "--shift": one_of("0", "1"),
        "-sm": one_of("layer", "graph"),
        "-mla": 'CHECK_ARG if (word == "best") { best(); } else { params.mla = std::stoi(argv[i]); }',
        "--fit": "params.fit = true;",
        "-rtr": "params.repack = true;",
    }
)
ALWAYS_ON = server({"-fa": "params.flash = true;"}, "bool flash = true;")
LIST = "auto p = string_split<{}>(argv[++i], split_delim);"
FORKS_BENCH = "struct cmd_params { bool fmoe = false; int margin; };" + parser(
    {
        "-fmoe": "params.fmoe = std::stoi(argv[++i]);",
        "--margin": "params.margin = std::stoi(argv[++i]);",
        "-mla": LIST.format("int"),
        "-lv": LIST.format("int"),
        "-ser": "auto p = string_split_pairs<int,float>(argv[++i], split_delim);",
        "-gp": "auto p = string_split<std::string>(argv[++i], ',');",
        "--n-cpu-moe": "add_overrides(argv[++i]);",
        "--no-mmap": "params.mapped = false;",
    }
)


@pytest.fixture
def plan(repo, cli):
    def run(files, words):
        good = repo.commit("Start", llama.files() | files)
        return Planned(cli("plan", good, repo.commit("Later"), "--repo", repo.path, "--json", *words.split()))

    return run


@pytest.mark.parametrize(
    ("tree", "typed", "passed"),
    [
        (OFF_BY_DEFAULT, "-fa on -fmoe 1", "-fa -fmoe"),
        (OFF_BY_DEFAULT, "-fa off -no-fmoe", ""),
        (ON_BY_DEFAULT, "-fa on -fmoe", ""),
        (ON_BY_DEFAULT, "-fa off -fmoe 0", "-no-fa -no-fmoe"),
        (WITH_VALUES, "-fa on --shift", "-fa on --shift 1"),
        (WITH_VALUES, "-fa 0 --shift off", "-fa off --shift 0"),
        (WITH_VALUES, "-fa -fit on -sm graph -mla 3 -rtr", "-fa on --fit -sm graph -mla 3 -rtr"),
    ],
)
def test_a_servers_switch_is_spelled_as_its_parser_reads_it(plan, tree, typed, passed):
    assert plan(tree, f"--workload server -- {typed}").launch.split() == ["llama-server", *passed.split()]


@pytest.mark.parametrize(
    ("tree", "typed", "message"),
    [
        (WITH_VALUES, "-sm row", "no `-sm row`, only graph, layer"),
        (WITH_VALUES, "-rtr all", "takes no value"),
        (ALWAYS_ON, "-fa off", "cannot follow `-fa off`"),
    ],
)
def test_what_a_server_cannot_do_is_refused(plan, tree, typed, message):
    planned = plan(tree, f"--workload server -- {typed}")
    assert planned.status == 2 and message in planned.error


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("-fmoe -mla 2,3 -lv 3", "-fmoe 1 -mla 2,3 -lv 3"),
        ("-ser 1,1 -ser 7,1 -gp 8,8 -gp 16,8", "-ser 1,1 -ser 7,1 -gp 8,8 -gp 16,8"),
        ("-ncmoe 3 --no-mmap", "--n-cpu-moe 3 --no-mmap"),
    ],
)
def test_a_forks_own_bench_flags_keep_their_meaning(plan, typed, passed):
    assert plan({BENCH: FORKS_BENCH}, f"-- {typed}").launch.endswith(f" {passed}")


@pytest.mark.parametrize("typed", ["-fmoe 0,1", "--margin 1-4"])
def test_a_list_is_refused_where_only_its_first_value_would_be_read(plan, typed):
    assert "takes one value" in plan({BENCH: FORKS_BENCH}, f"-- {typed}").error


@pytest.mark.parametrize("program", ["llama-bench", "llama-server"])
def test_rpc_says_that_the_far_side_is_not_rebuilt(plan, program):
    files = WITH_VALUES | {BENCH: parser(dict.fromkeys(("-rpc --rpc", "-ngl"), "argv[++i];"))}
    notices = plan(files, f"-- {program} --rpc 127.0.0.1:1 -ngl 9").notices
    assert "is not rebuilt" in notices and "runs on the CPU" not in notices


def test_advice_names_a_flag_that_the_fork_has(plan):
    assert "`-- -gp 4096,128" in plan({BENCH: FORKS_BENCH}, "-- llama-sweep-bench -c 8192").error


def test_a_test_program_that_the_tree_does_not_build_is_refused(plan):
    files = {"tests/test-backend-ops.cpp": "int main;", "tests/CMakeLists.txt": "# add(test-backend-ops.cpp)"}
    assert "does not build test-backend-ops" in plan(files, "--workload ops").error


TABLE = {"src/llama-arch.cpp": '{ LLM_ARCH_LLAMA, "llama" }, "qwen3moe"'}
BEFORE_GGUF = {"ggml.h": "GGML_TYPE_F32 = 0", "llama.h": "#define LLAMA_FILE_MAGIC_GGJT 0x67676a74u"}
SPLITTERS = TABLE | {"src/llama-vocab.cpp": '"qwen2"; throw error("unknown pre-tokenizer type");'}


def test_a_forks_loader_is_found_in_any_of_its_files(plan):
    assert "stored in one tensor" in plan(TABLE, "--model generated:moe").error
    assert plan({"src/llama-tensors.cpp": '"blk.%d.ffn_down_exps"'}, "--model generated:moe").status == 0


@pytest.mark.parametrize("workload", ["bench", "server"])
def test_an_end_from_before_gguf_is_refused(plan, workload):
    assert "GGUF format" in plan(WITH_VALUES | BEFORE_GGUF, f"--workload {workload}").error


@pytest.mark.parametrize(("splitter", "status"), [("qwen2", 0), ("newer", 2)])
def test_an_end_must_know_the_pre_tokenizer(plan, splitter, status):
    ggufs.write("m.gguf", keys={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": splitter})
    assert plan(SPLITTERS, "--model m.gguf").status == status


@pytest.mark.parametrize(
    ("number", "types", "status"),
    [
        (139, "GGML_TYPE_IQ4_K = 139,", 0),
        (139, "GGML_TYPE_Q4_0 = 2,", 2),
        (41, "GGML_TYPE_Q1_0_G128 = 41,", 0),
        (31, "// GGML_TYPE_Q4_0_4_4 = 31,", 2),
    ],
)
def test_a_tensor_type_is_known_by_its_number(plan, tmp_path, number, types, status):
    content = bytearray(ggufs.write(tmp_path / "m.gguf").read_bytes())
    name = b"token_embd.weight"
    content[content.index(name) + len(name) + 4 + 2 * 8] = number  # after the rank and two lengths
    (tmp_path / "m.gguf").write_bytes(content)
    assert plan({"ggml/include/ggml.h": f"GGML_TYPE_F32 = 0,\n{types}"}, "--model m.gguf").status == status


# It runs every combination of the flags in `FIELDS`, and echoes each under its field.
PROGRAM = """#!{python} -IS
import itertools, json, sys
FIELDS = {fields!r}
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
tests = [("pp", int(given["-p"]), 0), ("tg", 0, int(given["-n"]))]
if "-gp" in given:
    tests.append(("gp", *map(int, given["-gp"].split(","))))
lists = [given.get(flag, default).split(",") for flag, (_, default) in FIELDS.items()]
print("[")
for values, (kind, prompt, generated) in itertools.product(itertools.product(*lists), tests):
    if prompt + generated:
        row = dict(build_commit="unknown", gpu_info="", n_prompt=prompt, n_gen=generated)
        row |= dict((name, int(x) if x.isdecimal() else x) for (name, _), x in zip(FIELDS.values(), values))
        row |= dict(samples_ns=[(generated or prompt) * 1e9 / {speed}], samples_ts=[{speed}])
        if {is_fork}:
            print("==== {{a line of its own}}")
            row |= dict(test=kind, n_threads=4 if generated else 8)
        print(json.dumps(row, indent=2), ",")
print("]")
"""
CMAKE = """cmake_minimum_required(VERSION 3.14)
project(standin NONE)
configure_file(program bin/llama-bench COPYONLY FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
add_custom_target(llama-bench)
"""
BEFORE = {"-b": ("n_batch", "512"), "-mmp": ("use_mmap", "1"), "-dio": ("use_direct_io", "0")}
AFTER = {"-b": ("n_batch", "2048"), "-ub": ("n_ubatch", "512"), "-lm": ("load_mode", "mmap")}


def bench(fields, speed, *, is_fork=False):
    return {
        "CMakeLists.txt": CMAKE,
        "include/llama.h": "",
        BENCH: parser(dict.fromkeys([*fields, "-p", "-n", "-r", "-gp"], "argv[++i];")),
        "program": PROGRAM.format(python=sys.executable, fields=fields, speed=speed, is_fork=is_fork),
    }


@pytest.fixture
def compare(repo, cli, tmp_path):
    """Gives each metric's two values."""

    def run(before, after, typed):
        (tmp_path / "config.toml").write_text("[search]\nmax_launches = 4")
        ends = repo.commit("Start", before), repo.commit("Later", after)
        words = "--repo", repo.path, "--model", llama.model(tmp_path), "--json", "--", *typed.split()
        metrics = cli("compare", *ends, *words).target["metrics"]
        return {each["metric"]: (round(each["before"]), round(each["after"])) for each in metrics}

    return run


@pytest.mark.parametrize(
    ("typed", "settings"),
    [
        ("-mmp 0,1", ["use_mmap=0", "use_mmap=1"]),
        ("-dio 0,1", ["use_direct_io=0", "use_direct_io=1"]),
        ("-mmp 0,1 -dio 1", ["use_mmap=0", "use_mmap=1"]),
        ("-lm mmap,dio", ["load_mode=mmap", "load_mode=dio"]),
        ("-ub 64,256", ["n_ubatch=64", "n_ubatch=256"]),
        ("-b 128 -ub 64,256,512", ["n_ubatch=64", "n_ubatch=256", "n_ubatch=512"]),
    ],
)
@pytest.mark.slow(keep=2)
def test_metrics_keep_their_names_across_a_renamed_field(compare, typed, settings):
    found = compare(bench(BEFORE, 100), bench(AFTER, 50), f"-p 0 {typed}")
    assert found == {f"tg32 {setting}": (100, 50) for setting in settings}


def test_a_forks_rows_are_read_by_what_they_timed(compare):
    found = compare(bench(BEFORE, 100), bench(BEFORE, 50, is_fork=True), "-gp 64,8")
    assert found == dict.fromkeys(("pp64", "tg32", "tg8@pp64"), (100, 50))


@pytest.mark.parametrize(("now", "tried"), [("mmap", []), ("auto", [("-lm", "mmap")])])
def test_a_renamed_field_is_no_moved_default(repo, now, tried):
    tree = repo.commit("Start", bench(AFTER, 100))
    found = workload_for(LlamaBench, repo).alternatives({"use_mmap": "1"}, {"load_mode": now}, tree)
    assert [each.args for each in found] == tried
