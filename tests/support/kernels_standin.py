"""A ggml-cuda folder in plain C++, with real templates for kernels, launchers and instances."""

FOLDER = "ggml/src/ggml-cuda"
TYPES = ("Q4_0", "Q5_0", "Q8_0")
OPERATIONS = ("norm", "sort")
FLAGS = "-xc++ -std=c++17 -D__global__= -D__device__= -D__host__="

CMAKE = f"""enable_language(CXX)
file(GLOB SOURCES *.cu template-instances/*.cu)
set_source_files_properties(${{SOURCES}} PROPERTIES LANGUAGE CXX COMPILE_FLAGS "{FLAGS}")
add_library(ggml-cuda SHARED ${{SOURCES}})
target_include_directories(ggml-cuda PRIVATE ../../include)
"""
# Each kernel that is compiled leaves a variable, which shows in the library's symbols.
HEADER = """#include "ggml.h"
extern int ran;
template <int id> int compiled_kernel;
template <ggml_type type, int width>
static __global__ void mul_mat_q(int size) {
#if 1
    if (size) {
#else
    if (!size) {
#endif
        ran += ++compiled_kernel<100 * type + width>;
    }
}
template <ggml_type type> __attribute__((noinline)) void mul_mat_q_case(int size) {
    size > 1 ? mul_mat_q<type, 2>(size) : mul_mat_q<type, 1>(size);
}
#define DECL_MMQ_CASE(type) \\
    template void mul_mat_q_case<type>(int size)
""" + "".join(f"extern DECL_MMQ_CASE(GGML_TYPE_{name});\n" for name in TYPES)
LAUNCHERS = """#include "mmq.cuh"
template <int id>
static void launch(int size) {
    compiled_kernel<id> += size;
}

void mul_mat_vec(int size) {
    switch (size) {
        case 1: launch<1>(size); break;
        default:
            launch<2>
                (size);
    }
}
"""
ATTENTION = """#include "mmq.cuh"
template <int size>
static __global__ void attend() {
    ran += ++compiled_kernel<size>;
}
template <int size> __attribute__((noinline)) void attention_case() { attend<size>(); }
#define DECL_ATTENTION_CASE(size) template void attention_case<size>()
extern DECL_ATTENTION_CASE(64);
extern DECL_ATTENTION_CASE(80);
"""
EVERYTHING = "1 2 201 202 601 602 64 80 801 802 norm sort"


def dispatch(kernel="Q4_0"):
    """Return the file that calls the kernels. With `-fa 1` it sorts, and calls a wider one.

    Nothing fails if a kernel does no work.
    """
    return {
        f"{FOLDER}/ggml-cuda.cu": f"""#include "fattn.cuh"
int ran;
void op_norm(), op_sort(), mul_mat_vec(int);
extern "C" void compute(int flash_attention) {{
    if (flash_attention) op_sort();
    op_norm();
    attention_case<64>();
    mul_mat_vec(1);
    mul_mat_q_case<GGML_TYPE_{kernel}>(1 + flash_attention);
}}
"""
    }


def files():
    numbers = ", ".join(f"GGML_TYPE_{name} = {number}" for name, number in zip(TYPES, (2, 6, 8), strict=True))
    return {
        "ggml/include/ggml.h": f"enum ggml_type {{ {numbers} }};\n",
        f"{FOLDER}/CMakeLists.txt": CMAKE,
        f"{FOLDER}/mmq.cuh": HEADER,
        f"{FOLDER}/fattn.cuh": ATTENTION,
        f"{FOLDER}/template-instances/fattn-instance.cu": (
            '#include "../fattn.cuh"\nDECL_ATTENTION_CASE(64);\nDECL_ATTENTION_CASE(80);\n'
        ),
        f"{FOLDER}/mmvq.cu": LAUNCHERS,
        **dispatch(),
        **{f"{FOLDER}/{name}.cu": f"extern int ran;\nvoid op_{name}() {{ ran++; }}\n" for name in OPERATIONS},
        **{
            f"{FOLDER}/template-instances/mmq-instance-{name.lower()}.cu": (
                f'// Generated.\n#include "../mmq.cuh"\n\nDECL_MMQ_CASE(GGML_TYPE_{name});\n'
            )
            for name in TYPES
        },
    }
