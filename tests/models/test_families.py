"""The generated families: their files, how they are named, and what the real llama-server makes of them."""

import math
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

from perfbisect.models.choice import TargetMemory, choose_model
from perfbisect.models.families import families
from perfbisect.models.generated import lookalike
from perfbisect.models.tensor_types import TYPES
from perfbisect.models.vocabulary import WORDS
from tests.support.llama_history import Planned, releases
from tests.support.messages import gives, one_gives

CPU = TargetMemory(False, 1 << 40)
GPU = TargetMemory(True, 1 << 40)
CHATTING = [name for name, family in families().items() if family.has_chat_template]
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "forecast", "arguments": '{"day":2}'}}


@pytest.fixture
def plan(repo, cli):
    releases(repo)
    return lambda *words: Planned(cli("plan", "--repo", repo.path, "--json", "--backend", "cpu", *words))


@contextmanager
def serving(program, model):
    """Yield a function that posts to a real server."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = ["--port", str(port), "-t", "1", "-c", "1024", "-np", "1", "--jinja", "--check-tensors"]
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert server.poll() is None, Path("server.log").read_text(errors="replace")
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=60).ok

    def post(route, **body):
        answer = requests.post(url + route, json=body, timeout=120)
        assert answer.ok, answer.text
        return answer.json()

    with Path("server.log").open("wb") as log:
        server = subprocess.Popen([program, "-m", model, *flags], stdout=log, stderr=log)
    try:
        while not is_ready():
            time.sleep(0.05)
        yield post
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("family", CHATTING)
def test_a_real_server_chats_and_the_reply_has_the_tokens_that_were_drawn(cli, tool, small_shapes, family):
    assert cli("model", f"generated:{family}", "--out", "m.gguf", "--backend", "cpu").status == 0
    with serving(tool("llama-server"), "m.gguf") as post:
        chat = post("/v1/chat/completions", messages=[{"role": "user", "content": "the sea"}], max_tokens=4)
        assert len(chat["choices"][0]["message"]["content"].split()) == 4
        drawn = post("/completion", prompt="the", n_predict=8, n_probs=1, return_tokens=True, seed=1)
        assert all(-math.inf < each["logprob"] <= 0 for each in drawn["completion_probabilities"])
        assert post("/tokenize", content=" the" + drawn["content"])["tokens"][1:] == drawn["tokens"]


def test_the_template_takes_tools_and_each_prompt_starts_the_next(cli, tool, small_shapes):
    cli("model", "generated:qwen3", "--out", "m.gguf", "--backend", "cpu")
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain? 雨"}]
    later = [
        {"role": "assistant", "content": "I will look.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Dry."},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Wet."},
    ]
    with serving(tool("llama-server"), "m.gguf") as post:
        first = post("/apply-template", messages=asked, tools=[TOOL])["prompt"]
        second = post("/apply-template", messages=asked + later, tools=[TOOL])["prompt"]
        assert "forecast" in first and second.startswith(f"{first}I will look.<tool_call>")
        assert "Wet." in second and "None" not in second
        assert post("/v1/chat/completions", messages=asked + later, tools=[TOOL], max_tokens=2)["choices"]
        for pieces in ([f" {word}" for word in WORDS], "00123456789", ["<|im_start|>", "<|im_end|>"]):
            assert len(post("/tokenize", content=" the" + "".join(pieces))["tokens"]) == 1 + len(pieces)


def test_the_oldest_shapes_keep_the_headers_that_stored_runs_have():
    hashes = {"dense": "2d5b2c78 7442e6e3", "moe": "3d13d05a d58d9c92", "hybrid": "baf1105c 943e53c1"}
    for shape, expected in hashes.items():
        names = [choose_model(f"generated:{shape}", {}, None, memory).name for memory in (CPU, GPU)]
        assert [name.removesuffix(".gguf")[-8:] for name in names] == expected.split()


@pytest.mark.parametrize("family", CHATTING)
def test_a_family_has_its_whole_vocabulary_and_rows_of_whole_blocks(family):
    small, large = (choose_model(f"generated:{family}-q2_k", {}, None, memory) for memory in (CPU, GPU))
    assert small.size < 300e6 < large.size
    for header in (small.header, large.header):
        assert header.metadata["tokenizer.ggml.tokens"].length == header.tensors[0].shape[1] > 100_000
        assert all(tensor.shape[0] % TYPES[tensor.type].weights == 0 for tensor in header.tensors)


@pytest.mark.parametrize(("family", "kept"), [("gemma3", 6), ("deepseek2", 2), ("qwen35moe", 4)])
def test_a_cut_keeps_the_pattern_of_layers(family, kept):
    assert f"-{kept}layers-" in choose_model(f"generated:{family}", {}, 1, CPU).name
    assert f"-{kept}layers-" in choose_model(f"generated:{family}", {}, None, TargetMemory(True, 1, 1)).name


def test_a_family_may_be_spelled_loosely_and_plan_names_its_architecture(plan, cli):
    for typed, name, architecture in [
        ("Qwen3-Next", "qwen3next-q4_k_m", "qwen3next"),
        ("qwen3.5", "qwen35-q4_k_m", "qwen35"),
        ("gpt_oss", "gpt-oss-mxfp4", "gpt-oss"),
        ("gpt-oss-q8_0", "gpt-oss-q8_0", "gpt-oss"),
        ("llama", "dense-q4_k_m", "llama"),
    ]:
        model = plan("b1001", "b1008", "--model", f"generated:{typed}").plan["targets"][0]["model"]
        assert model["name"].startswith(f"generated-{name}-") and model["architecture"] == architecture
    assert "architecture is llama" in cli("plan", "b1001", "b1008", "--repo", "repo").out
    refused = plan("b1001", "b1008", "--model", "generated:Qwen3.6-35B-A3B")
    assert refused.status == 2 and "generated:qwen35moe-q4_k_m?" in refused.error


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("Qwen3-Next-80B-A3B-Instruct-UD-Q4_K_XL.gguf", "qwen3next-q4_k_m"),
        ("hf:unsloth/Qwen3-Coder-Next-GGUF:Q8_0", "qwen3next-q8_0"),
        ("Qwen3.5-35B-A3B", "qwen35moe-q4_k_m"),
        ("Qwen_Qwen3_5-9B-Q6_K.gguf", "qwen35-q6_k"),
        ("Qwen3.6-27B", "qwen35-q4_k_m"),
        ("Qwen3-8B-Q8_0.gguf", "qwen3-q8_0"),
        ("Qwen3-Coder-30B-A3B", "qwen3moe-q4_k_m"),
        ("qwen3moe 30B.A3B Q4_K - Small", "qwen3moe-q4_k_s"),
        ("qwen35 27B Q8_0", "qwen35-q8_0"),
        ("google_gemma-3-27b-it", "gemma3-q4_k_m"),
        ("gemma-3n-E4B-it-Q8_0.gguf", "dense-q8_0"),
        ("gemma-4-26B-A4B-it", "gemma4moe-q4_k_m"),
        ("gpt-oss-120b", "gpt-oss-mxfp4"),
        ("DeepSeek-V3-0324", "deepseek2-q4_k_m"),
        ("DeepSeek-R1-UD-IQ1_S-00001-of-00003.gguf", "deepseek2-iq1_s"),
        ("DeepSeek-R1-Distill-Qwen-32B", "qwen2-q4_k_m"),
        ("DeepSeek-R1-0528-Qwen3-8B", "qwen3-q4_k_m"),
        ("DeepSeek-R1-Distill-Llama-8B-Q4_0.gguf", "dense-q4_0"),
        ("granite-4.0-h-small", "hybrid-q4_k_m"),
        ("granite-4.0-micro-Q8_0.gguf", "dense-q8_0"),
        ("Falcon-H1-7B-Instruct-Q8_0.gguf", "hybrid-q8_0"),
        ("Kimi-K2-Instruct", "deepseek2-q4_k_m"),
        ("GLM-4.7-Flash", "deepseek2-q4_k_m"),
        ("GLM-4.5-Air", "glm4moe-q4_k_m"),
        ("Qwen2-57B-A14B-Q4_0.gguf", "moe-q4_0"),
    ],
)
def test_a_models_name_tells_its_family(name, model):
    assert lookalike(name) == f"generated:{model}"


@pytest.mark.parametrize(
    ("title", "text", "model"),
    [
        ("Slow", "llama-bench -m Qwen3.6-27B-Q8_0.gguf", "qwen35-q8_0"),
        ("Slow", "llama-bench -m mine.gguf\n\nkv 0: general.architecture str = qwen3moe", "qwen3moe-q4_k_m"),
        ("gpt-oss has become slow", "", "gpt-oss-mxfp4"),
    ],
)
def test_a_report_chooses_the_family(plan, title, text, model):
    Path("report.md").write_text(f"{title}\nb1005 is fine and b1008 is slow.\n\n{text}\n")
    assert plan("--from", "report.md").model.startswith(f"generated-{model}-")


def test_a_missing_model_gets_its_family_or_a_plainer_one_if_an_end_lacks_that(plan, repo):
    command = "llama-bench -m /models/DeepSeek-R1-Q8_0.gguf"
    assert plan("b1001", "b1008", "--", command).model.startswith("generated-deepseek2-q8_0")

    known = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate_inp"
    known += " ffn_gate_exps ffn_up_exps ffn_down_exps"
    table = '{ LLM_ARCH_LLAMA, "llama" }, "deepseek2"' + "".join(f'"blk.%d.{name}"' for name in known.split())
    good = repo.commit("List the tensors", {"src/llama-arch.cpp": table})
    bad = repo.commit("Change", {"src/other.cpp": ""})
    Path("report.md").write_text(f"Slow\n\n{command}\n")
    for words in (["--", command], ["--from", "report.md"]):
        planned = plan(good, bad, *words)
        assert planned.model.startswith("generated-moe-q8_0")
        assert one_gives(planned.plan["notices"], ("attn_k_b", "generated:moe-q8_0"))
    assert gives(plan(good, bad, "--model", "generated:deepseek2").error, ("does not know", "attn_k_b"))
