"""`perfbisect clean`: free disk space in the home, and say what went and what stays."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from textwrap import fill

from perfbisect.cli.console import WIDTH
from perfbisect.cli.out_folder import leftover_drafts, leftover_notes, remove_leftover_drafts
from perfbisect.cli.runs import resolve_run_id
from perfbisect.config import find_config, load_config
from perfbisect.errors import BadInput
from perfbisect.journal.journal import Journal, is_damaged
from perfbisect.models.choice import HUB, TWIN, TargetMemory, canonical_source, choose_model, location_of
from perfbisect.models.storage import StoredModel, stored_models, twin_source
from perfbisect.options import Options
from perfbisect.quantities import format_size, plural
from perfbisect.report.document import one_line
from perfbisect.system.files import set_aside
from perfbisect.system.home import JOURNAL_FILES, claim_folder, home, run_folder
from perfbisect.system.ledger import delete, end_ledger, make_folder, owned
from perfbisect.system.locks import locked, try_lock

_MOST_NAMED = 20
_TWIN_FILE = re.compile(r"twin-.*-(\d+)layers-\w+\.gguf")


class _Way(Enum):
    """A way to delete something, as the user is told it."""

    PLAIN = "clean"
    MODELS = "clean --models, or --model NAME"
    RUN = "clean --run RUN"
    ALL = "clean --all"
    BY_HAND = "by hand: journal.sqlite*.old-*"


# Each kind of thing is kept under these names in the home. The ledger says which of the files there are ours.
_KINDS = (
    ("builds", ("builds", "downloads"), _Way.PLAIN),
    ("ccache", ("ccache", "ccache-[0-9]*"), _Way.PLAIN),
    ("work folders", ("work", "claims"), _Way.PLAIN),
    ("models", ("models",), _Way.MODELS),
    ("reports and logs of runs", ("runs",), _Way.RUN),
    ("clones", ("clones",), _Way.ALL),
    ("journal", JOURNAL_FILES, _Way.ALL),
    ("demo project", ("demo",), _Way.ALL),
    ("reports of result files", ("shown",), _Way.ALL),
    ("notes on kernels and --out", ("kernels", "copied"), _Way.ALL),
)


@dataclass(frozen=True)
class _Usage:
    """The disk space that one kind of thing takes."""

    title: str
    way: _Way
    # It is kept in these places, maybe among other people's files.
    paths: list[Path]
    size: int
    # These are the sizes of the single models or runs.
    parts: dict[Path, int] = field(default_factory=dict)

    def only(self, paths: Sequence[Path]) -> "_Usage":
        parts = {path: size for path, size in self.parts.items() if path in paths}
        return replace(self, size=sum(parts.values()), parts=parts)

    def without(self, paths: Sequence[Path]) -> "_Usage":
        parts = {path: size for path, size in self.parts.items() if path not in paths}
        return replace(self, size=self.size - self.only(paths).size, parts=parts)


def clean(options: Options) -> int:
    """Delete what the options name, or with --dry-run only show what would go."""
    _check_form(options)
    if options.run is not None:
        _clean_run(options.run, dry_run=options.dry_run)
    elif options.model is not None:
        _clean_model(options.model, dry_run=options.dry_run)
    elif options.dry_run:
        _preview_folders(options)
    elif options.all and not options.yes and not _user_confirms():
        print("Nothing was deleted.")
    else:
        _clean_folders(options)
    return 0


def _check_form(options: Options) -> None:
    is_given = {
        "--run": options.run is not None,
        "--model": options.model is not None,
        "--models": options.models,
        "--all": options.all,
    }
    flags = [flag for flag in is_given if is_given[flag]]
    if len(flags) > 1:
        raise BadInput(f"{' and '.join(flags)} delete different things. Give one of them at a time.")
    for flag, value in (("--run", options.run), ("--model", options.model)):
        if value is not None and not value.strip():
            raise BadInput(f"{flag} is empty. `perfbisect clean --dry-run` names the runs and the models.")


def _user_confirms() -> bool:
    """Ask whether everything may go. A script is not asked."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    runs = len(_run_folders())
    print(f"This deletes the journal and the reports of {runs} runs in {home()}, with all clones and models.")
    question = "`clean` alone deletes only builds, and `clean --models` only models. Go on? [y/N] "
    print(question, end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _clean_folders(options: Options) -> None:
    def refuse_to_wait(_seconds: float) -> None:
        raise BadInput("Another perfbisect is running. Clean up when it has finished.")

    notes = []
    with locked(home(), refuse_to_wait):
        gone = [usage for usage in _measure_home() if _is_chosen(usage, options)]
        if not options.models:
            remove_leftover_drafts()
        for usage in gone:
            delete(*usage.paths)
        if options.all:
            kept = []
            end_ledger()
        else:
            if not options.models and is_damaged(read_only=False):
                notes.append(_set_journal_aside())
            kept = [usage for usage in _measure_home() if not _is_chosen(usage, options)]
    _print_outcome(gone, kept, notes + _ccache_notes(options), dry_run=False)


def _preview_folders(options: Options) -> None:
    notes = []
    if _is_home_in_use():
        notes.append("Another perfbisect is running, so this has to wait.")
    if not (options.all or options.models) and is_damaged(read_only=True):
        notes.append("The journal is damaged, and would be set aside.")
    usages = _measure_home()
    gone = [usage for usage in usages if _is_chosen(usage, options)]
    kept = [usage for usage in usages if not _is_chosen(usage, options)]
    _print_outcome(gone, kept, notes + _ccache_notes(options), dry_run=True)


def _is_chosen(usage: _Usage, options: Options) -> bool:
    if options.all:
        return True
    if options.models:
        return usage.way is _Way.MODELS
    return usage.way is _Way.PLAIN


def _ccache_notes(options: Options) -> list[str]:
    if os.environ.get("CCACHE_DIR") and not options.models:
        return ["CCACHE_DIR is set, and `ccache --clear` empties that folder."]
    return []


def _set_journal_aside() -> str:
    moved = [set_aside(home() / name) for name in JOURNAL_FILES if (home() / name).exists()]
    return f"The journal was damaged, and is now {moved[0]}. The next run starts a new one."


def _is_home_in_use() -> bool:
    if not home().is_dir():
        return False
    lock = try_lock(home())
    if lock is None:
        return True
    lock.close()
    return False


def _clean_run(name: str, *, dry_run: bool) -> None:
    before = _measure_home()
    run_id, notes = _drop_run(name, dry_run=dry_run)
    _print_parts_gone(before, [run_folder(run_id)], notes, dry_run=dry_run)


def _drop_run(name: str, *, dry_run: bool) -> tuple[str, list[str]]:
    """Delete one run, but no launches that another shares. Return its id, and notes for the user."""
    with closing(Journal(copy=dry_run)) as journal, ExitStack() as held:
        if not dry_run:
            held.enter_context(locked(home(), shared=True))  # Another `clean` must not delete our claims.
        runs = journal.runs()
        # A folder outlives its run's row when a damaged journal is set aside.
        run_id = resolve_run_id(name, runs, [folder.name for folder in _run_folders()])
        targets = next((run.target_run_ids for run in runs if run.id == run_id), {})
        claimed = {each for each in targets.values() if _claim(each, held, dry_run=dry_run)}

        # The runs are read again, since one that shares a target may have begun before the claim.
        other_users: dict[str, str] = {}
        for run in journal.runs():
            if run.id != run_id:
                other_users |= dict.fromkeys(run.target_run_ids.values(), run.id)
        unshared = set(targets.values()) - set(other_users)

        launches = plural(sum(map(journal.launch_count, unshared)), "launch")
        verb = "Would drop" if dry_run else "Dropped"
        notes = [f"{verb} run {run_id} and its {launches}. Builds stay."]
        for target, target_run_id in targets.items():
            if target_run_id in other_users:
                notes.append(
                    f"The launches on {one_line(target)} stay, as run {other_users[target_run_id]} has them "
                    "too. The same command reuses them until that run is deleted, unless given --fresh."
                )

        # A run holds the claims of all its targets, so one that we got shows that it is not going on.
        if unshared - claimed or (targets and not claimed):
            who = f"Run {run_id}" if unshared else f"Run {run_id}, or one that shares its launches,"
            if not dry_run:
                raise BadInput(f"{who} is going on. Stop it, or clean up when it has finished.")
            notes.append(f"{who} is going on, so this has to wait.")
        if not dry_run:
            journal.drop_run(run_id, unshared)
            delete(run_folder(run_id))
        return run_id, notes


def _claim(target_run_id: str, held: ExitStack, *, dry_run: bool) -> bool:
    """Lock the launches of one target until `held` closes. Return False if a run is using them."""
    folder = claim_folder(target_run_id)
    if not dry_run:
        make_folder(folder)
    elif not folder.is_dir():
        return True
    lock = try_lock(folder)
    if lock is None:
        return False
    held.enter_context(lock)
    return True


def _clean_model(name: str, *, dry_run: bool) -> None:
    stored = stored_models()
    named = _models_named(name.strip(), stored)
    if not named:
        message = f"perfbisect has not fetched or written the model {name!r}."
        if not stored:
            raise BadInput(f"{message} It keeps none.")
        raise BadInput("\n".join([f"{message} It keeps:", *_part_lines(_sizes_of_models(stored))]))

    before = _measure_home()
    gone = []
    in_use = []
    for model in named:
        if dry_run or model.remove():
            gone.append(model.parts[0])
        else:
            in_use.append(model.names[0])
    notes = []
    if dry_run and _is_home_in_use():
        notes.append("Another perfbisect is running. A model that it uses would stay.")
    if gone:
        _print_parts_gone(before, gone, notes, dry_run=dry_run)
    if in_use:
        raise BadInput(f"A run is using {', '.join(in_use)}. Clean up when it has finished.")


def _models_named(name: str, stored: list[StoredModel]) -> list[StoredModel]:
    """Return the models that go by this file name, or by any spelling of a --model that led to them."""
    location, is_twin = location_of(name, _configured_models())
    source = TWIN + location if is_twin else location
    names_in_any_case = {canonical_source(name).lower(), canonical_source(source).lower()}
    exact_names: set[str] = set()
    if is_twin and not location.startswith(HUB):
        with suppress(RuntimeError):  # The path may start with a ~user who does not exist.
            exact_names = {twin_source(location), *_twin_file_names(location, stored)}
    return [
        model
        for model in stored
        if any(known in exact_names or known.lower() in names_in_any_case for known in model.names)
    ]


def _configured_models() -> Mapping[str, str]:
    try:
        return load_config(find_config(None)).models
    except (BadInput, OSError):
        return {}  # A fault in the config must not stand in the way of freeing the disk.


def _twin_file_names(source: str, stored: list[StoredModel]) -> list[str]:
    """Return what a run would call the source's twin, whole and cut to the layers of each stored twin."""
    layer_counts: set[int | None] = {None}
    for model in stored:
        if match := _TWIN_FILE.fullmatch(model.names[0]):
            layer_counts.add(int(match[1]))
    names = []
    for layers in layer_counts:
        with suppress(BadInput):
            choice = choose_model(TWIN + source, {}, layers, TargetMemory(is_gpu=False, host=0))
            names += [path.name for path in choice.parts]
    return names


def _measure_home() -> list[_Usage]:
    """Return the space that each kind of thing takes. This takes no lock and changes nothing."""
    sizes = {path: _size_of(path) for path in owned(home())}
    totals = _totals_by_child(sizes, home())
    parts = {
        _Way.MODELS: _sizes_of_models(stored_models()),
        _Way.RUN: dict(_totals_by_child(sizes, home() / "runs")),
    }
    usages = []
    for title, patterns, way in _KINDS:
        paths = [path for pattern in patterns for path in home().glob(pattern)]
        usages.append(_Usage(title, way, paths, sum(totals[path] for path in paths), parts.get(way, {})))
    size_of_drafts = sum(map(_size_of, leftover_drafts()))
    usages.append(_Usage("drafts beside --out", _Way.PLAIN, leftover_notes(), size_of_drafts))
    return usages


def _measure_damaged_journals() -> _Usage:
    paths = list(home().glob("journal.sqlite*.old-*"))
    return _Usage("damaged journals", _Way.BY_HAND, paths, sum(map(_size_of, paths)))


def _sizes_of_models(models: list[StoredModel]) -> dict[Path, int]:
    return {model.parts[0]: model.size for model in models}


def _run_folders() -> list[Path]:
    """Return the folders of runs that hold something of ours."""
    runs = home() / "runs"
    return list(_totals_by_child(dict.fromkeys(owned(runs), 0), runs))


def _totals_by_child(sizes: Mapping[Path, int], folder: Path) -> Counter[Path]:
    """Add up the sizes under each child of a folder."""
    totals = Counter[Path]()
    for path, size in sizes.items():
        if folder in path.parents:
            totals[folder / path.relative_to(folder).parts[0]] += size
    return totals


def _size_of(path: Path) -> int:
    """Return the bytes in a file or a folder, without following links."""
    if path.is_symlink() or not path.is_dir():
        return _size_of_file(path)
    total = 0
    for folder, _, names in os.walk(path):
        total += sum(_size_of_file(Path(folder, name)) for name in names)
    return total


def _size_of_file(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return 0  # A run that is going on may delete any file meanwhile.


def _print_parts_gone(before: list[_Usage], paths: list[Path], notes: list[str], *, dry_run: bool) -> None:
    gone = [usage.only(paths) for usage in before]
    kept = [usage.without(paths) for usage in before] if dry_run else _measure_home()
    _print_outcome(gone, kept, notes, dry_run=dry_run)


def _print_outcome(gone: list[_Usage], kept: list[_Usage], notes: list[str], *, dry_run: bool) -> None:
    kept = [*kept, _measure_damaged_journals()]
    freed = format_size(sum(usage.size for usage in gone))
    wrapped_notes = [fill(note, WIDTH, break_long_words=False, break_on_hyphens=False) for note in notes]
    if dry_run:
        lines = [
            *_table("Would delete", gone),
            *_table("Would keep", kept, with_ways=True),
            *wrapped_notes,
            f"Would free {freed} in {home()}.",
            "Nothing was deleted.",
        ]
    else:
        lines = [
            *_table("Deleted", gone, most_parts=_MOST_NAMED),
            *_table("Kept", kept, most_parts=_MOST_NAMED, with_ways=True),
            *wrapped_notes,
            f"Freed {freed} in {home()}.",
        ]
    print("\n".join(lines))


def _table(
    title: str, usages: list[_Usage], *, most_parts: int | None = None, with_ways: bool = False
) -> Iterator[str]:
    """Yield the lines of a table, largest first. Each kind names at most `most_parts` models or runs."""
    shown = [usage for usage in usages if usage.size or usage.parts]
    if not shown:
        return
    heading = f"{title}, {format_size(sum(usage.size for usage in shown))}:"
    yield f"{heading:43}To delete it:" if with_ways else heading
    for usage in sorted(shown, key=lambda usage: usage.size, reverse=True):
        row = f"{format_size(usage.size):>9}  {usage.title}"
        yield f"{row:43}{usage.way.value}" if with_ways else row
        for line in _part_lines(usage.parts, most_parts):
            yield f"    {line}"


def _part_lines(parts: Mapping[Path, int], most: int | None = None) -> list[str]:
    rows = [(path.name, size) for path, size in parts.items()]
    rows.sort(key=lambda row: (-row[1], row[0]))
    if most and len(rows) > most:
        rest = rows[most:]
        rows[most:] = [(f"{len(rest)} more, which --dry-run names", sum(size for _, size in rest))]
    return [f"{format_size(size):>9}  {one_line(name)}" for name, size in rows]
