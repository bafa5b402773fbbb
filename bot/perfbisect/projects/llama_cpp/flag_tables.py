"""One table of flags for each of llama.cpp's programs.

A row lists every spelling that a flag has had. Which of them a commit takes is read from that commit's
source, so forks and future commits need no row. A flag without a row still works on the command line, but a
comment may not pass it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from perfbisect.flags import NO_VALUE, FlagTable, FlagTopic, KnownFlag
from perfbisect.projects.names import OPS

# These are the values that a comment may give. Each is bounded, and none admits a path or an address.
SMALL_NUMBER = "[0-9]{1,3}"
TOKEN_COUNT = "[0-9]{1,7}"
LAYER_COUNT = "-1|[0-9]{1,5}"
REAL_NUMBER = r"-?[0-9]{0,9}\.?[0-9]{1,9}"
GPU_SHARE = rf"{SMALL_NUMBER}(\.{SMALL_NUMBER})?"
_BIT = "0|1"
_TRISTATE = "(?i:0|1|on|off|auto|true|false|enabled|disabled)"
_GPU_LAYERS = f"{LAYER_COUNT}|all|auto"
_CACHE_TYPE = "f32|f16|bf16|q8_0|q4_0|q4_1|iq4_nl|q5_0|q5_1"
_SPLIT_MODE = "none|layer|row|tensor"
_LOAD_MODE = r"auto|none|mmap|mlock|mmap\+mlock|dio"
_NUMA_MODE = "distribute|isolate|numactl"
_DEVICE = "(CUDA|ROCm|Vulkan|SYCL|MTL)[0-9]{1,2}"
# An override is a pattern of tensor names, and a buffer type of this machine's own.
_TENSOR_NAMES = r"[\w.,()|*+?^$\\\[\]{}:-]{1,300}"
TENSOR_OVERRIDES = rf"({_TENSOR_NAMES}=(CPU|{_DEVICE}|(CUDA|ROCm|Vulkan)_Host)(;|,|$)){{1,20}}"
_OPERATION = r"\w{1,40}(\([\w.,=\[\]-]{0,300}\))?"
# It has few repeats and choices, and no repeated group, or matching could take hours.
_CHEAP_PATTERN = r"(?a)(?!.*\)[*+?])(?!([^*+?]*[*+?]){5})(?!([^|]*\|){17})[\w.,=()|*+?^$\\\[\]-]{1,300}"

# These are the words that llama.cpp takes for the state of a switch.
SWITCH_STATES = {
    **dict.fromkeys(("1", "on", "true", "enabled"), "on"),
    **dict.fromkeys(("0", "off", "false", "disabled"), "off"),
    **dict.fromkeys(("-1", "auto"), "auto"),
}


@dataclass(frozen=True, kw_only=True)
class BenchFlag(KnownFlag):
    """A flag of llama-bench. Its `setting` is the field of the JSON output that echoes it."""

    column: str = ""  # its heading in the Markdown table that people paste
    takes: Literal["switch", "list"] | None = None  # counts where a commit's source does not show it
    # The values to try when the setting is new. With None, a change of its default is not looked into.
    tried: tuple[str, ...] | None = None
    stands_for: tuple[str, str] | None = None  # the flag and value that it means, where llama-bench lacks it
    refusal: str = ""  # why the user may not pass it
    is_left_out: bool = False  # it chooses the form of the output, which perfbisect does


class _BenchTable(FlagTable[BenchFlag]):
    """llama-bench runs a test for each size, in every combination of the other flags' values."""

    def _tested_values(self, flag: str, value: str) -> list[str]:
        return [value] if flag == "-pg" else value.split(",")

    def _count_tests(self, value_counts: Mapping[str, int]) -> int:
        others = dict(value_counts)
        sizes = others.pop("-p", 1) + others.pop("-n", 1) + others.pop("-pg", 0)
        return sizes * math.prod(others.values())


_OFF_AND_ON = ("0", "1")

# Moved defaults are tried in the order of these rows.
BENCH_FLAGS = _BenchTable(
    "llama-bench",
    [
        BenchFlag("-p --n-prompt", TOKEN_COUNT, takes="list"),
        BenchFlag("-n --n-gen", TOKEN_COUNT, takes="list"),
        BenchFlag("-d --n-depth", TOKEN_COUNT, takes="list"),
        BenchFlag("-pg", f"{TOKEN_COUNT},{TOKEN_COUNT}"),
        BenchFlag("-r --repetitions", "[1-9][0-9]?", takes="list"),
        BenchFlag("--no-warmup", NO_VALUE),
        BenchFlag(
            "-sm --split-mode",
            _SPLIT_MODE,
            about=FlagTopic.SPLIT_MODE,
            setting="split_mode",
            column="sm",
            takes="list",
            tried=("row", "layer", "none"),
        ),
        BenchFlag(
            "-fa --flash-attn",
            _TRISTATE,
            about=FlagTopic.FLASH_ATTENTION,
            setting="flash_attn",
            column="fa",
            takes="switch",
            tried=_OFF_AND_ON,
        ),
        BenchFlag(
            "-mmp --mmap",
            _BIT,
            about=FlagTopic.LOADING,
            setting="use_mmap",
            column="mmap",
            takes="switch",
            tried=_OFF_AND_ON,
        ),
        BenchFlag("--no-mmap", NO_VALUE, about=FlagTopic.LOADING, stands_for=("-mmp", "0")),
        BenchFlag(
            "-dio --direct-io",
            _BIT,
            about=FlagTopic.LOADING,
            setting="use_direct_io",
            takes="switch",
            tried=_OFF_AND_ON,
        ),
        BenchFlag("--no-direct-io", NO_VALUE, about=FlagTopic.LOADING, stands_for=("-dio", "0")),
        BenchFlag(
            "-lm --load-mode",
            _LOAD_MODE,
            about=FlagTopic.LOADING,
            setting="load_mode",
            column="lm",
            takes="list",
            tried=("mmap", "none"),
        ),
        BenchFlag(
            "-mmq --mul-mat-q",
            _BIT,
            about=FlagTopic.KERNELS,
            setting="mul_mat_q",
            takes="switch",
            tried=_OFF_AND_ON,
        ),
        BenchFlag(
            "-nkvo --no-kv-offload",
            _BIT,
            setting="no_kv_offload",
            column="nkvo",
            takes="switch",
            tried=_OFF_AND_ON,
        ),
        BenchFlag(
            "-nopo --no-op-offload",
            _BIT,
            setting="no_op_offload",
            column="nopo",
            takes="switch",
            tried=_OFF_AND_ON,
        ),
        BenchFlag("--no-host", _BIT, setting="no_host", column="noh", takes="switch", tried=_OFF_AND_ON),
        BenchFlag("--poll", SMALL_NUMBER, setting="poll", column="poll", tried=("0", "100")),
        BenchFlag(
            "-b --batch-size",
            TOKEN_COUNT,
            about=FlagTopic.BATCH_SIZE,
            setting="n_batch",
            column="n_batch",
            takes="list",
            tried=(),
        ),
        BenchFlag(
            "-ub --ubatch-size",
            TOKEN_COUNT,
            about=FlagTopic.BATCH_SIZE,
            setting="n_ubatch",
            column="n_ubatch",
            takes="list",
            tried=("128", "512", "2048"),
        ),
        BenchFlag(
            "-t --threads",
            SMALL_NUMBER,
            about=FlagTopic.THREADS,
            setting="n_threads",
            column="threads",
            takes="list",
            tried=(),
        ),
        BenchFlag(
            "-ngl --n-gpu-layers --gpu-layers",
            _GPU_LAYERS,
            about=FlagTopic.GPU_LAYERS,
            setting="n_gpu_layers",
            column="ngl",
            takes="list",
            tried=(),
        ),
        BenchFlag(
            "-ctk --cache-type-k",
            _CACHE_TYPE,
            about=FlagTopic.CACHE_TYPE,
            setting="type_k",
            column="type_k",
            takes="list",
            tried=("f16", "f32"),
        ),
        BenchFlag(
            "-ctv --cache-type-v",
            _CACHE_TYPE,
            about=FlagTopic.CACHE_TYPE,
            setting="type_v",
            column="type_v",
            takes="list",
            tried=("f16", "f32"),
        ),
        BenchFlag(
            "-ncmoe --n-cpu-moe",
            SMALL_NUMBER,
            about=FlagTopic.EXPERTS_ON_CPU,
            setting="n_cpu_moe",
            column="n_cpu_moe",
        ),
        BenchFlag(
            "-ot --override-tensor",
            TENSOR_OVERRIDES,
            about=FlagTopic.TENSOR_PLACEMENT,
            setting="tensor_buft_overrides",
            column="ot",
        ),
        BenchFlag("-mg --main-gpu", SMALL_NUMBER, setting="main_gpu", column="main_gpu"),
        BenchFlag(
            "-ts --tensor-split",
            f"{GPU_SHARE}(/{GPU_SHARE})*",
            setting="tensor_split",
            column="ts",
            takes="list",
        ),
        BenchFlag("-dev --device", f"{_DEVICE}(/{_DEVICE})*", setting="devices", column="dev"),
        BenchFlag("-fitt --fit-target", TOKEN_COUNT, setting="fit_target", column="fitt"),
        BenchFlag("-fitc --fit-ctx", TOKEN_COUNT, setting="fit_min_ctx", column="fitc"),
        BenchFlag(
            "-embd --embeddings",
            _BIT,
            about=FlagTopic.EMBEDDINGS,
            setting="embeddings",
            column="embd",
            takes="switch",
        ),
        BenchFlag("--numa", _NUMA_MODE, about=FlagTopic.NUMA),
        # A comment may pass none of the rest.
        BenchFlag("--cpu-strict", takes="switch"),
        BenchFlag("-rpc --rpc", is_essential=True),
        BenchFlag("-o --output", is_left_out=True),
        BenchFlag("-oe --output-err", is_left_out=True),
        BenchFlag("-m --model", refusal="name the model with --model"),
        BenchFlag("-hf -hfr --hf-repo", refusal="use --model hf:OWNER/REPO:QUANT"),
        BenchFlag("-hff --hf-file", refusal="use --model hf:OWNER/REPO/FILE"),
        BenchFlag("-hft --hf-token", refusal="set HF_TOKEN instead"),
        BenchFlag("-h --help", refusal="it measures nothing"),
        BenchFlag("--list-devices", refusal="it measures nothing"),
    ],
)


class Role(Enum):
    """How perfbisect treats a flag of llama-server."""

    MANAGED = auto()  # perfbisect reads or sets it, so it goes by its first spelling, and the last one counts
    ADDS_UP = auto()  # although it is managed, each repetition counts
    SWITCH = auto()  # llama-bench gives it a value, and the server did not always
    COUNT = auto()  # its value is a whole number
    DROPPED = auto()  # it would move, lock, silence, limit or open up the server, or load another model
    SHAPES_A_CHAT = auto()  # although it is dropped, a conversation needs it
    ONLY_PRINTS = auto()  # with it, the server does not start
    NO_EFFECT = auto()  # plain prompts do not depend on it, so a server may lack it
    FOR_DIALOGUE = auto()  # it comes with llama-cli's commands, and would end a request early
    NAMES_FILE = auto()  # the server does not start without that file
    NAMES_DRAFT = auto()  # it names a draft model
    STARTS_SPECULATION = auto()
    NEEDS_GPU = auto()
    NEEDS_SEVERAL_GPUS = auto()


@dataclass(frozen=True, kw_only=True)
class ServerFlag(KnownFlag):
    """A flag of llama-server. llama-cli and the other programs read the same ones."""

    roles: tuple[Role, ...] = ()
    tried: tuple[str, ...] = ()  # the values to try when the setting is new
    variable: str = ""  # the environment variable that stands for it
    request_field: str = ""  # before b3087, the server took it only as this field of a request
    only_way: str | None = None  # what a server that lacks the flag does


class _ServerTable(FlagTable[ServerFlag]):
    def has_role(self, flag: str, role: Role) -> bool:
        """Return whether the flag's own row or one of its families has the role."""
        return any(role in row.roles for row in self.describing(flag))

    def passed_name(self, written: str) -> str:
        """Return the first spelling of a flag that perfbisect manages. Any other keeps the user's."""
        flag = written.replace("_", "-")
        return self.name_of(flag) if self.has_role(flag, Role.MANAGED) else flag


_MANAGED = (Role.MANAGED,)
_COUNT = (Role.MANAGED, Role.COUNT)
_NO_EFFECT = (Role.NO_EFFECT,)
_DROPPED = (Role.DROPPED,)
_TOKENS_OR_NO_LIMIT = f"-1|{TOKEN_COUNT}"

# Moved defaults are tried in the order of these rows.
SERVER_FLAGS = _ServerTable(
    "llama-server",
    [
        # The context, batches and threads.
        ServerFlag(
            "-c --ctx-size", TOKEN_COUNT, setting="n_ctx", roles=_COUNT, variable="LLAMA_ARG_CTX_SIZE"
        ),
        ServerFlag(
            "-b --batch-size", TOKEN_COUNT, about=FlagTopic.BATCH_SIZE, setting="n_batch", roles=_COUNT
        ),
        ServerFlag(
            "-ub --ubatch-size", TOKEN_COUNT, about=FlagTopic.BATCH_SIZE, setting="n_ubatch", roles=_COUNT
        ),
        ServerFlag(
            "-np --parallel",
            f"-1|{SMALL_NUMBER}",
            setting="n_seq_max",
            roles=_COUNT,
            variable="LLAMA_ARG_N_PARALLEL",
        ),
        ServerFlag("-cb --cont-batching", NO_VALUE, roles=_MANAGED),
        ServerFlag("-nocb --no-cont-batching", NO_VALUE, roles=_MANAGED),
        ServerFlag("-kvu --kv-unified", NO_VALUE, roles=_MANAGED),
        ServerFlag("--no-kv-unified", NO_VALUE),
        ServerFlag("--swa-full", NO_VALUE),
        ServerFlag(
            "-t --threads", SMALL_NUMBER, about=FlagTopic.THREADS, setting="n_threads", roles=_MANAGED
        ),
        ServerFlag("-tb --threads-batch", SMALL_NUMBER, roles=_MANAGED),
        ServerFlag("--poll", SMALL_NUMBER),
        ServerFlag("--poll-batch", REAL_NUMBER),
        ServerFlag("--numa", _NUMA_MODE, about=FlagTopic.NUMA),
        # What runs where, and with which kernels.
        ServerFlag(
            "-ngl --n-gpu-layers --gpu-layers",
            _GPU_LAYERS,
            about=FlagTopic.GPU_LAYERS,
            setting="n_gpu_layers",
            roles=(Role.MANAGED, Role.NEEDS_GPU),
            variable="LLAMA_ARG_N_GPU_LAYERS",
        ),
        ServerFlag(
            "-fa --flash-attn",
            f"|{_TRISTATE}",
            about=FlagTopic.FLASH_ATTENTION,
            setting="flash_attn",
            roles=(Role.MANAGED, Role.SWITCH),
            tried=("off", "on"),
        ),
        ServerFlag(
            "-sm --split-mode",
            _SPLIT_MODE,
            about=FlagTopic.SPLIT_MODE,
            setting="split_mode",
            roles=(Role.MANAGED, Role.NEEDS_GPU, Role.NEEDS_SEVERAL_GPUS),
            tried=("layer", "row"),
            only_way="row",
        ),
        ServerFlag(
            "-ts --tensor-split",
            f"{GPU_SHARE}([,/]{GPU_SHARE})*",
            roles=(Role.MANAGED, Role.NEEDS_GPU, Role.NEEDS_SEVERAL_GPUS),
        ),
        ServerFlag(
            "-mg --main-gpu", SMALL_NUMBER, roles=(Role.MANAGED, Role.NEEDS_GPU, Role.NEEDS_SEVERAL_GPUS)
        ),
        ServerFlag("-dev --device", f"{_DEVICE}(,{_DEVICE})*", roles=(Role.MANAGED, Role.NEEDS_GPU)),
        ServerFlag(
            "-ot --override-tensor",
            TENSOR_OVERRIDES,
            about=FlagTopic.TENSOR_PLACEMENT,
            roles=(Role.MANAGED, Role.ADDS_UP, Role.NEEDS_GPU),
        ),
        ServerFlag(
            "-ncmoe --n-cpu-moe",
            SMALL_NUMBER,
            about=FlagTopic.EXPERTS_ON_CPU,
            roles=(Role.MANAGED, Role.ADDS_UP, Role.NEEDS_GPU),
        ),
        ServerFlag("-cmoe --cpu-moe", NO_VALUE, about=FlagTopic.EXPERTS_ON_CPU, roles=(Role.NEEDS_GPU,)),
        ServerFlag("-nkvo --no-kv-offload", NO_VALUE, roles=(Role.MANAGED, Role.SWITCH, Role.NEEDS_GPU)),
        ServerFlag("--no-op-offload", NO_VALUE),
        ServerFlag("--no-host", NO_VALUE),
        ServerFlag("--no-repack", NO_VALUE),
        ServerFlag("-fit --fit", "on|off", roles=(Role.MANAGED, Role.SWITCH, Role.NEEDS_GPU)),
        ServerFlag("-fitt --fit-target", f"{TOKEN_COUNT}(,{TOKEN_COUNT})*", roles=(Role.NEEDS_GPU,)),
        ServerFlag("-fitc --fit-ctx", TOKEN_COUNT, roles=_COUNT),
        ServerFlag("-ctk --cache-type-k", _CACHE_TYPE, about=FlagTopic.CACHE_TYPE, roles=_MANAGED),
        ServerFlag("-ctv --cache-type-v", _CACHE_TYPE, about=FlagTopic.CACHE_TYPE, roles=_MANAGED),
        ServerFlag("-rpc --rpc", is_essential=True),
        # How the model is loaded and read.
        ServerFlag("-mmp --mmap", NO_VALUE, about=FlagTopic.LOADING, roles=(Role.MANAGED, Role.SWITCH)),
        ServerFlag("--no-mmap", NO_VALUE, about=FlagTopic.LOADING),
        ServerFlag("--mlock", NO_VALUE, about=FlagTopic.LOADING),
        ServerFlag("-dio --direct-io", NO_VALUE, about=FlagTopic.LOADING),
        ServerFlag("--no-direct-io", NO_VALUE, about=FlagTopic.LOADING),
        ServerFlag("-lm --load-mode", _LOAD_MODE, about=FlagTopic.LOADING),
        ServerFlag("--rope-scaling", "none|linear|yarn"),
        ServerFlag("--rope-scale", REAL_NUMBER),
        ServerFlag("--rope-freq-base", REAL_NUMBER),
        ServerFlag("--rope-freq-scale", REAL_NUMBER),
        ServerFlag("--yarn-orig-ctx", REAL_NUMBER),
        # Sampling.
        ServerFlag(
            "--temp --temperature", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="temperature"
        ),
        ServerFlag("--top-k", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="top_k"),
        ServerFlag("--top-p", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="top_p"),
        ServerFlag("--min-p", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="min_p"),
        ServerFlag("--repeat-penalty", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="repeat_penalty"),
        ServerFlag("--repeat-last-n", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="repeat_last_n"),
        ServerFlag(
            "--presence-penalty", REAL_NUMBER, about=FlagTopic.SAMPLING, request_field="presence_penalty"
        ),
        ServerFlag("--frequency-penalty", REAL_NUMBER, about=FlagTopic.SAMPLING),
        ServerFlag("--dry-multiplier", REAL_NUMBER, about=FlagTopic.SAMPLING),
        ServerFlag("--mirostat", REAL_NUMBER, about=FlagTopic.SAMPLING),
        ServerFlag("-bs --backend-sampling", NO_VALUE, about=FlagTopic.SAMPLING),
        ServerFlag("-s --seed", request_field="seed"),
        # Speculative decoding.
        ServerFlag("--spec-type", "[a-z0-9,-]{1,60}", roles=(Role.STARTS_SPECULATION,)),
        ServerFlag("--spec-default", roles=(Role.STARTS_SPECULATION,)),
        ServerFlag("--spec-draft-n-max --draft-max", REAL_NUMBER),
        ServerFlag("--spec-draft-n-min --draft-min", REAL_NUMBER),
        ServerFlag("--spec-draft-p-min", REAL_NUMBER),
        ServerFlag(
            "-md --model-draft --spec-draft-model",
            is_essential=True,
            roles=(Role.STARTS_SPECULATION, Role.NAMES_DRAFT, Role.NAMES_FILE),
        ),
        ServerFlag(
            "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
            is_essential=True,
            roles=(Role.STARTS_SPECULATION, Role.NAMES_DRAFT),
        ),
        ServerFlag(
            family=r"--spec-.*|.*draft.*|-(md|hfr?d|ngld|devd|cd|ct[kv]d|otd|n?cmoed|td|tbd)",
            about=FlagTopic.SPECULATION,
        ),
        # Other work than generating from a plain text.
        ServerFlag("--embedding --embeddings", NO_VALUE, about=FlagTopic.EMBEDDINGS, roles=_MANAGED),
        ServerFlag("--pooling", "none|mean|cls|last", only_way="mean"),
        ServerFlag("--rerank --reranking", about=FlagTopic.RERANKING, is_essential=True),
        ServerFlag("-mm --mmproj", about=FlagTopic.IMAGES, roles=(Role.NAMES_FILE,)),
        ServerFlag("--jinja", NO_VALUE),
        ServerFlag("--no-jinja", NO_VALUE),
        ServerFlag(
            family=r"--(no-)?(jinja|chat-template.*|reasoning.*|prefill-assistant)|-rea",
            about=FlagTopic.CHAT,
            roles=_NO_EFFECT,
        ),
        ServerFlag("-cram --cache-ram", _TOKENS_OR_NO_LIMIT),
        ServerFlag("--cache-reuse", _TOKENS_OR_NO_LIMIT),
        ServerFlag("-ctxcp --ctx-checkpoints", _TOKENS_OR_NO_LIMIT),
        ServerFlag(
            family=r"--(no-)?(cache-(ram|reuse|prompt|idle-slots)|.*checkpoint.*|slot-prompt-similarity"
            r"|context-shift|keep)|-(cram|ctxcp|cpent|cms|sps)",
            about=FlagTopic.PROMPT_CACHE,
            roles=_NO_EFFECT,
        ),
        ServerFlag("--no-warmup", NO_VALUE),
        ServerFlag(
            family=r"--(no-)?(alias|tags|(web)?ui.*|metrics|slots|props|timeout|threads-http|offline"
            r"|sleep-idle-seconds|perf|warmup|mmproj-.*|image-m..-tokens)|--no-mmproj|-(a|to)",
            roles=_NO_EFFECT,
        ),
        # Files.
        ServerFlag(family=r"--lora.*(?<!apply)", is_essential=True, roles=(Role.NAMES_FILE,)),
        ServerFlag(
            family=r"-(mv|jf|lcs)|--control-vector(-scaled)?"
            r"|--(chat-template|grammar|json-schema|system-prompt)-file",
            roles=(Role.NAMES_FILE,),
        ),
        # What perfbisect sets itself.
        ServerFlag(family="--version|--help|-h|--list-devices", roles=(Role.ONLY_PRINTS,)),
        ServerFlag("-m --model", roles=_DROPPED),
        ServerFlag("-hf -hfr --hf-repo", roles=_DROPPED),
        ServerFlag("-hff --hf-file", roles=_DROPPED),
        ServerFlag("-hft --hf-token", roles=_DROPPED),
        ServerFlag("--models-preset", is_essential=True, roles=_DROPPED),
        ServerFlag("-n --predict --n-predict", roles=_DROPPED),
        ServerFlag("-lv --verbosity --log-verbosity", roles=(Role.MANAGED, Role.DROPPED)),
        ServerFlag(
            family=r"--(host|port|reuse-port|path|api-.*|ssl-.*|model-url|models-.*|no-models-.*|docker-repo"
            r"|hf-.*|log-.*|tools|agent|.*mcp.*|media-path|slot-save-path)|-(mu|dr)",
            roles=_DROPPED,
        ),
        ServerFlag("--chat-template-kwargs", roles=(Role.DROPPED, Role.SHAPES_A_CHAT)),
        # What the commands of llama-cli bring along.
        ServerFlag("-p --prompt", takes_words=True),
        ServerFlag("-f --file"),
        ServerFlag(
            family=r"-r|--reverse-prompt|-i|--interactive.*|-cnv|--conversation|-ins|--instruct",
            roles=(Role.FOR_DIALOGUE,),
        ),
    ],
)

# These are all the flags that `--workload ops` takes. Those that a comment may not pass change no time.
OPS_FLAGS = FlagTable(
    OPS,
    [
        KnownFlag("-o", f"(?a){_OPERATION}(,{_OPERATION})*"),
        KnownFlag("-p", _CHEAP_PATTERN),
        KnownFlag("-b", f"CPU|Metal|{_DEVICE}"),
        KnownFlag("--output"),
        KnownFlag("-j"),
    ],
    mode="perf",
)
