"""The reader of --replay: every form gives the same requests, and no message gives their text away."""

import json
import os
import re
import shlex
import traceback
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfbisect.errors import BadInput
from perfbisect.inputs.replay_file import MAX_BYTES, MAX_REQUESTS, as_line, read_replay
from perfbisect.inputs.replay_request import ROUTES

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
PRIVATE = "zebra7Q"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": PRIVATE}]}
BODY = json.dumps(HELLO)
URL = f"http://localhost:8080{CHAT}"
HEADER = f"Authorization: Bearer {PRIVATE}"


def read(content):
    path = Path("requests.txt")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_replay(path)


def sent(content):
    return [(request.route, request.body) for request in read(content)]


def refusal(content):
    with pytest.raises(BadInput) as raised:
        read(content)
    assert PRIVATE not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


def with_backslashes(text, special):
    return re.sub(f"[{re.escape(special)}]", r"\\\g<0>", text)


def as_a_browser_for_bash(url, text):
    escaped = with_backslashes(text, "\\'").replace("\n", "\\n").replace("!", "\\u0021")
    return f"curl '{url}' \\\n  -H '{HEADER}' \\\n  --data-raw $'{escaped}' ;"


def as_a_browser_for_cmd(url, text):
    escaped = re.sub(r"[^\w\s:=+~'/.,?;()*`-]", r"^\g<0>", with_backslashes(text, '\\"'))
    escaped = re.sub(r"%(?=\w)", "%^", escaped).replace("\n", "^\n\n")
    return f'curl ^"{url}^" ^\n  -H ^"{HEADER}^" ^\n  --data-raw ^"{escaped}^" &'


def for_cmd(url, text):
    escaped = re.sub(r'(\\*)"', r'\1\1\\"', text)
    return f'curl {url} ^\n -d "{escaped}"'


def for_powershell(url, text):
    escaped = text.replace("'", "''")
    return f"PS C:\\Users\\me> curl.exe {url} `\n>> -H \"{HEADER}\" `\n>> -d '{escaped}'"


COMMANDS = [
    lambda url, text: f"$ curl -sS -X POST {url} -H '{HEADER}' -d {shlex.quote(text)} | jq .",
    lambda url, text: 'curl --json "{}" --url {}'.format(with_backslashes(text, '\\"$`'), url),
    lambda url, text: f"curl {url} --data-binary @- <<'END'\n{text}\nEND",
    lambda url, text: "cat <<END | curl -d @- {}\n{}\nEND".format(url, with_backslashes(text, "\\$`")),
    lambda url, text: f"Then I ran:\n\n```bash\ncurl {url} \\\n  --data={shlex.quote(text)}\n```\n\nSlow!",
    lambda url, text: f"curl.exe {url} -d @'\n{text}\n'@",
    as_a_browser_for_bash,
    as_a_browser_for_cmd,
    for_cmd,
    for_powershell,
]
TEXTS = st.text(st.sampled_from("\\\"'`$^%&|;<>#@!{} \n\r\ta“—\u2028\ufeff😀") | st.characters(codec="utf-8"))
REQUESTS = st.one_of(
    TEXTS.map(lambda text: (CHAT, {"messages": [{"role": "user", "content": text}], "stop": [""]})),
    TEXTS.map(lambda text: ("/v1/completions", {"prompt": text, "temperature": 0.5})),
    TEXTS.map(lambda text: ("/completion", {"prompt": [1, text], "n_predict": 4, "grammar": text})),
    TEXTS.map(lambda text: ("/api/v1/generate", {"prompt": text, "max_length": 4})),
    TEXTS.map(lambda text: ("/v1/embeddings", {"input": [text]})),
)


@settings(SEEDED, max_examples=60)
@given(st.lists(REQUESTS, min_size=1, max_size=3), st.booleans(), st.sampled_from([None, 2]), st.booleans())
def test_every_form_of_the_same_requests_reads_the_same(requests, is_ascii, indent, is_from_windows):
    def dump(value):
        return json.dumps(value, ensure_ascii=is_ascii, indent=indent)

    forms = [
        [dump(body) for _, body in requests],
        [dump([body for _, body in requests])],
        [dump({"custom_id": "a", "method": "POST", "url": url, "body": body}) for url, body in requests],
    ]
    for command in COMMANDS:
        forms.append([command(f"http://host:8080/llm{route}?a=1", dump(body)) for route, body in requests])
    for entries in forms:
        text = "\n\n".join(entries)
        if is_from_windows:
            text = "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
        assert sent(text) == requests


SAMPLES = [BODY, f"[{BODY}]", json.dumps({"url": URL, "body": HELLO})]
SAMPLES += [command(URL, BODY) for command in COMMANDS]
SCRAPS = [
    PRIVATE,
    "curl ",
    " -d ",
    "@",
    "$'",
    "\\x",
    "\\ud800",
    "\\U0011",
    "<<",
    "```",
    "NaN",
    '"url":',
    "null",
]
NOISE = st.binary(max_size=4) | st.sampled_from([*SCRAPS, *"\\\"'`^$|{}[],:\n"]).map(str.encode)


@st.composite
def damaged_files(draw):
    content = draw(st.sampled_from(["", *SAMPLES])).encode()
    for _ in range(draw(st.integers(1, 5))):
        start = draw(st.integers(0, len(content)))
        end = start + draw(st.sampled_from([0, 0, 1, 5, 500]))
        content = content[:start] + draw(NOISE) + content[end:]
    return content


NAMES = st.sampled_from(
    "messages role content prompt input query documents tools type source url image_url images stream "
    f"n_predict body method system {PRIVATE}".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.just(PRIVATE),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(SEEDED, max_examples=600)
@given(st.binary() | damaged_files() | st.dictionaries(NAMES, VALUES, max_size=3).map(json.dumps))
def test_any_bytes_give_requests_or_a_message_without_their_text(content):
    try:
        requests = read(content)
    except BadInput:
        assert re.match(r"requests\.txt(, line \d+: | holds no request)", refusal(content))
        return
    assert PRIVATE not in repr(requests)
    assert all(request.route in ROUTES for request in requests)
    assert sent(b"".join(map(as_line, requests))) == [(each.route, each.body) for each in requests]


@pytest.mark.parametrize(
    ("body", "route"),
    [
        (HELLO | {"usage": {"include": True}}, CHAT),
        (HELLO | {"system": "Be brief."}, "/v1/messages"),
        (HELLO | {"tools": [{"name": "a", "input_schema": {}}]}, "/v1/messages"),
        ({"input": [{"role": "user", "content": "a"}]}, "/v1/responses"),
        ({"input": "a", "max_output_tokens": 4}, "/v1/responses"),
        ({"input_prefix": "a", "prompt": "", "n_predict": 4}, "/infill"),
        ({"content": "a"}, "/embedding"),
        ({"query": "a", "documents": ["https://me@host/a?b"]}, "/v1/rerank"),
    ],
)
def test_a_bare_body_has_the_route_of_its_fields(body, route):
    assert sent(json.dumps(body)) == [(route, body)]


@pytest.mark.parametrize(
    ("url", "route"),
    [
        ("chat/completions/", CHAT),
        (f"https://me:{PRIVATE}@host/upstream/qwen/v1/completions?key={PRIVATE}", "/v1/completions"),
        ("/completions", "/v1/completions"),
        ("/api/latest/generate", "/api/v1/generate"),
        ("/api/extra/generate/stream", "/api/extra/generate/stream"),
        ("/api/extra/embeddings", "/v1/embeddings"),
        ("/embeddings", "/embedding"),
        ("/v1/reranking", "/v1/rerank"),
    ],
)
def test_a_url_becomes_a_route(url, route):
    body = HELLO | {"prompt": "a", "input": "a", "documents": ["a"]}
    assert sent(json.dumps({"url": url, "body": body})) == [(route, body)]


@pytest.mark.parametrize(
    "text",
    [
        f'#!/bin/sh\nexport URL=host\ncurl "$URL{CHAT}" -H "Key: $KEY" -d \'{BODY}\' # again\nsleep 1',
        f"(venv) me@box:~/llm$ time curl $URL -sd'{BODY}' > out.json 2>&1",
        f"curl --max-time 5 {URL}\n  -H 'A: b'\n  -d '{BODY}'",
        f"curl {URL} \\ -H 'A: b' \\ -d '{BODY}'",
        f"echo '{BODY}' | curl {URL} -d @-",
        f"curl {URL} -d @- <<< '{BODY}'",
        f"curl {URL} -d @bodies/one.json",
        f"curl {URL} -d @- < bodies/one.json",
        f"cat bodies/one.json | curl {URL} -d @-",
        "curl.exe {} -d '{}'".format(URL, BODY.replace('"', '\\"')),
        'curl.exe {} -d "{}"'.format(URL, BODY.replace('"', '`"')),
        'curl "{}" --data-raw "{}"'.format(URL, BODY.replace('"', '""')),
        'C:\\llm>curl.exe {} -d "{}"'.format(URL, BODY.replace('"', '""')),
    ],
)
def test_commands_as_people_paste_them(text):
    Path("bodies").mkdir()
    Path("bodies/one.json").write_text(BODY, encoding="utf-8-sig")
    assert sent(text) == [(CHAT, HELLO)]


def test_the_escapes_of_browsers():
    ((_, body),) = sent(r"""curl host/completion -d $'{"prompt": "\xe9 \xc3\xa9 \ud83d\ude00 \041"}'""")
    assert body == {"prompt": "é é 😀 !"}


def test_each_request_knows_its_line():
    pretty = json.dumps(HELLO, indent=1)
    requests = read(f"\n{BODY}\n[\n{pretty},\n{BODY}]\ncurl {URL} \\\n -d '{BODY}'\n{BODY}")
    assert [request.line for request in requests] == [2, 4, 12, 13, 15]


def with_part(part):
    return json.dumps({"messages": [{"role": "user", "content": [part]}]})


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (BODY[:-6], "cut off"),
        (f"{BODY[:-6]}\n{BODY}", "cut off"),
        (f"[{BODY},", "cut off"),
        (f"curl {URL} -d '{BODY[:-6]}", "cut off"),
        (f"curl {URL} -d @- <<END\n{BODY}", "cut off"),
        (str(HELLO), "double quotes"),
        (PRIVATE, "neither"),
        (BODY[:-1] + ",}", "comma"),
        (json.dumps({"messages": [{"role": "user", "text": PRIVATE}]}), "no content"),
        (json.dumps({"choices": [HELLO]}), "response"),
        (json.dumps({"content": PRIVATE, "prompt": "a", "tokens_predicted": 4}), "response"),
        (f"data: {BODY}", "response"),
        (json.dumps(HELLO["messages"]), "one message"),
        (json.dumps({PRIVATE: 1}), "no request"),
        (json.dumps({"messages": PRIVATE}), "messages must be a list"),
        (json.dumps({"messages": []}), "empty"),
        (json.dumps({"messages": [PRIVATE]}), "Message 1"),
        (with_part(PRIVATE), "content of message 1"),
        (json.dumps(HELLO | {"max_tokens": PRIVATE}), "max_tokens must be a number"),
        (json.dumps(HELLO | {"top_p": float("nan")}), "NaN"),
        ('{"prompt": "a", "top_p": 1e999}', "infinite"),
        ('{"prompt": "\\ud83d"}', "half a character"),
        pytest.param('{"prompt": ' + "9" * 5000 + "}", "digits", id="long"),
        pytest.param('{"prompt": ' + "[" * 200 + "]" * 200 + "}", "nested", id="deep"),
        pytest.param('{"prompt": ' + "[" * 200_000, "nested", id="deeper"),
        (json.dumps({"url": "/tokenize", "body": HELLO}), "/tokenize cannot be measured"),
        (json.dumps({"url": f"/{PRIVATE}", "body": HELLO}), "this URL cannot be measured"),
        (json.dumps({"url": CHAT, "method": "DELETE", "body": HELLO}), "POST"),
        (f"curl host/v1/models -H '{HEADER}'", "/v1/models cannot be measured"),
        (f"curl {URL} -H '{HEADER}'", "one JSON body"),
        (f'curl {URL} -d \'{{"prompt": "\'"${PRIVATE}"\'"}}\'', "variable"),
        (f"ANSWER=$(curl {URL} -d '{BODY}')", "inside another command"),
        (f"```curl {URL} -d '{BODY}'```", "inside other text"),
        (f"curl {URL} -d @{PRIVATE}", "not in the folder"),
        (with_part({"type": "image_url", "image_url": {"url": f"https://host/{PRIVATE}"}}), "data: URI"),
        (with_part({"type": "input_audio", "input_audio": {"data": "file://a.wav"}}), "data: URI"),
        (with_part({"type": "tool_result", "content": [{"source": {"url": "http://host"}}]}), "data: URI"),
        (json.dumps({"input": [{"role": "user", "content": [{"image_url": "http://host"}]}]}), "data: URI"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(entry, cause):
    message = refusal(f"{BODY}\n\n{entry}")
    assert "line 3: " in message and cause in message


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("cp1252", 2)])
def test_another_encoding_is_refused(encoding, line):
    text = f'{BODY}\n{{"prompt": "{"é" if line == 2 else "e"}"}}'
    assert f"line {line}: This is not UTF-8" in refusal(text.encode(encoding))


def test_keys_are_dropped_and_what_the_model_reads_is_not():
    tool = {"type": "function", "function": {"name": "a", "parameters": {"properties": {"api_key": {}}}}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [image, {"type": "text", "text": "https://host/a.png"}]
    kept = {"messages": [{"role": "user", "content": parts}], "tools": [tool], "max_tokens": 4, "extra": {}}
    keys = {"apiKey": PRIVATE, "api_server": f"http://me:{PRIVATE}@host", "extra": {"password": PRIVATE}}
    assert sent(json.dumps(kept | keys)) == [(CHAT, kept)]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege there")
@pytest.mark.parametrize("name", ["../outside.json", "link.json", "{folder}/outside.json"])
def test_a_command_reads_no_file_outside_its_folder(name, tmp_path, monkeypatch):
    (tmp_path / "outside.json").write_text(BODY)
    (tmp_path / "inside").mkdir()
    monkeypatch.chdir(tmp_path / "inside")
    Path("link.json").symlink_to(tmp_path / "outside.json")
    assert "must be in the folder" in refusal(f"curl {URL} -d @{name.format(folder=tmp_path)}")


def test_the_limits():
    assert len(read(f"{BODY}\n" * MAX_REQUESTS)) == MAX_REQUESTS
    assert f"line {MAX_REQUESTS + 1}: " in refusal(f"{BODY}\n" * (MAX_REQUESTS + 1))
    with Path("large").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(BadInput, match="over 64 MiB"):
        read_replay(Path("large"))
    assert "over 64 MiB" in refusal(f"curl {URL} -d @large")


@pytest.mark.skipif(os.name == "nt", reason="it has no such files")
def test_a_pipe_or_a_device_is_refused_unread():
    os.mkfifo("pipe")
    for path in ("pipe", "/dev/zero"):
        with pytest.raises(BadInput, match="a pipe or a device"):
            read_replay(Path(path))
