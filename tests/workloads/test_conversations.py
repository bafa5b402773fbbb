"""--workload chat and --replay, through the command line, on servers that stand in for both projects."""

import json
from pathlib import Path

import pytest

from perfbisect.system.home import home
from tests.support import chat_standin, llama_standin
from tests.support.kobold_standin import kobold_files, script
from tests.support.serving import llama_server

GOES_BACK = ("GOES_ON = True", "GOES_ON = False")
# The stand-ins' times are too short to be steady on a busy machine. Their counts are exact.
TWO_ROUNDS = "[search]\nmax_launches = 4\n"
PRIVATE = "Zanzibar"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALLS = [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}]
FIRST = [{"role": "user", "content": f"How warm is {PRIVATE}?"}]
SECOND = [
    *FIRST,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "1", "content": "29"},
]
THIRD = [*SECOND, {"role": "assistant", "content": "It is warm."}, {"role": "user", "content": "Thanks."}]


@pytest.fixture
def run(repo, cli, cxx_and_make, small_shapes):
    def run(*words, config=TWO_ROUNDS):
        Path("config.toml").write_text(config)
        own = words[: words.index("--")] if "--" in words else words
        model = () if "--model" in own else ("--model", "generated:dense")
        return cli(*own, *model, "--repo", repo.path, "--backend", "cpu", "--json", *words[len(own) :])

    return run


@pytest.fixture
def received(tmp_path, monkeypatch):
    """Gives the chat requests of the first launch."""
    path = tmp_path / "received"
    monkeypatch.setenv("STANDIN_REQUESTS", str(path))

    def received(count):
        requests = map(json.loads, path.read_text().splitlines())
        return [request for request in requests if "messages" in request][:count]

    return received


def two_servers(repo, *edits, both=()):
    good = repo.commit("Start", llama_server(chat_standin, *both))
    return good, repo.commit("Change the server", llama_server(chat_standin, *both, *edits))


def replay_of(*all_messages, **fields):
    lines = [json.dumps({"model": "any", "messages": messages, **fields}) for messages in all_messages]
    Path("mine.jsonl").write_text("\n".join(lines))
    return "--replay", "mine.jsonl"


def values(ran):
    assert ran.status == 0, ran.err
    return {change["metric"]: (change["before"], change["after"]) for change in ran.target["metrics"]}


def test_a_chat_names_the_commit_that_reads_each_reply_again(repo, run):
    good = repo.commit("Start", llama_server(chat_standin))
    repo.commit("Tidy", llama_server(chat_standin, ("state = []", "state = []  # once")))
    culprit = repo.commit("Go back to a checkpoint", llama_server(chat_standin, GOES_BACK))
    bad = repo.commit(
        "Tidy again", llama_server(chat_standin, GOES_BACK, ("state = []", "state = []  # twice"))
    )

    ran = run(good, bad, "--workload", "chat", "--metric", "reread_later", config="")

    assert (ran.status, ran.blamed) == (0, [[culprit]]), ran.err
    [finding] = ran.target["findings"]
    # Each of the two later turns reads the reply of 32 tokens, and the one token before it.
    assert (finding["before"], finding["after"]) == pytest.approx((2, 66))


@pytest.mark.parametrize("era", ["today", "counts only in its log"])
def test_a_chat_has_later_turns_a_regenerated_answer_and_an_edited_one(repo, run, received, era):
    ends = two_servers(repo, GOES_BACK, both=[('ERA = "today"', f'ERA = "{era}"')])

    measured = values(run("compare", *ends, "--workload", "chat", "--gen-tokens", "20"))

    first, second, third, again, edited = (request["messages"] for request in received(5))
    assert [len(each) for each in (first, second, third, again, edited)] == [1, 3, 5, 5, 5]
    assert len(first[0]["content"]) > 600 and second[:1] == first and third[:3] == second
    assert again == third and edited[3] != third[3] and edited[:3] == second
    assert second[1]["content"].isdigit() and len(second[1]["content"]) == 20
    times = {"ttft_first", "ttft_later", "ttft_redone", "tg20"}
    assert set(measured) == {*times, "reread_later", "reread_redone"}
    assert measured["reread_later"] == pytest.approx((2, 42))
    assert measured["reread_redone"] == pytest.approx((2, 2))


def test_the_first_token_is_the_first_with_text_and_not_the_first_chunk(repo, run):
    ends = two_servers(repo, GOES_BACK, both=[("PROMPT_SECONDS = 0.00005", "PROMPT_SECONDS = 0.001")])

    measured = values(run("compare", *ends, "--workload", "chat", "--prompt-tokens", "100"))

    # The stand-in sends the role at once, and sleeps a millisecond for each of over 180 tokens.
    assert min(measured["ttft_first"]) > 180


def test_accepted_drafts_are_compared_on_other_words_in_each_launch(repo, run, received, tmp_path):
    ends = two_servers(repo, ("ACCEPTS = 0.8", "ACCEPTS = 0.25"))
    model = llama_standin.model(tmp_path)

    measured = values(run("compare", *ends, "--workload", "chat", "--model", model, "--", "-md", model))

    assert measured["drafts_accepted"] == pytest.approx((80, 25), abs=0.5)
    first_launch, second_launch = received(5), received(10)[5:]
    assert first_launch[0]["seed"] != second_launch[0]["seed"]
    assert first_launch[0]["messages"] != second_launch[0]["messages"]


@pytest.mark.slow
def test_a_replays_fixed_words_blame_no_commit_for_a_few_drafts_fewer(repo, run, tmp_path):
    ends = two_servers(repo, ("ACCEPTS = 0.8", "ACCEPTS = 0.75"))
    model = llama_standin.model(tmp_path)
    words = (*replay_of(FIRST), "--metric", "drafts_accepted", "--model", model, "--", "-md", model)

    ran = run(*ends, *words, config="[search]\nmin_effect = 0.01\n")

    assert (ran.status, ran.target["verdict"]) == (1, "not_reproduced"), ran.err


def test_a_replay_sends_the_users_requests_with_this_servers_replies(repo, run, received):
    ends = two_servers(repo, GOES_BACK)
    replay = replay_of(FIRST, SECOND, THIRD, tools=TOOLS, temperature=0.25, max_completion_tokens=24)

    ran = run("compare", *ends, *replay)

    assert values(ran)["reread_later"] == pytest.approx((2, 50))
    requests = received(3)
    assert all(
        each.items() >= {"tools": TOOLS, "temperature": 0.25, "max_tokens": 24}.items() for each in requests
    )
    question, call, result, answer, thanks = requests[2]["messages"]
    assert [question, result, thanks] == [THIRD[0], THIRD[2], THIRD[4]]
    assert call["tool_calls"] == CALLS and call["content"].isdigit() and answer["content"].isdigit()
    assert "--jinja" in ran.target["workload"]


@pytest.mark.slow
def test_a_real_models_reply_that_does_not_come_back_whole_blames_no_commit(repo, run, received, tmp_path):
    whole_by_chance = repo.commit("Start", llama_server(chat_standin, ("or [ODD_TOKEN]", "or [ord('x')]")))
    other_words = repo.commit("Round otherwise", llama_server(chat_standin))
    replay = (*replay_of(FIRST, SECOND, max_tokens=40), "--model", llama_standin.model(tmp_path))

    ran = run(whole_by_chance, other_words, *replay, "--metric", "reread_later", config="")

    assert (ran.status, ran.target["verdict"]) == (1, "not_reproduced"), ran.err
    assert all("logit_bias" not in request for request in received(2))


def test_a_reply_that_a_grammar_shapes_hides_no_step_in_another_turn(repo, run):
    ends = two_servers(repo, GOES_BACK)
    bodies = [{"messages": FIRST, "grammar": "root ::= [a-z]+"}, {"messages": SECOND}, {"messages": THIRD}]
    Path("mine.json").write_text(json.dumps(bodies))

    ran = run("compare", *ends, "--replay", "mine.json", "--gen-tokens", "30")

    [change] = [change for change in ran.target["metrics"] if change["metric"] == "reread_later"]
    assert (change["before"], change["after"], change["leeway"]) == pytest.approx((2, 32, 8))


def test_a_changed_replay_file_is_measured_anew(repo, run):
    ends = two_servers(repo, GOES_BACK)

    first = run("compare", *ends, *replay_of(FIRST, SECOND, max_tokens=10))
    second = run("compare", *ends, *replay_of(FIRST, SECOND, max_tokens=30))

    assert [values(ran)["reread_later"][1] for ran in (first, second)] == pytest.approx([11, 31])


@pytest.mark.parametrize(("fault", "shown"), [("REFUSE", "answered 500"), ("CRASH", "GGML_ASSERT(n_tokens")])
def test_a_failure_names_the_line_and_shows_none_of_the_text(repo, run, fault, shown):
    ends = two_servers(repo, GOES_BACK)
    failing = [{"role": "user", "content": f"{fault} in {PRIVATE}"}]

    ran = run("compare", *ends, *replay_of(FIRST, failing))

    assert ran.status == 3 and "line 2" in ran.out + ran.err and shown in ran.out + ran.err
    stored = [path.read_bytes() for path in home().rglob("*") if path.is_file()]
    assert PRIVATE not in ran.out + ran.err and not any(PRIVATE.encode() in each for each in stored)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--workload", "chat", "--concurrency", "2"], "one at a time"),
        (["--workload", "chat", "--gen-tokens", "0"], "needs replies"),
        (["--workload", "chat", "--metric", "pp512"], "ttft_first, ttft_later"),
        (["--workload", "chat", "--", "-c", "512"], "too small for a chat"),
        (["--replay", "mine.jsonl", "--prompt-tokens", "9"], "its own prompts"),
        (["--replay", "mine.jsonl", "--workload", "chat"], "its own requests"),
        (["--replay", "mine.jsonl", "--workload", "bench"], "--replay is for the server"),
        (["--replay", "image.jsonl"], "--mmproj"),
        (["--replay", "mixed.jsonl"], "give `--embedding --pooling mean`"),
        (["--replay", "kobold.jsonl"], "has no /api/v1/generate"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_build(repo, run, words, said):
    routes = {"tools/server/server.cpp": '"/tokenize" "/v1/chat/completions"'}
    ends = repo.commit("Start", llama_server(chat_standin) | routes), repo.commit("Tidy", {"a.c": ""})
    replay_of(FIRST)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    Path("image.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": [image]}]}))
    Path("mixed.jsonl").write_text(json.dumps([{"messages": FIRST}, {"input": "Hi"}]))
    Path("kobold.jsonl").write_text(json.dumps({"prompt": "Hi", "max_length": 8}))

    ran = run("plan", *ends, *words)

    assert ran.status == 2 and said in " ".join(ran.err.split())


def test_koboldcpps_tokens_are_timed_as_it_prints_them_and_its_echo_is_kept_nowhere(repo, run):
    holds_back = {"koboldcpp.py": script("", ("HOLDS_BACK = 0", "HOLDS_BACK = 0.35"))}
    ends = repo.commit("Start", kobold_files()), repo.commit("Hold answers back", holds_back)

    ran = run("compare", *ends, *replay_of(FIRST, SECOND, max_tokens=8, quiet=True))

    measured = values(ran)
    assert set(measured) == {"ttft_first", "ttft_later", "tg_replay", "reread_later"}
    assert measured["ttft_later"][1] < 300 and measured["reread_later"] == pytest.approx((1, 1))
    stored = [path.read_bytes() for path in home().rglob("*") if path.is_file()]
    assert not any(PRIVATE.encode() in each for each in stored)


def test_koboldcpp_gets_a_draft_model_and_a_projector_only_for_a_conversation(repo, run, tmp_path):
    options = 'parser.add_argument("--draftmodel")\nparser.add_argument("--mmproj")'
    files = kobold_files() | {"koboldcpp.py": script(options)}
    ends = repo.commit("Start", files), repo.commit("Tidy", {"adapter.c": ""})
    flags = ("--", "--draftmodel", llama_standin.model(tmp_path), "--mmproj", "https://example.org/far.gguf")

    chat = run("plan", *ends, "--workload", "chat", *flags)
    plain = run("plan", *ends, *flags)

    assert "--draftmodel empty.gguf" in chat.target["workload"] and "--mmproj" not in chat.target["workload"]
    assert "--draftmodel" not in plain.target["workload"]
    assert "--mmproj is not passed on" in " ".join(chat.result["notices"])
