"""What --model and --layers stand for, found out before any weights are fetched or written."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from perfbisect.errors import BadInput
from perfbisect.models import hub, layers
from perfbisect.models.files import header_of, local_parts, stem
from perfbisect.models.header import Header
from perfbisect.models.hub_errors import Unreachable
from perfbisect.models.shapes import generated_header, shape_and_quant
from perfbisect.models.stored import written
from perfbisect.models.twin import MARK, size_of, twin_header
from perfbisect.models.vocabulary import SIZE
from perfbisect.system.home import home

Weights = Literal["trained", "twin", "generated", "default"]

TWIN, GENERATED, HUB = "twin:", "generated:", "hf:"
DEFAULT = f"{GENERATED}default"
DEFAULT_TITLE = "perfbisect random weights"
_WEIGHTS_VERSION = 1  # raise it when the same header gets other weights
_VOCABULARY_BYTES = 700_000
_GPU_SHARE = 0.6  # of its memory that a generated model may take: a long context needs the rest


@dataclass(frozen=True)
class Room:
    """The memory of a target, in bytes."""

    is_gpu: bool
    host: int
    gpus: int = 0  # 0 where that is not known


@dataclass(frozen=True)
class DefaultShape:
    width: int
    layers: int
    feed_forward: int

    @property
    def size(self) -> int:
        """Nearly."""
        weights = 2 * SIZE + self.layers * (2.5 * self.width + 3 * self.feed_forward)
        return round(weights * self.width * 18 / 32) + _VOCABULARY_BYTES


# A smaller model on a GPU would time little but kernel launches.
_DEFAULT_SHAPES = {False: DefaultShape(1024, 8, 2816), True: DefaultShape(2048, 16, 8192)}


@dataclass(frozen=True)
class ModelChoice:
    name: str
    weights: Weights
    header: Header | None  # None if the hub is out of reach
    size: int
    parts: list[Path]  # where it is, or is to be written. Empty until it is downloaded
    maker: hub.HubModel | DefaultShape | Header | None = None  # None for the user's own file
    download: int = 0  # bytes; of a twin, those of its header
    asked_as: str | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def is_written(self) -> bool:
        return isinstance(self.maker, Header | DefaultShape)

    @property
    def is_users_file(self) -> bool:
        return self.maker is None

    @property
    def lacks_experts(self) -> bool:
        return bool(self.header and not self.header.count("expert_count"))

    @property
    def lacks_mtp_layers(self) -> bool:
        return bool(self.header and not self.header.count("nextn_predict_layers"))

    @property
    def lacks_pooling(self) -> bool:
        return bool(self.header and not self.header.count("pooling_type"))

    @property
    def trained_context(self) -> int:
        return self.header.count("context_length") if self.header else 0

    def notices_on_experts(self, flags: list[str]) -> list[str]:
        if not flags or not self.lacks_experts:
            return []
        names = " or ".join(dict.fromkeys(flags))
        return [
            f"{self.name} has no experts, so this run cannot show what {names} does. "
            "Give a mixture of experts, such as `--model generated:moe-q4_k_m`."
        ]

    @property
    def is_here(self) -> bool:
        """A twin that has been cut short is written again."""
        path = next((path for path in self.parts if path.is_file()), None)
        return bool(path and (path.stat().st_size == self.size or not isinstance(self.maker, Header)))


def location_of(source: str, named: Mapping[str, str]) -> tuple[str, bool]:
    """Without names, and whether its twin is meant."""
    location, is_twin = spelled(named.get(source, source)), False
    if location.startswith(TWIN):
        inner = location.removeprefix(TWIN).strip()
        if not inner:
            raise BadInput("Name the model after twin:, with no space, as in twin:model.gguf.")
        location, is_twin = spelled(named.get(inner, inner)).removeprefix(TWIN), True
    return location, is_twin and not location.startswith(GENERATED)


def choose_model(source: str | None, named: Mapping[str, str], count: int | None, room: Room) -> ModelChoice:
    """`count` is that of --layers."""
    location, is_twin = location_of(source or DEFAULT, named)
    if location.lower() == DEFAULT:
        choice = _default(count, room)
    elif location.startswith(GENERATED):
        shape, quant = shape_and_quant(location.removeprefix(GENERATED))
        header = generated_header(shape, quant, for_gpu=room.is_gpu)
        if room.gpus and not count and size_of(header) > room.gpus * _GPU_SHARE:
            count = layers.most_that_fit(header, room.gpus * _GPU_SHARE) or layers.layer_counts(header)[0]
        choice = _random("generated", f"{shape}-{quant}", header, count)
    elif is_twin:
        name, header, fetched = _original(location, named)
        choice = replace(_random("twin", stem(name), twin_header(name, header), count), download=fetched)
    elif count:
        raise BadInput(f"--layers cuts only random weights. Write --model twin:{source}.")
    else:
        choice = _on_hub(location) if location.startswith(HUB) else _own_file(local_parts(location, named))
    return replace(choice, asked_as=plainly(source or DEFAULT))


def plainly(source: str) -> str:
    """One spelling for those that mean the same."""
    is_shape = (source := spelled(source)).startswith(GENERATED) and source.lower() != DEFAULT
    return GENERATED + "-".join(shape_and_quant(source.removeprefix(GENERATED))) if is_shape else source


def weights_of(header: Header) -> Weights:
    """A file that `perfbisect model` wrote says so itself."""
    if header.text("general.name") == DEFAULT_TITLE and MARK not in header.metadata:
        return "default"
    marks: dict[str, Weights] = {"twin": "twin", "generated": "generated"}
    return marks.get(header.text(MARK), "trained")


def spelled(text: str) -> str:
    return re.sub(rf"(?i)^({TWIN}|{GENERATED}|{HUB})", lambda prefix: prefix[0].lower(), text)


def _default(count: int | None, room: Room) -> ModelChoice:
    shape = _DEFAULT_SHAPES[room.is_gpu]
    if count and count > shape.layers:
        raise BadInput(f"--layers {count} is more than the {shape.layers} that the default model has.")
    shape = replace(shape, layers=count or shape.layers)
    path = home() / "models" / f"random-llama-{shape.width}x{shape.layers}-q4_0-v1.gguf"
    size = path.stat().st_size if path.is_file() else shape.size
    return ModelChoice(path.name, "default", Header({}, [], "llama"), size, [path], shape)


def _random(weights: Weights, title: str, header: Header, asked: int | None) -> ModelChoice:
    notices, count = [], asked and layers.nearest_count(title, header, asked)
    if count and asked != header.count("block_count"):
        header = layers.cut(header, count)
        notices += [
            f"--layers {asked} became {count}, for whole periods of the model's pattern of layers."
        ] * (count != asked)
    key = hashlib.sha256(bytes([_WEIGHTS_VERSION]))
    for chunk in header.encoded():
        key.update(chunk)
    title = re.sub(r"[^\w.-]+", "_", title, flags=re.ASCII)[:100]
    path = written() / f"{weights}-{title}-{header.count('block_count')}layers-{key.hexdigest()[:8]}.gguf"
    return ModelChoice(path.name, weights, header, size_of(header), [path], header, notices=notices)


def _original(location: str, named: Mapping[str, str]) -> tuple[str, Header, int]:
    """A twin's: its file's name, its header, and the bytes that were fetched for that."""
    if not location.startswith(HUB):
        parts = local_parts(location, named)
        return parts[0].name, header_of(parts, with_weights=False), 0
    model = hub.find(location)
    header, _, fetched = model.describe()
    return model.name, header, fetched


def _own_file(parts: list[Path]) -> ModelChoice:
    header, size = header_of(parts, with_weights=True), sum(part.stat().st_size for part in parts)
    return ModelChoice(parts[0].name, weights_of(header), header, size, parts)


def _on_hub(location: str) -> ModelChoice:
    model = hub.find(location)
    if parts := model.downloaded():
        try:
            return replace(_own_file(parts), maker=model)
        except BadInput as error:
            raise BadInput(f"{error} `perfbisect clean --model {model.name}` deletes this copy.") from error
    try:
        header, size, _ = model.describe()
    except Unreachable as error:
        notice = f"The size and architecture of {model.name} are not known. {error}"
        return ModelChoice(model.name, "trained", None, 0, [], model, notices=[notice])
    return ModelChoice(model.name, weights_of(header), header, size, [], model, size)
