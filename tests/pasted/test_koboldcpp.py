import json
from pathlib import Path

import pytest

from tests.support import ggufs
from tests.support.kobold_standin import BATCHING, FLASH_ATTENTION, TODAY, kobold_files, script
from tests.support.llama_history import Planned
from tests.support.messages import gives, one_gives

GUESSING = (
    '"--gpulayers", type=int, default=0)',
    '"--gpulayers", type=int, default=-1)  # args.gpulayers==-1',
)


@pytest.fixture
def plan(repo, cli):
    options = FLASH_ATTENTION + '\nparser.add_argument("--lowvram", action="store_true")'
    repo.commit("Start", kobold_files() | {"koboldcpp.py": script(options)})
    repo.git("tag", "v1.70")
    repo.commit("Guess the layers", {"koboldcpp.py": script(options + TODAY, GUESSING)})
    repo.git("tag", "v1.75")

    def plan(words, *more):
        return Planned(cli("plan", "--repo", repo.path, "--json", "1.70", "1.75", *words.split(), *more))

    return plan


@pytest.mark.parametrize(
    "words",
    [
        ["Threads=8", "Cublas_Args=['lowvram', '0', 'mmq']", "FlashAttention=False"],
        ["Threads=8", "Cuda_Args=[lowvram,", "0,", "mmq]", "Tensor_Split=None", "FlashAttention=False"],
        ["Flags: NoAVX2=False Threads=8 Cublas_Args=['lowvram', '0', 'mmq'] FlashAttention=False KvCache=0"],
        ["Namespace(password='hunter2', threads=8, usecublas=['lowvram', 'mmq'], flashattention=False)"],
    ],
)
def test_the_settings_that_it_prints_are_translated(plan, words):
    planned = plan("--backend cuda --", *words)
    assert planned.launch == "python3 --usecublas normal mmq --threads 8 --lowvram --noflashattention"
    assert one_gives(planned.plan["notices"], ("printed settings", "--threads 8"))
    assert "hunter2" not in planned.notices


@pytest.mark.parametrize("flags", ["", "--gpulayers -1"])
def test_layers_are_left_to_versions_that_choose_them(plan, flags):
    planned = plan(f"--backend cuda -- {flags}")
    assert planned.launch == f"python3 --usecublas normal {flags}".strip()
    assert one_gives(planned.plan["notices"], ("commits", "--gpulayers 999", "added"))


def test_its_benchmark_fills_the_context(plan):
    ggufs.write(Path("my model.gguf"))
    planned = plan("--backend cpu --", 'koboldcpp.exe "my model.gguf" --contextsize 4096 --benchmark')
    assert gives(planned.plan["targets"][0]["workload"], ("3988 prompt", "100 generated"))
    assert planned.model == "my model.gguf" and "cut from 3996" in planned.notices


def test_all_that_its_benchmark_prints_can_be_pasted(plan):
    printed = (
        "Flags: Threads=2\nBackend: koboldcpp_cublas.dll\nLayers: 9\nMaxCtx: 4096\nGenAmount: 100\n-----"
    )
    planned = plan("--backend cuda --", printed)
    assert planned.launch == "python3 --usecublas normal --threads 2 --gpulayers 9 --contextsize 4096"
    assert "3988 prompt tokens" in planned.plan["targets"][0]["workload"]


def test_a_settings_file_names_its_model_or_is_missed(plan):
    ggufs.write(Path("m.gguf"))
    Path("my.kcpps").write_text(json.dumps({"model_param": "m.gguf", "draftmodel": "d.gguf"}))
    planned = plan("--backend cpu -- my.kcpps")
    assert planned.model == "m.gguf" and "speculative decoding" in planned.notices
    assert "settings are missing" in plan("--backend cpu -- koboldcpp.exe --config gone.kcpps").notices


def test_concurrent_requests_need_batching(plan, repo, cli, cxx_and_make):
    assert "has no --parallelrequests 2" in plan("--backend cpu --concurrency 2").error
    ends = [repo.commit("Batch", kobold_files(cost) | {"koboldcpp.py": script(BATCHING)}) for cost in (1, 2)]
    Path("config.toml").write_text("[search]\nmax_launches = 4\n")
    own = ["--repo", repo.path, "--backend", "cpu", "--json", "--model", ggufs.write(Path("m.gguf"))]

    ran = cli("compare", *ends, *own, "--concurrency", 2)

    assert [change["metric"] for change in ran.target["metrics"]] == ["pp128 x2", "tg32 x2"], ran.err


@pytest.mark.parametrize("missing", ["--config=gone.kcpps", "--launch=gone.kcpps", "--launch=gone.gguf"])
def test_a_missing_file_may_be_attached_to_its_flag(plan, missing):
    assert plan(f"--backend cpu -- koboldcpp.exe {missing} --threads 2").launch.endswith("--threads 2")
