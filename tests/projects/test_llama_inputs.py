"""Two trees share a build only if no step of it can have read what differs."""

import pytest

from tests.support import llama_standin as llama

pytestmark = pytest.mark.usefixtures("cxx_and_make")

SPEED = llama.speed(1000, '\n#include "../../build/speed.h"\n')
# Like Vulkan's shaders: the step declares one file, which includes another.
SHADERS = """add_custom_command(OUTPUT ${CMAKE_BINARY_DIR}/speed.h DEPENDS main.comp
    COMMAND cc -E -P -xc ${CMAKE_CURRENT_SOURCE_DIR}/main.comp -o ${CMAKE_BINARY_DIR}/speed.h)
add_custom_target(shaders DEPENDS ${CMAKE_BINARY_DIR}/speed.h)
add_dependencies(llama shaders)
"""
BY_A_SCRIPT = "execute_process(COMMAND sh ${CMAKE_SOURCE_DIR}/write.sh OUTPUT_FILE speed.h)"
BY_A_VARIABLE = """set(name ${CMAKE_SOURCE_DIR}/data/speed)
file(READ ${name} text)
file(WRITE ${CMAKE_BINARY_DIR}/speed.h ${text})
"""


def shaders_in(folder):
    files = {f"{folder}/CMakeLists.txt": SHADERS, f"{folder}/main.comp": '#include "types.glsl"'}
    return f"add_subdirectory({folder})", files


@pytest.fixture
def run(repo, cli, tmp_path):
    def bisect(cmake, files, path, *later):
        lists = {"CMakeLists.txt": llama.cmake()["CMakeLists.txt"] + cmake}
        good = repo.commit("Start", llama.files() | SPEED | lists | files | {path: "100"})
        culprit = repo.commit("Slow down", {path: "50"})
        for other in later:
            repo.commit("Elsewhere", {other: "text"})
        ran = cli(good, "main", "--repo", repo.path, "--model", llama.model(tmp_path), "--json")
        assert ran.blamed == [[culprit]], ran.err
        return ran.target["builds"]

    return bisect


@pytest.mark.slow
def test_a_shaders_includes_count_and_other_backends_do_not(run):
    folder = "ggml/src/ggml-vulkan"
    later = ("README.md", "ggml/src/ggml-cuda/mmq.cu")
    assert run(*shaders_in(folder), f"{folder}/types.glsl", *later) == 2


@pytest.mark.parametrize(
    ("cmake", "files", "path"),
    [
        (*shaders_in("shaders"), "shaders/types.glsl"),
        (BY_A_SCRIPT, {"write.sh": 'cat "${0%/*}"/data/*'}, "data/speed"),
        (BY_A_VARIABLE, {}, "data/speed"),
    ],
    ids=["a step outside ggml", "a script that CMake runs", "a file that CMake reads"],
)
@pytest.mark.slow(keep=1)
def test_what_no_list_names_still_counts(run, cmake, files, path):
    assert run(cmake, files, path) == 2
