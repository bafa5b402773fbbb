import shutil
import sys
from functools import partial

import pytest

from perfbisect.builds.source import Build, BuildContext
from perfbisect.errors import Broken
from perfbisect.git.checkout import checkout
from perfbisect.options import BuildOptions
from perfbisect.projects.koboldcpp.project import KOBOLDCPP
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.system.shell import Shell
from tests.support.kobold_standin import FLASH_ATTENTION, MAKEFILE, TODAY, kobold_files, script
from tests.support.serving import workload_for


@pytest.fixture
def build(repo, tmp_path, cxx_and_make):
    """Builds a commit. Its nvcc only writes down how it was called."""
    repo.commit("Begin")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/nvcc-args\n')
    nvcc.chmod(0o755)

    def run(server, commit):
        source, scratch, keep = (tmp_path / commit / name for name in ("source", "scratch", "keep"))
        maker = KOBOLDCPP.build_source(server, BuildOptions())
        checkout(server.repository, commit, commit, source, maker.left_out)
        scratch.mkdir()
        keep.mkdir()
        shell = Shell({"CUDACXX": str(nvcc)})
        maker.build(
            BuildContext(
                source, scratch, keep, commit, shell, bool(shutil.which("ccache")), 2, commit, None, None
            )
        )
        shutil.rmtree(source)
        return Build(keep, commit, commit, "")

    return run


def test_a_build_is_the_script_and_one_library(repo, build, monkeypatch, server_output):
    monkeypatch.setenv("STANDIN_PASSWORD", "hunter2")
    server = workload_for(KoboldServer, repo, ["--onready", "touch owned"], prompt_tokens=2100)
    made = build(server, repo.commit("Start", kobold_files(cost=200)))

    reading = server.launch(made, Shell(), 30)

    assert sorted(file.name for file in made.folder.iterdir()) == [
        f"koboldcpp.{sys.implementation.cache_tag}.pyc",
        "koboldcpp.py",
        "koboldcpp_default.so",
    ]
    assert reading.values["pp2100"].amount == pytest.approx(1000, rel=0.2)
    assert reading.values["tg32"].amount == pytest.approx(250, rel=0.2)
    assert reading.settings == {"contextsize": "4096", "blasbatchsize": "512", "mmap": "on", "threads": "3"}
    assert "host='127.0.0.1'" in server_output()
    assert "hunter2" not in server_output()


def test_generation_is_left_out_where_only_the_prompt_is_needed_and_that_pays(repo, build):
    server = workload_for(KoboldServer, repo)
    made = build(server, repo.commit("Start", kobold_files()))
    shorter = partial(server.shorter, made.commit, {"pp128": 1000, "tg32": 32}, roughly=False)

    assert set(server.launch(made, Shell(), 30, shorter(2, ["pp128"])).values) == {"pp128"}
    assert shorter(20, ["pp128"]) == shorter(2, ["tg32"]) == shorter(2, ["pp128", "tg32"]) == ()


PAUSING_START = """if __name__ == "__main__":
    sleep = time.sleep
    time.sleep = lambda seconds: say("It pauses.") if seconds == 1 else sleep(seconds)
    init_library = list
    init_library()  # This is how every version begins.
    print("==========")
    time.sleep(1)
"""


@pytest.mark.parametrize(("metric", "pauses"), [(None, False), ("load_time", True)])
def test_the_opening_pause_counts_only_for_the_load_time(repo, build, server_output, metric, pauses):
    server = workload_for(KoboldServer, repo, metric=metric)
    pausing = script("", ('if __name__ == "__main__":\n', PAUSING_START))
    made = build(server, repo.commit("Start", kobold_files() | {"koboldcpp.py": pausing}))

    server.launch(made, Shell(), 30)

    assert ("It pauses." in server_output()) == pauses


def test_a_moved_default_shows_and_can_be_set_back(repo, build):
    server = workload_for(KoboldServer, repo)
    moved = script(FLASH_ATTENTION + TODAY, ("default=512", "default=128"))
    old = build(server, repo.commit("Start", kobold_files()))
    new = build(server, repo.commit("Move defaults", {"koboldcpp.py": moved}))
    before, after = (server.launch(each, Shell(), 30) for each in (old, new))

    found = {
        each.setting: each.args for each in server.alternatives(before.settings, after.settings, new.tree)
    }

    assert found == {
        "blasbatchsize": ("--blasbatchsize", "512"),
        "flashattention": ("--noflashattention",),
        "mmap": ("--usemmap",),
    }
    restored = server.launch(new, Shell(), 30, found["blasbatchsize"])
    speeds = [reading.values["pp128"].amount for reading in (before, after, restored)]
    assert speeds == pytest.approx([2000, 1000, 2000], rel=0.2)


def test_cuda_is_built_for_the_targets_gpus_and_checked_at_each_launch(repo, build, tmp_path):
    server = workload_for(KoboldServer, repo, backend="cuda", gpus=["first", "second"], arch="61;75")
    made = build(server, repo.commit("Start", {**kobold_files(), "llama.h": ""}))

    assert (tmp_path / "nvcc-args").read_text().split() == [
        *("-gencode=arch=compute_61,code=sm_61", "-gencode=arch=compute_75,code=sm_75"),
        *("-use_fast_math", "-c", "kernels.cu"),
    ]
    reading = server.launch(made, Shell({"GPUS": "2"}), 30)
    assert set(reading.values) == {"pp512", "tg128"}
    assert reading.settings.items() >= {"gpulayers": "999", "splitmode": "row", "mmq": "off"}.items()
    for env, reason in (
        ({}, "found no cuda device"),
        ({"GPUS": "1"}, "found 1 of the target's 2 GPUs"),
        ({"GPUS": "2", "FIT": "3"}, "offloaded only 3 of 9"),
    ):
        with pytest.raises(Broken, match=reason):
            server.launch(made, Shell(env), 30)
    (made.folder / "koboldcpp_cublas.so").rename(made.folder / "koboldcpp_default.so")
    with pytest.raises(Broken, match=r"loaded koboldcpp_default\.so instead of koboldcpp_cublas\.so"):
        server.launch(made, Shell({"GPUS": "2"}), 30)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"adapter.c": "not C"}, "make exited with status 2"),
        ({"Makefile": MAKEFILE.replace("$(CC) -shared", "true")}, "make wrote no koboldcpp_default.so"),
    ],
)
def test_a_tree_that_gives_no_library_is_broken(repo, build, files, reason):
    with pytest.raises(Broken, match=reason):
        build(workload_for(KoboldServer, repo), repo.commit("Start", kobold_files() | files))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("use_default_badwordsids", "ignore_eos"), "generated 1 tokens instead of 32"),
        (("tokens[-room:]", "tokens[-50:]"), "prompt tokens instead of 128"),
        (("context[:] = tokens", "print('Failed to predict at 0!')"), "failed to process the prompt"),
    ],
)
def test_a_request_that_was_cut_short_is_broken(repo, build, edit, reason):
    server = workload_for(KoboldServer, repo)
    made = build(server, repo.commit("Start", {**kobold_files(), "koboldcpp.py": script("", edit)}))

    with pytest.raises(Broken, match=reason):
        server.launch(made, Shell(), 30)
