"""A program that answers like llama-server, takes its time, and misbehaves as the variable FAULT says."""

import itertools
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FAULT = os.environ.get("FAULT", "")
PROMPT_SECONDS = 0.001  # for each token
STEP_SECONDS = 0.005
REQUESTS = itertools.count()
SLOTS = itertools.cycle([[], []] if FAULT == "slots take turns" else [[]])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        loading = FAULT == "loading" or time.monotonic() < READY_AT
        self.reply(503 if loading else 200, {})

    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.reply(200, {"tokens": fields["content"].split()})
        print("request", json.dumps(fields), flush=True)
        if FAULT == "dies":
            os._exit(7)
        if FAULT == "dies while answering":
            self.send_response(200)
            self.end_headers()
            os._exit(7)
        if FAULT == "hangs":
            time.sleep(600)
        if "LLAMA_API_KEY" in os.environ:
            return self.reply(401, {})
        if FAULT == "busy" or (FAULT == "busy at times" and next(REQUESTS) % 2):
            return self.reply(503, {})
        if FAULT == "frees its slot late" and next(REQUESTS) % 2:
            return self.reply(404, {})
        return self.reply(200, complete(fields))

    def reply(self, status, answer):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"<html>" if FAULT == "html" else json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def complete(fields):
    tokens = ["<s>", *fields["prompt"].split()]
    cache = next(SLOTS)
    read = len(tokens)
    if fields["cache_prompt"] and FAULT != "recurrent":
        reused = list(itertools.takewhile(bool, map(str.__eq__, tokens, cache)))
        read = max(1, len(tokens) - len(reused))
    cache[:] = tokens
    if FAULT == "reuses":
        read = 2
    counted = 1 if FAULT == "stops" else fields["n_predict"]
    steps = counted - 1
    if FAULT == "counts steps":  # as from b1413 to b1777
        counted = max(counted, 3)
        steps = counted
    prompt_seconds = read * PROMPT_SECONDS
    generation_seconds = steps * STEP_SECONDS
    time.sleep(prompt_seconds + generation_seconds)
    if FAULT == "early timer":  # it stops before the GPU has finished the prompt
        generation_seconds += 0.97 * prompt_seconds
        prompt_seconds *= 0.03
    timings = {
        "prompt_n": None if FAULT == "uncounted" else read,
        "prompt_ms": 1000 * prompt_seconds,
        "predicted_n": max(1, steps + (read == 1)) if FAULT == "library's timings" else counted,
        "predicted_ms": 1000 * generation_seconds,
    }
    return {"tokens_predicted": counted, "timings": timings}


if __name__ == "__main__":
    if "PIDS" in os.environ:
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(os.environ["PIDS"]).write_text(f"{os.getpid()} {helper.pid}")
    print(os.environ.get("SAYS", "starting"), flush=True)
    READY_AT = time.monotonic() + float(os.environ.get("LOAD_SECONDS", 0))
    weights = b"w" * (int(os.environ.get("MIB", 0)) << 20)
    if FAULT == "deaf":
        time.sleep(600)
    address = sys.argv[sys.argv.index("--host") + 1], int(sys.argv[sys.argv.index("--port") + 1])
    HTTPServer(address, Handler).serve_forever()
