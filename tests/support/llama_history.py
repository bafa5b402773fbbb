"""Eight releases of the stand-in llama.cpp, b1001 to b1008, with a server that can be planned.

b1003 has a server that offloads by default, and b1005 one that fits its settings to the memory. b1006 halves
the speed of generation.
"""

import json

from tests.support import llama_standin

_VALUE = "[](common_params & params, int value) {}"
_NONE = "[](common_params & params) {}"


def option(names, more="", *, value=True, body=""):
    listed = ", ".join("{" + ", ".join(map(json.dumps, side.split())) + "}" for side in names.split("/"))
    handler = f'hint(), "help", {_VALUE}' if value else f'"help", {_NONE}'
    return f"add_opt(common_arg({listed}, {handler} {body}){more});\n"


_COMMON = "".join(
    [
        *map(option, ["-t --threads", "-c --ctx-size", "-b", "-ub", "-np --parallel", "-ot", "-ncmoe"]),
        *map(
            option,
            ["-fa --flash-attn", "-md --model-draft", "--spec-type", "--lora", "--pooling", "-m --model"],
        ),
        option("-ngl --n-gpu-layers", '.set_env("LLAMA_ARG_N_GPU_LAYERS")'),
        option("--mmap/--no-mmap", value=False),
        option("--embedding", ".set_examples({LLAMA_EXAMPLE_SERVER})", value=False),
        option("--color", ".set_examples({LLAMA_EXAMPLE_CLI})", value=False),
    ]
)
_FITTING = _COMMON + "".join(
    [
        *map(option, ["-fit --fit", "-fitc --fit-ctx", "--temp --temperature", "--spec-draft-n-max"]),
        option("--draft-max", body='arg_removed("use --spec-draft-n-max")'),
        option("--jinja", value=False),
        option("--new-kernel", value=False),
        'value == "all"',
    ]
)
_CHANGES = {
    1001: {
        **llama_standin.files(),
        "tools/server/CMakeLists.txt": "set(TARGET llama-server)",
        "common/arg.cpp": _COMMON + option("--temp") + option("--draft-max"),
        "common/common.h": "int32_t n_ctx = 4096;",
        "src/llama-model.cpp": "/*.n_gpu_layers =*/ 0,",
        "ggml/CMakeLists.txt": 'option(GGML_OLD_KERNEL "" OFF)\noption(GGML_VULKAN "" OFF)\n',
    },
    1003: {"src/llama-model.cpp": "/*.n_gpu_layers =*/ 999,"},
    1005: {"common/arg.cpp": _FITTING, "common/common.h": "int32_t n_ctx = 0;"},
    1006: llama_standin.speed(1000, 50),
    1007: {"ggml/CMakeLists.txt": 'option(GGML_VULKAN "" OFF)\n'},
}


def releases(repo):
    """Each commit by its build number."""
    commits = {}
    for number in range(1001, 1009):
        commits[number] = repo.commit(f"Change {number} (#{number + 4000})", _CHANGES.get(number, {}))
        repo.git("tag", f"b{number}")
    return commits


class Planned:
    def __init__(self, ran):
        self.status = ran.status
        self.error = " ".join(ran.err.split())
        self.plan = {} if ran.status else ran.result
        self.notices = " ".join(self.plan.get("notices", ()))

    @property
    def launch(self):
        """The planned command without the model, which is the first flag."""
        assert not self.status, self.error
        program, _, rest = self.plan["targets"][0]["workload"].partition(".gguf")
        return f"{program.split()[0]}{rest}".partition("  #")[0]

    @property
    def model(self):
        return self.plan["targets"][0]["model"]["name"]
