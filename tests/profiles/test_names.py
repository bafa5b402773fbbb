import pytest

from perfbisect.git.repository import open_repository
from perfbisect.profiles.injected import short_name
from perfbisect.profiles.moved import sources
from perfbisect.profiles.vulkan import operation_name


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("void mul_mat_q<(ggml_type)12, 64, 8, false>(char const*, int)", "mul_mat_q<Q4_K>"),
        ("void mul_mat_q<(ggml_type)12, 64, true>(char const*, mmq_args<int>)", "mul_mat_q<Q4_K>"),
        ("void mul_mat_f_ids<__nv_bfloat162, 32, 16, 8>(__nv_bfloat162 const*)", "mul_mat_f_ids<bfloat162>"),
        (
            "void k_bin_bcast<&(_INTERNAL_20f4_11_a_cu_68::op_mul(float, float)), float, float>(float*)",
            "k_bin_bcast<op_mul, float>",
        ),
        ("nvjet_sm90_tss_64x8_64x16_4x1_v_bz_TNT", "nvjet_sm90_tss_*"),
        ("ggml_gemm_q4_0_8x8_q8_0", "ggml_gemm_q4_0_8x8_q8_0"),
        ("ggml_compute_forward.constprop.0.cold", "ggml_compute_forward"),
        ("void (anonymous namespace)::tiny<16, float>::gemm<4, 6>(long) [clone .isra.0]", "tiny::gemm"),
        ("sort(int*)::{lambda(int, int)#1}::operator()(int, int) const", "sort"),
        ("std::vector<int, std::allocator<int> >::operator[](unsigned long)", "std::vector::operator"),
        ("operator new(unsigned long)", "operator"),
        ("[libc.so]", "[libc.so]"),
    ],
)
def test_short_names(symbol, name):
    assert short_name(symbol) == name


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("MUL_MAT_VEC q4_K m=4096 n=1 k=4096", "MUL_MAT_VEC<Q4_K>"),
        ("MUL_MAT_VEC m=4096 k=4096", "MUL_MAT_VEC"),
        ("MUL_MAT_ADD MUL_MAT_VEC f16 m=8 n=1 k=8", "MUL_MAT_ADD MUL_MAT_VEC<F16>"),
        ("RMS_NORM(1024,1,1,1)", "RMS_NORM"),
        ("FLASH_ATTN_EXT dst(64,16,1,1),  q(64,1,16,1)", "FLASH_ATTN_EXT"),
        ("TOP_K K=8 (128,1,1,1)", "TOP_K"),
    ],
)
def test_operation_names(label, name):
    assert operation_name(label) == name


def test_a_name_leads_to_its_definition_in_the_files_that_were_built(repo, tmp_path):
    dot = "// dot(a) { is described here\nfloat dot(float *a);\nfloat dot(float *a)\n{\n    return 1;\n}\n"
    kernel = "template <int n>\n__global__ void scale(int x) {\n#if A\n if (x) {\n#else\n {\n#endif\n }\n}\n"
    caller = "void f(void) {\n if (dot(0)) {\n }\n scale<1><<<1, 1>>>(2);\n}\nvoid ggml_vk_rope(int a) {}\n"
    files = {
        "x86/dot.c": dot,
        "arm/dot.c": dot,
        "scale.cu": kernel + "\n\n",
        "a.cpp": caller,
        "add.comp": "\n",
    }
    commit, repository = repo.commit("Start", files), open_repository(str(repo.path), tmp_path / "home")
    names = ["dot", "scale<float>", "memcpy", "[libc.so]", "ADD_ID", "ROPE_VIEW ROPE"]

    found = sources(repository, commit, names, {"x86/dot.c"})

    assert {name: (each.path, each.start, each.lines) for name, each in found.items()} == {
        "dot": ("x86/dot.c", 3, 4),
        "scale<float>": ("scale.cu", 2, 8),
        "ADD_ID": ("add.comp", 1, 1),
        "ROPE_VIEW ROPE": ("a.cpp", 6, 1),
    }
    assert "dot" not in sources(repository, commit, ["dot"], ())
    repository.close()
