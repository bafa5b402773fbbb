"""All that can change a build or a launch is in its key, and nothing else is."""

import pytest

from perfbisect.builds.keys import build_keys, external_build_inputs
from perfbisect.config import ProjectTable, TargetTable
from perfbisect.git.repository import open_repository
from perfbisect.journal.journal import Journal
from perfbisect.machine.targets import resolve_target
from perfbisect.projects.koboldcpp.build import MakeBuild
from perfbisect.projects.llama_cpp.build import CMakeBuild
from perfbisect.system.home import home


@pytest.mark.slow
def test_variables_and_files_that_the_config_names(toy, cli, tmp_path, monkeypatch):
    config, script, data, log = (tmp_path / name for name in ("config.toml", "prepare.sh", "size", "log"))
    config.write_text(
        config.read_text()
        .replace("sh build.sh", f"sh {script} $LEVEL; sh build.sh")
        .replace("sh out/bench.sh", f"cat $DATA/size | tee -a {log}; sh out/bench.sh $MODEL")
    )
    for file in (script, data, log):
        file.write_text("true\n")
    monkeypatch.setenv("DATA", str(tmp_path))
    toy.history(100, 50)

    def work(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        toy.journal.write_text("")
        assert cli("compare", *toy.ends).status == 0
        return bool(toy.noted("built")), len(toy.noted("launched")) > 2  # more than a fresh pair

    assert work(MODEL="small") == (True, True)
    assert work(UNMENTIONED="1") == (False, False)
    assert work(MODEL="big") == (False, True)
    assert work(MODEL="small") == (False, False)
    data.write_text("more\n")
    assert work() == (False, True)
    script.write_text(": changed\n")
    assert work() == (True, True)
    assert work(LEVEL="3") == (True, True)
    assert work(NVCC_APPEND_FLAGS="-G") == (True, True)


@pytest.mark.parametrize("source", [CMakeBuild, MakeBuild])
def test_a_targets_variables_set_builds_apart_unless_they_only_steer_a_launch(source, repo, monkeypatch):
    repo.commit("Start")
    repository, journal = open_repository(str(repo.path), home()), Journal()
    monkeypatch.setattr(source, "toolchain", lambda _: {})

    def key(**env):
        made = source(repository, resolve_target("t", TargetTable(backend="cpu", env=env)), ProjectTable())
        return build_keys(made, external_build_inputs(made, journal)).builds

    assert key() == key(OMP_NUM_THREADS="2", CUDA_VISIBLE_DEVICES="1", GGML_CUDA_DISABLE_GRAPHS="1")
    assert len({key(), key(NVCC_APPEND_FLAGS="-G"), key(NVCC_APPEND_FLAGS="-O3"), key(UNKNOWN="1")}) == 4
