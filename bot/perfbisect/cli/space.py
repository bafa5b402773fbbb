"""What takes the space in the home, and which form of `clean` deletes it."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.cli.drafts import drafts_left, places_of_notes
from perfbisect.models.stored import stored_models
from perfbisect.quantities import format_size
from perfbisect.report.document import one_line
from perfbisect.system.home import JOURNAL_FILES, home
from perfbisect.system.ledger import owned

PLAIN, MODELS, RUN, ALL = "clean", "clean --models, or --model NAME", "clean --run RUN", "clean --all"
# Where each kind is kept. The ledger says which of the things there are ours.
_KINDS = (
    ("builds", ("builds", "downloads"), PLAIN),
    ("ccache", ("ccache", "ccache-[0-9]*"), PLAIN),
    ("work folders", ("work", "claims"), PLAIN),
    ("models", ("models",), MODELS),
    ("reports and logs of runs", ("runs",), RUN),
    ("clones", ("clones",), ALL),
    ("journal", JOURNAL_FILES, ALL),
    ("demo project", ("demo",), ALL),
    ("reports of result files", ("shown",), ALL),
    ("notes on kernels and --out", ("kernels", "copied"), ALL),
)


@dataclass(frozen=True)
class Holding:
    """One kind of thing that is stored."""

    title: str
    command: str  # that deletes it
    paths: list[Path]  # the places in which it is kept, maybe among other people's files
    size: int
    parts: list[tuple[Path, int]]  # the path and size of each model or run

    def only(self, paths: Sequence[Path]) -> "Holding":
        parts = [part for part in self.parts if part[0] in paths]
        return replace(self, size=sum(size for _, size in parts), parts=parts)

    def without(self, paths: Sequence[Path]) -> "Holding":
        parts = [part for part in self.parts if part[0] not in paths]
        return replace(self, size=self.size - self.only(paths).size, parts=parts)


def holdings() -> list[Holding]:
    """Takes no lock and changes nothing."""
    sizes = {path: _size(path) for path in owned(home())}
    parts = {
        MODELS: [(model.parts[0], model.size) for model in stored_models()],
        RUN: list(_totals(sizes, home() / "runs").items()),
    }
    totals = _totals(sizes, home())
    found = []
    for title, names, command in _KINDS:
        paths = [path for name in names for path in home().glob(name)]
        size = sum(totals[path] for path in paths)
        found.append(Holding(title, command, paths, size, parts.get(command, [])))
    size = sum(map(_size, drafts_left()))
    return [*found, Holding("drafts beside --out", PLAIN, places_of_notes(), size, [])]


def run_folders() -> list[Path]:
    """Return those that hold something of ours."""
    runs = home() / "runs"
    return list(_totals(dict.fromkeys(owned(runs), 0), runs))


def _totals(sizes: Mapping[Path, int], folder: Path) -> Counter[Path]:
    """Add up the sizes under each child of a folder."""
    totals = Counter[Path]()
    for path, size in sizes.items():
        if folder in path.parents:
            totals[folder / path.relative_to(folder).parts[0]] += size
    return totals


def journals_set_aside() -> Holding:
    paths = list(home().glob("journal.sqlite*.old-*"))
    return Holding("damaged journals", "by hand: journal.sqlite*.old-*", paths, sum(map(_size, paths)), [])


def table(heading: str, held: Sequence[Holding], *, with_commands: bool, most: int | None) -> Iterator[str]:
    """Largest first. `most`: how many models, and how many runs, are named."""
    held = sorted((each for each in held if each.size or each.parts), key=lambda each: -each.size)
    if held:
        heading = f"{heading}, {format_size(sum(each.size for each in held))}:"
        yield f"{heading:43}To delete it:" if with_commands else heading
    for each in held:
        yield f"{format_size(each.size):>9}  {each.title:32}{each.command * with_commands}".rstrip()
        yield from (f"    {line}" for line in part_lines(each.parts, most))


def part_lines(parts: Sequence[tuple[Path, int]], most: int | None = None) -> list[str]:
    ordered = sorted(((path.name, size) for path, size in parts), key=lambda part: (-part[1], part[0]))
    if most and (rest := ordered[most:]):
        ordered[most:] = [(f"{len(rest)} more, which --dry-run names", sum(size for _, size in rest))]
    return [f"{format_size(size):>9}  {one_line(name)}" for name, size in ordered]


def _size(path: Path) -> int:
    """Links are not followed, and a run that is going on may delete any file meanwhile."""
    if path.is_symlink() or not path.is_dir():
        return _file_size(path)
    return sum(_file_size(Path(folder, name)) for folder, _, names in os.walk(path) for name in names)


def _file_size(path: Path) -> int:
    with suppress(OSError):
        return path.lstat().st_size
    return 0
