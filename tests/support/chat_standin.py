"""A program that holds chats like llama-server with a recurrent model. Each character is a token.

Its state cannot be cut back. It can go on from where it is, or from the end of an earlier prompt. Left to
itself, it generates tokens whose text makes other tokens, as random weights do.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

GOES_ON = True  # If not, each turn starts from a checkpoint.
ACCEPTS = 0.8
ERA = "today"
PROMPT_SECONDS = 0.00005  # for each token
STEP_SECONDS = 0.0005
ODD_TOKEN = 100_000  # Its text is "ab".

state = []
checkpoints = []


def render(messages):
    text = ""
    for message in messages:
        calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
        text += f"<{message['role']}>{message['content'] or ''}{calls}\n"
    return f"{text}<assistant>"


def reused_of(prompt):
    starts = [*checkpoints, state] if GOES_ON else checkpoints
    return max((len(start) for start in starts if prompt[: len(start)] == start != prompt), default=0)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin(200)

    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.begin(200)
            return self.wfile.write(json.dumps({"tokens": list(map(ord, fields["content"]))}).encode())
        print("request", json.dumps(fields), flush=True)
        if "STANDIN_REQUESTS" in os.environ:
            with open(os.environ["STANDIN_REQUESTS"], "a") as file:  # noqa: PTH123
                print(json.dumps({"path": self.path, **fields}), file=file)
        text = render(fields["messages"]) if "messages" in fields else fields["prompt"]
        if "REFUSE" in text:
            self.begin(500)
            return self.wfile.write(json.dumps({"error": f"cannot render {text}"}).encode())
        if "CRASH" in text:
            print("ggml.c:12: GGML_ASSERT(n_tokens > 0) failed", flush=True)
            os._exit(134)
        return self.complete(list(map(ord, text)), fields)

    def complete(self, prompt, fields):
        reused = reused_of(prompt)
        read = len(prompt) - reused
        count = fields["n_predict"]
        allowed = [token for token, _ in fields.get("logit_bias", ())] or [ODD_TOKEN]
        reply = [allowed[(len(prompt) + step) % len(allowed)] for step in range(count)]
        checkpoints.append(prompt[:-1])
        state[:] = prompt + reply[:-1]
        timings = {"prompt_n": read, "cache_n": reused, "predicted_n": count}
        if "-md" in sys.argv:
            timings |= {"draft_n": 2 * count, "draft_n_accepted": round(2 * count * ACCEPTS)}

        self.begin(200)
        if not fields.get("stream"):
            return self.wfile.write(json.dumps({"timings": timings}).encode())
        self.event({"choices": [{"delta": {"role": "assistant", "content": None}}]})
        time.sleep(read * PROMPT_SECONDS)
        for token in reply:
            self.event({"choices": [{"delta": {"content": "ab" if token == ODD_TOKEN else chr(token)}}]})
            time.sleep(STEP_SECONDS)
        if ERA == "today":
            return self.event({"choices": [{"delta": {}}], "timings": timings})
        print(f"slot 0 : kv cache rm - [{reused}, end)")
        print(f"prompt eval time = 1.00 ms / {read} tokens\n eval time = 1.00 ms / {count} runs", flush=True)
        return self.event({"choices": [{"delta": {}}]})

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def event(self, fields):
        self.wfile.write(f"data: {json.dumps(fields)}\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    address = sys.argv[sys.argv.index("--host") + 1], int(sys.argv[sys.argv.index("--port") + 1])
    HTTPServer(address, Handler).serve_forever()
