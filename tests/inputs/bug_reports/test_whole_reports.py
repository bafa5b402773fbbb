"""Reports of full length, whose logs hold many words and numbers that are not the reporter's."""

import pytest

from tests.support.kobold_standin import FLASH_ATTENTION, kobold_files, script
from tests.support.reports import form

COMMAND = "llama-server -m /models/Some-8B-Q8_0.gguf -c 8192 --port 8080"
MACHINE = """My machine has DDR4 1004 RAM and driver 570.133.07, and its clock is at +0300.
Both images run under Docker 28.1.1. Turning off mmap made no difference.
```
CONTAINER ID   IMAGE          CREATED
4be1c07a9d3e   9f2c41d7ab10   2 hours ago
```"""
SERVER_LOG = """ggml_cuda_init: found 1 CUDA devices:
build: {number} ({sha}) with cc (Ubuntu 13.3.0-6ubuntu2~24.04) 13.3.0 for x86_64-linux-gnu
0.00.003.727 I log_info: verbosity = 3 (adjust with the `-lv N` CLI arg)
0.00.029.074 I load: special tokens cache size = 3
--- Tool Call Structure ---
srv          init: use `--no-mmap` to go without the prompt cache, see https://example.org/o/llama.cpp/pull/5003
slot update_slots: id  0 | task 0 | forcing full prompt re-processing due to lack of cache data
slot update_slots: id  0 | task 0 | created context checkpoint 1 of 8
slot print_timing: id  0 | task 0 |
prompt eval time =     472.56 ms /  1843 tokens (    0.26 ms per token,  3900.00 tokens per second)
       eval time =    4904.76 ms /   412 tokens (   11.90 ms per token,    {speed:.2f} tokens per second)
slot      release: id  0 | task 0 | stop processing: n_past = 2255, truncated = 0
"""
KOBOLDCPP_LOG = """Welcome to KoboldCpp - Version {version}
Initializing dynamic library: koboldcpp_cublas.dll
Namespace(contextsize=4096, flashattention=True, model_param='D:/Some-8B-Q8_0.gguf', threads=4)
Embedded API docs loaded.
Input: {{"max_length": 200, "images": [], "prompt": "The ship will crash after a while"}}
Processing Prompt [BLAS] (3512 / 3512 tokens)
[Context Shifting: Erased 12 tokens at position 2]
CtxLimit:3712/4096, Amt:200/200, Process:3.91s (1.1ms/T = 898.21T/s), Generate:7.10s (35.5ms/T = {speed}T/s)
Output: She looked at the picture. It was garbage.
"""


def with_logs(commits, text, speeds=(84, 59), *, title="Generation is slow", fence="```"):
    logs = [
        SERVER_LOG.format(number=number, sha=commits[number][:9], speed=speed)
        for number, speed in zip((1002, 1008), speeds, strict=True)
    ]
    report = form(title=title, command=COMMAND, text=f"{text}\n{MACHINE}")
    return f"{report}\n### Relevant log output\n\n{fence}\n{''.join(logs)}{fence}\n"


@pytest.mark.parametrize("fence", ["```", ""])
def test_logs_give_the_ends_and_the_prompt_and_nothing_of_their_own(plan, commits, fence):
    planned = plan(with_logs(commits, "See the logs.", fence=fence))

    assert planned.command == (
        "b1002 b1008 --workload server --prompt-tokens 1843 --backend cuda --model generated:dense-q8_0 "
        "-- -c 8192"
    )
    said = planned.notices + planned.error
    assert not planned.is_left_open
    assert not [word for word in ("-lv", "#5003", "b1004", "28.1.1", "no run") if word in said]


@pytest.mark.parametrize(
    ("text", "speeds", "said"),
    [
        ("It is a regression.", (59, 59), "b1002 is fast"),
        ("I upgraded my driver along with it.", (84, 59), "the same driver"),
        ("It is slow at 30k context.", (84, 59), "30000 tokens"),
    ],
)
def test_logs_do_not_settle_what_the_text_leaves_open(plan, commits, text, speeds, said):
    refused = plan(with_logs(commits, text, speeds))
    assert refused.status == 2 and said in refused.error


def test_a_crash_may_stand_in_the_log_alone(plan, commits):
    report = with_logs(commits, "All of a sudden it is gone.", title="The server is gone")
    assert "--find failure" in plan(f"{report}```\nAborted (core dumped)\n```").command


def test_koboldcpps_template_with_its_console_pasted_as_text(plan, repo):
    repo.commit("Start", kobold_files() | {"koboldcpp.py": script(FLASH_ATTENTION)})
    for version in ("1.104", "1.105.4"):
        repo.commit(version)
        repo.git("tag", f"v{version}")
    logs = [KOBOLDCPP_LOG.format(version=x, speed=y) for x, y in (("1.104", 28.17), ("1.105.4", 21.02))]
    text = "**Describe the Issue**\nContextShift is on.\n\n**Additional Information:**\n\n" + "\n".join(logs)

    planned = plan(f"Generation is slow\n{text}")

    assert planned.command.startswith("1.104 1.105.4 --prompt-tokens 3512 --backend cuda")
    assert not planned.is_left_open
    assert "104 = 1.104" in plan("KoboldCpp: a slowdown, 105.4 vs 104").error
