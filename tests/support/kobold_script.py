"""Copied into stand-in repositories as koboldcpp.py. Its speed comes from the library beside it."""

import argparse
import ctypes
import json
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path

PROMPT_SECONDS = 0.0005  # for each token, where the library's cost is 100
STEP_SECONDS = 0.002
TIMED_SHARE = 1  # of the prompt, by its own timer. On a GPU the rest counts as generation
LINGERS = 0  # seconds for which it stays busy after an answer
HOLDS_BACK = 0  # seconds for which a finished chat waits to be sent
BUSY = threading.Lock()


def check_range(kind, least, most):
    def checked(text):
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError("out of range")
        return kind(text)

    return checked


parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--host", default="")
parser.add_argument("--port", type=int, default=5001)
parser.add_argument("--launch", action="store_true")
parser.add_argument("--onready")
parser.add_argument("--password", default=os.getenv("STANDIN_PASSWORD", None))
parser.add_argument("--threads", type=int, default=3)
parser.add_argument("--contextsize", type=int, choices=[512, 2048, 4096, 8192], default=2048)
parser.add_argument("--blasbatchsize", type=int, choices=[-1, 64, 128, 512], default=512)
parser.add_argument("--nommap", action="store_true")
parser.add_argument("--noblas", action="store_true")
parser.add_argument("--usecublas", nargs="*", choices=["normal", "lowvram", "0", "1", "mmq"])
parser.add_argument("--gpulayers", type=int, default=0)
parser.add_argument("--tensor_split", type=float, nargs="+")
# later options


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/api/extra/version":
            return self.reply({"version": globals().get("KcppVersion")})
        return self.reply(perf)

    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/chat/completions":
            return self.chat(fields)
        tokens = ["<s>", *fields["prompt"].split()]
        if self.path == "/api/extra/tokencount":
            return self.reply({"value": len(tokens)})
        if getattr(args, "parallelrequests", 1) > 1:
            return self.batched(len(tokens), fields["max_length"])
        with BUSY:
            self.generate(tokens, fields)
            time.sleep(LINGERS)
        return None

    def generate(self, tokens, fields):
        room = min(fields.get("max_context_length", 512), args.contextsize) - fields["max_length"]
        tokens = tokens[-room:]
        new = max(1, len(tokens) - len(list(takewhile(bool, map(str.__eq__, tokens, context)))))
        context[:] = tokens
        generated = fields["max_length"] if fields.get("use_default_badwordsids") else 1
        prompt_seconds, generation_seconds = take_time(new, generated)
        say(f"\rProcessing Prompt ({new} / {new} tokens)")
        say("\n")
        untimed = prompt_seconds * (1 - TIMED_SHARE)
        perf["last_process"] = 1000 * (prompt_seconds - untimed) / new
        perf["last_eval"] = 1000 * (generation_seconds + untimed) / generated
        perf["last_token_count"] = generated
        is_greedy = fields.get("top_k") == 1
        self.reply({"results": [{"text": " ".join(likeliest(tokens, generated)) if is_greedy else "a"}]})

    def chat(self, fields):
        """It prints the request and each token, and holds its answer back as it does a stream."""
        print(f"\nInput: {json.dumps(fields)}", flush=True)
        tokens = " ".join(f"{each['role']}: {each['content']}" for each in fields["messages"]).split()
        tokens.append("assistant:")
        new = max(1, len(tokens) - len(list(takewhile(bool, map(str.__eq__, tokens, context)))))
        generated = fields["max_tokens"]
        context[:] = tokens + ["a"] * generated
        say(f"\rProcessing Prompt (0 / {new} tokens)")
        take_time(new, 1)
        for token in range(1, generated + 1):
            say(f"\rGenerating ({token} / {generated} tokens)")
            take_time(0, 2)
        say(f"\n[12:00:00] CtxLimit:{len(context)}/{args.contextsize}, Init:0.00s")
        perf["last_token_count"] = generated
        time.sleep(HOLDS_BACK)
        self.reply({"choices": [{"message": {"role": "assistant", "content": " ".join("a" * generated)}}]})

    def batched(self, prompt, generated):
        """Continuous batching reuses no prompt, leaves `perf` alone, and does not end its line."""
        seconds = sum(take_time(prompt, generated))
        say(
            f"\n[12:00:00] BatchRequest:1, Prompt:{prompt}, Generated:{generated}/{generated} "
            f"in {seconds:.2f}s ({generated / seconds:.2f}T/s), Stop:0"
        )
        return self.reply({"results": [{"text": "a"}]})

    def reply(self, answer):
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def likeliest(tokens, count):
    return tokens[-count:]


def take_time(prompt, generated):
    cost = library.cost() / 100
    prompt_seconds = prompt * PROMPT_SECONDS * cost * (512 / args.blasbatchsize) ** 0.5
    generation_seconds = (generated - 1) * STEP_SECONDS * cost
    time.sleep(prompt_seconds + generation_seconds)
    return prompt_seconds, generation_seconds


def say(text):
    """The library's output does not pass through Python's buffer."""
    os.write(1, text.encode())


if __name__ == "__main__":
    args, perf, context = parser.parse_args(), {}, []
    folder = Path(__file__).parent
    on_gpu = args.usecublas is not None and (folder / "koboldcpp_cublas.so").exists()
    name = "koboldcpp_cublas.so" if on_gpu else "koboldcpp_default.so"
    if (chosen := getattr(args, "usevulkan", None)) is not None:
        name = "koboldcpp_vulkan.so"
        device = chosen[0] if chosen else 0  # whatever the environment says, as before v1.68
        print(f"Vulkan0: {os.environ['CARDS'].split(',')[device]} | uma: 0\nVulkan0 buffer size = 1 MiB")
    print(f"Initializing dynamic library: {name}\n{args}")
    library = ctypes.CDLL(str(folder / name))
    if on_gpu and "GPUS" in os.environ:
        print(f"ggml_init_cublas: found {os.environ['GPUS']} CUDA devices:")
    print(f"llm_load_tensors: offloaded {min(args.gpulayers, int(os.environ.get('FIT', 9)))}/9 layers to GPU")
    if args.onready:
        subprocess.run(args.onready, shell=True, check=False)
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
