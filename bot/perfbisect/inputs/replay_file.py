"""Reads the file of --replay: requests as JSON or as curl commands, in the forms that people save them in.

No message quotes the file, since its text is private and its commands may hold keys.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.inputs.curl_command import is_curl, request_of_curl
from perfbisect.inputs.replay_request import (
    BadRequest,
    RecordedRequest,
    checked_request,
    decode_body,
    decode_json,
    inferred_route,
    measurable_route,
)
from perfbisect.inputs.shell_words import BadCommand, read_pipeline
from perfbisect.system.files import TooLarge, read_input, read_limited

__all__ = ["LIMITS", "MAX_BYTES", "MAX_REQUESTS", "RecordedRequest", "as_line", "read_replay"]

MAX_BYTES = 64 * 2**20
MAX_REQUESTS = 1000
_SIZE = f"{MAX_BYTES // 2**20} MiB"
LIMITS = f"up to {MAX_REQUESTS} requests and {_SIZE}"
# This bounds the time that a file of anything else takes.
_MOST_OTHER_ENTRIES = 20 * MAX_REQUESTS

_BETWEEN_ENTRIES = re.compile(r"[\s,;\ufeff\u200b\x1a\x1e]*+")
_FENCE = re.compile(r"(```+|~~~+)[ \w+=.\"-]*+(?=\n|\Z)")
_ANY_FENCE = re.compile(r"\n[ \t]*+(```|~~~)")
_COMMENT = re.compile(r"(#(?! *curl\b)|//|::|@?rem |@echo |---)[^\n]*", re.IGNORECASE)
_PROMPT = (
    r"(?:[$%>❯] +|& +|PS [^>\n]{0,200}> *|[A-Za-z]:\\[^>\n]{0,200}> *|(?:\([\w.-]+\) )?[^\s{]{1,200}[$#] +)?"
)
_FOLDER = r"(?:time +|sudo +|[\w/\\:.]{0,200}[/\\])?"
_CURL = re.compile(rf"{_PROMPT}{_FOLDER}(?=curl(\.exe)?\s)", re.IGNORECASE)
# A script has these around its curl commands.
_OTHER_COMMAND = re.compile(rf"{_PROMPT}(?=(cat|echo|export|set|sleep)\b|\w+=|\$env:)")
_START_OF_A_LIST = re.compile(r"\[(?=\s*[{\]])")
_LINE = re.compile(r"[^\n]*")


def read_replay(path: Path) -> list[RecordedRequest]:
    """Return the requests of a file in their order, or raise `BadInput`."""
    # A pipe could keep us waiting for ever, and could not be read again to resume a run.
    with suppress(OSError):  # Reading it will say what is wrong.
        if path.is_fifo() or path.is_char_device():
            raise BadInput(f"{path} is a pipe or a device. Save the requests in a file of up to {_SIZE}.")
    requests = _Reader(path).read()
    if not requests:
        raise BadInput(f"{path} holds no request. `perfbisect record` makes such a file.")
    return requests


def as_line(request: RecordedRequest) -> bytes:
    """Return a request as one line of a replay file: its bare body, if that says which route it is for."""
    entry = request.body
    if inferred_route(entry) != request.route or _is_batch_entry(entry):
        entry = {
            "custom_id": f"request-{request.line}",
            "method": "POST",
            "url": request.route,
            "body": entry,
        }
    return json.dumps(entry, ensure_ascii=False).encode() + b"\n"


def _is_batch_entry(entry: object) -> bool:
    return isinstance(entry, dict) and "body" in entry


class _Reader:
    """Goes through a file once. An entry is a JSON value, a command, or a line that says nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        content = read_input(path, "replay file", MAX_BYTES)
        self._bytes_left = MAX_BYTES - len(content)
        self._text = self._decoded(content)
        self._position = 0
        self._line = 1
        self._requests: list[RecordedRequest] = []
        self._is_in_prose = bool(_ANY_FENCE.search("\n" + self._text))
        self._line_of_open_list: int | None = None

    def _decoded(self, content: bytes) -> str:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        try:
            text = content.decode()
        except UnicodeDecodeError as error:
            position = error.start
        else:
            position = content.find(b"\0")
            if position < 0:
                return text
        line = content.count(b"\n", 0, position) + 1
        raise self._error(line, "This is not UTF-8 text. Save the file with the UTF-8 encoding.")

    def _error(self, line: int, problem: str) -> BadInput:
        return BadInput(f"{self._path}, line {line}: {problem}")

    def read(self) -> list[RecordedRequest]:
        for _ in range(MAX_REQUESTS + _MOST_OTHER_ENTRIES):
            self._skip(_BETWEEN_ENTRIES)
            if self._position == len(self._text):
                if self._line_of_open_list:
                    raise self._error(self._line_of_open_list, "The list is cut off: it has no closing ].")
                return self._requests
            line = self._line
            try:
                self._read_entry()
            except (BadRequest, BadCommand) as error:
                raise self._error(line, str(error)) from None
        raise self._error(self._line, "Too many lines are no requests. Keep only the requests.")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        """Move past a pattern if it comes next, and tell whether it did."""
        found = pattern.match(self._text, self._position)
        if found:
            self._move_to(found.end())
        return found is not None

    def _next_is(self, start: str) -> bool:
        return self._text.startswith(start, self._position)

    def _read_entry(self) -> None:
        if self._next_is("{"):
            self._read_json()
        elif not self._line_of_open_list and self._skip(_START_OF_A_LIST):
            self._line_of_open_list = self._line
        elif self._line_of_open_list and self._next_is("]"):
            self._line_of_open_list = None
            self._move_to(self._position + 1)
        elif self._skip(_FENCE):
            self._is_in_prose = not self._is_in_prose
        elif self._skip(_CURL):
            self._read_command()
        elif self._is_in_prose:
            self._skip_prose()
        elif self._skip(_OTHER_COMMAND):
            self._read_command()
        elif self._next_is("data:") or self._next_is("event:") or self._next_is("HTTP/"):
            raise BadRequest("This is a server's response. Keep only the requests.")
        elif not self._skip(_COMMENT):
            raise BadRequest(
                'This is neither a JSON object, such as {"messages": [...]}, nor a curl command.'
            )

    def _skip_prose(self) -> None:
        start = self._position
        self._skip(_LINE)
        line = self._text[start : self._position]
        if "curl " in line and re.search(" (-d|--data|--json)", line):  # Its request would be lost unnoticed.
            raise BadRequest("This curl command is inside other text. Start its line with curl.")

    def _read_json(self) -> None:
        entry, end = decode_json(self._text, self._position)
        if isinstance(entry, dict) and _is_batch_entry(entry):
            url = entry.get("url")
            if url is not None and not isinstance(url, str):
                raise BadRequest("The field url must be a text, such as /v1/chat/completions.")
            route = measurable_route(url) if url else None
            if str(entry.get("method", "POST")).upper() != "POST":
                raise BadRequest("The method must be POST.")
            self._add(route, entry["body"])
        else:
            self._add(None, entry)
        self._move_to(end)

    def _read_command(self) -> None:
        pipeline = read_pipeline(self._text, self._position)
        if any(map(is_curl, pipeline.stages)):
            route, body = request_of_curl(pipeline, self._read_beside)
            self._add(route, decode_body(body))
        elif any("curl" in word for words in pipeline.stages for word in words):
            raise BadRequest("This curl command is inside another command. Start its line with curl.")
        self._move_to(pipeline.end)

    def _add(self, route: str | None, body: object) -> None:
        if len(self._requests) == MAX_REQUESTS:
            raise BadRequest(f"A replay file may hold {LIMITS}. Take out the rest.")
        self._requests.append(checked_request(self._line, route, body))

    def _read_beside(self, name: str) -> str:
        """Return the text of curl's @FILE. The command may be a stranger's, so it reaches no other folder."""
        folder = self._path.parent.resolve()
        try:
            path = (folder / name.replace("\\", "/")).resolve()
            if not path.is_relative_to(folder):
                raise BadRequest("The file after @ must be in the folder of the replay file.")
            if not path.is_file():
                raise BadRequest("The file after @ is not in the folder of the replay file. Put it there.")
            content = read_limited(path, self._bytes_left)
            self._bytes_left -= len(content)
            return content.decode()
        except TooLarge:
            raise BadRequest(f"With the file after @, the requests are over {_SIZE}.") from None
        except UnicodeDecodeError:
            raise BadRequest("The file after @ is not UTF-8 text. Save it with that encoding.") from None
        except (OSError, RuntimeError, ValueError):  # The last two are a loop of links and a bad name.
            raise BadRequest("The file after @ cannot be read.") from None
