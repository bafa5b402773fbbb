"""A user's flags and .kcpps files, reduced to known settings.

Such a file can run shell code and open the server to the world, so KoboldCpp never sees it.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.projects.koboldcpp.known import BACKEND_FLAGS, CUDA_FLAGS, SWITCHES, VALUED

_MAX_FILE = 16 * 1024 * 1024  # a template may embed a story
_FILE_ENDINGS = (".kcpps", ".kcppt")
_SECRET = ("--password", "--adminpassword", "--hordekey")
_VALUED_BY_FLAG = {flag: name for name, setting in VALUED.items() for flag in setting.flags}
_SWITCH_BY_SPELLING = {
    spelling: (name, state)
    for name, switch in SWITCHES.items()
    for state, spellings in (("on", switch.on), ("off", switch.off))
    for spelling in spellings
}


@dataclass
class Wishes:
    settings: dict[str, str] = field(default_factory=dict)  # a switch is "on" or "off"
    backend_flags: list[str] = field(default_factory=list)
    device: str | None = None  # named after the backend's flag
    # Names only: a value may be a secret.
    dropped_flags: list[str] = field(default_factory=list)
    dropped_keys: list[str] = field(default_factory=list)
    dropped_words: bool = False


def read_wishes(args: Sequence[str]) -> Wishes:
    """Flags override files, and later ones earlier ones."""
    wishes = Wishes()
    flags = []
    for flag, values in _grouped(args):
        if flag == "--config":
            if len(values) != 1:
                raise BadInput("--config takes one .kcpps file.")
            _take_file(wishes, Path(values[0]).expanduser())
        else:
            flags.append((flag, values))
    for flag, values in flags:
        if not flag:
            wishes.dropped_words = True
        elif not _take(wishes, flag, values):
            wishes.dropped_flags.append(flag)
    # With a split, the number after --usecublas is the main GPU; without, it is the only one.
    if wishes.device and "tensor_split" in wishes.settings:
        if wishes.device != "0":
            wishes.settings.setdefault("maingpu", wishes.device)
        wishes.device = None
    return wishes


def _grouped(args: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with its values. Words that belong to no flag come under the empty one."""
    flag = ""
    values: list[str] = []
    for word in args:
        if flag in (*_SECRET, "--config") and not values:
            values.append(word)
        elif re.match(r"--?[A-Za-z]", word):
            yield from [(flag, values)] if flag or values else []
            flag, *values = word.split("=", 1)
        elif word.lower().endswith(_FILE_ENDINGS) and (values or flag not in ("--baseconfig", "--onready")):
            yield "--config", [word]
        elif word.lower().endswith(".gguf") or flag == "--config":
            yield "", [word]
        else:
            values.append(word)
    yield from [(flag, values)] if flag or values else []


def _take(wishes: Wishes, flag: str, values: Sequence[str]) -> bool:
    """Whether the flag is a known one."""
    if flag in BACKEND_FLAGS:
        wishes.backend_flags.append(flag)
        for word in values:
            _take_backend_word(wishes, flag, word)
    elif flag in _SWITCH_BY_SPELLING:
        if values:
            raise BadInput(f"{flag} takes no value. Remove what follows it.")
        name, state = _SWITCH_BY_SPELLING[flag]
        wishes.settings[name] = state
    elif flag in _VALUED_BY_FLAG:
        name = _VALUED_BY_FLAG[flag]
        setting = VALUED[name]
        text = " ".join(values) or setting.bare
        text = " ".join(re.split(r"[,/ ]+", text)) if name == "tensor_split" else text
        if not re.fullmatch(setting.pattern, text):
            raise BadInput(
                f"{flag} has a value that KoboldCpp does not take. Write it like {flag} {setting.example}."
            )
        wishes.settings[name] = text
        if text in setting.unset:
            del wishes.settings[name]
    else:
        return False
    return True


def _take_backend_word(wishes: Wishes, flag: str, word: str) -> None:
    if re.fullmatch(r"\d{1,2}", word):
        wishes.device = f"{wishes.device},{word}" if wishes.device and flag == "--usevulkan" else word
    elif flag in CUDA_FLAGS and word in _SWITCH_BY_SPELLING:
        name, state = _SWITCH_BY_SPELLING[word]
        wishes.settings[name] = state
    elif flag in CUDA_FLAGS and word == "rowsplit":
        wishes.settings["splitmode"] = "row"
    elif flag not in CUDA_FLAGS or word not in ("normal", "all"):
        words = "mmq, nommq, rowsplit, lowvram, normal, all or " if flag in CUDA_FLAGS else ""
        raise BadInput(f"{flag} is followed by an unknown word. It takes {words}a GPU's number.")


def _take_file(wishes: Wishes, path: Path) -> None:
    saved = _load(path)
    for key, value in saved.items():
        flag = f"--{key}"
        if value is False and key in ("flashattention", "useswa"):
            # Saved when these were off by default; KoboldCpp too keeps them off for such a file.
            name, _ = _SWITCH_BY_SPELLING[flag]
            if SWITCHES[name].off[0].removeprefix("--") not in saved:
                wishes.settings[name] = "off"
        elif value is None or value is False or value in ("", []) or (key, value) == ("splitmode", "layer"):
            continue
        else:
            values = [] if value is True else map(str, value if isinstance(value, list) else [value])
            try:
                known = _take(wishes, flag, list(values))
            except BadInput as error:
                raise BadInput(f"In {path.name}: {error}") from error
            if not known and value and re.fullmatch(r"\w{1,40}", key):
                wishes.dropped_keys.append(key)


def _load(path: Path) -> dict[str, object]:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE:
            raise BadInput(f"{path.name} is not a file of at most {_MAX_FILE >> 20} MiB. Check its path.")
        saved = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path.name}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path.name} is not JSON ({error}). Save it again from KoboldCpp's launcher."
        ) from error
    if not isinstance(saved, dict):
        raise BadInput(f"{path.name} holds no settings. Save it again from KoboldCpp's launcher.")
    return saved
