"""A header is a stranger's file."""

import resource
import struct
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfbisect.errors import BadInput
from perfbisect.models import twins
from perfbisect.models.header import Header, HeaderValue, Tensor, read_header
from perfbisect.models.tensor_types import TYPES
from perfbisect.models.twins import twin_header, without_notes
from perfbisect.models.weights import RandomWeights
from tests.support import ggufs
from tests.support.messages import gives

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
NUMBERS = st.integers(0, 2**31 - 1)
SCALARS = (NUMBERS, st.floats(width=32, allow_nan=False), st.text(max_size=8))
VALUES = st.one_of(*SCALARS, *(st.lists(each, min_size=1, max_size=5) for each in SCALARS)).map(
    HeaderValue.of
)
TENSORS = st.builds(
    Tensor,
    st.text(max_size=8),
    st.lists(st.integers(1, 999), max_size=4).map(tuple),
    st.sampled_from([*TYPES]),
)
KEYS = st.sampled_from(
    [
        *("llama.block_count", "llama.nextn_predict_layers", "llama.attention.sliding_window_pattern"),
        *("llama.expert_count", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "split.count"),
    ]
)
SOUND = Header(
    {
        "general.architecture": HeaderValue.of("llama"),
        "llama.block_count": HeaderValue.of(2),
        "llama.attention.head_count_kv": HeaderValue.of([0, 2]),
        "tokenizer.ggml.tokens": HeaderValue.of(["a", "bc"]),
    },
    [Tensor(name, (256, 2), 12) for name in ("output.weight", "blk.0.ssm_in.weight", "blk.1.attn_q.weight")],
    "llama",
).laid_out()
ENCODED = b"".join(SOUND.encoded())


def parse(data):
    return read_header("m.gguf", lambda _, size: data[:size])


def use(header):
    """Do all that perfbisect does with a header, short of filling the disk."""
    twin = without_notes(twin_header("m.gguf", header))
    twins.most_layers_within(twin, 1e6)
    for tensor in twin.tensors:
        list(islice(RandomWeights(twin).of(tensor), 1))
    twins.cut_layers(twin, twins.nearest_layer_count("m.gguf", twin, 1))


@SEEDED
@given(st.dictionaries(st.text(max_size=8), VALUES, max_size=6), st.lists(TENSORS, max_size=5))
def test_what_is_written_is_read_back(metadata, tensors):
    header = Header(metadata, tensors, "").laid_out()
    assert parse(b"".join(header.encoded()) + b"weights") == header


def test_every_cut_is_refused():
    for length in range(len(ENCODED)):
        with pytest.raises(BadInput):
            parse(ENCODED[:length])


@settings(SEEDED, max_examples=600)
@given(st.lists(st.tuples(st.integers(4, len(ENCODED) - 1), st.binary(min_size=1, max_size=8)), max_size=3))
def test_any_damage_is_refused_or_harmless(edits):
    data = bytearray(ENCODED)
    for at, new in edits:
        data[at : at + len(new)] = new
    with suppress(BadInput):
        header = parse(bytes(data))
        assert header.length <= len(data)
        use(header)


@settings(SEEDED, max_examples=300)
@given(st.dictionaries(KEYS, st.one_of(VALUES, st.integers(0, 3).map(HeaderValue.of))))
def test_any_value_under_a_key_that_is_used_is_refused_or_harmless(odd):
    header = parse(b"".join(replace(SOUND, metadata=SOUND.metadata | odd).encoded()))
    assert header.metadata.items() >= odd.items()
    with suppress(BadInput):
        use(header)


def start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def with_tensor(*shape, kind=0):
    return b"".join(replace(SOUND, tensors=[Tensor("a", shape, kind)]).encoded())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (start(2**40, 0), "tensors"),
        (start(0, 1) + struct.pack("<Q", 2**40), ("bytes", "name")),
        (start(0, 1) + struct.pack("<QIQ", 0, 8, 2**62), "over 64 MiB"),
        (start(0, 1) + struct.pack("<QIIQ", 0, 9, 8, 2**25), "over 64 MiB"),
        (start(0, 1) + struct.pack("<QI", 0, 9) + struct.pack("<IQ", 9, 1) * 5000, "arrays within arrays"),
        (with_tensor(2**63, 2**63), "claims over 8 TB"),
        (with_tensor(2**40), ("--layers", "cannot")),
        (with_tensor(100, kind=12), ("Q4_K", "shape")),
        (with_tensor(256, kind=139), "the type 139"),
    ],
    ids=range(9),
)
@pytest.mark.slow(keep=2)
def test_an_absurd_claim_is_refused_in_little_memory(content, message):
    with Path("m.gguf").open("wb") as file:
        file.write(content)
        file.truncate(4 << 30)
    finished = subprocess.run(
        [
            sys.executable,
            "-m",
            "perfbisect",
            "model",
            "twin:m.gguf",
            "--out",
            "twin.gguf",
            "--backend",
            "cpu",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert finished.returncode in (2, 3) and gives(finished.stderr, message), finished.stderr
    assert not Path("twin.gguf").exists()


def test_a_big_endian_model_runs_but_has_no_twin(tmp_path):
    header = parse(ggufs.write(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG).read_bytes())
    assert (header.architecture, len(header.tensors)) == ("llama", 10)
    with pytest.raises(BadInput, match="big-endian"):
        twin_header("m.gguf", header)
