"""A user's flags and .kcpps files, reduced to known settings, with notices of all that is left out.

Such a file can run shell code and open the server to the world, so KoboldCpp never sees it.
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.flags import Flag, split_flags
from perfbisect.machine.targets import Target
from perfbisect.projects.koboldcpp.flag_table import (
    CUDA_FLAG,
    KOBOLDCPP_FLAGS,
    BackendFlag,
    SettingFlag,
    SwitchFlag,
    ValuedFlag,
)
from perfbisect.projects.koboldcpp.script import usual_spelling
from perfbisect.projects.names import SECRET_FLAGS, SETTINGS_FILES
from perfbisect.projects.pasted import file_here
from perfbisect.quantities import first_few
from perfbisect.system.files import read_input
from perfbisect.system.secrets import note_secrets

_LARGEST_FILE = 16 << 20  # a template may embed a story
# The word after one of these is its value, even if it looks like a model or a settings file.
_TAKE_ANY_WORD = (*SECRET_FLAGS, "--config", "--baseconfig", "--onready")
# A file that was saved when these were off by default keeps them off, in KoboldCpp too.
_ONCE_OFF_BY_DEFAULT = ("flashattention", "useswa")
_MOST_NAMED_KEYS = 12
_WHY_LEFT_OUT = "perfbisect runs its own server, and passes on only what shapes a text model's speed"


@dataclass
class UserSettings:
    """What the user's arguments ask for."""

    converses: bool = False  # they are for --workload chat or --replay
    settings: dict[str, str] = field(default_factory=dict)  # a switch is "on" or "off"
    backend_flags: dict[str, BackendFlag] = field(default_factory=dict)  # by the user's spelling
    device: str | None = None  # the number after the backend's flag
    models: list[str] = field(default_factory=list)  # those that a settings file names
    # Only names are kept of what is left out, since a value may be a secret.
    dropped_flags: list[str] = field(default_factory=list)
    dropped_keys: list[str] = field(default_factory=list)
    dropped_words: bool = False


def read_settings(args: Sequence[str], *, converses: bool = False) -> UserSettings:
    """Read the user's arguments. Flags override files, and later ones override earlier ones."""
    given = UserSettings(converses)
    flags = [_take_files(given, flag) for flag in split_flags(args)]
    for name, values, _ in flags:
        if name not in ("", "--config") and not _take_flag(given, name, values):
            given.dropped_flags.append(name)
    # With a split, the number after --usecublas is the main GPU. Without one, it is the only GPU.
    if given.device and "tensor_split" in given.settings:
        if given.device != "0":
            given.settings.setdefault("maingpu", given.device)
        given.device = None
    return given


def _take_files(given: UserSettings, flag: Flag) -> Flag:
    """Read the settings files that follow a flag, and return the flag without them and without models."""
    row = KOBOLDCPP_FLAGS.find(flag.name)
    names_file = isinstance(row, ValuedFlag) and row.names_file
    own_values = 1 if flag.attached or flag.name in _TAKE_ANY_WORD or names_file else 0
    values = flag.values[:own_values]
    if flag.name == "--config":
        if not values:
            raise BadInput("--config takes one .kcpps file.")
        _take_file(given, Path(values[0]).expanduser())
    for word in flag.values[own_values:]:
        if word.lower().endswith(SETTINGS_FILES):
            _take_file(given, Path(word).expanduser())
        elif word.lower().endswith(".gguf") or flag.name in ("", "--config"):
            given.dropped_words = True
        else:
            values.append(word)
    return Flag(flag.name, values)


def _take_flag(given: UserSettings, flag: str, values: Sequence[str]) -> bool:
    """Record a flag that names a setting or a backend. Return False for any other."""
    row = KOBOLDCPP_FLAGS.find(flag)
    if isinstance(row, SettingFlag) and row.for_conversations and not given.converses:
        return False
    if isinstance(row, ValuedFlag) and row.names_file:
        file = file_here(" ".join(values))
        if not file:
            return False
        given.settings[row.setting] = str(file)
    elif isinstance(row, BackendFlag):
        given.backend_flags[flag] = row
        for word in values:
            _take_backend_word(given, flag, word)
    elif isinstance(row, SwitchFlag):
        if values:
            raise BadInput(f"{flag} takes no value. Remove what follows it.")
        given.settings[row.setting] = row.state
    elif isinstance(row, ValuedFlag):
        _take_value(given, flag, row, " ".join(values) or row.bare)
    else:
        _note_secret(flag, values)
        return False
    return True


def _take_value(given: UserSettings, flag: str, row: ValuedFlag, value: str) -> None:
    if row.setting == "tensor_split":
        value = re.sub(r"[,/ ]+", " ", value)
    if not re.fullmatch(row.values, value):
        raise BadInput(
            f"{flag} has a value that KoboldCpp does not take. Write it like {flag} {row.example}."
        )
    if value in row.unset:
        given.settings.pop(row.setting, None)
    else:
        given.settings[row.setting] = value


def _take_backend_word(given: UserSettings, flag: str, word: str) -> None:
    switch = KOBOLDCPP_FLAGS.find(word)
    if re.fullmatch(r"\d{1,2}", word):
        given.device = f"{given.device},{word}" if given.device and flag == "--usevulkan" else word
    elif KOBOLDCPP_FLAGS.name_of(flag) != CUDA_FLAG:
        raise BadInput(f"{flag} is followed by an unknown word. It takes a GPU's number.")
    elif isinstance(switch, SwitchFlag):
        given.settings[switch.setting] = switch.state
    elif word == "rowsplit":
        given.settings["splitmode"] = "row"
    elif word not in ("normal", "all"):
        raise BadInput(
            f"{flag} is followed by an unknown word. "
            "It takes mmq, nommq, rowsplit, lowvram, normal, all or a GPU's number."
        )


def _note_secret(flag: str, values: Sequence[str]) -> None:
    """Have the secret in a flag that is left out masked in all that perfbisect writes."""
    secrets: Sequence[str] = ()
    if flag == "--hordeconfig":
        secrets = values[3:4]  # it is followed by a model's name, two limits, the key and a worker's name
    elif flag in SECRET_FLAGS:
        secrets = values[:1]
    note_secrets([{"password": secret} for secret in secrets])


def _take_file(given: UserSettings, path: Path) -> None:
    saved = _load(path)
    for key in ("model_param", "model"):
        model = saved.get(key)
        if model and isinstance(model, str):
            given.models.append(model)
            break
    for key in saved:
        try:
            _take_key(given, key, saved)
        except BadInput as error:
            raise BadInput(f"In {path.name}: {error}") from error


def _take_key(given: UserSettings, key: str, saved: Mapping[str, object]) -> None:
    value = saved[key]
    flag = f"--{key}"
    if flag not in KOBOLDCPP_FLAGS:
        flag = flag.replace("_", "-")  # argparse puts underscores in its keys
    if value is False and key in _ONCE_OFF_BY_DEFAULT:
        setting = KOBOLDCPP_FLAGS[flag].setting
        key_that_turns_it_off = KOBOLDCPP_FLAGS.switch_spellings(setting, "off")[0].removeprefix("--")
        if key_that_turns_it_off not in saved:
            given.settings[setting] = "off"
        return
    if value is None or value is False or value in ("", []) or (key, value) == ("splitmode", "layer"):
        return
    if value is True:
        values = []
    elif isinstance(value, list):
        values = [str(item) for item in value]
    else:
        values = [str(value)]
    if not _take_flag(given, flag, values) and value and re.fullmatch(r"\w{1,40}", key):
        given.dropped_keys.append(key)


def _load(path: Path) -> dict[str, object]:
    try:
        # It is read again for each workload, which a pipe would not allow.
        if not path.is_file():
            raise BadInput(f"{path.name} is not a file. Check its path.")
        saved = json.loads(read_input(path, "settings file", _LARGEST_FILE))
    except OSError as error:
        raise BadInput(f"Cannot read {path.name}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path.name} is not JSON ({error}). Save it again from KoboldCpp's launcher."
        ) from error
    if not isinstance(saved, dict):
        raise BadInput(f"{path.name} holds no settings. Save it again from KoboldCpp's launcher.")
    return saved


def check_dropped_flags(given: UserSettings, declared: Collection[str]) -> None:
    """Raise `BadInput` for a flag that no end of the range declares, which is a typo or an abbreviation."""
    for flag in given.dropped_flags:
        if flag in declared or flag in KOBOLDCPP_FLAGS:
            continue
        longer = [name for name in declared if name.startswith(flag)]
        near = longer or difflib.get_close_matches(flag, declared, 1)
        advice = f"Did you mean {near[0]}?" if near else "Leave it out."
        raise BadInput(
            f"koboldcpp.py has no {flag.split()[0]} in this range, and flags must be whole. {advice}"
        )


def dropped_notices(given: UserSettings) -> list[str]:
    """Return notices of the flags, keys and words that never reach koboldcpp.py."""
    notices = []
    dropped = {*given.dropped_flags, *(f"--{key}" for key in given.dropped_keys)}
    for row in KOBOLDCPP_FLAGS.rows:
        if not (row.cannot_show and dropped.intersection(row.spellings)):
            continue
        notice = f"{row.name} is not passed on, so this run cannot show a change in {row.cannot_show}."
        if isinstance(row, SettingFlag):
            notice += " It needs its file on this machine, and --workload chat or --replay."
        notices.append(notice)
    if given.dropped_flags:
        notices.append(f"Left out {', '.join(dict.fromkeys(given.dropped_flags))}: {_WHY_LEFT_OUT}.")
    # The list may be cut, so the well-known keys come first.
    keys = sorted(set(given.dropped_keys), key=lambda key: (f"--{key}" not in KOBOLDCPP_FLAGS, key))
    if keys:
        named = first_few(keys, _MOST_NAMED_KEYS)
        notices.append(f"Left out the settings file's {named}: {_WHY_LEFT_OUT}.")
    if given.dropped_words:
        notices.append("Left out words that belong to no flag. Name the model with --model, before the --.")
    return notices


def means_something(name: str, target: Target) -> bool:
    """Return whether a setting has any effect on the target's backend."""
    backends = KOBOLDCPP_FLAGS.setting(name).only_on
    return not backends or target.backend in backends


def target_notices(given: UserSettings, target: Target) -> list[str]:
    """Return notices of the choices that the target makes in the user's place."""
    notices = []
    foreign = [flag for flag, row in given.backend_flags.items() if target.backend not in row.backends]
    for name, value in given.settings.items():
        if not means_something(name, target):
            foreign.append(" ".join(usual_spelling(name, value)))
    if foreign:
        names = ", ".join(dict.fromkeys(foreign))
        notices.append(f"Left out {names}: target {target.name} uses the {target.backend} backend.")
    names_the_only_gpu = len(target.gpus) == 1 and given.device == "0"
    if given.device and target.backend != "cpu" and not names_the_only_gpu:
        notices.append(f"Left out the choice of GPU {given.device}. Make it with --devices {given.device}.")
    return notices
