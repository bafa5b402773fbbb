"""Failures are equal across launches, commits and eras, and unequal across causes."""

import time
from itertools import combinations

import pytest

from perfbisect.errors import Broken, FailureKind
from perfbisect.search.failures import read_failure
from perfbisect.workloads.privacy import Privacy

ABORT = "llama-bench was ended by a signal (Aborted)"
SEGV = "llama-bench was ended by a signal (Segmentation fault)"
NO_METRIC = "metric `speed`: the pattern `out of memory (\\d+)` matches nothing in the output"
GDB = """[New LWP 71]
0x00007f1 in __GI___wait4 (pid=7) at ../sysdeps/wait4.c:30
30\t../sysdeps/wait4.c: No such file or directory.
#0  0x00007f1 in __GI___wait4 (pid=7) at ../sysdeps/wait4.c:30
#1  0x00007f2 in ggml_abort () from /home/ann/b/libggml-base.so
#2  0x00007f3 in tokenize (text=0x55 "my diary", n=3) at /home/ann/src/vocab.cpp:88
#3  0x00007f4 in llama_context::decode(llama_batch const&) () from /home/ann/b/libllama.so
[Inferior 1 (process 70) detached]
"""
SYMBOLS = """/home/ann/b/libggml-base.so(+0x16e5b)[0x7f01]
/home/ann/b/libggml-base.so(ggml_abort+0x152)[0x7f02]
/home/ann/b/libllama.so(_ZN13llama_context6decodeERK11llama_batch+0x2c)[0x7f03]
./llama-bench(+0x2a1)[0x5501]
"""
PINNED = "ggml_cuda_host_malloc: failed to allocate 512.00 MiB of pinned memory: out of memory\n"


def status(number):
    return f"the workload exited with status {number}"


def python(source, last, file="/home/ann/run.py", line=3):
    return f'Traceback (most recent call last):\n  File "{file}", line {line}, in go\n    {source}\n{last}\n'


def thrown(name, message):
    return f"terminate called after throwing an instance of '{name}'\n  what():  {message}\n"


# Each row is one failure, with its kind and the ways in which it may show.
SAME = [
    (
        "assertion",
        (ABORT, "GGML_ASSERT: /home/ann/a/ggml.c:12: ne0 % 32 == 0\n"),
        (ABORT, f"{GDB}/home/Ann Lee/ops.cpp:9: GGML_ASSERT(ne0 % 32 == 0) failed\n"),
        (
            status(134),
            f"{PINNED}a.c:1: a.c:1: GGML_ASSERT(ne0%32 == 0) failedGGML_ASSERT(ne0%32 == 0) failed",
        ),
        (
            "the server dropped the request for /x",
            "Prompt (1 / 9)/home/ann/b.c:7: GGML_ASSERT(ne0 % 32 == 0) failed",
        ),
        (f"does not run: {ABORT}", "bench: /home/ann/m.c:5: int f(int): Assertion `ne0 % 32 == 0' failed.\n"),
        ("it crashed (0xc0000409)", "Assertion failed: ne0 % 32 == 0, file C:\\Users\\ann\\m.c, line 4\n"),
        (status(1), python("assert ne0 % 32 == 0, f'got {ne0}'", "AssertionError: got 7")),
        (
            status(101),
            "thread 'main' panicked at src/a.rs:2:5:\nassertion failed: ne0 % 32 == 0\nnote: run\n",
        ),
        (status(101), "thread 'w' panicked at 'assertion failed: ne0 % 32 == 0', src/b.rs:9:1\n"),
    ),
    ("assertion", (ABORT, "a.c:1: GGML_ASSERT(ne0 % 64 == 0) failed\n")),
    (
        "assertion",
        (ABORT, "GGML_ASSERT: ggml-cuda/rope.cu:12: false\n"),
        (ABORT, f"/home/ann/rope.cu:99: fatal error\n{SYMBOLS}"),
        (ABORT, f"{GDB}rope.cu:9: rope.cu:9: fatal errorfatal error\n"),
    ),
    ("assertion", (ABORT, "norm.cu:99: fatal error\n")),
    (
        "assertion",
        (ABORT, 'GGML_ASSERT: a.c:3: false && "unsupported type"\n'),
        (ABORT, "/x/ggml-cpu.c:30: unsupported type\nslot 3 released\n"),
    ),
    (
        "assertion",
        (status(2), "panic: runtime error: index out of range [5] with length 3\n\ngoroutine 1 [running]:\n"),
        (
            status(1),
            "panic: runtime error: index out of range [9] with length 2\ngoroutine 7 [run]:\nexit status 2",
        ),
    ),
    (
        "signal",
        (SEGV, ""),
        (SEGV, f"{PINNED}error: no config\n"),
        (SEGV, "failed to allocate the cache\nstep 1\n"),
        (SEGV, python("send()", "BrokenPipeError: gone")),
        (status(139), "new line\nSegmentation fault (core dumped)\n"),
        (NO_METRIC, "run.sh: line 3:  4242 Segmentation fault      ./bench\n"),
        (status(2), "make: *** [Makefile:2: run] Segmentation fault (core dumped)\n"),
        ("the server never got ready: the server was ended by a signal (Segmentation fault: 11)", ""),
        ("llama-bench crashed (access violation)", ""),
    ),
    ("signal", (status(136), ""), ("it was ended by a signal (Floating point exception)", "")),
    ("signal", (ABORT, ""), (status(134), "warning: bad cache\nAborted\n")),
    (
        "signal",
        (ABORT, "fatal: A at 0x7ffe12 after 3.2 s\n"),
        (
            status(134),
            "hello\n[12:00:01] fatal: A at 0x55aa after 900 ms\nworker done\nAborted (core dumped)\n",
        ),
    ),
    ("signal", (ABORT, "fatal: B\n")),
    ("signal", (ABORT, "fatal: an optional part is there twice\n")),
    ("signal", (ABORT, "free(): invalid pointer\n"), (ABORT, "double free or corruption (out)\n")),
    (
        "out_of_memory",
        (status(137), "Killed\n"),
        ("it was ended by a signal (Killed)", ""),
        (ABORT, thrown("std::bad_alloc", "std::bad_alloc")),
        (ABORT, thrown("vk::OutOfDeviceMemoryError", "vk::Device::allocateMemory: ErrorOutOfDeviceMemory")),
        (ABORT, "CUDA error: out of memory\n  current device: 0\nggml-cuda.cu:70: CUDA error\n"),
        (
            ABORT,
            "ggml_aligned_malloc: insufficient memory\nggml.c:9: GGML_ASSERT(ctx->mem_buffer != NULL) failed",
        ),
        (SEGV, "alloc: allocating 9 MiB on device 0: cudaMalloc failed: out of memory\n"),
        (
            status(1),
            "init: failed to allocate buffer\nfreeing\nmain: error: failed to create context with model 'm'",
        ),
        (status(1), python("x = [0] * n", "MemoryError")),
        (status(134), "memory allocation of 4096 bytes failed\n"),
        ("the server answered 500 to /completion: std::bad_alloc", ""),
    ),
    (
        "error",
        (status(1), "CUDA error 700 at /a/ggml-cuda.cu:6: an illegal memory access was encountered\n"),
        (ABORT, 'CUDA error: an illegal memory access was encountered\nGGML_ASSERT: g.cu:2: !"CUDA error"\n'),
        (ABORT, "0.01.2 E ROCm error: an illegal memory access was encountered\ng.cu:2: ROCm error\n"),
    ),
    ("error", (ABORT, "CUDA error: misaligned address\ng.cu:2: CUDA error\n")),
    (
        "error",
        (ABORT, thrown("vk::DeviceLostError", "vk::Queue::submit: ErrorDeviceLost")),
        (status(1), "ggml_vulkan: waitForFences() error ErrorDeviceLost at v.cpp:4\n"),
    ),
    (
        "error",
        (ABORT, thrown("std::out_of_range", "index 5 >= 3")),
        (ABORT, SYMBOLS + thrown("std::out_of_range", "index 70 >= 64")),
    ),
    (
        "error",
        (status(1), "==12==ERROR: AddressSanitizer: heap-use-after-free on address 0x60 at pc 0x1\n"),
        (ABORT, "==977==ERROR: AddressSanitizer: heap-use-after-free on address 0x61 at pc 0x2\n"),
    ),
    (
        "error",
        (
            "it cannot load the model (x)",
            "load: error loading model: unknown architecture\nfailed to load model",
        ),
        (status(3), "ERROR: could not load model\nl: error loading model: unknown architecture\n"),
    ),
    (
        "error",
        (status(1), "read_header: bad magic in /tmp/tmpab12cd/x.bin (pid 44, build 1a2b3c4d)\n"),
        (
            status(1),
            "failed to allocate a cache\n10:00:01 parse: bad magic in /b/x.bin (pid 7, build 99ffee0)",
        ),
    ),
    (
        "error",
        (status(1), "error: the checksum is wrong\n"),
        (status(1), "error: the checksum is wrong\nerror: cannot remove the lock\n"),
    ),
    ("error", (status(1), "step 1\n"), (status(1), "a new line\nstep 7\n0 errors\n")),
    ("error", (status(1), "")),
    (
        "error",
        (status(1), "matrix is singular\n"),
        (status(1), "a\nmatrix is singular\nFAILED\ngoodbye"),
    ),
    ("error", (status(1), "config not readable\nFAILED\n")),
    ("signal", (ABORT, "config not readable\n")),
    ("error", (status(1), "FAIL: test_parse\n1 failed, 9 passed\n")),
    ("error", (status(1), "FAIL: test_solve\n1 failed, 9 passed\n")),
    ("error", (status(1), "error: cannot open /a/config.yml\n")),
    ("error", (status(1), "error: cannot open /a/weights.bin\n")),
    (
        "assertion",
        (status(1), python("self.assertEqual(parse(a), 2)", "AssertionError: 1 != 2")),
        (status(1), python("self.assertEqual(parse(a), 2)", "AssertionError: 3 != 2", line=9)),
    ),
    ("assertion", (status(1), python("self.assertEqual(solve(a), 7)", "AssertionError: 5 != 7"))),
    (
        "error",
        (status(1), python("f()", "TypeError: f() missing 1 required argument")),
        (status(1), python("g()", "TypeError: g() missing 1 required argument")),
    ),
    ("error", (status(2), "")),
    ("error", (NO_METRIC, ""), (NO_METRIC, "hello\n\n$ cat out\nMemoryError\n")),
    (
        "error",
        (status(1), python("f()", "KeyError: 'a'")),
        (status(1), python("g()", "KeyError: 'a'", "b.py", 9)),
    ),
    ("error", ("the server answered 500 to /completion: no slot 3", "")),
    ("error", ("the server answered 400 to /completion: no slot 3", "")),
]


def failure_of(reason, printed):
    return read_failure(Broken(reason, f"$ sh -c 'echo\nout of memory; GGML_ASSERT(x) failed'\n{printed}"))


@pytest.mark.parametrize("row", SAME, ids=range(len(SAME)))
def test_one_failure_is_the_same_however_it_shows(row):
    kind, *ways = row
    first = failure_of(*ways[0])
    for way in ways:
        failure = failure_of(*way)
        assert failure.kind == kind and failure.is_like(first), way
        assert failure.summary and "\n" not in failure.summary
        assert "ann" not in f"{failure.summary}{failure.lines}{failure.backtrace}".lower().replace("cann", "")


def test_other_causes_are_other_failures():
    for one, other in combinations((failure_of(*row[1]) for row in SAME), 2):
        assert not one.is_like(other)


def test_threads_that_fail_together_give_one_assertion():
    failure = failure_of(ABORT, "a.c:1: a.c:1: GGML_ASSERT(n > 0) failedGGML_ASSERT(n > 0) failed")
    assert failure.summary == "a.c:1: GGML_ASSERT(n > 0) failed"


def test_a_hang_is_the_same_whatever_its_limit_and_its_log():
    short = read_failure(Broken("it passed its time limit of 15 s", "$ x\nerror: a", FailureKind.TIME_LIMIT))
    long = read_failure(Broken("it passed its time limit of 600 s", "", FailureKind.TIME_LIMIT))
    assert short == long and short.kind == "hang"


@pytest.mark.parametrize(
    ("printed", "stack"),
    [
        (f"{GDB}a.c:1: fatal error", "tokenize (vocab.cpp:88)\nllama_context::decode (libllama.so)"),
        (f"a.c:1: fatal error\n{SYMBOLS}", "llama_context::decode (libllama.so)\n? (llama-bench)"),
        (python("assert x", "AssertionError"), "go (run.py:3)"),
        (
            "thread 'main' panicked at a.rs:2:5:\nno\nstack backtrace:\n   0: core::panicking::panic\n"
            "   1: a::main\n             at ./src/a.rs:2:5\n"
            "stack backtrace:\n   0: core::panicking::panic\n   1: a::join\n",
            "a::main (a.rs:2)",
        ),
        ("panic: no\ngoroutine 1 [running]:\nmain.f(0x1)\n\t/home/ann/m.go:8 +0x1d\n", "main.f (m.go:8)"),
        ("=1=ERROR: AddressSanitizer: SEGV on it\n    #0 0x55 in sum /home/ann/m.c:4\n", "sum (m.c:4)"),
    ],
    ids=["gdb", "glibc", "python", "rust", "go", "sanitizer"],
)
def test_a_printed_stack_is_kept_without_values_and_folders(printed, stack):
    assert failure_of(ABORT, printed).backtrace == stack


@pytest.mark.parametrize(
    "printed",
    [
        "GGML_ASSERT: /a/ggml.c:12: n > 0",
        "/a/ggml.c:12: GGML_ASSERT(n > 0) failed",
        "/a/rope.cu:12: fatal error",
        "CUDA error 700 at /a/g.cu:6: an illegal memory access was encountered",
        "free(): invalid pointer",
        thrown("std::bad_alloc", "std::bad_alloc"),
        "",
    ],
)
def test_a_private_log_gives_the_same_failure_and_none_of_the_text(printed):
    text = 'my diary: x.c:1: GGML_ASSERT(diary == "a") failed, and I am out of memory'
    echoed = text.replace('"', '\\"')
    privacy = Privacy(text, "$ server\nerror: no web page\n", [0, 0])
    log = privacy.log(f"request {echoed}\n{printed}\n", has_ended=True)
    assert read_failure(Broken(ABORT, log)) == failure_of(ABORT, printed) and "diary" not in log


def test_a_message_that_may_quote_a_private_request_is_left_out():
    printed = f"/a/vocab.cpp:12: no token for diary\n{thrown('std::runtime_error', 'diary')}ValueError: diary"
    log = Privacy("text", "$ server\n", [0, 0]).log(printed, has_ended=True)
    assert "diary" not in log and "vocab.cpp:12" in log and "std::runtime_error" in log


@pytest.mark.parametrize("piece", ["a", " ", "/a", "1.", "GGML_ASSERT(", "a.c:1: ", "#0 (", "[", "vk::rror"])
@pytest.mark.parametrize("width", [590, 400_000])
def test_no_log_takes_long(piece, width):
    line = (piece * width)[:width] + "x\n"
    started = time.process_time()
    failure_of(ABORT, line * (400_000 // width))
    assert time.process_time() - started < 5
