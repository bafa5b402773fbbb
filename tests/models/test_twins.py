"""`perfbisect model`, checked by gguf's reader and by llama.cpp."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from perfbisect.models.header import Header, HeaderValue, Tensor
from perfbisect.models.tensor_types import TYPE_NUMBERS, TYPES
from perfbisect.models.vocabulary import WORDS
from perfbisect.models.weights import RandomWeights
from tests.support import ggufs
from tests.support.ggufs import DENSE

STATE = ("ssm_in", "ffn_up")
EXPERTS = ("attn_q", "ffn_up_exps")


@pytest.fixture
def model(cli):
    return lambda *words, out="twin.gguf": cli("model", *words, "--out", out, "--backend", "cpu")


def values(name, shape, kind, **metadata):
    tensor = Tensor(name, shape, TYPE_NUMBERS[kind])
    header = Header({key: HeaderValue.of(value) for key, value in metadata.items()}, [tensor], "llama")
    data = np.concatenate(list(RandomWeights(header).of(tensor)))
    if kind == "I32":
        return data.view("<i4").reshape(shape[::-1])
    return gguf.dequantize(data.reshape(shape[1], -1), gguf.GGMLQuantizationType[kind])


def test_the_types_have_ggmls_numbers_and_sizes():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    shared = TYPES.keys() & theirs.keys()
    assert {n: (TYPES[n].name, TYPES[n].weights, TYPES[n].size) for n in shared} == {
        n: theirs[n] for n in shared
    }
    assert len(shared) > 30


# gguf cannot decode the three that are left out.
@pytest.mark.parametrize(
    "kind", sorted({x.name for x in TYPES.values() if x.scale} - {"F64", "Q1_0", "Q2_0"})
)
def test_weights_are_centred_and_keep_the_size_of_activations(kind):
    weights = values("blk.0.ffn_up.weight", (1024, 600), kind) * 1024**0.5
    assert 0.65 < weights.std() < 1.5 and abs(weights.mean()) < 0.02
    assert len(np.unique(weights, axis=0)) == len(weights)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_small_tensors_get_harmless_constants(kind):
    constants = {"attn_norm.weight": 1, "attn_norm.bias": 0, "ssm_a": -1, "rope_freqs.weight": 1}
    for name, constant in constants.items():
        assert (values(f"blk.0.{name}", (5, 1), kind) == constant).all()


def test_a_table_of_experts_names_different_ones_that_exist():
    ids = values("blk.0.ffn_gate_tid2eid.weight", (6, 100), "I32", **{"llama.expert_count": 16})
    assert set(ids.flat) == set(range(16)) and all(len(set(row)) == 6 for row in ids)


def test_control_tokens_and_stray_bytes_are_never_the_likeliest():
    tokens = {"tokenizer.ggml.tokens": ["<s>", "Ġthe", "â"], "tokenizer.ggml.token_type": [3, 1, 1]}
    control, word, byte, padding = values("output.weight", (256, 4), "Q8_0", **tokens).std(axis=1)
    assert word > 10 * max(control, byte, padding)


def test_a_twin_has_all_but_the_weights(model):
    original = ggufs.write(Path("my model.gguf"), keys={"general.name": "Ünï", ".heads": [1, 2, 3, 4]})
    assert model(f"twin:{original}").status == 0
    assert ggufs.metadata("twin.gguf") == ggufs.metadata(original) | {"perfbisect.weights": "twin"}
    assert ggufs.tensors("twin.gguf") == ggufs.tensors(original)
    assert all(0 < np.abs(each.data).max() < 3 for each in gguf.GGUFReader("twin.gguf").tensors)


def test_a_header_has_no_weights_and_no_path_and_gives_the_same_weights(model):
    paths = {
        "quantize.imatrix.file": "secret.dat",
        "general.name": r"D:\secret",
        "general.tags": ["~/secret"],
    }
    paths |= {"general.url": "https://me:secret@example.org/m", "general.author": "secret"}
    kept = {"general.size_label": "1B", "tokenizer.chat_template": "</s>"}
    original = ggufs.write(Path("secret.gguf").absolute(), keys=paths | kept)
    assert model(original, "--header", out="small.gguf").status == 0
    content = Path("small.gguf").read_bytes()
    assert b"secret" not in content and np.float32(1234.5).tobytes() not in content
    model("twin:small.gguf")
    model(f"twin:{original}", out="direct.gguf")
    assert ggufs.metadata("twin.gguf").keys() == ggufs.metadata("direct.gguf").keys() - paths.keys()
    assert Path("twin.gguf").read_bytes()[-5000:] == Path("direct.gguf").read_bytes()[-5000:]
    assert re.search(r"twin:\S*small\.gguf", model("small.gguf", out="x.gguf").err)


def test_the_parts_of_a_split_model_become_one(model):
    whole = ggufs.write(Path("whole.gguf"))
    ggufs.write(Path("m.gguf"), split_max_tensors=4, small_first_shard=True)
    assert model("twin:m-00002-of-00004.gguf").status == 0
    assert ggufs.tensors("twin.gguf") == ggufs.tensors(whole)
    assert not any(key.startswith("split.") for key in ggufs.metadata("twin.gguf"))
    Path("m-00001-of-00004.gguf").rename("first.gguf")
    assert "split model" in model("twin:first.gguf").err


def test_no_file_of_the_users_is_overwritten(model):
    before = ggufs.write(Path("m.gguf")).read_bytes()
    for words in (["twin:m.gguf"], ["m.gguf", "--header"]):
        ran = model(*words, out="m.gguf")
        assert ran.status == 2 and "--out m.gguf" in ran.err
    assert Path("m.gguf").read_bytes() == before
    assert [model("twin:m.gguf").status for _ in range(2)] == [0, 0]
    written = Path("twin.gguf").stat()
    for spec in ("twin:./twin.gguf", "twin:~no-such-user/m.gguf", "m.gguf"):
        assert model(spec).status == 2
    assert Path("twin.gguf").stat().st_mtime_ns == written.st_mtime_ns


@pytest.mark.parametrize(
    ("architecture", "layers", "keys", "asked", "kept"),
    [
        ("llama", [DENSE] * 9, {}, 5, 5),
        ("gpt-oss", [EXPERTS] * 8, {}, 5, 4),
        ("new", [STATE, STATE, DENSE] * 4, {}, 8, 6),
        ("new", [STATE, STATE, DENSE] * 4, {}, 1, 3),
        ("new", [STATE, STATE, STATE, DENSE] * 2, {}, 6, 4),
        ("new", [DENSE] * 12, {".attention.sliding_window_pattern": [True, True, False] * 4}, 7, 6),
        ("new", [DENSE] * 12, {".attention.sliding_window_pattern": 4}, 7, 4),
        ("new", [DENSE] * 2 + [EXPERTS] * 10, {".leading_dense_block_count": 2}, 1, 3),
        ("new", [DENSE] * 4 + [("nextn.eh_proj",)], {".nextn_predict_layers": 1}, 2, 2),
    ],
)
def test_a_cut_keeps_whole_periods_and_each_kind_of_layer(model, architecture, layers, keys, asked, kept):
    keys |= {".feed_forward_length": [9] * len(layers), ".rope.dimension_sections": [1] * len(layers)}
    ggufs.write(Path("m.gguf"), architecture, layers, keys)
    ran = model("twin:m.gguf", "--layers", asked)
    assert (f"became {kept}" in ran.out) == (asked != kept)
    own = {key.removeprefix(architecture): value for key, value in ggufs.metadata("twin.gguf").items()}
    assert (own[".block_count"], own[".feed_forward_length"]) == (kept, [9] * kept)
    assert len(own[".rope.dimension_sections"]) == len(layers) and not own.get(".nextn_predict_layers")
    assert ggufs.tensors("twin.gguf") == ggufs.tensors(ggufs.write(Path("cut.gguf"), layers=layers[:kept]))


@pytest.mark.parametrize(
    ("architecture", "keys", "spec", "asked", "reason"),
    [
        ("gemma3", {}, "twin:m.gguf", 2, "attention scale"),
        ("gemma4", {".attention.shared_kv_layers": 2}, "twin:m.gguf", 2, "share caches"),
        ("llama", {}, "twin:m.gguf", 5, "the 4"),
        ("llama", {}, "m.gguf", 2, "--model twin:m.gguf"),
    ],
)
def test_a_cut_that_would_be_another_model_is_refused(model, architecture, keys, spec, asked, reason):
    ggufs.write(Path("m.gguf"), architecture, keys=keys)
    ran = model(spec, "--layers", asked)
    assert ran.status == 2 and reason in ran.err


def test_a_full_disk_is_noticed_first_and_a_cut_that_fits_is_named(model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=600_000_000))
    ran = model("generated:moe-bf16")
    assert ran.status == 3 and "556 MB" in ran.err and "--layers 2" in ran.err
    assert not list(Path().glob("*gguf*"))


@pytest.mark.parametrize("spec", ["dense-q4_k_m", "moe-mxfp4", "hybrid-iq4_xs"])
def test_llama_cpp_runs_the_twin_of_each_shape_with_finite_results(model, tool, small_shapes, spec):
    def run(program, *args):
        finished = subprocess.run([tool(program), "-m", "twin.gguf", "-t", "1", *args], capture_output=True)
        assert finished.returncode == 0, finished.stderr
        return finished

    model(f"generated:{spec}", "--header", out="small.gguf")
    assert model("twin:small.gguf", "--layers", 2).status == 0
    assert len(json.loads(run("llama-bench", "-p", "8", "-n", "2", "-r", "1", "-o", "json").stdout)) == 2
    text = " ".join(WORDS[:140])
    # The first chunk's, since llama.cpp may exit before its logger has printed the last lines.
    said = run("llama-perplexity", "-c", "32", "-b", "32", "--chunks", "4", "--check-tensors", "-p", text)
    assert 1 < float(re.search(rb"\[1\]([^,]+),", said.stdout + said.stderr)[1]) < math.inf
