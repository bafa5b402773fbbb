"""How recorded requests follow from each other, and where the server's own replies are put."""

import pytest

from perfbisect.workloads.chat_turns import as_turns
from perfbisect.workloads.request_list import CHAT, ServerRequest
from perfbisect.workloads.responses import Piece, Reply, Response, reply_in


def sent(*bodies):
    """Return each request's kind and body, where the server answers the nth request with "live n"."""
    turns = as_turns([ServerRequest(CHAT, body, 8) for body in bodies])
    replies = [Reply(f"live {index}") for index in range(len(bodies))]
    return [(turn.kind, turn.with_replies(replies).body) for turn in turns]


def chat(text):
    """Capitals are the model's messages."""
    roles = ["assistant" if word.isupper() else "user" for word in text.split()]
    return {
        "messages": [{"role": role, "content": word} for role, word in zip(roles, text.split(), strict=True)]
    }


@pytest.mark.parametrize(
    ("requests", "kind", "last"),
    [
        (["a", "a B c"], "later", ["a", "live 0", "c"]),
        (["a", "x"], "first", ["x"]),
        (["a B c"], "first", ["a", "B", "c"]),
        (["a", "a", "a B c"], "later", ["a", "live 1", "c"]),
        (["a", "a B c", "a B c"], "redone", ["a", "live 0", "c"]),
        (["a", "a B c", "a B edited"], "redone", ["a", "live 0", "edited"]),
        (["a", "a B c", "a EDITED c"], "redone", ["a", "EDITED", "c"]),
        (["a", "x", "a B c", "x Y z"], "later", ["x", "live 1", "z"]),
        (["go", "go OK go", "go OK go OK go"], "later", ["go", "live 0", "go", "live 1", "go"]),
        (["monday a", "tuesday a B c"], "later", ["tuesday", "a", "live 0", "c"]),
        (["a", "a B c", "c D e"], "later", ["c", "live 1", "e"]),
        (["a", "a BEGUN"], "first", ["a", "BEGUN"]),
    ],
)
def test_a_recorded_reply_gives_way_to_the_servers_own(requests, kind, last):
    found_kind, body = sent(*map(chat, requests))[-1]

    assert (found_kind, [message["content"] for message in body["messages"]]) == (kind, last)


def test_blocks_keep_their_tool_calls_and_a_moved_cache_hint_changes_nothing():
    hinted = {
        "role": "user",
        "content": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}],
    }
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "B"}, call]}
    later = [{"role": "user", "content": "a"}, reply, {"role": "user", "content": "c"}]

    kind, body = sent({"messages": [hinted]}, {"messages": later})[-1]

    assert (kind, body["messages"][1]["content"]) == ("later", [{"type": "text", "text": "live 0"}, call])


def test_a_chat_in_one_text_gets_the_reply_before_the_recorded_one():
    prompts = ["Me: a\nAI:", "Me: a\nAI: b\nMe: c\nAI:", "Me: a\nAI: b\nMe: c\nAI: d\nMe: e\nAI:"]

    kind, body = sent(*({"prompt": prompt} for prompt in prompts))[-1]

    assert (kind, body["prompt"]) == ("later", "Me: a\nAI:live 0 b\nMe: c\nAI:live 1 d\nMe: e\nAI:")


def test_a_text_that_only_shares_its_start_is_sent_as_it_is():
    assert sent({"prompt": "A story"}, {"prompt": "A story of mine"})[-1] == (
        "redone",
        {"prompt": "A story of mine"},
    )


@pytest.mark.parametrize(
    "body",
    [
        '{"choices": [{"message": {"content": "Hi é"}}]}',
        '{"results": [{"text": "Hi é"}]}',
        'data: {"content": "Hi"}\n\ndata: {"content": " é"}\n\ndata: {"content": "", "stop": true}\n\n',
        ': ping\r\n\r\nevent: message\r\ndata: {"token": "Hi é"}\r\n\r\ndata: [DONE]\r\n\r\n',
        'data: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi é"}}\n\n',
        'data: {"type": "response.output_text.delta", "delta": "Hi é"}\n\n'
        'data: {"type": "response.output_text.done", "text": "Hi é"}\n\n',
    ],
)
def test_a_reply_is_read_in_each_form_however_its_bytes_are_split(body):
    pieces = [Piece(at, bytes([byte])) for at, byte in enumerate(body.encode())]

    assert reply_in(Response("/", 200, 0, pieces).events).text == "Hi é"
