import pytest

from perfbisect.errors import BadInput
from perfbisect.projects.koboldcpp.server import KoboldServer
from tests.support.kobold_standin import BATCHING, FLASH_ATTENTION, ROWSPLIT, TODAY, kobold_files, script
from tests.support.serving import workload_for

PASTED = "--usecublas mmq rowsplit --tensor_split 49 25 --blasbatchsize 128"
TWO_GPUS = {"backend": "cuda", "gpus": ["first", "second"]}


@pytest.fixture
def eras(repo):
    return {
        "rows": repo.commit("Start", {**kobold_files(), "llama.h": ""}),
        "layers": repo.commit("Split by layers", {"llama.h": "enum llama_split_mode"}),
        "choice": repo.commit("Add flags", {"koboldcpp.py": script(FLASH_ATTENTION, ROWSPLIT)}),
        "today": repo.commit("Flip defaults", {"koboldcpp.py": script(FLASH_ATTENTION + TODAY, ROWSPLIT)}),
    }


def flags_at(server, commit):
    return server.describe(commit).removeprefix("python3 koboldcpp.py --model tiny.gguf ").split("  #")[0]


def test_pasted_flags_are_translated_for_each_version(repo, eras):
    server = workload_for(KoboldServer, repo, PASTED, prompt_tokens=6000, **TWO_GPUS)
    rest = "--tensor_split 49 25 --blasbatchsize 128 --gpulayers 999 --contextsize 8192"

    assert flags_at(server, eras["rows"]) == f"--usecublas normal mmq {rest}"
    assert flags_at(server, eras["choice"]) == f"--usecublas normal mmq rowsplit {rest}"
    assert flags_at(server, eras["today"]) == f"--usecublas normal mmq --splitmode row {rest}"
    layers, context, split = server.check(list(eras.values()))
    assert "--gpulayers 999" in layers and "--contextsize 8192" in context
    assert eras["layers"][:9] in split and "row" in split
    assert " ".join(server.shown_args()) == PASTED


def test_todays_spelling_works_on_old_versions(repo, eras):
    server = workload_for(
        KoboldServer, repo, "--usecuda -nofa --nommq --usemmap -b=64 -ts 3,1 -ngl 5", **TWO_GPUS
    )
    rest = "--blasbatchsize 64 --tensor_split 3 1 --gpulayers 5"

    assert flags_at(server, eras["rows"]) == f"--usecublas normal {rest}"
    assert (
        flags_at(server, eras["today"]) == f"--usecublas normal --noflashattention --nommq --usemmap {rest}"
    )


def test_the_cpu_is_named_and_nothing_else_is_pinned(repo, eras):
    server = workload_for(KoboldServer, repo, "--usecublas mmq --gpulayers 40")

    assert [flags_at(server, eras[era]) for era in ("rows", "today")] == ["--noblas", "--usecpu"]
    (notice,) = server.check([eras["rows"]])
    assert "--gpulayers 40" in notice and "cpu" in notice


def test_a_gpu_number_never_overrides_the_target(repo, eras):
    alone = workload_for(KoboldServer, repo, "--usecublas 1", **TWO_GPUS)
    main = workload_for(KoboldServer, repo, "--usecublas 1 --tensor_split 1 1", **TWO_GPUS)

    assert flags_at(alone, eras["rows"]) == "--usecublas normal --gpulayers 999"
    assert "with --devices 1" in alone.check([eras["rows"]])[0]
    assert flags_at(main, eras["rows"]).startswith("--usecublas normal 1 --tensor_split 1 1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("prefix", [["--config"], [], ["--launch"]])
def test_a_settings_file_gives_its_known_keys_and_no_more(repo, eras, tmp_path, encoding, prefix):
    saved = r"""{
        "model_param": "C:\\me\\big.gguf", "host": "0.0.0.0", "onready": "touch owned", "port": 5001,
        "password": "hunter2", "hordeconfig": ["m", "1", "2", "hunter2"], "remotetunnel": true,
        "usecublas": ["normal", "mmq"], "gpulayers": -1, "threads": 7, "blasbatchsize": 128,
        "tensor_split": null, "ropeconfig": [0.0, 10000.0], "quantkv": 0, "lora": null,
        "flashattention": false, "nommap": false, "splitmode": "layer", "moeexperts": -1
    }"""
    (tmp_path / "my run.kcpps").write_text(saved, encoding)
    server = workload_for(KoboldServer, repo, ["--threads", "2", *prefix, "my run.kcpps"], **TWO_GPUS)

    notices = " ".join(server.check(list(eras.values())))

    assert flags_at(server, eras["today"]) == (
        "--usecublas normal mmq --gpulayers 999 --threads 2 --blasbatchsize 128 --noflashattention"
    )
    assert "host, onready, password, port, remotetunnel, hordeconfig, model_param" in notices
    shown = notices + " ".join(server.shown_args())
    assert not any(text in shown for text in ("hunter2", "owned", "big.gguf", "0.0.0.0"))


def test_a_settings_file_of_v1_113_turns_batching_on(repo, tmp_path):
    commit = repo.commit("Start", {**kobold_files(), "koboldcpp.py": script(BATCHING)})
    (tmp_path / "a.kcpps").write_text('{"continuous_batching": 2}')

    assert flags_at(workload_for(KoboldServer, repo, "a.kcpps"), commit) == "--noblas --parallelrequests 2"


def test_dangerous_flags_are_dropped_by_name(repo, eras):
    args = "koboldcpp.py big.gguf --launch --port 80 --host 0.0.0.0 --remotetunnel --password -hunter2"
    server = workload_for(KoboldServer, repo, [*args.split(), "--onready", "touch owned", "--threads", "2"])

    flags, words = server.check([eras["rows"]])

    assert "--launch, --port, --host, --remotetunnel, --password, --onready" in flags
    assert "--model" in words
    assert flags_at(server, eras["rows"]) == "--noblas --threads 2"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"args": "--onr=hunter2"}, r"no --onr in this range.*Did you mean --onready\?$"),
        ({"args": "--treads 4"}, r"Did you mean --threads\?"),
        ({"args": "--threads many"}, "like --threads 4"),
        ({"args": "--usecublas fast"}, "unknown word"),
        ({"args": "--nommap yes"}, "takes no value"),
        ({"args": "--flashattention"}, "has no --flashattention"),
        ({"args": "--blasbatchsize 100"}, "has no --blasbatchsize 100"),
        ({"args": "--contextsize 512", "prompt_tokens": 2000}, "too small for 2000 prompt tokens"),
        ({"args": "--config missing.kcpps"}, "missing.kcpps is not a file"),
        ({"args": "--maingpu 1", "backend": "cuda"}, "has no --maingpu 1"),
        ({"backend": "vulkan"}, "has no --usevulkan"),
        ({"workload": "bench"}, "through its server"),
        ({"request": {"max_length": 5}}, "sets max_length"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_building(repo, eras, fields, message):
    with pytest.raises(BadInput, match=message):
        workload_for(KoboldServer, repo, **fields).check([eras["rows"], eras["today"]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "holds no settings"),
        ('{"threads": "--onready"}', "In a.kcpps: --threads"),
    ],
)
def test_a_bad_settings_file_is_named(repo, eras, tmp_path, text, message):
    (tmp_path / "a.kcpps").write_text(text)

    with pytest.raises(BadInput, match=message):
        workload_for(KoboldServer, repo, "a.kcpps").check([eras["rows"]])


def test_the_script_is_read_but_not_run(repo, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    commit = repo.commit("Start", {**kobold_files(), "koboldcpp.py": script(trap)})

    assert workload_for(KoboldServer, repo, "--threads 2").check([commit]) == []
    assert not (tmp_path / "ran").exists()


def test_advice_is_in_koboldcpps_spelling_where_it_has_one(repo, eras):
    server = workload_for(KoboldServer, repo, **TWO_GPUS)
    before = {"splitmode": "row"}
    after = {"splitmode": "layer"}

    def advice(era):
        return [each.args for each in server.alternatives(before, after, eras[era])]

    assert advice("layers") == []
    assert advice("choice") == [("--usecublas", "rowsplit")]
    assert advice("today") == [("--splitmode", "row")]


def test_a_bisects_sweep_leaves_the_users_settings_alone(repo, eras):
    server = workload_for(KoboldServer, repo, "--blasbatchsize 256", **TWO_GPUS)

    varied = [each.args for each in server.variations([eras["today"]])]

    assert ("--flashattention",) in varied
    assert not any("--blasbatchsize" in args for args in varied)


def test_the_sweep_holds_only_what_both_commits_can_do(repo, eras):
    server = workload_for(KoboldServer, repo, **TWO_GPUS)

    old, new = (server.sweep([eras[era], eras["today"]]) for era in ("rows", "choice"))

    assert ("--usecublas", "mmq") in old
    assert set(new) - set(old) == {
        ("--noflashattention",),
        ("--flashattention",),
        ("--splitmode", "layer"),
        ("--usecublas", "rowsplit"),
    }


def test_a_backend_that_koboldcpp_lacks_is_refused(repo, eras, cli):
    ran = cli("plan", eras["rows"], eras["today"], "--repo", repo.path, "--backend", "sycl")
    assert ran.status == 2 and "no sycl backend" in ran.err
