"""perfbisect clean: free disk."""

import sys

from perfbisect.errors import BadInput
from perfbisect.journal.journal import JOURNAL_FILES, is_damaged
from perfbisect.models.choice import plainly
from perfbisect.models.stored import StoredModel, stored_models
from perfbisect.options import Options
from perfbisect.quantities import format_size
from perfbisect.system.files import remove, set_aside
from perfbisect.system.home import home
from perfbisect.system.locks import locked

# Only our own folders: PERFBISECT_HOME may hold other things.
_REBUILDABLE = ("builds", "work", "ccache", "claims")
_EVERYTHING = (
    *_REBUILDABLE,
    "clones",
    "models",
    "kernels",
    "demo",
    "runs",
    "shown",
    "copied",
    *JOURNAL_FILES,
)


def clean(options: Options) -> int:
    def refuse(_seconds: float) -> None:
        raise BadInput("Another perfbisect is running. Clean up when it has finished.")

    if options.model is not None:
        return _clean_model(options)
    if options.all and not options.yes and not _confirmed():
        print("Nothing was deleted.")
        return 0
    freed = 0
    with locked(home(), refuse):
        for name in _EVERYTHING if options.all else ("models",) if options.models else _REBUILDABLE:
            path = home() / name
            freed += sum(each.lstat().st_size for each in (path, *path.rglob("*")) if each.is_file())
            remove(path)
        if not options.models and is_damaged():
            journal, *_ = [set_aside(home() / name) for name in JOURNAL_FILES if (home() / name).exists()]
            print(f"The journal was damaged, and is now {journal}. The next run starts a new one.")
    print(f"Freed {freed / 1e6:,.0f} MB in {home()}.")
    if kept := stored_models():
        print("These models are kept. `clean --model NAME` deletes one, and `clean --models` all.")
        print(_listed(kept))
    return 0


def _clean_model(options: Options) -> int:
    if options.all or options.models:
        raise BadInput("--model deletes one model, so it goes with neither --all nor --models.")
    stored, typed = stored_models(), plainly(str(options.model)).lower()
    if not (named := [model for model in stored if typed in map(str.lower, model.names)]):
        kept = f"It keeps:\n{_listed(stored)}" if stored else "It keeps none."
        raise BadInput(f"perfbisect has not fetched or written the model {options.model!r}. {kept}")
    for model in named:
        if not model.remove():
            raise BadInput(f"A run is using {model.names[0]}. Clean up when it has finished.")
        print(f"Deleted {model.names[0]}, {format_size(model.size)}.")
    return 0


def _listed(models: list[StoredModel]) -> str:
    largest_first = sorted(models, key=lambda model: -model.size)
    return "\n".join(f"{format_size(model.size):>9}  {model.names[0]}" for model in largest_first)


def _confirmed() -> bool:
    """Scripts are not asked."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    runs = len(list(home().glob("runs/*")))
    print(f"This deletes the journal and the reports of {runs} runs in {home()}, with all clones and models.")
    print(
        "`clean` alone deletes only builds, and `clean --models` only models. Go on? [y/N] ",
        end="",
        flush=True,
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")
