"""Tell the user what became of the flags that do not reach koboldcpp.py."""

import difflib
from collections.abc import Collection, Iterator

from perfbisect.errors import BadInput
from perfbisect.machine.targets import Target
from perfbisect.projects.koboldcpp.known import BACKEND_FLAGS
from perfbisect.projects.koboldcpp.spelling import plainly
from perfbisect.projects.koboldcpp.user_settings import UserSettings

# Worth a notice and no more, even in a range that is older than they are.
_NEVER_MEANT = (
    *("--launch", "--port", "--host", "--remotetunnel", "--onready", "--ssl", "--model"),
    *("--password", "--adminpassword", "--hordekey", "--benchmark", "--quiet", "--multiuser"),
)
_CANNOT_SHOW = {
    "--draftmodel": "speculative decoding",
    "--mmproj": "reading images",
    "--sdmodel": "making images",
    "--useclblast": "CLBlast",
    "--noavx2": "the build for old processors",
}
_MOST_NAMED = 12


def dropped_notices(
    given: UserSettings, used: Collection[str], declared: Collection[str], target: Target
) -> Iterator[str]:
    """Raises `BadInput` for a flag that no end of the range declares: a typo, or an abbreviation."""
    for flag in given.dropped_flags:
        if flag not in declared and flag not in (*_NEVER_MEANT, *_CANNOT_SHOW):
            longer = [name for name in declared if name.startswith(flag)]
            near = longer or difflib.get_close_matches(flag, declared, 1)
            fix = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise BadInput(
                f"koboldcpp.py has no {flag.split()[0]} in this range, and flags must be whole. {fix}"
            )
    dropped = {*given.dropped_flags, *(f"--{key}" for key in given.dropped_keys)}
    for flag in filter(dropped.__contains__, _CANNOT_SHOW):
        yield f"{flag} is not passed on, so this run cannot show a change in {_CANNOT_SHOW[flag]}."
    reason = "perfbisect runs its own server, and passes on only what shapes a text model's speed"
    if given.dropped_flags:
        yield f"Left out {', '.join(dict.fromkeys(given.dropped_flags))}: {reason}."
    if keys := sorted(set(given.dropped_keys), key=lambda key: (f"--{key}" not in _NEVER_MEANT, key)):
        more = f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
        yield f"Left out the settings file's {', '.join(keys[:_MOST_NAMED])}{more}: {reason}."
    if given.dropped_words:
        yield "Left out words that belong to no flag. Name the model with --model, before the --."
    foreign = [flag for flag in given.backend_flags if target.backend not in BACKEND_FLAGS[flag]]
    foreign += [" ".join(plainly(name, value)) for name, value in given.settings.items() if name not in used]
    if foreign:
        names = ", ".join(dict.fromkeys(foreign))
        yield f"Left out {names}: target {target.name} uses the {target.backend} backend."
    if given.device and target.backend != "cpu" and (len(target.gpus), given.device) != (1, "0"):
        yield f"Left out the choice of GPU {given.device}. Make it with --devices {given.device}."
