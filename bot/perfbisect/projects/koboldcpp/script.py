"""The options that one version of koboldcpp.py declares. The script is parsed, never run."""

import ast
import contextlib
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from perfbisect.errors import Broken

SCRIPT = "koboldcpp.py"


@dataclass(frozen=True)
class ScriptOption:
    choices: tuple[str, ...]  # empty: any value, or a list that only running the script would give
    default: object
    nargs: object
    variable: str | None  # the environment variable that gives its default
    largest: int | None  # of a number that the script limits

    def takes(self, value: str) -> bool:
        if self.largest is not None and value.isdecimal():
            return int(value) <= self.largest
        return not self.choices or value in self.choices


ScriptOptions = Mapping[str, ScriptOption]  # under each spelling


@lru_cache(maxsize=32)
def declared_options(source: str) -> ScriptOptions:
    try:
        with warnings.catch_warnings(action="ignore"):  # about its string escapes
            module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise Broken(f"{SCRIPT} is not valid Python ({error})") from error
    options: dict[str, ScriptOption] = {}
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "add_argument":
            keywords = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
            choices = keywords.get("choices")
            listed = tuple(map(str, choices)) if isinstance(choices, list | tuple) else ()
            option = ScriptOption(
                listed, keywords.get("default"), keywords.get("nargs"), _variable(call), _largest(call)
            )
            options |= {str(_literal(name)): option for name in call.args}
    return options


def _variable(call: ast.Call) -> str | None:
    default = "".join(ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "default")
    read = re.search(r"(?:getenv|environ\.get)\('(\w+)'", default)
    return read[1] if read else None


def _largest(call: ast.Call) -> int | None:
    limits = re.search(r"type=check_range\(int, -?\d+, (\d+)\)", ast.unparse(call))
    return int(limits[1]) if limits else None


def _literal(node: ast.expr) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None
