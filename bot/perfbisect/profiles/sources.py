"""From a profile's names to their source."""

import re
from collections.abc import Collection, Iterator, Sequence

from perfbisect.git.repository import Repository
from perfbisect.git.source_code import definitions, files_named
from perfbisect.profiles.names import stem
from perfbisect.result import Source


def sources(
    repository: Repository, commit: str, names: Sequence[str], inputs: Collection[str]
) -> dict[str, Source]:
    """`inputs` are the files that the build read, if known. No link is better than one to a namesake."""
    candidates = {name: list(_places(name)) for name in names}
    functions = {place for places in candidates.values() for place in places if place.isidentifier()}
    defined, found = definitions(repository, commit, functions), {}
    for name, places in candidates.items():
        for place in places:
            every = defined[place] if place in defined else files_named(repository, commit, place)
            if own := [each for each in every if each.path in inputs] or every:
                if len({each.path for each in own}) == 1:
                    found[name] = max(own, key=lambda each: each.lines)  # the others are mostly stubs
                break
    return found


def function_name(name: str) -> str:
    return stem(name).rpartition("::")[2]


def _places(name: str) -> Iterator[str]:
    """Functions and files, the likeliest first."""
    if not re.fullmatch(r"[A-Z\d_ ]+", stem(name)):
        yield from filter(str.isidentifier, [function_name(name)])
        return
    # One of ggml's operations has a shader or a function of its name, or of the start of its name.
    words = stem(name).rpartition(" ")[2].lower().split("_")
    for length in range(len(words), 0, -1):
        yield "_".join(words[:length]) + ".comp"
        yield "_".join(["ggml_vk", *words[:length]])
