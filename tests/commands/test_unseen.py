"""The commits that change only other architectures than the one that is run."""

import pytest

from tests.support import llama_standin as llama
from tests.support.messages import one_gives

ARCHITECTURES = ("llama", "qwen3next", "qwen35", "gemma3", "rare")


def model_file(*, gemma=1, rare=1, shared=1):
    """llama-model.cpp, which holds gemma3's builder itself, as it once held all."""
    cases = "".join(
        f"        case LLM_ARCH_{name.upper()}:\n            return new llm_build_{name}();\n"
        for name in ARCHITECTURES
    )
    return f"""struct llm_build_gemma3 : public llm_graph_context {{
    int passes = {gemma};
}};

void load() {{
    int buffers = {shared};
    switch (arch) {{
        case LLM_ARCH_RARE:
            {{
                window = {rare};
            }} break;
    }}
    switch (arch) {{
{cases}        default: abort();
    }}
}}
"""


def builder(file, name, version=1):
    return {f"src/models/{file}.cpp": f"ggml_tensor * llm_build_{name}::build() {{ return {version}; }}\n"}


@pytest.fixture
def good(repo):
    table = "".join(f'{{ LLM_ARCH_{name.upper()}, "{name}" }},\n' for name in ARCHITECTURES)
    declarations = "".join(
        f"struct llm_build_{name} : public llm_build_delta_net_base {{\n}};\n"
        for name in ("qwen3next", "qwen35")
    )
    files = llama.files() | {
        "src/llama-arch.cpp": f'{table}"blk.%d.ffn_down_exps"',
        "src/llama-model.cpp": model_file(),
        "src/models/models.h": declarations,
    }
    for name in ("llama", "qwen3next", "qwen35", "delta_net_base"):
        files |= builder(name.replace("_", "-"), name)
    return repo.commit("Start", files)


def named(cli, good, *words):
    notices = cli("plan", good, "main", "--repo", "repo", "--json", *words).result["notices"]
    return [notice for notice in notices if " see " in notice]


def test_plan_names_the_commits_of_other_architectures_and_no_others(repo, cli, good):
    beside = {"docs/a.md": "", "convert_hf_to_gguf.py": "", "tests/a.cpp": ""}
    own_file = repo.commit("Tune the next one", builder("qwen3next", "qwen3next", 2) | beside)
    base = repo.commit("Tune the base", builder("delta-net-base", "delta_net_base", 2))
    struct = repo.commit("Add a pass", {"src/llama-model.cpp": model_file(gemma=2)})
    case = repo.commit("Widen", {"src/llama-model.cpp": model_file(gemma=2, rare=2)})
    repo.commit("Change all", {"src/llama-model.cpp": model_file(gemma=3, rare=2, shared=2)})
    repo.commit("Change a kernel too", builder("qwen35", "qwen35", 2) | {"ggml/src/ggml.c": ""})
    of_llama = repo.commit("Tune llama", builder("llama", "llama", 2))

    notices = named(cli, good)
    assert [notice[:9] for notice in notices] == [commit[:9] for commit in (own_file, base, struct, case)]
    assert one_gives(notices, ("Tune the next one", "only qwen3next,", "--model generated:qwen3next"))
    assert one_gives(notices, (base[:9], "qwen35, qwen3next", "generated:qwen3next"))
    assert one_gives(notices, (struct[:9], "generated:gemma3"))
    assert one_gives(notices, (case[:9], "rare", "twin:"))
    notices = named(cli, good, "--model", "generated:qwen3next")
    assert [notice[:9] for notice in notices] == [commit[:9] for commit in (struct, of_llama, case)]


def test_a_change_of_comments_is_not_named(repo, cli, good):
    [(path, code)] = builder("qwen35", "qwen35").items()
    repo.commit("Explain", {path: f"/* Why\n   so. */\n\n{code.rstrip()} // It is one.\n"})
    repo.commit(
        "Explain a pass", {"src/llama-model.cpp": model_file().replace("passes = 1;", "passes = 1; //")}
    )
    tuned = repo.commit("Tune", {path: code} | builder("qwen3next", "qwen3next", '"//a"'))
    in_a_string = repo.commit("Tune again", builder("qwen3next", "qwen3next", '"//b"'))

    notices = named(cli, good)
    assert [notice[:9] for notice in notices] == [tuned[:9], in_a_string[:9]]
    assert all("only qwen3next," in notice for notice in notices)


def test_of_many_only_the_first_are_named(repo, cli, good):
    for version in range(2, 10):
        repo.commit("Tune " * 50, builder("qwen35", "qwen35", version))
    *first, rest = named(cli, good)
    assert len(first) == 5 and all(len(notice) < 220 for notice in first)
    assert "3 further commits" in rest and "generated:qwen35" in rest


def test_a_sweep_tries_their_family_first(repo, cli, good, cxx_and_make, small_shapes):
    repo.commit("Tune the next one", builder("qwen3next", "qwen3next", 2))
    culprit = repo.commit("Change", llama.speed(1000, 'MODEL("qwen3next") ? 50 : 100'))
    ran = cli(good, "main", "--repo", "repo", "--json", "--sweep")
    assert ran.blamed == [[culprit]] and one_gives(ran.result["notices"], ("Tune the next one", "qwen3next"))
    tried = [cell.get("model") for cell in ran.target["sweep"]["cells"]]
    assert tried == [None, "generated:qwen3next-q4_k_m"]
