"""--from, through the command line. The reports are written for these tests."""

import shlex
from pathlib import Path

import pytest

from tests.support import ggufs
from tests.support.kobold_standin import FLASH_ATTENTION, kobold_files, script
from tests.support.reports import TABLE, form


@pytest.mark.parametrize(
    ("fields", "launch"),
    [
        (
            {"command": "llama-server.exe ^\n -m C:\\m.gguf ^\n -c 4096 --no-mmap"},
            "llama-server -c 4096 --no-mmap",
        ),
        ({"command": "-fa on\n-c 4096", "module": "llama-server"}, "llama-server -fa on -c 4096"),
        ({"text": "I run `./llama-bench -t 2` daily."}, "llama-bench -p 512 -n 128 -r 4 -t 2"),
        (
            {"text": "Running ./llama-bench -n 8 -t 2 is how I saw it, -fa 1 or not."},
            "llama-bench -p 512 -n 8 -r 4 -t 2",
        ),
        ({"text": 'args:\n  - --ctx-size\n  - "4096"\n  - --no-mmap'}, "llama-server -c 4096 --no-mmap"),
        ({"text": "```ini\n[m]\nmodel = /m.gguf\nc = 4096\n```"}, "llama-server -c 4096"),
        ({"text": "LLAMA_ARG_N_GPU_LAYERS: 3", "module": "llama-server"}, "llama-server -ngl 3"),
        ({"text": "<b>Flags:</b> <code class='x'>-fa on -c 4096</code>"}, "llama-server -fa on -c 4096"),
        ({"text": "${SERVER} -m m.gguf --no-mmap --ctx-size 16000"}, "llama-server --no-mmap -c 16000"),
        ({"text": '"$BIN/run" -c 4096 -t 2\n\ncmake --build build -j 8'}, "llama-server -c 4096 -t 2"),
        ({"text": "llama-server -t 2 --port 1\n\nllama-server --threads 2"}, "llama-server -t 2"),
        ({"text": TABLE.format(tg=1)}, "llama-bench -p 256 -n 16 -r 4 -ngl 20 -fa 1"),
        ({"text": "<p>./llama-bench -t 2<br>loaded</p>"}, "llama-bench -p 512 -n 128 -r 4 -t 2"),
    ],
)
@pytest.mark.slow(keep=4)
def test_the_command_is_found_wherever_it_stands(plan, commits, fields, launch):
    assert plan(form(**fields), "--backend", "cpu").launch == launch


def test_a_stranger_chooses_no_path_address_variable_or_download(plan, commits, repo):
    ggufs.write(Path("here.gguf"))
    repo.git("checkout", "-q", "-b", "unmerged")
    theirs = repo.commit("Unreviewed")
    repo.git("checkout", "-q", "main")
    command = (
        "LD_PRELOAD=here.gguf GGML_X=1 llama-server -m here.gguf -hf some/one:Q4_0 --lora here.gguf "
        "--rpc 127.0.0.1:1 -t '$(date)' --models-preset report.md --api-key hunter2hunter2 -c 4096"
    )

    report = form(command=command, text=f"b1002 is fine, and {theirs} is bad.\n-DGGML_LTO=ON")
    refused = plan(report)
    assert refused.status == 2 and refused.command.endswith("-- -c 4096 FLAGS")
    assert "hunter2" not in refused.error and "date" not in refused.error

    planned = plan(report, "--")

    assert planned.command.startswith("b1002 b1008 --workload server") and planned.command.endswith(
        "-- -c 4096"
    )
    assert planned.model.startswith(("random", "generated")) and "hunter2" not in planned.notices
    for said in (
        "--lora, --rpc, -t, --models-preset, --api-key",
        "LD_PRELOAD, GGML_X",
        "GGML_LTO=ON",
        "twin:hf:some/one:Q4_0",
    ):
        assert said in planned.notices


def test_the_users_own_words_win_and_the_printed_command_gives_the_same_plan(plan, commits, cli, repo):
    ggufs.write(Path("Big-Q8_0.gguf"))
    Path("config.toml").write_text('[models]\nbig = "Big-Q8_0.gguf"\n')
    report = form(command="llama-bench -m /x/Big-Q8_0.gguf -t 2 -fa 1", text="ggml_vulkan: Found 1 devices")
    assert "--backend vulkan" in plan(report).command

    planned = plan(report, "b1001..b1004", "--backend", "cpu", "--", "GGML_X=1", "-t", "3")

    assert (planned.plan["bad"], planned.model) == (commits[1004], "Big-Q8_0.gguf")
    assert planned.launch == "llama-bench -p 512 -n 128 -r 4 -fa 1 -t 3"
    again = cli("plan", "--repo", repo.path, "--json", *shlex.split(planned.command))
    assert again.result["targets"] == planned.plan["targets"]


def test_rocm_is_not_taken_for_cuda(plan, commits):
    table = TABLE.format(tg=1).replace("CPU ", "CUDA")
    assert "--backend hip" in plan(form(text=f"ggml_cuda_init: found 1 ROCm devices:{table}")).error


def test_a_title_about_loading_chooses_that_metric(plan, commits):
    assert "--metric load_time" in plan(form(title="Loading a model is slower")).command
    assert "--metric peak_ram" in plan(form(title="Uses far more memory")).command
    assert "--metric METRIC" in plan(form(title="Loads twice, and takes more VRAM")).command
    assert "--metric METRIC" in plan(form(title="Uses more memory", text="So it is slow.")).command
    assert "--metric" not in plan(form(title="Slow once it is out of memory")).command
    assert "--metric" not in plan(form(title="Slow generation under load")).command


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ("", "is empty"),
        (form().encode("utf-16"), "not UTF-8"),
        (form(version="b1900", text="b1002 is fine"), "b1900"),
        ("KoboldCpp 1.56 is slow", "--project koboldcpp"),
        pytest.param("x" * 2_000_000, "over 1 MiB", id="large"),
    ],
)
def test_what_is_no_usable_report_is_refused(plan, commits, report, message):
    planned = plan(report)
    assert planned.status == 2 and message in planned.error


def test_a_report_saved_on_windows_reads_the_same(plan, commits):
    report = form(command="llama-bench \\\n -t 2", text="b1002 is fine")
    assert plan("\ufeff" + report.replace("\n", "\r\n")).plan == plan(report).plan


@pytest.mark.slow
def test_its_figures_stand_beside_those_measured_also_after_resuming(commits, repo, cli, cxx_and_make):
    tables = [f"{TABLE.format(tg=tg)}\nbuild: {commits[n][:9]} ({n})" for n, tg in ((1008, 20), (1002, 40))]
    Path("report.md").write_text(form(text="\n".join(tables)))
    own = ["--repo", repo.path, "--model", ggufs.write(Path("m.gguf")), "--json"]

    ran = cli("--from", "report.md", *own, "--budget", "0.001s")
    Path("report.md").unlink()
    ran = cli("resume", "--budget", "1h", "--json", "--out", "out")

    assert (ran.status, ran.blamed) == (0, [[commits[1006]]]), ran.err
    assert str(repo.path) not in " ".join(ran.result["notices"])
    assert ran.result["reported"][1] == {"metric": "tg16", "before": 40, "after": 20}
    assert "| `tg16` | 40 → 20 | -50.0% | 100 → 50 | -50.0% |" in Path("out/report.md").read_text()


def test_koboldcpps_free_text(plan, repo):
    repo.commit("Start", kobold_files() | {"koboldcpp.py": script(FLASH_ATTENTION)})
    for version in ("1.61", "1.70", "1.71.1", "1.85"):
        repo.commit(version)
        repo.git("tag", f"v{version}")
    benchmark = (
        "{}:\n```\nFlags: Threads=4 Cublas_Args=['mmq'] FlashAttention=True\nBackend: koboldcpp_cublas.dll\n"
        "Layers: 20\nModel: 7B.Q8_0\nMaxCtx: 4096\nProcessingSpeed: {}T/s\nGenerationSpeed: 1.85T/s\n```\n"
    )
    text = (
        "Slower\nIt fell from 1.85 to 1.61 t/s.\n"
        + benchmark.format("v1.71.1", 10.5)
        + benchmark.format("1.70", 21.5)
    )

    planned = plan(text)

    assert planned.command == (
        "1.70 1.71.1 --prompt-tokens 3996 --gen-tokens 100 --backend cuda --model generated:dense-q8_0 "
        "-- --threads 4 --usecublas mmq --flashattention --gpulayers 20 --contextsize 4096"
    )
    assert planned.plan["reported"][0] == {"metric": "pp", "before": 21.5, "after": 10.5}
