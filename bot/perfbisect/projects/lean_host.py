"""What the C and C++ files that a lean build leaves out define. It is read from their unindented lines."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

_DEFINITION = re.compile(
    r"^(?!static |using |typedef |namespace |(?:struct|class|enum) [\w :]+[{;])(?=\w)[^;(){}=\n]*?"
    r"((?:\w+::)*(?:~?\w+|operator\W+?)) *(\(|=|;|\[|\{)",
    re.MULTILINE,
)
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>\n]*>|\[abi:\w+\]")
_CLASS_SYMBOL = re.compile(r"(vtable|VTT|typeinfo|typeinfo name) for (.*)")


class Definitions:
    """Which host files define a symbol."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        """`texts` holds the source of each file, by its path."""
        self._functions: dict[str, set[str]] = defaultdict(set)
        self._variables: dict[str, set[str]] = defaultdict(set)
        self._classes: dict[str, set[str]] = defaultdict(set)
        for path, text in texts.items():
            for name, is_function in _defined_in(text):
                definitions = self._functions if is_function else self._variables
                definitions[name].add(path)
                self._classes[name.rpartition("::")[0]].add(path)

    def of_code(self, demangled: str) -> set[str]:
        """Return the files that define this function or vtable."""
        if symbol := _CLASS_SYMBOL.fullmatch(_without_template_arguments(demangled)):
            return self._classes[symbol[2]] if symbol[1] == "vtable" else set()
        return self._functions[_bare_name(demangled)]

    def of_data(self, demangled: str) -> set[str]:
        """Return the files that define this variable. No placeholder could notice that it is read."""
        if symbol := _CLASS_SYMBOL.fullmatch(_without_template_arguments(demangled)):
            return set() if symbol[1] == "vtable" else self._classes[symbol[2]]
        return self._variables[_bare_name(demangled)]


@lru_cache(maxsize=1024)  # Most files are the same from build to build.
def _defined_in(text: str) -> frozenset[tuple[str, bool]]:
    """Return each name that a file may define, and whether it is a function's."""
    namespaces = set(re.findall(r"^namespace ([\w:]+)", text, re.MULTILINE))
    unindented = "\n".join(re.findall(r"^\w.*", text, re.MULTILINE))
    names = set()
    for name, following in _DEFINITION.findall(_without_template_arguments(unindented)):
        for full_name in [name, *(f"{namespace}::{name}" for namespace in namespaces)]:
            names.add((full_name, following == "("))
    return frozenset(names)


def _without_template_arguments(text: str) -> str:
    while _TEMPLATE_ARGUMENTS.search(text):
        text = _TEMPLATE_ARGUMENTS.sub("", text)
    return text


def _bare_name(demangled: str) -> str:
    """Return a symbol's name without its return type and its arguments."""
    return _without_template_arguments(demangled).partition("(")[0].rpartition(" ")[2]
