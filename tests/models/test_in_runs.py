"""What a run says of its model before it builds, and what it keeps afterwards."""

import hashlib
from pathlib import Path

import pytest

from perfbisect.models.storage import keep_in_use, stored_models
from perfbisect.projects.llama_cpp.perplexity import Perplexity
from perfbisect.system import host
from perfbisect.system.home import home
from perfbisect.workloads.workload import Reading
from tests.support import ggufs
from tests.support import llama_standin as llama
from tests.support.messages import gives, one_gives

pytestmark = pytest.mark.usefixtures("small_shapes")


@pytest.fixture
def run(repo, cli):
    good = llama.start(repo)
    repo.commit("Slower", llama.speed(1000, 50))
    return lambda verb, *words: cli(verb, good, "main", "--repo", repo.path, "--backend", "cpu", *words)


def test_the_plan_and_the_report_say_that_it_is_a_twin(run, cli, tmp_path, cxx_and_make):
    (tmp_path / "private").mkdir()
    words = "--model", f"twin:{ggufs.write(tmp_path / 'private' / 'm.gguf')}", "--layers", 2, "--explain"
    planned = run("plan", *words).out
    assert "twin-m-2layers" in planned and gives(planned, ("a twin", "random weights"))
    assert "nothing to download" in planned and "needs real weights" in planned
    assert not stored_models()
    ran = run("run", *words, "--json")
    assert ran.err.index("needs real weights") < ran.err.index("100% of") < ran.err.index("building")
    model = ran.target["model"]
    [stored] = stored_models()
    assert (model["twin"], model["generated"], model["size"]) == (True, False, stored.size)
    assert model["sha256"] == hashlib.sha256(stored.parts[0].read_bytes()).hexdigest()
    assert ran.target["findings"][0]["explanation"]["same_output"]["status"] == "yes"
    assert "--model twin:m.gguf --layers 2" in ran.result["command"] and "private" not in ran.out
    assert "a twin" in cli("report", ran.result["run"]).out
    stored.parts[0].write_bytes(b"GGUF")
    assert run("run", *words, "--json").target["model"] == model


@pytest.mark.slow
def test_an_output_that_an_earlier_release_read_is_not_compared(run, monkeypatch, cxx_and_make):
    def same_output():
        ran = run("run", "--model", "m.gguf", "--explain", "--json")
        return ran.target["findings"][0]["explanation"]["same_output"]["status"]

    ggufs.write(Path("m.gguf"))
    with monkeypatch.context() as earlier:
        earlier.setattr(Perplexity, "revision", 0)
        earlier.setattr(Perplexity, "launch", lambda _, build, *args: Reading(output=build.commit))
        assert same_output() == "no"
    assert same_output() == "yes"


def test_a_name_of_the_config_may_be_a_twin_or_have_one(run, tmp_path):
    (tmp_path / "etc").mkdir()
    ggufs.write(tmp_path / "etc" / "m.gguf")
    (tmp_path / "etc" / "c.toml").write_text('[models]\nreal = "m.gguf"\nlight = "twin:m.gguf"')
    specs = ("light", "twin:real", "TWIN:light")
    [name] = {
        run("plan", "--config", "etc/c.toml", "--model", x, "--json").target["model"]["name"] for x in specs
    }
    assert name.startswith("twin-m-4layers")


def test_speculative_decoding_is_said_to_need_real_weights(repo, cli):
    server = {"tools/server/CMakeLists.txt": "# llama-server", "common/arg.cpp": '"-c" "--spec-type"'}
    good = repo.commit("Serve", llama.files() | server)
    repo.commit("Document", {"README.md": "a"})
    words = "--repo", repo.path, "--backend", "cpu", "--workload", "server", "--", "--spec-type", "draft-mtp"
    ggufs.write(Path("m.gguf"))
    plans = [cli("plan", good, "main", "--model", model, *words).out for model in ("twin:m.gguf", "m.gguf")]
    assert [one_gives(plan.splitlines(), ("Speculative", "real weights")) for plan in plans] == [True, False]


@pytest.mark.parametrize(
    ("model", "lacked"),
    [
        ("generated:hybrid", "'granitehybrid'"),
        ("generated:dense-mxfp4", "MXFP4"),
        ("generated:moe", "2 experts"),
    ],
)
def test_an_end_that_cannot_load_the_model_is_named_before_any_build(repo, cli, model, lacked):
    table = '{ LLM_ARCH_LLAMA, "llama" }, "blk.%d.ffn_down_exps"\n'
    types = "GGML_TYPE_F32 GGML_TYPE_Q4_K GGML_TYPE_Q6_K GGML_TYPE_Q8_0"
    old = {"src/llama-arch.cpp": f"{table}#define LLAMA_MAX_EXPERTS 2", "ggml/include/ggml.h": types}
    good = repo.commit("Start", llama.files() | old)
    repo.commit("Document", {"README.md": "a"})
    new = {"src/llama-arch.cpp": f'{table}"granitehybrid"', "ggml/include/ggml.h": f"{types} GGML_TYPE_MXFP4"}
    repo.commit("Add it", new)
    repo.commit("Document", {"README.md": "b"})
    ran = cli(good, "main", "--repo", repo.path, "--model", model)
    assert ran.status == 2 and gives(ran.err, ("b1 ", lacked, "at b3"))
    assert not (home() / "work").exists() and not stored_models()


def test_a_twin_that_will_not_fit_says_which_cut_would(run, monkeypatch):
    ggufs.write(Path("m.gguf"), layers=[ggufs.DENSE] * 20)
    monkeypatch.setattr(host, "memory", lambda: 20_000)
    ran = run("run", "--model", "twin:m.gguf")
    assert ran.status == 2 and "--layers 7" in ran.err
    assert "will not fit" not in run("plan", "--model", "twin:m.gguf", "--layers", 7).out


def test_models_count_towards_the_cap_and_go_singly(run, cli, cxx_and_make):
    def kept():
        return sorted(model.names[1] for model in stored_models())

    Path("config.toml").write_text('[cache]\nmax_size = "60MB"')
    (home() / "models").mkdir(parents=True)
    own = ggufs.write(home() / "models" / "mine.gguf")
    for model in ("generated:dense", "generated:moe", "generated:dense", own, "generated:hybrid"):
        assert run("compare", "--model", model).status == 0
    assert kept() == ["generated:dense-q4_k_m", "generated:hybrid-q4_k_m"] and own.exists()
    assert "generated-hybrid-q4_k_m" in cli("clean", "--model", "mine.gguf").err
    assert cli("clean", "--model", "").status == 2 and (home() / "builds").exists()
    with keep_in_use(next(home().glob("models/random/*dense*")), None):
        refused = cli("clean", "--model", "generated:dense")
        assert refused.status == 2 and gives(refused.err, ("using", "dense"))
    assert cli("clean", "--model", "generated:dense").status == 0
    assert kept() == ["generated:hybrid-q4_k_m"] and "generated-hybrid-q4_k_m" in cli("clean").out
