"""The backend, model, flags and sizes that --from takes from a report, or leaves to the user."""

from pathlib import Path

import pytest

from tests.support.messages import gives, one_gives
from tests.support.reports import TABLE, form

TIMING = "prompt eval time =   900.00 ms / {} tokens (    1.50 ms per token,   666.67 tokens per second)"
SERVER = "llama-server -m tiny-Q8_0.gguf -c 8192"


def report_of(text="", title="It has become slow"):
    return f"{title}\nb1005 is fine and b1008 is slow.\n\n{text}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("That is on my RTX 3060.", "--backend cuda"),
        (f"{SERVER}\n\n{TIMING.format(6000)}", "--prompt-tokens 6000"),
        ("### Models\n\nSome 8B [Q5_K_S](https://example.org/a/b-GGUF/tree/main)", "generated:dense-q5_k_s"),
        ("I have a MacBook.", "--backend metal"),
        ("I have an RTX 3060 and use Vulkan.", "--backend vulkan"),
        ("cmake -B build -DGGML_VULKAN=ON", "--backend vulkan"),
        ("An RTX 3060.\nllama-bench --device none -t 2", "--backend cpu"),
        ("It shows with a 4K-token prompt.", "--prompt-tokens 4000 --workload server"),
        ("The model is Some 8B in Q6_K, with a KV cache of q8_0.", "generated:dense-q6_k"),
        ("llama-bench -m Some-8B.Q4KM.gguf", "generated:dense-q4_k_m"),
        ("llama-bench -m Nemotron-3-Nano-30B-A3B-Q8_0.gguf", "generated:hybrid-q8_0"),
        ("llama-bench -m Jamba-3B-Q8_0.gguf", "generated:hybrid-q8_0"),
        ("### Models\n\nOne 8B Q8_0\nAnother 3B Q4_0", "generated:dense-q8_0"),
        (f"{TIMING.format(200)}\n{TIMING.format(5000)}", "--prompt-tokens 5000"),
        ("My prompts are about 3000 tokens. The context size is 32768.", "--prompt-tokens 3000"),
        ("My RTX 3060 is idle, since this is about CPU performance.", "--backend cpu"),
        ("I have two NUMA nodes and an RTX 3060, with -ngl 99. --no-mmap does not help.", "--backend cuda"),
        ("b1005 is fine, and it is slow on CUDA.", "--backend cuda"),
    ],
)
@pytest.mark.slow(keep=3)
def test_what_is_certain_is_taken(plan, commits, text, words):
    planned = plan(report_of(text))
    assert words in planned.command and not planned.is_left_open


@pytest.mark.parametrize(
    ("title", "text", "left", "said", "words"),
    [
        ("Slower", "I use `-c 4096` and `--no-mmap`.", "-- FLAGS", "-c, --no-mmap", ["--", "-c", "4096"]),
        ("Slower", "I have a Radeon RX 6600.", "--backend BACKEND", "hip or vulkan", ["--backend", "cpu"]),
        ("Slower with long prompts", SERVER, "--prompt-tokens N", "long prompts", ["--prompt-tokens", "900"]),
        ("Slower", "llama-bench -m a-Q4_0.gguf,b-Q8_0.gguf", "--model MODEL", "q4_0, q8_0", []),
        ("Slower", "That is with fa=1, ngl=9.", "-- FLAGS", "-fa, -ngl", ["--backend", "cpu", "--"]),
        ("Slower", "llama-server -c 512 -t 1\n\nllama-server -c 512 -t 2", "-c 512 FLAGS", "-t 2", ["--"]),
        ("Slower", "llama-server -t $THREADS", "-- FLAGS", "names -t", ["--", "-t", "2"]),
        ("Slower", f"{SERVER} -md draft.gguf", "-c 8192 FLAGS", "names -md", ["--"]),
        ("Slower", f"{SERVER} --spec-type draft-mtp", "--model MODEL", "Give --model hf:OWNER", []),
        ("Flash attention is slower", SERVER, "-c 8192 FLAGS", "flash attention", ["--", "-fa", "on"]),
        (
            "Slower",
            "CUDA is fine, and Vulkan is not.",
            "--backend BACKEND",
            "cuda or vulkan",
            ["--backend", "cpu"],
        ),
        (
            "Slower with CUDA",
            "\n### GGML backends\n\nZenDNN\n",
            "--backend BACKEND",
            "ZenDNN or cuda",
            ["--backend", "cpu"],
        ),
        ("OpenCL is slower", "", "--backend BACKEND", "cannot build", ["--backend", "cpu"]),
        ("Slower", f"{SERVER} -ngl 20", "--backend BACKEND", "a GPU", ["--backend", "cpu"]),
        (
            "Slower with long prompts",
            TIMING.format(200),
            "N",
            "long prompts",
            ["--prompt-tokens", "90"],
        ),
        ("Slower", "llama-cli -f story.txt -t 2", "--prompt-tokens N", "-f", ["--prompt-tokens", "90"]),
        ("Slower", "llama-bench -m Tuned-35B-Q4_0.gguf", "--model MODEL", "has experts", []),
        ("Slower", f"It happens only with --no-mmap.\n{SERVER}", "FLAGS", "--no-mmap", ["--", "--no-mmap"]),
        ("Slower", f"It happens only in IQ2_XXS.\n{SERVER}", "--model MODEL", "iq2_xxs, q8_0", []),
        ("Slower", "It does not happen on CUDA.", "BACKEND", "cuda or another", ["--backend", "cpu"]),
        ("Slower", "llama-bench shows nothing.", "WORKLOAD", "does not show", ["--workload", "server"]),
        ("Slower", "```\n[a]\nc = 512\n[b]\nc = 1024\n```", "FLAGS", "several models", ["--", "-c", "1024"]),
        (
            "Slower",
            TABLE.format(tg=1) + TABLE.format(tg=2).replace("| fa |", "| x |"),
            "FLAGS",
            "-fa 1",
            ["--"],
        ),
        ("Slower", f"At 30k context I get 5 t/s.\n{SERVER}", "N", "30000", ["--prompt-tokens", "90"]),
        ("Slower", "It runs on the M1 Pro CPU.", "BACKEND", "metal or cpu", ["--backend", "cpu"]),
        (
            "Slower",
            "llama-batched-bench -c 512",
            "WORKLOAD",
            "llama-batched-bench",
            ["--workload", "server", "--"],
        ),
        ("Slower in LM Studio", "", "--workload WORKLOAD", "of LM Studio", ["--workload", "server"]),
        ("Concurrent use is slower", SERVER, "--concurrency N", "concurrent", ["--concurrency", "2"]),
    ],
)
@pytest.mark.slow(keep=4)
def test_a_part_in_doubt_is_left_to_the_user(plan, commits, title, text, left, said, words):
    refused = plan(report_of(text, title))

    assert refused.status == 2 and said in refused.error
    assert refused.command.startswith("b1005 b1008 ") and left in refused.command
    completed = plan(report_of(text, title), *(words or ["--model", "generated:dense-q8_0"]))
    assert completed.status == 0, completed.error


@pytest.mark.parametrize(
    ("title", "text", "said"),
    [
        ("Slower", "The same binary is fast with the old NVIDIA driver.", "the same driver"),
        ("It does not compile", "The compiler crashes.", "build that fails"),
        ("Error since the update", "```\nmake[2]: *** [all] Error 1\n```", "build that fails"),
        ("Slower", "It gets worse over time.", "fresh and short"),
        ("CUDA OOM", "It takes a driver update to see it.", "same driver"),
        ("Slower", "It sets in after a few hours.", "fresh and short"),
    ],
)
def test_a_symptom_that_no_run_can_show_is_refused(plan, commits, title, text, said):
    refused = plan(report_of(text, title))

    assert refused.status == 2 and said in refused.error
    chosen = plan(report_of(text, title), "--workload", "server")
    assert one_gives(chosen.plan["notices"], ("Not used", "no run"))


@pytest.mark.parametrize(
    ("title", "text"),
    [
        ("Slow chats", "From the second message on, the cached prompt is not reused."),
        ("The whole history is reprocessed", f"It is a long conversation.\n{TIMING.format(30000)}"),
        ("Regenerating an answer takes much longer", ""),
    ],
)
def test_a_complaint_of_later_turns_chooses_a_chat(plan, commits, title, text):
    planned = plan(report_of(text, title))

    assert planned.status == 0, planned.error
    assert "--workload chat" in planned.command and "--prompt-tokens" not in planned.command
    assert "a chat of 5 requests" in planned.plan["targets"][0]["workload"]
    chosen = plan(report_of(text, title), "--workload", "server", "--prompt-tokens", "64")
    assert "--workload chat can show that" in chosen.notices


@pytest.mark.parametrize(
    ("text", "is_a_chat"),
    [
        ("It processes the whole context again on every reply.", True),
        ("Follow-up questions are slow.", True),
        ("The first answer is quick, but each answer after that takes ages to start.", True),
        ("In my agent every tool call reprocesses the prompt, which is slow.", True),
        ("The KV cache is cleared.", True),
        ("It does not reuse the prompt cache.", True),
        ("The log says `slot update_slots: id 0 | task 5 | forcing full prompt re-processing` now.", True),
        ("This has nothing to do with the prompt cache, it also happens on the first turn.", False),
        ("I do not use tools, images or grammars, and it is slow.", False),
        ("The prompt cache is not the problem.", False),
        ("This is a follow-up to my issue. I rebuilt from scratch.", False),
    ],
)
def test_a_complaint_of_a_lost_cache_is_told_from_a_denial(plan, commits, text, is_a_chat):
    planned = plan(report_of(text))

    assert planned.status == 0, planned.error
    assert ("--workload chat" in planned.command) == is_a_chat


@pytest.mark.parametrize(
    "text",
    [
        "Only requests with a picture are slow.",
        "Only tool calls are slow.",
        "With response_format json_schema generation is half as fast.",
        "Without a grammar it is fine.",
        "I do not use tools and images are slow.",
    ],
)
def test_a_complaint_of_special_requests_asks_for_a_replay(plan, commits, text):
    refused = plan(report_of(text, "Slower"))

    assert refused.status == 2 and "Give --replay FILE" in refused.error
    Path("mine.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    given = plan(report_of(text, "Slower"), "--replay", "mine.jsonl")
    assert "the request of mine.jsonl" in given.plan["targets"][0]["workload"]


def test_a_form_a_log_or_an_aside_is_no_symptom(plan, commits):
    text = """b1002 is fine. I run the docker image, and there is no crash. My editor crashed once.
- [x] I searched for issues about crashes and images.
![image](https://example.org/pictures/1.png)
server  | 0.29 I srv  get_availabl: updating prompt cache
```
forcing full prompt re-processing; loaded multimodal model
```"""
    planned = plan(form(command="llama-server -c 4096 --cache-reuse 0 --ctx-checkpoints 2", text=text), "--")

    assert not planned.is_left_open
    assert gives(planned.notices + planned.error, ("Not used", '"crashed"'))


def test_a_logs_advice_is_no_flag_of_the_reporters(plan, commits):
    planned = plan(report_of("common_init: warming up, which --no-mmap makes slow"))
    assert planned.status == 0 and "--no-mmap" not in planned.notices


def test_a_version_check_chooses_no_program(plan, commits):
    assert plan(form(version="$ llama-cli --version\nb1008", text="b1002 is fine.")).command == "b1002 b1008"


def test_advice_on_flags_is_given_once(plan, commits):
    refused = plan(report_of("I use flash attention, a KV cache type of q8_0 and -c 512."))
    assert refused.error.count("Put the flags") == 1 and '"flash attention"' in refused.error


def test_what_is_not_used_is_named(plan, commits):
    text = (
        f"{SERVER} --port 1\n\nNeither --no-mmap nor flash attention helps. Nor does other-Q4_0.gguf.\n"
        f"{TIMING.format(12)}\n### GGML backends\n\nCPU\n### Hardware\n\nI have not tried Vulkan."
    )
    notices = plan(report_of(text)).plan["notices"]
    assert one_gives(notices, ("Left out", "--port"))
    unused = {notice.rpartition(": ")[2].rstrip(".") for notice in notices if "Not used" in notice}
    assert unused >= {"--no-mmap", "flash attention", "other-Q4_0.gguf", "12", "vulkan"}
