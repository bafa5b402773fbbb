"""Settings as the command line of one version of koboldcpp.py."""

from collections.abc import Mapping, Sequence

from perfbisect.errors import Broken
from perfbisect.machine.targets import Target
from perfbisect.projects.koboldcpp.known import CUDA_FLAGS, SWITCHES, VALUED
from perfbisect.projects.koboldcpp.script import ScriptOptions

_CACHE_TYPE_NUMBERS = {"q8_0": "1", "q4_0": "2", "bf16": "3"}


def command_line(settings: Mapping[str, str], options: ScriptOptions, target: Target) -> list[str]:
    """Raises `Broken` for a setting that this version lacks."""
    spelled = [_backend_flag(options, target)]
    if target.backend == "vulkan":
        # The two backends' flags exclude each other, so the words of --usecublas are out of reach.
        options = {flag: option for flag, option in options.items() if flag not in CUDA_FLAGS}
    for name, value in settings.items():
        words = spell(name, value, options)
        # Without a split, a number after --usecublas would hide the other GPUs.
        if name == "maingpu" and words == (CUDA_FLAGS[0], value) and "tensor_split" not in settings:
            words = None
        # Versions that cannot choose their split still have to be measured: one of them changed it.
        if words is None and name != "splitmode":
            raise Broken(f"koboldcpp.py has no {' '.join(plainly(name, value))}")
        spelled.append(words or ())
    return joined(spelled)


def joined(spelled: Sequence[tuple[str, ...]]) -> list[str]:
    """--usecublas comes once, with all its words: a second would replace the first."""
    cuda = [word for words in spelled if words[:1] == CUDA_FLAGS[:1] for word in words]
    others = [word for words in spelled if words[:1] != CUDA_FLAGS[:1] for word in words]
    return [*dict.fromkeys(cuda), *others]


def spell(name: str, value: str, options: ScriptOptions) -> tuple[str, ...] | None:
    """Empty if this version does it by default. None if it cannot do it."""
    if name in SWITCHES:
        switch = SWITCHES[name]
        wanted, opposite = (switch.on, switch.off) if value == "on" else (switch.off, switch.on)
        return _first_known(wanted, options) or (
            () if value == "off" or _first_known(opposite, options) else None
        )
    if flag := _first_known(VALUED[name].flags, options):
        value = _CACHE_TYPE_NUMBERS.get(value, value) if name == "quantkv" else value
        return (*flag, *_values(name, value)) if options[flag[0]].takes(value) else None
    if name == "splitmode" and (rows := _first_known(["rowsplit"], options)):
        return {"row": rows, "layer": ()}.get(value)
    return _first_known([value], options) if name == "maingpu" else None


def plainly(name: str, value: str) -> tuple[str, ...]:
    """A setting in the spelling that most versions share."""
    if name in SWITCHES:
        spellings = SWITCHES[name].on if value == "on" else SWITCHES[name].off
        return spellings[:1] if spellings[0].startswith("-") else (CUDA_FLAGS[0], spellings[0])
    if (name, value) == ("splitmode", "row"):
        return CUDA_FLAGS[0], "rowsplit"
    return VALUED[name].flags[0], *_values(name, value)


def _values(name: str, value: str) -> list[str]:
    return value.split() if name in ("tensor_split", "ropeconfig") else [value]


def _first_known(spellings: Sequence[str], options: ScriptOptions) -> tuple[str, ...] | None:
    cuda = options.get(CUDA_FLAGS[0])
    for spelling in spellings:
        if spelling.startswith("-") and spelling in options:
            return (spelling,)
        if cuda and spelling in cuda.choices:
            return CUDA_FLAGS[0], spelling
    return None


def _backend_flag(options: ScriptOptions, target: Target) -> tuple[str, ...]:
    """Always named, since newer versions would choose one themselves."""
    if target.backend == "metal":
        return ()
    spellings = {"cpu": ("--usecpu", "--noblas"), "vulkan": ("--usevulkan",)}.get(target.backend, CUDA_FLAGS)
    flag = _first_known(spellings, options)
    if not flag:
        raise Broken(f"koboldcpp.py has no {spellings[0]}")
    if target.backend == "cpu":
        return flag
    if target.backend != "vulkan":
        # Some versions take the flag with no word after it for no flag at all.
        return _first_known(["normal"], options) or flag
    # Before v1.68, KoboldCpp overwrites GGML_VK_VISIBLE_DEVICES with what follows the flag, or else with 0.
    if options[flag[0]].nargs == "?":
        if len(target.visible) > 1:
            raise Broken("koboldcpp.py can use only one Vulkan device")
    elif any(len(device) > 1 for device in target.visible):
        return flag  # it would read 10 as 1 and 0; the variable says it right
    return *flag, *target.visible
