"""The files of a tiny KoboldCpp: a Makefile, a C library and the script that loads it."""

from pathlib import Path

MAKEFILE = """\
CFLAGS = -fPIC
koboldcpp_default: adapter.o
\t$(CC) -shared $^ -o $@.so
adapter.o: adapter.c
\t$(CC) $(CFLAGS) -c $< -o $@
koboldcpp_cublas: adapter.o
ifdef LLAMA_CUBLAS
\t$(NVCC) -use_fast_math -arch=native -c kernels.cu
\t$(CC) -shared $^ -o $@.so
endif
koboldcpp_vulkan: adapter.o
ifdef LLAMA_VULKAN
\t$(CC) -shared $^ -o $@.so
endif
"""
# Before v1.48.1 the kernels went through CXX, which the Makefile set to ROCm's clang.
HIP = """\
koboldcpp_hipblas: adapter.o
ifdef LLAMA_HIPBLAS
\t$({compiler}) -x hip kernels.cu
\t$(CC) -shared $^ -o $@.so
endif
"""
# What real versions gained over the years.
ROWSPLIT = ('"mmq"]', '"mmq", "rowsplit"]')
FLASH_ATTENTION = 'parser.add_argument("--flashattention", action="store_true")'
VULKAN = 'parser.add_argument("--usevulkan", nargs="*", type=int)'
BATCHING = 'parser.add_argument("--parallelrequests", type=check_range(int, 0, 32), default=1)'
TODAY = """
parser.add_argument("--noflashattention", action="store_true")
parser.add_argument("--usecpu", action="store_true")
parser.add_argument("--usemmap", action="store_true")
parser.add_argument("--nommq", action="store_true")
parser.add_argument("--splitmode", "-sm", choices=[*"layer row".split()])
"""


def script(more_options="", *edits):
    text = Path(__file__).with_name("kobold_script.py").read_text().replace("# later options", more_options)
    for old, new in edits:
        text = text.replace(old, new)
    return text


def kobold_files(cost=100):
    return {
        "Makefile": MAKEFILE,
        "adapter.c": f"int cost(void) {{ return {cost}; }}\n",
        "koboldcpp.py": script(),
        "klite.embd": "<html>",
    }
