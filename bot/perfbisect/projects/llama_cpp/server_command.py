"""The arguments of one launch of llama-server: the user's, and the least that the measurement needs."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.llama_cpp.row_split import check_row_split
from perfbisect.projects.llama_cpp.server_flags import SWITCHES, ServerFlags
from perfbisect.projects.llama_cpp.server_parser import server_at
from perfbisect.projects.llama_cpp.server_spelling import AUTOMATIC, refusal, spell, spelling
from perfbisect.workloads.server_log import ALL_LAYERS
from perfbisect.workloads.sizes import Sizes

_LEAST_FITTED_CONTEXT, _USUAL_BATCH = 4096, 512
_VARIABLES = {"-ngl": "LLAMA_ARG_N_GPU_LAYERS", "-c": "LLAMA_ARG_CTX_SIZE", "-np": "LLAMA_ARG_N_PARALLEL"}
# Before b3087, the server took these only in a request.
SAMPLING = {"--temp": "temperature"} | {
    f"--{name.replace('_', '-')}": name
    for name in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n", "seed")
}
SAMPLING |= {"-s": "seed", "--presence-penalty": "presence_penalty"}


@dataclass
class ServerCommand:
    words: list[str] = field(default_factory=list)
    request: dict[str, float] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)  # each is the start of a sentence
    layers: int = 1  # the fewest that have to be on the GPU


def context_shares(flags: ServerFlags, concurrency: int) -> int:
    """How many ways the context is divided."""
    slots = flags.count("-np") or concurrency
    return min(slots, concurrency) if "-kvu" in flags else slots


def server_command(
    repository: Repository, tree: str, target: Target, flags: ServerFlags, sizes: Sizes
) -> ServerCommand:
    """Raises `Broken` for a flag that this tree cannot follow."""
    if flags.value("-sm") == "row":
        check_row_split(repository, tree, target.backend)
    command = ServerCommand()
    added = _needed(repository, tree, target, flags, sizes)
    for name, values in [*((name, values) for name, (values, _) in added.items()), *flags.given]:
        spelled, typed = spell(repository, tree, name, values), _shown(name, values)
        if spelled is None and name in SAMPLING:
            with suppress(ValueError):
                amount = float("".join(values))
                command.request[SAMPLING[name]] = int(amount) if amount.is_integer() else amount
                command.changes.append(f"`{typed}` is sent with each request, as the server has no such flag")
                continue
        if spelled is None:
            raise Broken(refusal(repository, tree, name, values))
        command.words += spelled
        if name in added and values == added[name][0]:
            command.changes.append(f"`{typed}` is added, {added[name][1]}")
        elif not spelled and (name not in SWITCHES or values != ("off",)) and name != "-mmp":
            command.changes.append(
                f"`{typed}` is not passed to a server that has no such choice, or does so by default"
            )
        elif spelled and name not in SWITCHES and spelled != (name, *values):
            command.changes.append(f"`{typed}` is passed as `{_shown(spelled[0], spelled[1:])}`")
    layers = str(ALL_LAYERS) if "-ngl" in added else _asked(flags, target, "-ngl")
    command.layers = ALL_LAYERS if layers == "all" else int(layers) if layers.isdecimal() else 1
    command.layers *= flags.value("-dev") != "none"
    return command


def without_folder(word: str) -> str:
    return Path(word).name if word.startswith("~/") or Path(word).is_absolute() else word


def _shown(name: str, values: tuple[str, ...]) -> str:
    return " ".join([name, *map(without_folder, values)])


def _asked(flags: ServerFlags, target: Target, name: str) -> str:
    return flags.value(name) or target.shell.variable(_VARIABLES[name]) or ""


def _needed(
    repository: Repository, tree: str, target: Target, flags: ServerFlags, sizes: Sizes
) -> dict[str, tuple[tuple[str, ...], str]]:
    """Each with its reason. Only where the tree's own default will not do: a moved one may be the cause."""
    source, added = server_at(repository, tree), dict[str, tuple[tuple[str, ...], str]]()
    on_gpu = target.backend != "cpu"
    if on_gpu and not source.offloads_by_default and _asked(flags, target, "-ngl") in ("", *AUTOMATIC):
        added["-ngl"] = (str(ALL_LAYERS),), "or the model would stay on the CPU"
    if sizes.concurrency > source.default_slots and _asked(flags, target, "-np") in ("", "-1"):
        added["-np"] = (str(sizes.concurrency),), "for a slot for each request"
    if sizes.concurrency > 1 and not (source.batches_by_default or "-cb" in flags or "-nocb" in flags):
        added["-cb"] = (), "so that requests are served together"
    if not _asked(flags, target, "-c"):
        shares = context_shares(flags, sizes.concurrency)
        roomy, needed = (str(sizes.roomy_context * shares),), sizes.context * shares
        fits = on_gpu and spelling(repository, tree, "-fitc") and flags.value("-fit") != "off"
        if 0 < source.default_context < needed:
            added["-c"] = roomy, f"as the default context cannot hold {sizes}"
        elif fits and needed > _LEAST_FITTED_CONTEXT and "-fitc" not in flags:
            added["-fitc"] = (str(needed),), f"so that fitting leaves room for {sizes}"
    if sizes.embeds and sizes.context > _USUAL_BATCH:
        batches = (name for name in ("-b", "-ub") if name not in flags and spelling(repository, tree, name))
        added |= dict.fromkeys(
            batches, ((str(sizes.roomy_context),), "since a text is embedded in one batch")
        )
    return added
