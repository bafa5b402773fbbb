"""perfbisect clean: free disk, and say what went and what stays."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from textwrap import fill

from perfbisect.cli import space
from perfbisect.cli.drafts import remove_drafts_left
from perfbisect.cli.drop_run import drop_run
from perfbisect.cli.model_names import models_named
from perfbisect.cli.run_lines import WIDTH
from perfbisect.cli.space import Holding
from perfbisect.errors import BadInput
from perfbisect.journal.journal import is_damaged
from perfbisect.models.stored import stored_models
from perfbisect.options import Options
from perfbisect.quantities import format_size
from perfbisect.system.files import set_aside
from perfbisect.system.home import JOURNAL_FILES, home, run_folder
from perfbisect.system.ledger import delete, end_ledger
from perfbisect.system.locks import locked, try_lock

_MOST_NAMED = 20


def clean(options: Options) -> int:
    _check_form(options)
    if options.run is not None:
        _clean_run(options.run, dry_run=options.dry_run)
    elif options.model is not None:
        _clean_model(options.model, dry_run=options.dry_run)
    elif options.all and not (options.dry_run or options.yes or _confirmed()):
        print("Nothing was deleted.")
    else:
        _clean_folders(options)
    return 0


def _check_form(options: Options) -> None:
    values = {"--run": options.run, "--model": options.model}
    forms = [flag for flag, value in values.items() if value is not None]
    forms += ["--models"] * options.models + ["--all"] * options.all
    if len(forms) > 1:
        raise BadInput(f"{' and '.join(forms)} delete different things. Give one of them at a time.")
    for flag, value in values.items():
        if value is not None and not value.strip():
            raise BadInput(f"{flag} is empty. `perfbisect clean --dry-run` names the runs and the models.")


def _clean_folders(options: Options) -> None:
    def refuse(_seconds: float) -> None:
        raise BadInput("Another perfbisect is running. Clean up when it has finished.")

    dry_run, command = options.dry_run, space.MODELS if options.models else space.PLAIN
    notes = ["Another perfbisect is running, so this has to wait."] * (dry_run and _is_in_use())
    with ExitStack() if dry_run else locked(home(), refuse):
        gone = [each for each in space.holdings() if options.all or each.command == command]
        if not dry_run:
            if not options.models:
                remove_drafts_left()
            delete(*(path for each in gone for path in each.paths))
        if not (options.all or options.models) and is_damaged(read_only=dry_run):
            notes.append(
                "The journal is damaged, and would be set aside." if dry_run else _set_journal_aside()
            )
        kept = [] if options.all else [each for each in space.holdings() if each.command != command]
        if options.all and not dry_run:
            end_ledger()
    if os.environ.get("CCACHE_DIR") and not options.models:
        notes.append("CCACHE_DIR is set, and `ccache --clear` empties that folder.")
    _show(gone, kept, notes, dry_run=dry_run)


def _set_journal_aside() -> str:
    journal, *_ = [set_aside(home() / name) for name in JOURNAL_FILES if (home() / name).exists()]
    return f"The journal was damaged, and is now {journal}. The next run starts a new one."


def _clean_run(name: str, *, dry_run: bool) -> None:
    before = space.holdings()
    run_id, notes = drop_run(name, dry_run=dry_run)
    _show_parts(before, [run_folder(run_id)], notes, dry_run=dry_run)


def _clean_model(name: str, *, dry_run: bool) -> None:
    stored = stored_models()
    if not (named := models_named(name.strip(), stored)):
        listed = "\n".join(space.part_lines([(model.parts[0], model.size) for model in stored]))
        kept = f"It keeps:\n{listed}" if stored else "It keeps none."
        raise BadInput(f"perfbisect has not fetched or written the model {name!r}. {kept}")
    before = space.holdings()
    gone = [model for model in named if dry_run or model.remove()]
    notes = ["Another perfbisect is running. A model that it uses would stay."] * (dry_run and _is_in_use())
    if gone:
        _show_parts(before, [model.parts[0] for model in gone], notes, dry_run=dry_run)
    if in_use := [model.names[0] for model in named if model not in gone]:
        raise BadInput(f"A run is using {', '.join(in_use)}. Clean up when it has finished.")


def _show_parts(before: list[Holding], paths: list[Path], notes: list[str], *, dry_run: bool) -> None:
    kept = [each.without(paths) for each in before] if dry_run else space.holdings()
    _show([each.only(paths) for each in before], kept, notes, dry_run=dry_run)


def _show(gone: Sequence[Holding], kept: Sequence[Holding], notes: list[str], *, dry_run: bool) -> None:
    went, stays = ("Would delete", "Would keep") if dry_run else ("Deleted", "Kept")
    most, freed = None if dry_run else _MOST_NAMED, format_size(sum(each.size for each in gone))
    lines = [
        *space.table(went, gone, with_commands=False, most=most),
        *space.table(stays, [*kept, space.journals_set_aside()], with_commands=True, most=most),
        *(fill(note, WIDTH, break_long_words=False, break_on_hyphens=False) for note in notes),
        f"{'Would free' if dry_run else 'Freed'} {freed} in {home()}.",
    ]
    print(*lines, *["Nothing was deleted."] * dry_run, sep="\n")


def _is_in_use() -> bool:
    if not home().is_dir():
        return False
    if lock := try_lock(home()):
        lock.close()
    return lock is None


def _confirmed() -> bool:
    """Scripts are not asked."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    runs = len(space.run_folders())
    print(f"This deletes the journal and the reports of {runs} runs in {home()}, with all clones and models.")
    print(
        "`clean` alone deletes only builds, and `clean --models` only models. Go on? [y/N] ",
        end="",
        flush=True,
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")
