"""Read the families of generated models, each of which is a file in `family_data`.

Wherever a number is expected, a text is a formula in Jinja's syntax. It may use the family's sizes, and
`layer`, which counts from 0.
"""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from perfbisect.models.file_names import has_experts

_FOLDER = Path(__file__).parent

Formula = str | float | list[int]


@dataclass(frozen=True)
class Part:
    """A piece of a layer that several families may have. They are all in `parts.toml`."""

    keys: Mapping[str, Formula] = field(default_factory=dict)
    # Each has its role in a quantisation, and then its shape, with the length of a row first.
    tensors: Mapping[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """The models of one architecture, in a size for the CPU and a size for a GPU."""

    name: str
    architecture: str
    vocabulary: int
    cpu: Mapping[str, Formula]
    gpu: Mapping[str, Formula]  # There a smaller model would time little but kernel launches.
    sizes: Mapping[str, Formula]  # These hold for both. A formula among them may use those before it.
    layer: Mapping[str, Formula]  # This has the names of a layer's parts, each with whether a layer has it.
    keys: Mapping[str, Formula] = field(default_factory=dict)
    keys_by_layer: Mapping[str, Formula] = field(default_factory=dict)
    tensors: Mapping[str, list[Any]] = field(default_factory=dict)  # These belong to no layer.
    quant: str = "q4_k_m"  # Its models are usually published in this.
    names: str = ""  # This matches the names of its models, in lower case and with hyphens between words.
    has_chat_template: bool = True
    has_output_matrix: bool = True  # If not, the embeddings serve as one.

    @property
    def has_experts(self) -> bool:
        return "experts" in self.cpu

    def sizes_of(self, layer: int, *, for_gpu: bool) -> dict[str, Any]:
        """Return all that a formula may use in this layer."""
        sizes: dict[str, Any] = {"layer": layer}
        for name, formula in {**(self.gpu if for_gpu else self.cpu), **self.sizes}.items():
            sizes[name] = value_of(formula, sizes)
        return sizes


@cache
def families() -> dict[str, Family]:
    """Return each family by its name."""
    paths = sorted((_FOLDER / "family_data").glob("*.toml"))
    return {path.stem: Family(path.stem, **_read(path)) for path in paths}


@cache
def parts() -> dict[str, Part]:
    """Return each part by its name."""
    return {name: Part(**table) for name, table in _read(_FOLDER / "parts.toml").items()}


def family_called(name: str) -> Family | None:
    """Return the family that has this name or else this architecture, whatever its case and punctuation."""
    wanted = _letters_and_digits(name)
    by_name = [family for family in families().values() if _letters_and_digits(family.name) == wanted]
    by_architecture = [
        family for family in families().values() if _letters_and_digits(family.architecture) == wanted
    ]
    return next(iter(by_name or by_architecture), None)


def series_named_in(text: str) -> list[Family]:
    """Return the families of the first series of models that a text names.

    A series may have one family with experts and one without.
    """
    words = re.sub("[ _]", "-", text.lower())
    starts = {}
    for name, family in families().items():
        if family.names and (found := re.search(family.names, words)):
            starts[name] = found.start()
    return [families()[name] for name, start in starts.items() if start == min(starts.values())]


def family_of_model(name: str) -> Family | None:
    """Return the family of a model with this name, or None if the name does not tell."""
    series = series_named_in(name)
    if has_experts(name):
        return next((family for family in series if family.has_experts), None)
    return min(series, key=lambda family: family.has_experts, default=None)


def value_of(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    """Return the value of a formula. What is no text is its own value."""
    if not isinstance(formula, str):
        return formula
    return sizes[formula] if formula in sizes else _compiled(formula)(sizes)


@cache
def _compiled(formula: str) -> Callable[[Mapping[str, Any]], Any]:
    import jinja2  # It takes long to import.

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    return environment.compile_expression(formula, undefined_to_none=False)


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[^a-z\d]", "", name.lower())
