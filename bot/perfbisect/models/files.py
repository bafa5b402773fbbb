"""A model's files on this machine."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.models.header import Header, cut_short, merged, read_header

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_HUB_PAGE = re.compile(r"https?://[^/]+/([^/]+/[^/]+)/(?:blob|resolve)/main/([^?]+)")
# With what would follow each, had the user not left it out.
_PREFIXES = {
    "hf": r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:\w+)?",
    "generated": r"(dense|moe|hybrid)(-\w+)?",
    "twin": "",
}


def part_names(name: str) -> list[str]:
    split = _SPLIT.fullmatch(name)
    numbers = range(1, int(split[2]) + 1) if split else ()
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in numbers if split] or [name]


def stem(name: str) -> str:
    """Without the part's number."""
    split = _SPLIT.fullmatch(name)
    return split[1] if split else name.removesuffix(".gguf")


def local_parts(location: str, named: Mapping[str, str]) -> list[Path]:
    if "://" in location:
        page = _HUB_PAGE.match(location)
        spelling = f"hf:{page[1]}/{page[2]}" if page else "hf:OWNER/REPO/FILE.gguf"
        raise BadInput(f"A model cannot be a URL. Download it, or if it is on Hugging Face write {spelling}.")
    try:
        # Links stay as they are: llama.cpp finds a model's other parts by the first one's name.
        path = Path(location).expanduser().absolute()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise BadInput(f"Cannot read the model {location}: {error}. Check its path.") from error
    if is_folder:
        raise BadInput(f"The model {location} is a folder. Name a .gguf file.")
    if not is_file:
        names = f"a name under [models] ({', '.join(named)})" if named else "a name under [models]"
        raise BadInput(
            f"There is no model {location!r}.{_guess(location, named)} Give a .gguf file, {names}, "
            "hf:OWNER/REPO:QUANT, twin:MODEL or generated:SHAPE-QUANT, or leave --model out for the default."
        )
    parts = [path.with_name(name) for name in part_names(path.name)]
    for part in parts:
        if not part.is_file():
            raise BadInput(f"The split model lacks its part {part.name}. Put all parts in {part.parent}.")
    return parts


def header_of(parts: list[Path], *, with_weights: bool) -> Header:
    """`with_weights`: raise `BadInput` unless the files hold all of their tensors."""
    return merged(str(parts[0]), (_read(part, with_weights) for part in parts))


def holds_only(header: Header, path: Path) -> bool:
    return bool(header.tensors) and path.stat().st_size <= header.padded(header.length)


def _guess(location: str, named: Mapping[str, str]) -> str:
    prefix, colon, rest = location.partition(":")
    guesses = get_close_matches(location, named)
    guesses += (f"{each}:{rest}" for each in get_close_matches(prefix, _PREFIXES) if colon)
    guesses += (f"{each}:{location}" for each, form in _PREFIXES.items() if re.fullmatch(form, location))
    return f" Did you mean {guesses[0]}?" if guesses else ""


def _read(path: Path, with_weights: bool) -> Header:
    try:
        with path.open("rb") as file:
            header = read_header(str(path), lambda data, size: data + file.read(size - len(data)))
    except OSError as error:
        raise BadInput(f"Cannot read the model {path}: {error.strerror}.") from error
    if with_weights and path.stat().st_size < header.file_size:
        if holds_only(header, path):
            raise BadInput(f"The model {path} is only a header. For random weights, write twin:{path}.")
        raise cut_short(str(path))
    return header
