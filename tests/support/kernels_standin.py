"""A ggml-cuda folder for the llama.cpp stand-in: real templates, instantiated one to a file, in plain C++."""

FOLDER = "ggml/src/ggml-cuda"
TYPES = ("Q4_0", "Q5_0", "Q8_0")
OPERATIONS = ("norm", "sort")

CMAKE = """enable_language(CXX)
file(GLOB SOURCES *.cu template-instances/*.cu)
set_source_files_properties(${SOURCES} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
add_library(ggml-cuda SHARED ${SOURCES})
target_include_directories(ggml-cuda PRIVATE ../../include)
"""
HEADER = """#include "ggml.h"
extern int ran;
template <ggml_type type> __attribute__((noinline)) void mul_mat_q_case(int size) { ran += size; }
#define DECL_MMQ_CASE(type) \\
    template void mul_mat_q_case<type>(int size)
""" + "".join(f"extern DECL_MMQ_CASE(GGML_TYPE_{name});\n" for name in TYPES)


def dispatch(kernel="Q4_0"):
    """The program aborts unless a real kernel ran. `-fa 7` would call any of them."""
    others = "".join(f"mul_mat_q_case<GGML_TYPE_{name}>(1); " for name in TYPES)
    return {
        f"{FOLDER}/ggml-cuda.cu": f"""#include <stdlib.h>
#include "mmq.cuh"
#include "norm.cuh"
#include "sort.cuh"
int ran;
extern "C" void compute(int flash_attention) {{
    if (flash_attention == 7) {{ {others}op_sort(); }}
    op_norm();
    if (!ran) abort();
    ran = 0;
    mul_mat_q_case<GGML_TYPE_{kernel}>(1);
    if (!ran) abort();
}}
"""
    }


def files():
    numbers = ", ".join(f"GGML_TYPE_{name} = {number}" for name, number in zip(TYPES, (2, 6, 8), strict=True))
    return {
        "ggml/include/ggml.h": f"enum ggml_type {{ {numbers} }};\n",
        f"{FOLDER}/CMakeLists.txt": CMAKE,
        f"{FOLDER}/mmq.cuh": HEADER,
        **dispatch(),
        **{f"{FOLDER}/{name}.cuh": f"#pragma once\nvoid op_{name}();\n" for name in OPERATIONS},
        **{f"{FOLDER}/{name}.cu": f"extern int ran;\nvoid op_{name}() {{ ran++; }}\n" for name in OPERATIONS},
        **{
            f"{FOLDER}/template-instances/mmq-instance-{name.lower()}.cu": (
                f'// Generated.\n#include "../mmq.cuh"\n\nDECL_MMQ_CASE(GGML_TYPE_{name});\n'
            )
            for name in TYPES
        },
    }
