"""Pasted commands, through `perfbisect plan`."""

import json
from pathlib import Path

import pytest

from tests.support import ggufs, llama_standin
from tests.support.llama_history import Planned, releases
from tests.support.messages import gives, one_gives

SERVER = "b1005 b1008 --backend cuda --workload server"


@pytest.fixture
def plan(repo, cli):
    releases(repo)

    def plan(words, *more):
        own = ["--repo", repo.path, "--json"]
        if "--backend" not in words:
            own += ["--backend", "cpu"]
        return Planned(cli("plan", *own, *words.split(), *more))

    return plan


@pytest.mark.parametrize("flags", ["-fit on", "-ngl auto", "-ngl -1", "-ot a=CPU -ncmoe 2 -ot b=CPU"])
def test_fitting_and_repeated_flags_are_left_as_they_are(plan, flags):
    assert plan(f"{SERVER} -- {flags}").launch == f"llama-server {flags}"


def test_a_flag_is_added_only_where_the_default_misses_the_target(plan):
    assert plan("b1001 b1002 --backend cuda --workload server -- -ngl auto").launch == "llama-server -ngl 999"
    planned = plan("b1001 b1008 --backend cuda --workload server --prompt-tokens 5000 -- -fit on")

    assert planned.launch == "llama-server -fitc 5136 -fit on"
    changes = [("-ngl 999", "added"), ("-c 8192", "added"), ("-fit on", "not passed"), ("-fitc 5136",)]
    for change in changes:
        assert one_gives(planned.plan["notices"], ("commits", *change))


def test_the_last_of_a_setting_counts_and_that_is_said(plan):
    planned = plan(f"{SERVER} -- -c 1024 --ctx-size 2048")
    assert planned.launch == "llama-server -c 2048" and "repeated -c" in planned.notices


def test_a_renamed_flag_is_spelled_for_each_commit(plan):
    assert (
        plan("b1001 b1008 --workload server -- --draft-max 4").launch == "llama-server --spec-draft-n-max 4"
    )
    planned = plan("b1001 b1002 --workload server -- --spec-draft-n-max 4 --temperature 1 --jinja")
    assert planned.launch == "llama-server --draft-max 4 --temp 1"
    assert one_gives(planned.plan["notices"], ("--jinja", "not passed"))


def test_the_program_chooses_the_workload_and_its_own_sizes(plan):
    assert plan("b1001 b1008 -- ./llama-bench -n 8").launch == "llama-bench -p 512 -n 8 -r 4"
    assert plan("b1001 b1008 -- llama-server.exe -t 2 --port 80").launch == "llama-server -t 2"
    planned = plan("b1001 b1008 --", "llama-cli -t 2 --color -n 64 -p 'Tell me'")
    assert planned.launch == "llama-server -t 2" and "64 generated" in planned.plan["targets"][0]["workload"]
    assert "Left out --color" in planned.notices and "--prompt-file" in planned.notices


def test_the_users_own_options_win_and_may_choose_the_server(plan):
    planned = plan("b1001 b1008 --gen-tokens 4 -- llama-bench -p 8 -n 256")
    assert planned.launch == "llama-bench -p 8 -n 4 -r 4" and "replace the command's" in planned.notices
    assert plan("b1001 b1008 --concurrency 2").launch == "llama-server -np 2"


def test_a_containers_variables_are_checked_like_flags(plan):
    pasted = "llama-server --version\ndocker run -e LLAMA_ARG_N_GPU_LAYERS=3 x/llama.cpp:server-cuda -t 2"
    planned = plan("b1001 b1008 --", pasted)
    assert planned.launch == "llama-server -ngl 3 -t 2" and "add --backend cuda" in planned.notices


def test_the_commands_model_is_used_if_it_is_here(plan):
    ggufs.write(Path("mine.gguf"))
    assert plan("b1001 b1008 -- -m mine.gguf -fa 1").model == "mine.gguf"
    assert plan("b1001 b1008 --", r"llama-server.exe --model .\mine.gguf").model == "mine.gguf"
    named = plan("b1001 b1008 --model mine.gguf -- llama-server --hf-repo a/b --hf-file c.gguf --log-file x")
    assert "own model, hf:a/b/c.gguf" in named.notices and "cannot show" not in named.notices
    assert plan("b1001 b1008 --model generated:dense -- -m mine.gguf").model.startswith("generated")
    planned = plan("b1001 b1008 -- -m /home/someone/Big-30B-A3B-UD-Q4_K_XL.gguf -fa 1")
    assert planned.model.startswith("generated-default") and "someone" not in planned.notices
    assert one_gives(planned.plan["notices"], ("Big-30B-A3B-UD-Q4_K_XL.gguf", "generated:moe-q4_k_m"))


@pytest.mark.parametrize(
    ("flags", "left", "notice"),
    [
        ("-md gone.gguf --draft-max 4", "", ("cannot show", "speculative")),
        ("--spec-type draft-mtp --spec-draft-n-max 2", "", "no MTP"),
        ("--lora gone.gguf", "", ("cannot show", "--lora")),
        ("-ncmoe 20", " -ncmoe 20", "no experts"),
        ("--embedding", " --embedding --pooling mean", "no embedding"),
        ("-np 4", " -np 4", "--concurrency 4"),
        ("-ot a=Vulkan0", " -ot a=Vulkan0", ("no device", "Vulkan0")),
        ("--jinja", " --jinja", "chat templates"),
    ],
)
def test_what_cannot_be_shown_is_said(plan, flags, left, notice):
    planned = plan(f"{SERVER} -- {flags}")
    assert planned.launch == f"llama-server{left}" and one_gives(planned.plan["notices"], notice)


def test_flags_that_a_model_does_act_on_get_no_notice(plan):
    ggufs.write(Path("m.gguf"), keys={".expert_count": 4, ".nextn_predict_layers": 1})
    planned = plan(f"{SERVER} -- -m m.gguf -ncmoe 2 --spec-type draft-mtp")
    assert planned.launch == "llama-server -ncmoe 2 --spec-type draft-mtp"
    assert "cannot show" not in planned.notices


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- --ctx-size 8 --jinja", ("llama-server", "--ctx-size", "--workload server")),
        ("--workload server -- --new-kernel", "start at b1005"),
        ("--workload server -- --color", "has no --color"),
        ("--workload bench -- llama-server -t 1", ("leave out", "--workload bench")),
        ("-- llama-batched-bench -npl 4", "--workload server --concurrency N"),
        ("-- koboldcpp.exe --threads 2", "--project koboldcpp"),
        ("--metric pp512 -- -p 64", ("pp512", "pp64", "tg32")),
        ("--workload embeddings --metric tg32", ("tg32", "embd128")),
        ("--concurrency 2 --workload bench", "--workload server"),
        ("--concurrency 2 -- llama-bench -t 1", ("concurrency", "server")),
        ("-- llama-server --version", "does not start"),
        ("--workload server --prompt-file gone.txt", ("prompt file", "gone.txt")),
        ("--cmake GGML_NEVER=ON", ("CMake", "GGML_NEVER")),
    ],
)
def test_a_refusal_says_what_to_type(plan, words, message):
    planned = plan(f"b1001 b1008 {words}")
    assert planned.status == 2 and gives(planned.error, message)


def test_a_prompt_is_cut_to_the_context_of_its_slot(plan):
    planned = plan(f"{SERVER} --prompt-tokens 1000 --gen-tokens 24 --concurrency 2 -- -c 2048")
    assert planned.launch == "llama-server -np 2 -c 2048"
    assert one_gives(planned.plan["notices"], ("1000", "992"))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_routers_preset_is_read(plan, ending):
    ggufs.write(Path("second.gguf"))
    lines = [
        "\ufeffversion = 1",
        "[*]",
        "c = 8192 ; all",
        "  mmap = off",
        "t = 2",
        "[first]",
        'CTX-SIZE = "4096"',
    ]
    lines += [
        "LLAMA_ARG_N_GPU_LAYERS = 9",
        "load-on-startup = true",
        "[two]",
        "m = second.gguf",
        "jinja = true",
    ]
    Path("my.ini").write_bytes(ending.join(lines).encode())

    first = plan(f"{SERVER} -- --models-preset my.ini --threads 3")
    second = plan(f"{SERVER} --model second.gguf -- --models-preset my.ini")

    assert first.launch == "llama-server -c 4096 --no-mmap -ngl 9 -t 3" and "[two]" in first.notices
    assert second.launch == "llama-server -c 8192 --no-mmap -t 2 --jinja"
    assert "settings are missing" in plan(f"{SERVER} -- --models-preset gone.ini").notices


def test_names_in_the_config_take_any_case(plan):
    Path("config.toml").write_text('[project]\nkind = "LLaMA.cpp"\n[targets.local]\nbackend = "ROCm"\n')
    assert plan("b1001 b1008 --backend CUDA").plan["targets"][0]["backend"] == "cuda"
    assert "no hip backend" in plan("b1001 b1008 --backend rocm").error


def test_archives_of_another_backend_get_a_notice(plan):
    planned = plan("llama-b1001-bin-win-vulkan-x64.zip llama-b1008-bin-win-vulkan-x64.zip")
    assert "Add --backend vulkan" in planned.notices


def test_a_run_has_the_commands_variables_and_says_all_that_it_changed(repo, cli, cxx_and_make, tmp_path):
    commits = releases(repo)
    bad = repo.commit("Slow down where asked", llama_standin.speed('getenv("GGML_SLOW") ? 500 : 1000', 50))
    ggufs.write(Path("m.gguf"))
    pasted = "GGML_SLOW=1 LD_LIBRARY_PATH=/usr HF_TOKEN=hunter2hunter2 ./llama-bench -m m.gguf -n 0"
    own = ["--repo", repo.path, "--backend", "cpu", "--json", "--cmake", "GGML_OLD_KERNEL=ON"]

    ran = cli(commits[1006], bad, *own, "--", pasted)

    assert (ran.status, ran.blamed) == (0, [[bad]]), ran.err
    assert ran.result["command"].endswith("-- GGML_SLOW=1 -n 0")
    assert one_gives(ran.result["notices"], ("Left out", "LD_LIBRARY_PATH", "HF_TOKEN"))
    assert one_gives(ran.result["notices"], ("CMake", "GGML_OLD_KERNEL"))
    assert "hunter2" not in ran.out + ran.err + json.dumps(cli("runs", "--json").result)
