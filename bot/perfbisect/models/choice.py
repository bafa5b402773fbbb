"""Work out which model --model and --layers mean, and whether it fits, without fetching any weights."""

import hashlib
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from perfbisect.errors import BadInput, MachineFailure
from perfbisect.models import hub, twins
from perfbisect.models.file_names import part_names, stem
from perfbisect.models.generated import (
    GENERATED,
    default_header,
    family_and_quant,
    generated_header,
    is_default_model,
)
from perfbisect.models.header import WEIGHTS_KEY, Header, header_of
from perfbisect.models.placement import Placement
from perfbisect.quantities import format_size
from perfbisect.system.home import home
from perfbisect.system.ledger import is_ours

WeightsKind = Literal["trained", "twin", "generated", "default"]

TWIN = "twin:"
HUB = "hf:"
_DEFAULT = f"{GENERATED}default"

_WEIGHTS_VERSION = 1  # Raise it when the same header gets other weights.
_GENERATED_SHARE = 0.6  # A generated model takes at most this much of the GPUs, to leave room for a context.
_WEIGHTS_SHARE = 0.85  # A model that takes more of the memory leaves too little for its context and buffers.
_SPARE_DISK = 200 * 1000**2  # Builds and the journal need this much.

_HUB_PAGE = re.compile(r"https?://[^/]+/(?P<repo>[^/]+/[^/]+)/(?:blob|resolve)/main/(?P<file>[^?]+)")
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:\w+)?")
_PREFIXES = ("hf", "generated", "twin")


@dataclass(frozen=True)
class TargetMemory:
    """The memory of a target, in bytes."""

    is_gpu: bool
    host: int
    gpus: int = 0  # This is 0 where it is not known.


@dataclass(frozen=True)
class ModelChoice:
    """A model that a run is to use: the user's own file, a download, or one that perfbisect writes.

    A model whose header is not known is taken to lack nothing.
    """

    name: str
    weights: WeightsKind
    header: Header | None  # This is None if the hub is out of reach.
    size: int
    parts: list[Path]  # It is here, or is to be written here. A download has none until it is made.
    hub_model: hub.HubModel | None = None  # It is downloaded from this.
    is_written: bool = False  # perfbisect writes it from `header`, with random weights.
    download: int = 0  # This many bytes are to be downloaded, or have been for a twin's header.
    asked_as: str | None = None  # This is the --model that led to it.
    notices: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> str:
        """Return the name that its header gives its architecture, or "" if that is not known."""
        return self.header.architecture if self.header else ""

    @property
    def is_users_file(self) -> bool:
        return not self.is_written and self.hub_model is None

    @property
    def is_here(self) -> bool:
        """Tell whether nothing is left to download or write. One that we wrote must still be whole."""
        if not self.parts or not self.parts[0].is_file():
            return False
        return not self.is_written or self.parts[0].stat().st_size == self.size

    @property
    def lacks_experts(self) -> bool:
        return self._lacks("expert_count")

    @property
    def lacks_mtp_layers(self) -> bool:
        return self._lacks("nextn_predict_layers")

    @property
    def lacks_pooling(self) -> bool:
        """Tell whether it is no embedding model. Those say how to pool their tokens."""
        return self._lacks("pooling_type")

    @property
    def trained_context(self) -> int:
        """Return the number of tokens that it was trained on at once, or 0 if that is not known."""
        return self.header.count("context_length") if self.header else 0

    def notices_on_experts(self, flags: list[str]) -> list[str]:
        """Return a notice if these flags, which act on experts, are given for a model that has none."""
        if not flags or not self.lacks_experts:
            return []
        names = " or ".join(dict.fromkeys(flags))
        return [
            f"{self.name} has no experts, so this run cannot show what {names} does. "
            "Give a mixture of experts, such as `--model generated:moe-q4_k_m`."
        ]

    def _lacks(self, key: str) -> bool:
        return self.header is not None and not self.header.count(key)


def choose_model(
    source: str | None, named: Mapping[str, str], layers: int | None, memory: TargetMemory
) -> ModelChoice:
    """Return the model for the values of --model and --layers. `named` is the config's [models]."""
    source = source or _DEFAULT
    location, is_twin = location_of(source, named)
    if location.lower() == _DEFAULT:
        choice = _default_model(layers, memory)
    elif location.startswith(GENERATED):
        choice = _generated_model(location, layers, memory)
    elif is_twin:
        choice = _twin(location, named, layers)
    elif layers:
        raise BadInput(f"--layers cuts only random weights. Write --model twin:{source}.")
    elif location.startswith(HUB):
        choice = _hub_model(location)
    else:
        choice = _model_in(local_parts(location, named))
    return replace(choice, asked_as=canonical_source(source))


def location_of(source: str, named: Mapping[str, str]) -> tuple[str, bool]:
    """Return where a --model is, without the config's names or `twin:`, and whether its twin is meant."""
    location = with_lowercase_prefix(named.get(source, source))
    if not location.startswith(TWIN):
        return location, False
    original = location.removeprefix(TWIN).strip()
    if not original:
        raise BadInput("Name the model after twin:, with no space, as in twin:model.gguf.")
    location = with_lowercase_prefix(named.get(original, original)).removeprefix(TWIN)
    # A generated model is its own twin.
    return location, not location.startswith(GENERATED)


def canonical_source(source: str) -> str:
    """Return one spelling for all the values of --model that plainly mean the same."""
    source = with_lowercase_prefix(source)
    if not source.startswith(GENERATED) or source.lower() == _DEFAULT:
        return source
    family, quant = family_and_quant(source.removeprefix(GENERATED))
    return f"{GENERATED}{family.name}-{quant}"


def with_lowercase_prefix(source: str) -> str:
    return re.sub(rf"(?i)^({TWIN}|{GENERATED}|{HUB})", lambda prefix: prefix[0].lower(), source)


def weights_of(header: Header) -> WeightsKind:
    """Return what kind of weights a file has. One that perfbisect wrote says so itself."""
    if is_default_model(header):
        return "default"
    kinds: dict[str, WeightsKind] = {"twin": "twin", "generated": "generated"}
    return kinds.get(header.text(WEIGHTS_KEY), "trained")


def random_models_folder() -> Path:
    """Return the folder of the twins and generated models that runs have written."""
    return home() / "models" / "random"


def local_parts(location: str, named: Mapping[str, str]) -> list[Path]:
    """Return the files of a model on this machine. Raise `BadInput`, with what may be meant, for no model."""
    if "://" in location:
        page = _HUB_PAGE.match(location)
        spelling = f"hf:{page['repo']}/{page['file']}" if page else "hf:OWNER/REPO/FILE.gguf"
        raise BadInput(f"A model cannot be a URL. Download it, or if it is on Hugging Face write {spelling}.")
    try:
        # Links stay as they are: programs find a model's other parts by the first one's name.
        path = Path(location).expanduser().absolute()
        if path.is_dir():
            raise BadInput(f"The model {location} is a folder. Name a .gguf file.")
        if not path.is_file():
            raise _no_such_model(location, named)
    except (OSError, RuntimeError) as error:
        raise BadInput(f"Cannot read the model {location}: {error}. Check its path.") from error
    parts = [path.with_name(name) for name in part_names(path.name)]
    for part in parts:
        if not part.is_file():
            raise BadInput(f"The split model lacks its part {part.name}. Put all parts in {part.parent}.")
    return parts


def check_memory(choice: ModelChoice, memory: TargetMemory, placement: Placement) -> list[str]:
    """Return a notice if the model will not fit where the user's flags put it.

    Raise `BadInput` if it is one that we would write, and it would not fit anywhere.
    """
    # The user's own model may be known to fit tightly. For one that we write, a smaller cut costs nothing.
    usable = _WEIGHTS_SHARE if choice.is_written else 1
    on_gpus = placement.share_on_gpus(choice.header) if memory.gpus else 0
    # Each has the part of the model that goes there. Patterns may move any part, so only the sum is known.
    places = [("GPU memory", memory.gpus, on_gpus), ("memory", memory.host, 1 - on_gpus)]
    if memory.gpus and placement.patterns:
        places = [("GPU and main memory", memory.gpus + memory.host, 1)]
    elif memory.is_gpu and not memory.gpus and not choice.is_written:
        return []  # The GPUs' memory is not known, and may hold it all.

    for kind, available, share in places:
        if choice.size * share <= available * usable:
            continue
        taken = format_size(choice.size)
        if share < 1:
            taken += f", {format_size(choice.size * share)} of it in {kind}"
        message = (
            f"{choice.name} takes {taken}, and will not fit this target's {format_size(available)} "
            f"of {kind}. {_advice_on_size(choice, available * _WEIGHTS_SHARE / share)}"
        )
        if choice.is_written and choice.size > memory.gpus + memory.host:
            raise BadInput(message)
        return [message]
    return []


def check_disk_space(choice: ModelChoice, folder: Path) -> None:
    """Raise `MachineFailure` if the model will not fit in a folder, which need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if choice.size + _SPARE_DISK > free:
        raise MachineFailure(
            f"{choice.name} takes {format_size(choice.size)}, and the disk of {folder} has "
            f"{format_size(free)} free. {_advice_on_size(choice, free - _SPARE_DISK)} "
            "`perfbisect clean --models` may free some."
        )


def _advice_on_size(choice: ModelChoice, size: float) -> str:
    """Say with how many layers the model would take at most this many bytes."""
    if not choice.header or not choice.header.tensors:
        return "It cannot be made smaller."
    obstacle = twins.obstacle_to_cutting(choice.header)
    if obstacle:
        return f"--layers cannot cut it: {obstacle}."
    layers = twins.most_layers_within(choice.header, size)
    if not layers:
        return "No cut of it is small enough."
    if choice.is_written:
        return f"It would fit with --layers {layers}."
    return f"Its twin would fit with --layers {layers}, and twin: before the model in --model."


def _default_model(layers: int | None, memory: TargetMemory) -> ModelChoice:
    header = default_header(for_gpu=memory.is_gpu)
    choice = _random_model("default", "default", header, layers)
    # Earlier versions wrote the same shape with other weights. Stored runs and the series of `watch` are
    # found by the model's hash, so a home keeps using that file for as long as it has it.
    width = header.count("embedding_length")
    earlier = home() / "models" / f"random-llama-{width}x{layers or header.count('block_count')}-q4_0-v1.gguf"
    if earlier.is_file() and is_ours(earlier):
        return replace(choice, name=earlier.name, size=earlier.stat().st_size, parts=[earlier])
    return choice


def _generated_model(location: str, layers: int | None, memory: TargetMemory) -> ModelChoice:
    family, quant = family_and_quant(location.removeprefix(GENERATED))
    header = generated_header(family, quant, for_gpu=memory.is_gpu)
    most_bytes = memory.gpus * _GENERATED_SHARE
    if memory.gpus and not layers and header.written_size > most_bytes:
        fewest = twins.possible_layer_counts(header)[0]
        layers = twins.most_layers_within(header, most_bytes) or fewest
    return _random_model("generated", f"{family.name}-{quant}", header, layers)


def _twin(location: str, named: Mapping[str, str], layers: int | None) -> ModelChoice:
    if location.startswith(HUB):
        original = hub.find(location)
        name = original.name
        header, _, fetched = original.describe()
    else:
        parts = local_parts(location, named)
        name = parts[0].name
        header = header_of(parts, with_weights=False)
        fetched = 0
    choice = _random_model("twin", stem(name), twins.twin_header(name, header), layers)
    return replace(choice, download=fetched)


def _random_model(weights: WeightsKind, title: str, header: Header, layers: int | None) -> ModelChoice:
    """Return the model that perfbisect writes for a header, cut to about this many layers."""
    notices = []
    if layers:
        kept = twins.nearest_layer_count(title, header, layers)
        if layers != header.count("block_count"):
            header = twins.cut_layers(header, kept)
            if kept != layers:
                notices.append(
                    f"--layers {layers} became {kept}, for whole periods of the model's pattern of layers."
                )
    key = hashlib.sha256(bytes([_WEIGHTS_VERSION]))
    for chunk in header.encoded():
        key.update(chunk)
    prefix = "twin" if weights == "twin" else "generated"
    safe_title = re.sub(r"[^\w.-]+", "_", title, flags=re.ASCII)[:100]
    name = f"{prefix}-{safe_title}-{header.count('block_count')}layers-{key.hexdigest()[:8]}.gguf"
    parts = [random_models_folder() / name]
    return ModelChoice(name, weights, header, header.written_size, parts, is_written=True, notices=notices)


def _model_in(parts: list[Path]) -> ModelChoice:
    header = header_of(parts, with_weights=True)
    size = sum(part.stat().st_size for part in parts)
    return ModelChoice(parts[0].name, weights_of(header), header, size, parts)


def _hub_model(location: str) -> ModelChoice:
    model = hub.find(location)
    parts = model.downloaded()
    if parts:
        try:
            return replace(_model_in(parts), hub_model=model)
        except BadInput as error:
            raise BadInput(f"{error} `perfbisect clean --model {model.name}` deletes this copy.") from error
    try:
        header, size, _ = model.describe()
    except hub.Unreachable as error:
        notice = f"The size and architecture of {model.name} are not known. {error}"
        return ModelChoice(model.name, "trained", None, size=0, parts=[], hub_model=model, notices=[notice])
    return ModelChoice(model.name, weights_of(header), header, size, parts=[], hub_model=model, download=size)


def _no_such_model(location: str, named: Mapping[str, str]) -> BadInput:
    problem = f"There is no model {location!r}."
    guess = _guess_at(location, named)
    if guess:
        problem += f" Did you mean {guess}?"
    names = f"a name under [models] ({', '.join(named)})" if named else "a name under [models]"
    return BadInput(
        f"{problem} Give a .gguf file, {names}, "
        "hf:OWNER/REPO:QUANT, twin:MODEL or generated:FAMILY, or leave --model out for the default."
    )


def _guess_at(location: str, named: Mapping[str, str]) -> str | None:
    """Return what a --model may have been meant as: a misspelled name or prefix, or a forgotten prefix."""
    close_names = get_close_matches(location, named)
    if close_names:
        return close_names[0]
    prefix, colon, rest = location.partition(":")
    close_prefixes = get_close_matches(prefix, _PREFIXES)
    if colon and close_prefixes:
        return f"{close_prefixes[0]}:{rest}"
    if _HUB_REPOSITORY.fullmatch(location):
        return HUB + location
    try:
        family_and_quant(location)
    except BadInput:
        return None
    return GENERATED + location
