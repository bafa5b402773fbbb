"""Finds the route and the body of the request that a curl command sends. Its headers are dropped."""

import re
from collections.abc import Callable, Iterator

from perfbisect.inputs.replay_request import BadRequest, measurable_route
from perfbisect.inputs.shell_words import UNKNOWN, Pipeline, as_windows_argument

_DATA_FLAGS = ("-d", "--data", "--data-ascii", "--data-binary", "--data-raw", "--json")
# The value of these could pass for the URL. The last four are the shell's.
_OTHER_FLAGS_WITH_A_VALUE = (
    *(f"-{letter}" for letter in "AbcCDeEFHKmoTuUwxXyYz"),
    *("--url", "--request", "--header", "--user", "--user-agent", "--referer", "--cookie", "--cookie-jar"),
    *("--output", "--write-out", "--dump-header", "--proxy", "--proxy-user", "--noproxy", "--resolve"),
    *("--cacert", "--cert", "--key", "--oauth2-bearer", "--unix-socket", "--form"),
    *("<", "<<<", ">", ">>"),
)
_WITH_A_VALUE = {*_DATA_FLAGS, *_OTHER_FLAGS_WITH_A_VALUE}
_URL_WITHOUT_A_ROUTE = re.compile(rf"{UNKNOWN}[^/]*/?")
# Windows PowerShell drops the quotes of an argument, so people put a backslash before each.
_ESCAPED_QUOTES = re.compile(r'\s*\{\s*\\"')


def is_curl(words: list[str]) -> bool:
    """Tell whether the words of a command start curl."""
    return bool(words) and words[0].lower() in ("curl", "curl.exe")


def request_of_curl(pipeline: Pipeline, read_file: Callable[[str], str]) -> tuple[str | None, str]:
    """Return the route, or None if a variable hides it, and the text of the body."""
    words = next(filter(is_curl, pipeline.stages))
    arguments = list(_arguments(words[1:]))
    urls = [value for flag, value in arguments if flag in ("", "--url")]
    if not urls:
        raise BadRequest("The curl command has no URL.")
    # The others are values of flags that are not known here.
    url = max(urls, key=lambda word: ("://" in word, "/" in word, UNKNOWN in word))
    route = None if _URL_WITHOUT_A_ROUTE.fullmatch(url) else measurable_route(url)

    bodies = [(flag, value) for flag, value in arguments if flag in _DATA_FLAGS]
    if len(bodies) != 1:
        raise BadRequest("The curl command must send one JSON body, with -d, --data or --json.")
    flag, body = bodies[0]
    if body == "@-":
        body = _standard_input(pipeline, dict(arguments))
    if UNKNOWN in body:
        raise BadRequest("The body uses a variable or a command of the shell. Write its value in its place.")
    if body.startswith("@") and flag != "--data-raw":
        return route, read_file(body[1:])
    if _ESCAPED_QUOTES.match(body):
        return route, as_windows_argument(body)
    return route, body


def _arguments(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag that has a value, with that value. An operand comes with the flag ""."""
    remaining = iter(words)
    for word in remaining:
        if word in _WITH_A_VALUE:
            yield word, next(remaining, "")
        elif word.startswith("--"):
            flag, _, value = word.partition("=")
            if flag in _WITH_A_VALUE:
                yield flag, value
        elif word.startswith("-"):
            # Short flags may share a word, as in -sSd BODY and -XPOST.
            for position, letter in enumerate(word[1:], start=2):
                if f"-{letter}" in _WITH_A_VALUE:
                    yield f"-{letter}", word[position:] or next(remaining, "")
                    break
        elif not re.match(r"\d?>", word):
            yield "", word


def _standard_input(pipeline: Pipeline, arguments: dict[str, str]) -> str:
    """Return what curl reads for @-: the text itself, or @ and the name of a file."""
    if pipeline.heredoc is not None:
        return pipeline.heredoc
    if "<<<" in arguments:
        return arguments["<<<"]
    if "<" in arguments:
        return "@" + arguments["<"]
    match pipeline.stages:
        case [["echo", *_, text], following, *_] if is_curl(following):
            return text
        case [["cat", name], following, *_] if is_curl(following):
            return "@" + name
    raise BadRequest("The curl command reads its body from a pipe. Put the body itself after -d.")
