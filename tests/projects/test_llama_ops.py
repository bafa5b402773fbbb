"""--workload ops, through the command line."""

import re

import pytest

from perfbisect.projects.llama_cpp.ops import counterparts
from perfbisect.system.home import home
from tests.support import llama_standin as llama
from tests.support import ops_standin as ops
from tests.support.kobold_standin import kobold_files

ADD = "ADD(type=f32,ne=[4096,1,1,1])"
F16, Q4, Q8 = (f"MUL_MAT(type_a={name},n=1,bs=[1,1])" for name in ("f16", "q4_0", "q8_0"))
TIMES = {ADD: 5, F16: 200, Q4: 100, Q8: 150}
GPU = """[targets.local]
backend = "{backend}"
wrapper = ["env"]
args = ["-b", "512"]
env = {{ CUDACXX = "cc", STANDIN_DEVICES = "{devices}" }}
"""


@pytest.fixture
def run(repo, cli):
    def run(*words, args="-o MUL_MAT"):
        return cli(*words, "--repo", repo.path, "--workload", "ops", "--json", "--", *args.split())

    return run


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """The device and the number of cases of each."""
    monkeypatch.setenv("STANDIN_STARTS", str(tmp_path / "starts"))
    return lambda: (tmp_path / "starts").read_text().splitlines()


@pytest.fixture
def pair(repo):
    return repo.commit("Start", ops.files(TIMES)), repo.commit("Slow down", ops.cases(TIMES | {Q4: 150}))


def changes(ran):
    return {each["metric"]: round(each["change"], 2) for each in ran.target["metrics"]}


def with_more(times, parameter):
    return {f"{case[:-1]},{parameter})": time for case, time in times.items()}


def test_a_case_is_followed_through_eras_and_new_parameters(repo, run, starts):
    good = repo.commit("Start", ops.files(TIMES, early=True))
    repo.commit("Add v", ops.cases(with_more({Q4: 900}, "v=1") | with_more(TIMES, "v=0")))
    slow = with_more(TIMES | {Q4: 130}, "v=0")
    culprit = repo.commit("Slow down", ops.cases(slow))
    repo.commit("Add -p and o", ops.program() | ops.cases(with_more(slow, "o=1")))
    ran = run(good, "main")
    (finding,) = ran.target["findings"]
    assert (finding["commits"], finding["metric"]) == ([culprit], f"{Q4[:-1]},v=0,o=1)")
    assert (finding["unit"], finding["better"], round(finding["change"], 2)) == ("us/run", "lower", 0.3)
    assert (len(finding["metrics"]), finding["notes"]) == (3, [])
    assert "is taken to be" in ran.err
    assert not ran.target.get("model") and not (home() / "models").exists()
    launches = starts()
    assert run(good, "main").target["findings"] == [finding]
    assert 0 < len(starts()) - len(launches) <= 4  # a fresh pair of the ends, and one of the step


def test_compare_reads_every_kind_of_row(repo, run):
    rows = [(ADD, 4), (ADD, 6), (F16, None), (Q4, 0.25), ("VIEW(type=f32)", 0), ("ROPE()", 7)]
    first = repo.commit("Start", ops.files(rows, early=True))
    repo.commit("Support more", ops.program() | ops.cases([*rows[3:], (ADD, 10), (F16, 3)]))
    ran = run("compare", first, "main", args="")
    assert changes(ran) == {ADD: 1, Q4: 0, "ROPE()": 0}
    assert all(text in ran.out for text in ("Without -o", f"has a reading: `{F16}`", "too few digits"))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("early", [True, False])
def test_lists_patterns_and_whole_cases_work_in_every_era(repo, run, early):
    first = repo.commit("Start", ops.files(TIMES, early=early))
    repo.commit("Add v", ops.program() | ops.cases(with_more(TIMES | {ADD: 10}, "v=0")))
    ran = run("compare", first, "main", args=f"perf -o add,{Q4},{F16} -p f32|q._0")
    assert changes(ran) == with_more({ADD: 1, Q4: 0}, "v=0")


def test_a_named_metric_is_all_that_is_launched(repo, run, starts):
    first = repo.commit("Start", ops.files(TIMES))
    repo.commit("Add v", ops.cases(with_more(TIMES | {Q4: 120}, "v=0")))
    assert changes(run("compare", first, "main", "--metric", Q4, args="")) == {Q4: 0.2}
    assert set(starts()) == {"CPU 1"}


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("F(hs=64,kv=512)", ["F(hsk=64,hsv=64,kv=512)", "F(hsk=128,hsv=128,kv=512)"], True),
        ("F(n=1)", ["F(n=1,per=[0,1,2,3])", "F(n=1,per=[0,2,1,3])"], True),
        ("F(n=1,v=0)", ["F(n=1,k_v=0)"], True),
        ("F(n=1)", ["F(n=1,m=16)", "F(n=1,m=32)"], False),
        ("F(n=1)", ["F(n=2)", "F(n=2,v=0)", "G(n=1,v=0)"], False),
    ],
)
def test_which_changed_texts_are_the_same_case(old, new, is_same):
    assert counterparts([old], new) == ({old: new[0]} if is_same else {})


def test_a_pasted_command_chooses_the_workload(repo, cli, pair):
    command = "GGML_X=1 ./build/bin/test-backend-ops perf -o MUL_MAT -p 'n=1,' --output sql | tee log"
    ran = cli("plan", *pair, "--repo", repo.path, "--json", "--", command)
    assert ran.target["workload"] == "test-backend-ops perf -o MUL_MAT -p n=1, -b CPU"
    assert ran.target["model"] is None


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ("--model x.gguf --gen-tokens 0", "-o ADD", "Leave out --model, --gen-tokens"),
        ("--sweep", "-o ADD", "Leave out --sweep"),
        ("--releases", "-o ADD", "Leave out --releases"),
        ("--metric load_time", "-o ADD", "There is no metric 'load_time'"),
        (f"--metric {Q4}", "-o ADD", "-o lacks MUL_MAT"),
        ("", "-o MULMAT", "no operation MULMAT"),
        ("", "-o ADD,MULMAT", "no operation MULMAT"),
        ("", "-o", "-o needs a value"),
        ("", "-o ADD -p (", "regular expression"),
        ("", "-o ADD -b CUDA0", "add --backend cuda"),
        ("", "test -o ADD", "Leave out `test`"),
        ("", "-fa 1", "does not take '-fa'"),
        ("", "llama-bench -fa 1", "leave out --workload ops"),
    ],
)
def test_bad_input_is_refused_before_any_build(run, pair, options, args, message):
    ran = run(*pair, *options.split(), args=args)
    assert ran.status == 2 and message in ran.err
    assert not list(home().glob("builds/*/*"))


def test_ends_and_projects_without_the_program_are_refused(repo, run, cli):
    first = llama.start(repo)
    repo.commit("Add it", ops.files(TIMES))
    last = repo.commit("Slow down", ops.cases({Q4: 150}))
    assert "It came in b1620. Or start at b2," in run(first, last).err
    forked = repo.commit("Fork", kobold_files()), repo.commit("Tune", kobold_files(cost=90))
    assert "Leave out --workload" in run("plan", *forked).err
    ran = cli("plan", *forked, "--repo", repo.path, "--", "./test-backend-ops", "perf", "-o", "ADD")
    assert ran.status == 2 and "test-backend-ops" in ran.err


def test_no_model_is_advised_when_nothing_is_found(repo, cli, pair):
    words = "--repo", repo.path, "--workload", "ops", "--", "-o", "ADD"
    for ran in (cli(*pair, *words), cli("check", pair[1], "--base", pair[0], *words)):
        assert "--workload ops" in ran.out
        assert not re.search("model|--sweep|--releases", ran.out.replace(str(repo.path.parent), ""))


def test_a_filter_that_matches_nothing_is_an_error(run, pair):
    ran = run(*pair, args="-o MUL_MAT -p q5_0")
    assert ran.status and re.search("no case.*-o MUL_MAT -p q5_0", ran.out + ran.err)


def test_only_the_targets_device_is_timed(run, pair, tmp_path, starts):
    (tmp_path / "config.toml").write_text(GPU.format(backend="cuda", devices="CPU"))
    ran = run("compare", *pair)
    assert ran.status and "no cuda device" in ran.out + ran.err
    (tmp_path / "config.toml").write_text(GPU.format(backend="cuda", devices="CPU CUDA0 CUDA1"))
    ran = run("compare", *pair)
    assert changes(ran)[Q4] == 0.5 and "`args` of target local" in ran.err
    assert {start.split()[0] for start in starts()} == {"CUDA0"}


@pytest.mark.slow
def test_explain_asks_the_test_mode(repo, run, tmp_path, starts):
    (tmp_path / "config.toml").write_text(GPU.format(backend="cuda", devices="CUDA0 CPU"))
    good = repo.commit("Start", ops.files(TIMES | {Q4: -100}))
    repo.commit("Fix it", ops.cases(TIMES | {Q4: 140}))
    (finding,) = run(good, "main", "--explain").target["findings"]
    explanation = finding["explanation"]
    assert re.search("parent.*FAIL in MUL_MAT.*culprit.*OK", explanation["same_output"]["summary"])
    assert (explanation["revert"]["status"], explanation["lines"]["status"]) == ("yes", "yes")
    assert "CUDA0 1" in starts()


@pytest.mark.slow
def test_check_and_watch(repo, run):
    base = repo.commit("Start", ops.files(TIMES))
    assert run("watch").status == 0
    culprit = repo.commit("Slow down", ops.cases(TIMES | {Q4: 150}))
    assert run("watch").blamed == [[culprit]]
    assert run("check", culprit, "--base", base).target["findings"][0]["metric"] == Q4
