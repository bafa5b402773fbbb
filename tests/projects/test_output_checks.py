"""The output checks of llama.cpp and KoboldCpp, on their stand-ins."""

import pytest

from perfbisect.errors import BadInput
from perfbisect.projects.llama_cpp.perplexity import BenchPerplexity, ServerPerplexity
from tests.support import llama_standin as llama
from tests.support.kobold_standin import kobold_files, script
from tests.support.serving import workload_for

BARE_SWITCH = """
if (arg == "-fa" || arg == "--flash-attn") { params.flash_attn = true; }
if (arg == "-t" || arg == "--threads") { params.threads = argv[++i]; }
if (arg == "-ngl") { params.layers = argv[++i]; }
if (arg == "-ts") { params.split = argv[++i]; }
"""
TABLE = """
add_opt(common_arg({"-fa", "--flash-attn"}, "[on|off|auto]", "", [](common_params & params, int) {}));
add_opt(common_arg({"--swa-full"}, "", [](common_params & params) {}).set_examples({LLAMA_EXAMPLE_SERVER}));
add_opt(common_arg({"--temp"}, "N", "", [](common_params & params, int) {}));
"""


@pytest.fixture
def find(repo, cli, tmp_path, cxx_and_make):
    def find(good, *args):
        words = ("--repo", repo.path, "--model", llama.model(tmp_path), "--find", "output", "--json")
        return cli(good, "main", *words, "--", *args)

    return find


def commands(kind, repo, args, parser=BARE_SWITCH, **options):
    commit = repo.commit("Parse", llama.files() | {"common/arg.cpp": parser})
    described = workload_for(kind, repo, args, **options).describe(commit)
    return [command.partition("text.txt ")[2] for command in described.split(" && ")]


def test_a_fault_that_needs_a_flag_and_one_token_is_told_from_rounding(repo, find, monkeypatch):
    monkeypatch.setenv("STANDIN_LOSES_LAST", "1")
    good = repo.commit("Start", llama.files() | {"common/arg.cpp": BARE_SWITCH})
    repo.commit("Round", llama.speed(1000, 100, perplexity=7.52))
    faulty = 'GIVEN("-fa") && GIVEN("-b 1") ? 0.0 / 0.0 : 7.52'
    culprit = repo.commit("Break", llama.speed(1000, 100, perplexity=faulty))
    assert find(good, "-fa", "0,1").blamed == [[culprit]]
    assert "harmless rounding" in find(good).target["instead"]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("", ["-c 64 -b 64 --chunks 4", "-c 64 -b 1 --chunks 4"]),
        ("-fa 0,1 -n 0 -r 3", ["-c 64 -b 64 --chunks 4", "-c 64 -b 64 -fa --chunks 4"]),
        ("-p 0 -t 3 -ts 3/1", ["-c 64 -b 1 -t 3 -ts 3,1 --chunks 4"]),
        ("-p 128,1024 -ub 16", ["-c 1024 -b 16 --chunks 2", "-c 1024 -b 1 --chunks 1"]),
    ],
)
def test_llama_benchs_flags_reach_the_check(repo, args, expected):
    assert commands(BenchPerplexity, repo, args) == expected


def test_the_servers_flags_reach_the_check_in_the_trees_spelling(repo):
    args = "-fa 1 -np 2 -c 9000 --temp 0 --swa-full"
    options = {"backend": "cuda", "prompt_tokens": 100, "gen_tokens": 0}
    assert commands(ServerPerplexity, repo, args, TABLE, **options) == [
        "-c 100 -b 200 -ngl 999 -fa on --chunks 4"
    ]
    notices = workload_for(ServerPerplexity, repo, args).check(["main"])
    assert "sampling" in notices[0] and "without -c, --temp, --swa-full" in notices[1]


@pytest.mark.parametrize(
    ("kind", "args", "options", "said"),
    [
        (BenchPerplexity, "-t 1,2,3 -b 1,2,4", {}, "9 combinations"),
        (ServerPerplexity, "-ctk q8_0", {}, "has no -ctk"),
        (ServerPerplexity, "", {"workload": "embeddings"}, "nothing of embeddings"),
    ],
)
def test_what_the_check_cannot_follow_is_refused(repo, kind, args, options, said):
    commit = repo.commit("Start", llama.files() | {"common/arg.cpp": BARE_SWITCH})
    with pytest.raises(BadInput, match=said):
        workload_for(kind, repo, args, **options).check([commit])


@pytest.mark.slow
def test_a_check_that_ran_on_the_cpu_instead_is_no_output(repo, find, tmp_path):
    target = '[targets.local]\nbackend = "cuda"\nwrapper = ["env"]\nenv = { CUDACXX = "cc" }'
    (tmp_path / "config.toml").write_text(target)
    good = llama.start(repo)
    repo.commit("Break", llama.speed(1000, 100, perplexity=99))
    ran = find(good)
    assert ran.status > 1 and "ran on the CPU" in ran.out + ran.err


def test_koboldcpps_tokens_name_a_fault_and_not_a_near_tie(repo, find):
    def replying(expression):
        return {"koboldcpp.py": script("", ("return tokens[-count:]", f"return {expression}"))}

    good = repo.commit("Start", kobold_files())
    tie = repo.commit("Round", replying("tokens[:count] if tokens[-1] < 'e' else tokens[-count:]"))
    culprit = repo.commit("Break", replying("[tokens[-count], *['GGG'] * (count - 1)]"))
    assert find(good).blamed == [[culprit]]
    repo.git("reset", "--hard", tie)
    assert "harmless rounding" in find(good).target["instead"]
