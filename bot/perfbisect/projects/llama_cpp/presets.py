"""A router's preset file, as the flags of one model's server."""

import configparser
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.flags import Flag
from perfbisect.projects.llama_cpp.server_flags import STATES
from perfbisect.projects.llama_cpp.server_parser import ServerSource
from perfbisect.projects.pasted import file_name

_MAX_FILE = 1 << 20
_SHARED, _TOP = "*", "default"  # llama.cpp files what comes before any section under the second
_QUOTED = re.compile(r"""^(["'])(.*)\1$""")
_OF_THE_ROUTER = ("version", "load-on-startup", "stop-timeout")


def read_preset_file(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_FILE:
            raise BadInput(f"{path.name} is over 1 MiB, which is too large for a preset file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read {path.name}: {error.strerror}. Check its permissions.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path.name} is not UTF-8 text. Save it with the UTF-8 encoding.") from error


def preset_flags(text: str, model: str | None, source: ServerSource) -> tuple[list[Flag], str]:
    """Of the section that `model` names, or else of the first. Also a notice."""
    presets = _presets(text)
    if not any(presets.values()):
        raise BadInput("The preset file holds no settings.")
    shared = presets.pop(_SHARED, {})
    wanted = file_name(model or "").lower().removesuffix(".gguf")
    matching = (
        name
        for name, keys in presets.items()
        if wanted and any(wanted in each.lower() for each in (name, keys.get("model", ""), keys.get("m", "")))
    )
    chosen = next(matching, next(iter(presets), _SHARED))
    others = ", ".join(f"[{name}]" for name in presets if name != chosen)
    notice = f"The server runs with the preset [{chosen}], and not as a router."
    notice += f" For one of {others}, name its model with --model, or put it first." * bool(others)
    flags = [flag for keys in (shared, presets.get(chosen, {})) for flag in flags_of(keys, source)]
    return list({flag.name: flag for flag in flags}.values()), notice


def _presets(text: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes=";#", strict=False, interpolation=None, default_section=""
    )
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        # To configparser, an indented line goes on with the value above it.
        parser.read_string("\n".join([f"[{_TOP}]", *map(str.strip, text.splitlines())]))
    except configparser.ParsingError as error:
        number = error.errors[0][0] - 1
        raise BadInput(f"Line {number} of the preset file is neither [NAME] nor KEY = VALUE.") from error
    presets = {
        name.strip(): {key: value for key, value in parser[name].items() if key.lower() not in _OF_THE_ROUTER}
        for name in parser.sections()
    }
    return {name: keys for name, keys in presets.items() if keys or name != _TOP}


def flags_of(keys: Mapping[str, str], source: ServerSource) -> Iterator[Flag]:
    """A key is any spelling of a flag without its hyphens, or its variable."""
    by_variable = {option.variable: name for name, option in reversed([*source.options.items()])}
    for key, value in keys.items():
        spellings = f"--{key.lower()}", f"-{key}", f"-{key.lower()}", by_variable.get(key.upper())
        known, value = (name for name in spellings if name in source.options), _QUOTED.sub(r"\2", value)
        option = source.options.get(name := next(known, None) or f"--{key}")
        if not option or option.takes_a_value:
            yield Flag(option.names[0] if option else name, [value])
        elif names := option.opposite if STATES.get(value.lower()) == "off" else option.names:
            yield Flag(names[-1], [])
