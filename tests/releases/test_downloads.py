import json
import os
import re
import sys

import pytest

from perfbisect.builds import published
from perfbisect.errors import Broken
from perfbisect.system import native
from tests.support.gpus import Card, Machine
from tests.support.messages import one_gives
from tests.support.published import program, tarred, zipped

pytestmark = pytest.mark.usefixtures("no_compiler")
PROGRAM = re.compile("llama-bench")


@pytest.fixture
def compare(run):
    return lambda: run("compare", "b1", "b20")


def large(history, number):
    """Of several chunks."""
    history.publish(number, more=f"# {os.urandom(200_000).hex()}")
    return history.name(number)


@pytest.mark.parametrize("layout", ["{name}", "{tag}/{name}"])
def test_a_folder_needs_no_server(history, compare, server, tmp_path, layout):
    for number in (1, 20):
        file = tmp_path / "архивы b" / layout.format(tag=f"b{number}", name=history.name(number))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(history.archive(number))
    (tmp_path / "config.toml").write_text('[project]\nreleases = "архивы b"', "utf-8")
    ran = compare()
    assert (
        ran.status == 0 and not server.requests and "архивы" not in json.dumps(ran.result, ensure_ascii=False)
    )


def test_a_mirror_is_asked_by_name_and_gets_no_token(history, compare, server, tmp_path, monkeypatch):
    history.publish(1, 20)
    monkeypatch.setenv("GITHUB_TOKEN", "ghp_secret0123456789")
    (tmp_path / "config.toml").write_text(f'[project]\nreleases = "{server.url}/mirror/"')
    assert compare().status == 0
    assert not any("/repos/" in each.path or "Authorization" in each.headers for each in server.requests)


def test_a_token_goes_to_the_api_alone(history, compare, server, monkeypatch):
    history.publish(1, 20)
    monkeypatch.setenv("GH_TOKEN", "ghp_secret0123456789")
    compare()
    assert {
        (each.path.startswith("/repos/"), "Authorization" in each.headers) for each in server.requests
    } == {
        (True, True),
        (False, False),
    }


@pytest.mark.slow
def test_past_the_rate_limit_it_goes_on_by_name(history, run, server):
    history.publish(1, 10, 13, 20)
    server.allowance = 1
    ran = run("b1", "b20")
    assert ran.blamed == [history.shas(11, 12, 13)] and server.allowance == -1
    assert "rate limit" in ran.target["notices"][0]


def test_a_download_resumes_within_a_run_and_in_the_next(history, compare, server):
    history.publish(1)
    name = large(history, 20)
    server.cut_after[name] = 70_000
    ran = compare()
    assert ran.status == 3 and name in ran.target["error"] and "% of " in ran.err
    assert compare().status == 0
    starts = [int(each.headers.get("Range", "bytes=0-")[6:-1]) for each in server.downloads(name)]
    assert len(starts) > 4 and starts == sorted(set(starts))


def test_a_file_replaced_meanwhile_is_fetched_whole(history, compare, server):
    history.publish(1)
    name = large(history, 20)
    server.digests["b20", name], server.cut_after[name] = None, 70_000
    compare()
    large(history, 20)
    server.digests["b20", name], server.cut_after[name] = None, None
    assert compare().status == 0


def test_builds_and_half_downloads_count_towards_the_cap(history, compare, server, tmp_path, cli):
    history.publish(1)
    server.cut_after[large(history, 20)] = 70_000
    compare()
    assert list(tmp_path.glob("home/downloads/*/file"))
    (tmp_path / "config.toml").write_text('[cache]\nmax_size = "0.0001 MB"')
    compare()
    assert not [*tmp_path.glob("home/downloads/*/file"), *tmp_path.glob("home/builds/*/*/files")]


def test_a_server_that_is_down_blames_no_release(history, run, server):
    server.shutdown()
    server.server_close()
    ran = run("b1", "b20")
    assert ran.status == 3 and "project.releases" in ran.target["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="its stand-in drivers are shell scripts")
@pytest.mark.slow
def test_cudas_runtime_is_fetched_once_and_a_launch_without_it_is_caught(
    history, run, server, tmp_path, monkeypatch, cli
):
    Machine(tmp_path / "machine", monkeypatch).nvidia(Card("Card"))
    monkeypatch.setenv("CC", "no-such-compiler")
    finds = 'folders = os.environ["LD_LIBRARY_PATH"].split(":")\n'
    finds += 'any(os.path.exists(f"{x}/libcudart.so.12") for x in folders) or facts.update(backends="CPU")'
    cuda = {"backend": "CUDA", "gpu": "Card", "more": finds}
    for number, toolkit in {1: "12.8", 10: "12.8", 12: "12.9", 13: "12.8", 20: "12.8"}.items():
        history.publish(number, variant=f"ubuntu-cuda-{toolkit}-{history.platform.processor}", **cuda)
        runtime = zipped({"libcudart.so.12": b"x" * 1000})
        server.publish(
            f"b{number}",
            "cudart-" + history.name(number, "ubuntu-cuda-12.8-" + history.platform.processor),
            runtime,
        )
    ran = run("b1", "b20")
    assert ran.blamed == [history.shas(11, 12, 13)] and len(server.downloads("cudart")) == 1
    assert one_gives(ran.out.splitlines(), ("without", "cuda backend"))

    next(tmp_path.glob("home/builds/shared/*/files/*")).unlink()
    assert run("compare", "b1", "b20").status == 0 and len(server.downloads("cudart")) == 2


@pytest.mark.parametrize("top", ["", "build/bin/", "llama-b7278/", "./"])
@pytest.mark.parametrize(("pack", "name"), [(zipped, "a.zip"), (tarred, "a.tar.gz")])
def test_every_layout_unpacks_alike(tmp_path, top, pack, name):
    files = {f"llama-bench{native.PROGRAM_SUFFIX}": program("pass"), "rocblas/library/x.dat": b"data"}
    (tmp_path / name).write_bytes(pack({top + path: data for path, data in files.items()}))
    published.unpack(tmp_path / name, name, tmp_path / "out", re.compile(r"llama-bench(\.exe)?"))
    assert {path: (tmp_path / "out" / path).read_bytes() for path in files} == files
    assert native.is_executable(tmp_path / "out" / next(iter(files)))


@pytest.mark.skipif(sys.platform == "win32", reason="its archives have no links")
def test_a_chain_of_links_leads_to_its_library(tmp_path):
    files = {
        "t/llama-bench": b"",
        "t/lib.so": "lib.so.0",
        "t/lib.so.0": "./lib.so.0.1",
        "t/lib.so.0.1": b"code",
    }
    (tmp_path / "a").write_bytes(tarred(files))
    published.unpack(tmp_path / "a", "a.tar.gz", tmp_path / "out", PROGRAM)
    assert (tmp_path / "out/lib.so").samefile(tmp_path / "out/lib.so.0.1")


@pytest.mark.parametrize(
    "files",
    [
        *({name: b"x"} for name in ("../x", "a/../../x", "..\\x", ".. /x", "C:/x", "x:stream", "NUL.txt")),
        {"{outside}/x": b"x"},
        {"door": "{outside}", "door/x": b"x"},
        {"door": "..", "door/x": b"x"},
        {"a": "b", "b": "a"},
        {"a": b"x", "a/b": b"x"},
    ],
    ids=str,
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, files):
    def placed(text):
        return text.format(outside=(tmp_path / "deep").as_posix()) if isinstance(text, str) else text

    (out := tmp_path / "deep" / "out").mkdir(parents=True)
    (tmp_path / "a").write_bytes(
        tarred({"llama-bench": b"", **{placed(x): placed(y) for x, y in files.items()}})
    )
    with pytest.raises(Broken):
        published.unpack(tmp_path / "a", "a.tar.gz", out, PROGRAM)
    assert list(out.parent.iterdir()) == [out] and not (tmp_path / "x").exists()


def test_an_archive_past_the_limit_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "a").write_bytes(zipped({"llama-bench": b"", "large": bytes(2000)}))
    with pytest.raises(Broken, match="GiB"):
        published.unpack(tmp_path / "a", "a.zip", tmp_path / "out", PROGRAM)
    assert not (tmp_path / "out").exists()
