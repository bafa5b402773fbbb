"""A CMake project shaped like llama.cpp, whose test-backend-ops prints the cases that its tree lists.

The program is a script, so that a build compiles nothing. It notes each start in the file `STANDIN_STARTS`.
"""

import json
import sys

CMAKE = """cmake_minimum_required(VERSION 3.14)
project(standin NONE)
option(LLAMA_BUILD_TESTS "" ON)
option(GGML_CUDA "" OFF)
option(GGML_VULKAN "" OFF)
if(LLAMA_BUILD_TESTS)
    configure_file(tests/test-backend-ops.cpp bin/test-backend-ops COPYONLY
                   FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
    configure_file(ggml/cases.json bin/cases.h COPYONLY)
    add_custom_target(test-backend-ops)
endif()
"""

PROGRAM = r"""#!{python} -IS
import json, os, re, sys

mode, *words = sys.argv[1:]
given = dict(zip(words[::2], words[1::2]))
if not given.keys() <= {flags}:
    sys.exit("Usage")
if "STANDIN_STARTS" in os.environ:
    starts = open(os.environ["STANDIN_STARTS"], "a")
devices = os.environ.get("STANDIN_DEVICES", "CPU").split()
print(f"Testing {{len(devices)}} backends\n")
for number, device in enumerate(devices, 1):
    print({heading!r}.format(number, len(devices), device))
    if given.get("-b", device) != device or (device == "CPU" and "-b" not in given):
        print("  Skipping")
        continue
    print(f"  Device description: {{os.environ.get('STANDIN_GPU', 'Card')}}\n")
    cases = [
        (case, time)
        for case, time in json.load(open("cases.h"))
        if case.startswith(given["-o"] + "(" if "-o" in given else "")
        and re.search(given.get("-p", ""), case.partition("(")[2][:-1])
    ]
    if "STANDIN_STARTS" in os.environ:
        print(device, len(cases), file=starts, flush=True)
    for case, time in cases:
        print(f"  {{case}}: ", end="")
        if time is None:
            print("not supported")
        elif mode == "test":
            print("[ADD] NMSE = 0.5 > 0.1 \033[1;31mFAIL\033[0m" if time < 0 else "\033[1;32mOK\033[0m")
        else:
            print("     ggml_backend: a line of its own\n" * ("q4_0" in case), end="")
            print(f"    {{8190:8}} runs - {{abs(time):8.2f}} us/run - ", end="")
            print("      48 kB/run - \033[1;34m   9.31 GB/s\033[0m")
    failed = mode == "test" and any(time and time < 0 for _, time in cases)
    print(f"  Backend {{device}}: \033[1;32m{{'FAIL' if failed else 'OK'}}\033[0m\n")
    if failed:
        sys.exit(1)
"""
HEADER = "enum ggml_op { GGML_OP_ADD, GGML_OP_MUL_MAT, GGML_OP_ROPE, GGML_OP_VIEW, GGML_OP_COUNT };\n"


def program(*, early=False):
    """The early one has no -p, and another heading for a device."""
    flags = '{"-o", "-b"}' if early else '{"-o", "-b", "-p"}'
    heading = "Backend {}/{} ({})" if early else "Backend {}/{}: {}"
    text = PROGRAM.format(python=sys.executable, flags=flags, heading=heading)
    return {"tests/test-backend-ops.cpp": text.replace('"-p"', "'-p'") if early else text}


def cases(times):
    """Microseconds by case, or a list of such pairs. None is not supported, and below 0 computes wrongly."""
    return {"ggml/cases.json": json.dumps(list(times.items()) if isinstance(times, dict) else times)}


def files(times, *, early=False):
    tree = {"CMakeLists.txt": CMAKE, "include/llama.h": "", "ggml/include/ggml.h": HEADER}
    return tree | program(early=early) | cases(times)
