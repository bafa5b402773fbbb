"""A user's flags and .kcpps files, reduced to known settings.

Such a file can run shell code and open the server to the world, so KoboldCpp never sees it.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.flags import SECRET_FLAGS, Flag, split_flags
from perfbisect.projects.koboldcpp.known import BACKEND_FLAGS, CUDA_FLAGS, SWITCHES, VALUED
from perfbisect.projects.names import SETTINGS_FILES
from perfbisect.system.secrets import note_secrets

_MAX_FILE = 16 * 1024 * 1024  # a template may embed a story
_TAKE_ANY_WORD = (*SECRET_FLAGS, "--config", "--baseconfig", "--onready")
_VALUED_BY_FLAG = {flag: name for name, setting in VALUED.items() for flag in setting.flags}
_SWITCH_BY_SPELLING = {
    spelling: (name, state)
    for name, switch in SWITCHES.items()
    for state, spellings in (("on", switch.on), ("off", switch.off))
    for spelling in spellings
}


@dataclass
class UserSettings:
    settings: dict[str, str] = field(default_factory=dict)  # a switch is "on" or "off"
    backend_flags: list[str] = field(default_factory=list)
    device: str | None = None  # named after the backend's flag
    models: list[str] = field(default_factory=list)  # that a settings file names
    # Names only: a value may be a secret.
    dropped_flags: list[str] = field(default_factory=list)
    dropped_keys: list[str] = field(default_factory=list)
    dropped_words: bool = False


def read_settings(args: Sequence[str]) -> UserSettings:
    """Flags override files, and later ones earlier ones."""
    given = UserSettings()
    flags = [_without_files(given, flag) for flag in split_flags(args)]
    for flag, values in flags:
        if flag not in ("", "--config") and not _take(given, flag, values):
            given.dropped_flags.append(flag)
    # With a split, the number after --usecublas is the main GPU; without, it is the only one.
    if given.device and "tensor_split" in given.settings:
        if given.device != "0":
            given.settings.setdefault("maingpu", given.device)
        given.device = None
    return given


def _without_files(given: UserSettings, flag: Flag) -> tuple[str, list[str]]:
    """A settings file or a model may stand anywhere, so after a flag too. Takes in the settings files."""
    own = int(flag.attached or flag.name in _TAKE_ANY_WORD)
    values = flag.values[:own]
    if flag.name == "--config":
        if not values:
            raise BadInput("--config takes one .kcpps file.")
        _take_file(given, Path(values[0]).expanduser())
    for word in flag.values[own:]:
        if word.lower().endswith(SETTINGS_FILES):
            _take_file(given, Path(word).expanduser())
        elif word.lower().endswith(".gguf") or flag.name in ("", "--config"):
            given.dropped_words = True
        else:
            values.append(word)
    return flag.name, values


def _take(given: UserSettings, flag: str, values: Sequence[str]) -> bool:
    """Whether the flag is a known one."""
    if flag in BACKEND_FLAGS:
        given.backend_flags.append(flag)
        for word in values:
            _take_backend_word(given, flag, word)
    elif flag in _SWITCH_BY_SPELLING:
        if values:
            raise BadInput(f"{flag} takes no value. Remove what follows it.")
        name, state = _SWITCH_BY_SPELLING[flag]
        given.settings[name] = state
    elif flag in _VALUED_BY_FLAG:
        name = _VALUED_BY_FLAG[flag]
        setting = VALUED[name]
        text = " ".join(values) or setting.bare
        text = " ".join(re.split(r"[,/ ]+", text)) if name == "tensor_split" else text
        if not re.fullmatch(setting.pattern, text):
            raise BadInput(
                f"{flag} has a value that KoboldCpp does not take. Write it like {flag} {setting.example}."
            )
        given.settings[name] = text
        if text in setting.unset:
            del given.settings[name]
    else:
        # --hordeconfig is followed by a model's name, two limits, the key and a worker's name.
        secret = values[3:4] if flag == "--hordeconfig" else values[:1] if flag in SECRET_FLAGS else ()
        note_secrets([{"password": value} for value in secret])
        return False
    return True


def _take_backend_word(given: UserSettings, flag: str, word: str) -> None:
    if re.fullmatch(r"\d{1,2}", word):
        given.device = f"{given.device},{word}" if given.device and flag == "--usevulkan" else word
    elif flag in CUDA_FLAGS and word in _SWITCH_BY_SPELLING:
        name, state = _SWITCH_BY_SPELLING[word]
        given.settings[name] = state
    elif flag in CUDA_FLAGS and word == "rowsplit":
        given.settings["splitmode"] = "row"
    elif flag not in CUDA_FLAGS or word not in ("normal", "all"):
        words = "mmq, nommq, rowsplit, lowvram, normal, all or " if flag in CUDA_FLAGS else ""
        raise BadInput(f"{flag} is followed by an unknown word. It takes {words}a GPU's number.")


def _take_file(given: UserSettings, path: Path) -> None:
    saved = _load(path)
    given.models += [x for key in ("model_param", "model") if isinstance(x := saved.get(key), str) and x][:1]
    for key, value in saved.items():
        flag = f"--{key}"
        flag = flag if flag in _VALUED_BY_FLAG else flag.replace("_", "-")  # as argparse names its keys
        if value is False and key in ("flashattention", "useswa"):
            # Saved when these were off by default; KoboldCpp too keeps them off for such a file.
            name, _ = _SWITCH_BY_SPELLING[flag]
            if SWITCHES[name].off[0].removeprefix("--") not in saved:
                given.settings[name] = "off"
        elif value is None or value is False or value in ("", []) or (key, value) == ("splitmode", "layer"):
            continue
        else:
            values = [] if value is True else map(str, value if isinstance(value, list) else [value])
            try:
                known = _take(given, flag, list(values))
            except BadInput as error:
                raise BadInput(f"In {path.name}: {error}") from error
            if not known and value and re.fullmatch(r"\w{1,40}", key):
                given.dropped_keys.append(key)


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
