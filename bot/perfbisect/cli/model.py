"""perfbisect model: write random weights, or a header to pass on."""

from contextlib import suppress
from pathlib import Path

from perfbisect.cli.drafts import writing_in
from perfbisect.cli.progress import showing_progress
from perfbisect.commands.model import room_on
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.machine.targets import resolve_targets
from perfbisect.models.choice import (
    GENERATED,
    HUB,
    TWIN,
    DefaultShape,
    ModelChoice,
    choose_model,
    location_of,
    weights_of,
)
from perfbisect.models.files import header_of, holds_only, local_parts
from perfbisect.models.header import Header
from perfbisect.models.resolve import write_model
from perfbisect.models.twin import without_notes
from perfbisect.options import Options
from perfbisect.quantities import format_size
from perfbisect.system.files import write_whole


def write(spec: str, options: Options, config: Config) -> int:
    if not (spec and (out := options.out)):
        raise BadInput("Name a model and a file: perfbisect model MODEL --out FILE.")
    _check_out(out, options.header)
    source = TWIN + spec.removeprefix(TWIN) if options.header else spec
    location, _ = location_of(source, config.models)
    originals = [] if location.startswith((HUB, GENERATED)) else local_parts(location, config.models)
    if out.exists() and any(map(out.samefile, originals)):
        raise BadInput(f"--out {out} is the model to be read, and would be lost. Name another file.")
    room = room_on(resolve_targets(config, options)[0])
    choice = choose_model(source, config.models, options.layers, room)
    print(*choice.notices, sep="\n", end="\n" * bool(choice.notices))
    if options.header:
        _write_header(choice, out)
    elif not isinstance(choice.maker, Header | DefaultShape):
        raise BadInput(
            f"{spec} has weights already. Write twin:{spec} for random ones, or add --header for none."
        )
    else:
        with showing_progress() as show, writing_in(out.parent):
            write_model(choice, out, show)
        print(f"Wrote {out}: {format_size(out.stat().st_size)}, with random weights.")
        if choice.weights == "twin":
            print("It has all of the original's metadata. To share a private model, use --header.")
    return 0


def _write_header(choice: ModelChoice, out: Path) -> None:
    if not isinstance(choice.maker, Header):
        raise BadInput("Every perfbisect has the default model. Leave out --header, or name another.")
    with writing_in(out.parent):
        write_whole(out, b"".join(without_notes(choice.maker).encoded()))
    print(f"Wrote {out}: {format_size(out.stat().st_size)}, with no weights and no path.")
    print("Anyone can run it as --model twin:FILE. To attach it to an issue, zip it first.")


def _check_out(out: Path, is_header: bool) -> None:
    """Only what could be made again from the new file, or from its own source, is overwritten."""
    if out.is_dir():
        raise BadInput(f"--out {out} is a folder. Name a file, such as {out / 'model.gguf'}.")
    if out.is_symlink():
        raise BadInput(f"--out {out} is a link, which would be lost. Name the file that it should lead to.")
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    with suppress(BadInput):
        header = header_of([out], with_weights=False) if out.is_file() else None
        if header and weights_of(header) != "trained" and holds_only(header, out) == is_header:
            return
    raise BadInput(f"--out {out} exists, and would be lost. Delete it, or name another file.")
