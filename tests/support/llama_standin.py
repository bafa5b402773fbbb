"""A tiny CMake project shaped like llama.cpp, whose llama-bench reports the speed that its source sets.

`start(repo)` commits the first tree. Commit `speed(pp, tg)` to change what later commits report.
"""

import struct

CMAKE = """cmake_minimum_required(VERSION 3.14)
project(standin C)
option(GGML_NATIVE "" ON)
option(LLAMA_BUILD_SERVER "" ON)
option({cuda_option} "" OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${{CMAKE_SOURCE_DIR}}
                OUTPUT_VARIABLE COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE)
add_library(llama SHARED src/speed.c)
target_include_directories(llama PUBLIC include)
set_source_files_properties(tools/llama-bench/llama-bench.cpp PROPERTIES LANGUAGE C COMPILE_OPTIONS -xc)
add_executable(llama-bench tools/llama-bench/llama-bench.cpp)
target_compile_definitions(llama-bench PRIVATE COMMIT="${{COMMIT}}")
target_link_libraries(llama-bench llama)
add_executable(llama-perplexity tools/perplexity/perplexity.c)
target_link_libraries(llama-perplexity llama)
if({cuda_option})
    target_compile_definitions(llama-bench PRIVATE WITH_CUDA)
    if(EXISTS ${{CMAKE_SOURCE_DIR}}/ggml/src/ggml-cuda/CMakeLists.txt)
        add_subdirectory(ggml/src/ggml-cuda)
        target_compile_definitions(llama-bench PRIVATE WITH_KERNELS)
        target_link_libraries(llama-bench ggml-cuda)
    endif()
endif()
"""

BENCH = r"""/* perfbisect learns the flags from llama-bench's parser, which reads like this:
if (arg == "-m" || arg == "--model") { argv[++i]; } else if (arg == "-p" || arg == "--n-prompt") { argv[++i];
} else if (arg == "-n" || arg == "--n-gen") { argv[++i]; } else if (arg == "-r") { argv[++i];
} else if (arg == "-o") { argv[++i]; } else if (arg == "-t" || arg == "--threads") { argv[++i];
} else if (arg == "-ngl") { argv[++i]; } else if (arg == "-b") { argv[++i]; } else if (arg == "-ts") { ++i;
} else if (arg == "-sm" || arg == "--split-mode") { argv[++i];
} else if (arg == "-fa" || arg == "--flash-attn") { argv[++i]; } */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "llama.h"
void compute(int flash_attention);

/* Adds a line to the file STANDIN_NOTES. The nth launch stalls if there is such a file with .n appended. */
static void note_launch(const int *sizes) {
    const char *notes = getenv("STANDIN_NOTES");
    if (!notes) return;
    FILE *file = fopen(notes, "a+");
    int number = 1;
    for (int c; (c = fgetc(file)) != EOF;) number += c == '\n';
    fprintf(file, "%s %d %d %s\n", COMMIT, sizes[0], sizes[1], strrchr(getenv("STANDIN_MODEL"), '/') + 1);
    fclose(file);
    char stall[4096];
    snprintf(stall, sizeof stall, "%s.%d", notes, number);
    if (!access(stall, F_OK)) sleep(40);
}

int main(int argc, char **argv) {
    int sizes[2] = {512, 128}, flash_attention = 0, rows = 0;
    const char *split = default_split(), *gpus = "";
    for (int i = 1; i + 1 < argc; i += 2) {
        if (!strcmp(argv[i], "-m")) setenv("STANDIN_MODEL", argv[i + 1], 1);
        if (!strcmp(argv[i], "-p")) sizes[0] = atoi(argv[i + 1]);
        if (!strcmp(argv[i], "-n")) sizes[1] = atoi(argv[i + 1]);
        if (!strcmp(argv[i], "-fa")) flash_attention = atoi(argv[i + 1]);
        if (!strcmp(argv[i], "-sm")) split = argv[i + 1];
    }
#ifdef WITH_CUDA
    const char *backend = getenv("STANDIN_BACKEND") ? getenv("STANDIN_BACKEND") : "CUDA";
    if (getenv("STANDIN_GPUS")) gpus = getenv("STANDIN_GPUS");
    else gpus = getenv("HIP_VISIBLE_DEVICES")[1] ? "G, G, G, G, G, G, G, G" : "G";
#else
    const char *backend = "CPU";
#endif
#ifdef WITH_KERNELS
    compute(flash_attention);
#endif
    note_launch(sizes);
    printf("[");
    for (int test = 0; test < 2; test++) {
        if (!sizes[test]) continue;
        char tokens[16];
        sprintf(tokens, "%d", sizes[test]);
        setenv("STANDIN_TOKENS", tokens, 1);
        long ns = sizes[test] * 1e9 / speed(test, split, flash_attention);
        printf("%s\n{\"build_commit\": \"%s\", \"backends\": \"%s\", \"gpu_info\": \"%s\", ",
               rows++ ? "," : "", COMMIT, backend, gpus);
        printf("\"split_mode\": \"%s\", \"flash_attn\": %d, \"n_prompt\": %d, \"n_gen\": %d, ",
               split, flash_attention, test ? 0 : sizes[0], test ? sizes[1] : 0);
        printf("\"samples_ns\": [%ld, %ld]}", 2 * ns, ns);
    }
    puts("]");
}
"""

HEADER = """double speed(int generating, const char *split, int flash_attention);
const char *default_split(void);
double perplexity(void);
"""
PERPLEXITY = r"""#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "llama.h"
int main(int argc, char **argv) {
    static char args[8192];
    int chunks = 0;
    for (int i = 1; i < argc; i++) {
        strcat(strcat(args, " "), argv[i]);
        if (!strcmp(argv[i], "--chunks")) chunks = atoi(argv[i + 1]);
    }
    setenv("STANDIN_ARGS", strcat(args, " "), 1);
    if (getenv("STANDIN_LOSES_LAST")) chunks--;
    for (int chunk = 1; chunk <= chunks; chunk++) printf("[%d]%.4f,", chunk, perplexity());
}
"""


def speed(pp, tg, *, split="row", perplexity=7.5):
    """`pp` and `tg` are C expressions. They may use `split`, `flash_attention`, `TOKENS` and `MODEL("a")`.

    So is `perplexity`, which may use `GIVEN("-b 1")`.
    """
    return {
        "src/speed.c": f"""#include <stdlib.h>
#include <string.h>
#include "llama.h"
#define MODEL(word) strstr(strrchr(getenv("STANDIN_MODEL"), '/'), word)
#define GIVEN(words) strstr(getenv("STANDIN_ARGS"), " " words " ")
#define TOKENS atoi(getenv("STANDIN_TOKENS"))
double speed(int generating, const char *split, int flash_attention) {{
    return generating ? ({tg}) : ({pp});
}}
const char *default_split(void) {{ return "{split}"; }}
double perplexity(void) {{ return {perplexity}; }}
"""
    }


def cmake(cuda_option="GGML_CUDA"):
    return {"CMakeLists.txt": CMAKE.format(cuda_option=cuda_option)}


def files(pp=1000, tg=100):
    return {
        **cmake(),
        **speed(pp, tg),
        "include/llama.h": HEADER,
        "tools/llama-bench/llama-bench.cpp": BENCH,
        "tools/perplexity/perplexity.c": PERPLEXITY,
        "tools/perplexity/CMakeLists.txt": "# llama-perplexity\n",
    }


def start(repo, pp=1000, tg=100):
    return repo.commit("Start", files(pp, tg))


def model(folder):
    """A GGUF file with no tensors. The stand-in never opens it."""
    path = folder / "empty.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0))
    return str(path)
