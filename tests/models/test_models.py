import hashlib
import json
import math
import os
import re
import subprocess

import gguf
import numpy as np
import pytest

from perfbisect.errors import BadInput
from perfbisect.models.choice import TargetMemory, choose_model
from perfbisect.models.storage import resolve_model
from perfbisect.models.vocabulary import WORDS
from perfbisect.system.home import home
from tests.support import ggufs


def choose(source, named=None):
    return choose_model(source, named or {}, None, TargetMemory(False, 1 << 40))


def resolve(source, named=None):
    return resolve_model(choose(source, named), lambda _: None)


def write_gguf(path, dtype=np.float32):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.0, 1.0])
    for name in ("first", "second"):
        writer.add_tensor(name, np.ones(256, dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFBISECT_HOME", str(tmp_path_factory.mktemp("home")))
        model = resolve(None)
    yield model
    model.path.unlink()


def run(program, model, *args):
    finished = subprocess.run([program, "-m", model.path, *args], capture_output=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    return finished


def test_the_generated_model_is_the_same_everywhere(generated):
    # A change here needs a new version of the weights, or users keep their old file.
    assert generated.sha256 == "cf2ed8b5973ce1fd8842ea127a1a3df2c92c9543d9d689d4ee96a716d94bc09e"
    assert generated.weights == "default"


def test_the_default_model_keeps_its_sizes():
    for is_gpu, width, layers, megabytes in ((False, 1024, 8, 88), (True, 2048, 16, 622)):
        choice = choose_model(None, {}, None, TargetMemory(is_gpu, 1 << 40))
        keys = ("embedding_length", "block_count", "rope.dimension_count")
        assert [choice.header.count(key) for key in keys] == [width, layers, 64]
        assert round(choice.size / 1e6) == megabytes


def test_a_default_model_that_an_earlier_version_wrote_stays_in_use_until_it_is_cleaned(cli):
    earlier = home() / "models" / "random-llama-1024x8-q4_0-v1.gguf"
    earlier.parent.mkdir(parents=True)
    content = ggufs.write(earlier, keys={"general.name": "perfbisect random weights"}).read_bytes()
    model = resolve(None)
    assert (model.path, model.weights) == (earlier, "default")
    assert model.sha256 == hashlib.sha256(content).hexdigest()
    assert cli("clean", "--models").status == 0 and not earlier.exists()
    assert choose(None).parts != [earlier]
    earlier.parent.mkdir(exist_ok=True)
    ggufs.write(earlier)  # This one is the user's.
    assert choose(None).parts != [earlier]


def test_llama_bench_runs_the_generated_model(generated, tool):
    finished = run(tool("llama-bench"), generated, "-p", "8", "-n", "2", "-r", "1", "-t", "1", "-o", "json")
    rows = json.loads(finished.stdout)
    assert [(row["n_prompt"], row["n_gen"], row["avg_ts"] > 0) for row in rows] == [
        (8, 0, True),
        (0, 2, True),
    ]


def test_each_word_is_one_token_and_any_text_has_tokens(generated, tool):
    def tokens(text):
        return json.loads(run(tool("llama-tokenize"), generated, "--ids", "--no-bos", "-p", text).stdout)

    ids = tokens(" ".join(WORDS))
    assert len(ids) == len(set(ids)) == len(WORDS)
    assert 0 not in tokens("Ünï 日本 😀\tx_1\n")


def test_stray_bytes_and_the_end_of_text_lose_even_with_a_head_start(generated, tool):
    end_of_text = 2
    byte_ff = 258
    options = f"-n 12 -c 256 -t 1 --temp 0 --no-warmup -l {end_of_text}+20 -l {byte_ff}+20".split()
    text = run(tool("llama-completion"), generated, "-p", "the", *options).stdout
    assert re.fullmatch(rb"[ -~]{16,}\n*", text)
    assert b"end of text" not in text


def test_the_perplexity_is_finite(generated, tool):
    text = " ".join(WORDS[:24]) + "\n" + " ".join(WORDS[24:70])
    finished = run(
        tool("llama-perplexity"), generated, "-c", "32", "-b", "32", "--chunks", "2", "-t", "1", "-p", text
    )
    assert 1 < float(re.search(rb"\[1\]([^,]+),", finished.stdout + finished.stderr)[1]) < math.inf


def test_a_model_by_path_or_name(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "my model.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    models = {resolve(source, {"small": str(path)}) for source in ("small", path.name, f"~/{path.name}")}
    [model] = models
    assert (model.path, model.name, model.size, model.weights) == (
        path,
        path.name,
        path.stat().st_size,
        "trained",
    )
    assert model.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_hash_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf")
    first = resolve("m.gguf")
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert resolve("m.gguf") == first
    write_gguf(path, np.int32)
    os.utime(path, ns=(1, 1))
    assert resolve("m.gguf").sha256 != first.sha256


def test_a_split_model_is_all_its_parts(tmp_path):
    first = write_gguf(tmp_path / "m-00001-of-00002.gguf")
    with pytest.raises(BadInput, match=r"lacks.*m-00002-of-00002\.gguf"):
        choose(first.name)
    second = write_gguf(tmp_path / "m-00002-of-00002.gguf", np.float16)
    model = resolve(second.name)
    assert (model.path, model.size) == (first, first.stat().st_size + second.stat().st_size)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"<!doctype html>", "web page"),
        (b"PK\x03\x04", "zip archive"),
        (b"GGUF", "cut short"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 64, "damaged"),
        (slice(-1500), "cut short"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, content, message):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(BadInput, match=message):
        choose("m.gguf")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("smal", r"no model 'smal'.*\(small\)"),
        ("generated:sparse", "hybrid, moe, qwen2"),
        ("generated:moe-q9", "q4_k_m"),
        ("twin:", "twin:model.gguf"),
        ("twins:m.gguf", "twin:m.gguf"),
        ("owner/repo:Q8_0", "hf:owner/repo:Q8_0"),
        ("moe-q8_0", "generated:moe-q8_0"),
        (".", "is a folder"),
        ("~no-such-user/m.gguf", "Check its path"),
        ("hf:owner", "hf:OWNER/REPO:QUANT"),
        ("hf:owner/repo/../m.gguf", "hf:OWNER/REPO/FILE"),
        ("https://example.org/owner/repo/resolve/main/m.gguf?download=true", r"hf:owner/repo/m\.gguf\.$"),
    ],
)
def test_a_wrong_source_says_how_to_write_it(source, message):
    with pytest.raises(BadInput, match=message):
        choose(source, {"small": "hf:owner/repo/m.gguf"})


def test_choosing_creates_nothing():
    for source in (None, "generated:moe-q8_0"):
        assert choose(source).size > 80_000_000
    assert not home().exists()
