"""`perfbisect model`: write a model with random weights, or only a header to pass on."""

from pathlib import Path

from perfbisect.cli.out_folder import writing_in
from perfbisect.cli.progress import showing_progress
from perfbisect.commands.preflight import room_on
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.machine.targets import resolve_targets
from perfbisect.models.choice import (
    HUB,
    TWIN,
    ModelChoice,
    choose_model,
    local_parts,
    location_of,
    weights_of,
)
from perfbisect.models.generated import GENERATED
from perfbisect.models.header import header_of, holds_only
from perfbisect.models.storage import write_model
from perfbisect.models.twins import without_notes
from perfbisect.options import Options
from perfbisect.quantities import format_size
from perfbisect.system.files import write_whole


def write_model_file(name: str, options: Options, config: Config) -> int:
    """Write the model of that name to the file that --out names."""
    out = options.out
    if not name or not out:
        raise BadInput("Name a model and a file: perfbisect model MODEL --out FILE.")
    source = name
    if options.header:
        source = TWIN + name.removeprefix(TWIN)  # A twin reads only the original's header.
    _check_out_file(out, is_header=options.header)
    _check_is_not_the_source(out, source, config)

    room = room_on(resolve_targets(config, options)[0])
    choice = choose_model(source, config.models, options.layers, room)
    for notice in choice.notices:
        print(notice)
    if options.header:
        _write_header(choice, out)
    elif choice.is_written:
        _write_weights(choice, out)
    else:
        raise BadInput(
            f"{name} has weights already. Write twin:{name} for random ones, or add --header for none."
        )
    return 0


def _write_weights(choice: ModelChoice, out: Path) -> None:
    with showing_progress() as show, writing_in(out.parent):
        write_model(choice, out, show)
    print(f"Wrote {out}: {format_size(out.stat().st_size)}, with random weights.")
    if choice.weights == "twin":
        print("It has all of the original's metadata. To share a private model, use --header.")


def _write_header(choice: ModelChoice, out: Path) -> None:
    if choice.weights == "default":
        raise BadInput("Every perfbisect has the default model. Leave out --header, or name another.")
    assert choice.header
    with writing_in(out.parent):
        write_whole(out, b"".join(without_notes(choice.header).encoded()))
    print(f"Wrote {out}: {format_size(out.stat().st_size)}, with no weights and no path.")
    print("Anyone can run it as --model twin:FILE. To attach it to an issue, zip it first.")


def _check_out_file(out: Path, *, is_header: bool) -> None:
    if out.is_dir():
        raise BadInput(f"--out {out} is a folder. Name a file, such as {out / 'model.gguf'}.")
    if out.is_symlink():
        raise BadInput(f"--out {out} is a link, which would be lost. Name the file that it should lead to.")
    if out.exists() and not _may_overwrite(out, is_header=is_header):
        raise BadInput(f"--out {out} exists, and would be lost. Delete it, or name another file.")


def _may_overwrite(path: Path, *, is_header: bool) -> bool:
    """Tell whether a file is empty, or is one that this command could have written and can make again."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    try:
        header = header_of([path], with_weights=False)
        return weights_of(header) != "trained" and holds_only(header, path) == is_header
    except BadInput:
        return False


def _check_is_not_the_source(out: Path, source: str, config: Config) -> None:
    location, _ = location_of(source, config.models)
    if location.startswith((HUB, GENERATED)):
        return
    originals = local_parts(location, config.models)
    if out.exists() and any(map(out.samefile, originals)):
        raise BadInput(f"--out {out} is the model to be read, and would be lost. Name another file.")
