"""Checks one request to a server before it is recorded or replayed: its route, its fields and its media.

No message quotes a request, since its text is private.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfbisect.system.secrets import names_a_key

_TEXT_OR_LIST = (str, list)
_PROMPT = (str, list, dict)  # llama-server also takes tokens, and text with images.
# A request to each route needs one of these fields, with a value of one of these types.
_MAIN_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "/v1/chat/completions": {"messages": (list,)},
    "/v1/completions": {"prompt": _PROMPT},
    "/v1/embeddings": {"input": _PROMPT, "content": _PROMPT},
    "/v1/responses": {"input": _TEXT_OR_LIST},
    "/v1/messages": {"messages": (list,)},
    "/completion": {"prompt": _PROMPT},
    "/infill": {"input_prefix": _TEXT_OR_LIST, "input_suffix": _TEXT_OR_LIST},
    "/embedding": {"input": _PROMPT, "content": _PROMPT},
    "/v1/rerank": {"documents": (list,), "texts": (list,)},
    "/api/v1/generate": {"prompt": (str,)},
    "/api/extra/generate/stream": {"prompt": (str,)},
}
ROUTES = tuple(_MAIN_FIELDS)
# A path ends in one of these, after any prefix of a proxy. The first that fits counts.
_ROUTE_BY_ENDING = {
    "/chat/completions": "/v1/chat/completions",
    "/v1/completion": "/v1/completions",
    **{route: route for route in ROUTES},
    "/completions": "/v1/completions",  # This is all that KoboldCpp has, and llama-server does the same work.
    "/api/extra/embeddings": "/v1/embeddings",
    "/embeddings": "/embedding",
    "/responses": "/v1/responses",
    "/messages": "/v1/messages",
    "/rerank": "/v1/rerank",
    "/reranking": "/v1/rerank",
    "/api/latest/generate": "/api/v1/generate",
}
_KNOWN_IDLE_PATH = re.compile(
    r"(/v1)?/(models|health|props|metrics|tokenize|detokenize|apply-template|slots)(?=(/\d+)?$)"
)

_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_length")
_OPTIONAL_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_LENGTHS, "n", "seed", "temperature", "top_k", "top_p"), (int, float)),
    **dict.fromkeys(("stream", "cache_prompt", "ignore_eos"), (bool,)),
    **dict.fromkeys(("stream_options", "response_format"), (dict,)),
    "tools": (list,),
    "grammar": (str,),
    "stop": _TEXT_OR_LIST,
}
_TYPE_NAMES = {str: "a text", list: "a list", dict: "an object", int: "a number", bool: "true or false"}

_OF_A_RESPONSE = {"choices", "usage", "timings", "results", "error", "response", "embedding", "object"}
_OF_KOBOLD = {"max_length", "max_context_length", "rep_pen", "genkey", "memory", "stop_sequence"}
_OF_RESPONSES = {"instructions", "max_output_tokens", "reasoning", "stream", "temperature", "text", "tools"}
_OF_ANTHROPIC = {"stop_sequences", "anthropic_version", "system"}

# What these fields hold is for the model, so an "api_key" in them is a word, such as a tool's parameter.
_FOR_THE_MODEL = {"messages", "input", "prompt", "logit_bias", "chat_template_kwargs"}
_FOR_THE_MODEL |= {"parameters", "input_schema", "schema", "json_schema"}
_NAME_OF_A_URL = re.compile(r"(url|base|server|endpoint|proxy)$", re.IGNORECASE)
_MEDIA_FIELDS = ("image_url", "audio_url", "video_url", "file_url", "input_audio", "input_video")
_MEDIA_LISTS = ("images", "audio", "multimodal_data", "image_data")
# llama-server downloads whatever starts with "http".
_ADDRESS = re.compile(r"\s*(http|file:|[a-z][a-z0-9+.-]{0,20}://)", re.IGNORECASE)
_DEEPEST = 100
_SURROGATE = re.compile("[\ud800-\udfff]")
TOO_DEEP = f"The request is nested more than {_DEEPEST} levels deep."


class BadRequest(Exception):
    """A request cannot be replayed. The message is whole sentences, and holds nothing of the request."""


@dataclass(frozen=True)
class RecordedRequest:
    """One request of a replay file. `route` is one of `ROUTES`."""

    line: int
    route: str
    body: Mapping[str, Any] = field(repr=False)


def route_of(url: str) -> str | None:
    """Return the route that a URL or a path leads to, or None if its work cannot be measured."""
    path = _path_of(url)
    for ending, route in _ROUTE_BY_ENDING.items():
        if path.endswith(ending):
            return route
    return None


def _path_of(url: str) -> str:
    return "/" + re.split(r"[?#]", url, maxsplit=1)[0].strip().strip("/")


def shown_route(url: str) -> str | None:
    """Return a name for the path of a URL, if it is a known one. Any other may hold a key."""
    idle_path = _KNOWN_IDLE_PATH.search(_path_of(url))
    return idle_path[0] if idle_path else route_of(url)


def measurable_route(url: str) -> str:
    """Return the route of a URL, or raise `BadRequest`."""
    if route := route_of(url):
        return route
    name = shown_route(url) or "this URL"
    raise BadRequest(
        f"A request to {name} cannot be measured. Take it out. The routes are {', '.join(ROUTES)}."
    )


def inferred_route(body: Mapping[str, Any]) -> str | None:
    """Return the route that the fields of a body speak for, or None if they fit none."""
    if "messages" in body:
        return "/v1/messages" if _is_for_anthropic(body) else "/v1/chat/completions"
    if "input_prefix" in body or "input_suffix" in body:
        return "/infill"
    if "prompt" in body:
        if "n_predict" in body:
            return "/completion"
        if "max_tokens" not in body and body.keys() & _OF_KOBOLD:
            return "/api/v1/generate"
        return "/v1/completions"
    if "query" in body:
        return "/v1/rerank"
    if "input" in body:
        has_messages = any("role" in item or "type" in item for item in _objects_among(body["input"]))
        return "/v1/responses" if has_messages or body.keys() & _OF_RESPONSES else "/v1/embeddings"
    if "content" in body and not body.keys() & {"role", "stop"}:
        return "/embedding"
    return None


def _is_for_anthropic(body: Mapping[str, Any]) -> bool:
    if body.keys() & _OF_ANTHROPIC:
        return True
    if any("input_schema" in tool for tool in _objects_among(body.get("tools"))):
        return True
    for message in _objects_among(body["messages"]):
        for part in _objects_among(message.get("content")):
            if part.get("type") in ("tool_use", "tool_result", "image", "thinking"):
                return True
    return False


def _objects_among(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def checked_request(line: int, route: str | None, body: object) -> RecordedRequest:
    """Return a request without any key, or raise `BadRequest`. With no route, its fields choose one."""
    if not isinstance(body, dict):
        raise BadRequest('A request must be a JSON object, such as {"messages": [...]}.')
    _check_values(body, depth=1)
    if _is_response(body):
        raise BadRequest("This is a server's response. Keep only the requests.")
    route = route or inferred_route(body)
    if route is None and "role" in body:
        raise BadRequest('This is one message. A request holds them all, as in {"messages": [...]}.')
    if route is None:
        raise BadRequest("This is no request: it has no messages, prompt, input, content or query.")
    _check_types(route, body)
    if any(_ADDRESS.match(media) for media in _media_in(body)):
        raise BadRequest(
            "An image or other media is given by its address, which the server would fetch at each launch. "
            "Put it into the request, as a data: URI."
        )
    return RecordedRequest(line, route, _without_keys(body))


def _is_response(body: Mapping[str, Any]) -> bool:
    if "tokens_predicted" in body:  # llama-server's own response repeats the prompt.
        return True
    # Some clients ask for "usage" in a request.
    return bool(body.keys() & _OF_A_RESPONSE) and inferred_route(body) in (None, "/embedding")


def _check_values(value: object, depth: int) -> None:
    """Refuse what Python reads as JSON and a server does not."""
    if isinstance(value, dict | list):
        if depth > _DEEPEST:
            raise BadRequest(TOO_DEEP)
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            _check_values(child, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise BadRequest("A number is NaN or infinite, which JSON does not allow.")
    elif isinstance(value, str) and _SURROGATE.search(value):
        raise BadRequest("A text has half a character: a \\ud800 to \\udfff without its pair.")


def _check_types(route: str, body: Mapping[str, Any]) -> None:
    main_fields = _MAIN_FIELDS[route]
    if all(body.get(name) in (None, []) for name in main_fields):
        raise BadRequest(f"A request to {route} needs {' or '.join(main_fields)}, which is missing or empty.")
    for name, types in (main_fields | _OPTIONAL_FIELDS).items():
        if body.get(name) is not None and type(body[name]) not in types:
            allowed = " or ".join(_TYPE_NAMES[each] for each in types if each in _TYPE_NAMES)
            raise BadRequest(f"The field {name} must be {allowed}.")
    if "messages" in main_fields:
        for number, message in enumerate(body["messages"], start=1):
            if not isinstance(message, dict) or not isinstance(message.get("role"), str):
                raise BadRequest(f"Message {number} must be an object with a role.")
            if "content" not in message and message["role"] != "assistant":  # That one may only call tools.
                raise BadRequest(f"Message {number} has no content.")
            content = message.get("content")
            is_list_of_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
            if not (content is None or isinstance(content, str) or is_list_of_parts):
                raise BadRequest(f"The content of message {number} must be a text or a list of objects.")


def _media_in(body: Mapping[str, Any]) -> Iterator[str]:
    """Yield the data or the address of each image, sound and video."""
    for holder in _holders_of_media(body):
        found = [holder.get(name) for name in _MEDIA_FIELDS]
        if isinstance(holder.get("source"), dict):
            found.append(holder["source"])
        for name in _MEDIA_LISTS:
            if isinstance(holder.get(name), list):
                found += holder[name]
        for media in found:
            values = [media.get("url"), media.get("data")] if isinstance(media, dict) else [media]
            yield from (value for value in values if isinstance(value, str))


def _holders_of_media(value: object) -> Iterator[Mapping[str, Any]]:
    """Yield a body, its messages and their parts. The arguments of a tool call are only text."""
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                yield from _holders_of_media(item)
    elif isinstance(value, dict) and value.get("type") != "tool_use":
        yield value
        for name in ("messages", "input", "prompt", "content", "output", "system"):
            yield from _holders_of_media(value.get(name))


def _without_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if name in _FOR_THE_MODEL:
            kept[name] = item
        elif not _may_hold_a_key(name, item):
            kept[name] = _without_keys(item)
    return kept


def _may_hold_a_key(name: str, value: object) -> bool:
    # A client may send its own settings along, such as the URL that it was given.
    if _NAME_OF_A_URL.search(name) and isinstance(value, str):
        return "@" in value or "?" in value
    return names_a_key(name)


def decode_json(text: str, start: int = 0) -> tuple[object, int]:
    """Return the JSON value that starts there, and its end. Raise `BadRequest` if there is none."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise BadRequest(_json_problem(error, start)) from None
    except RecursionError:
        raise BadRequest(TOO_DEEP) from None
    except ValueError:
        raise BadRequest("A number has too many digits.") from None


def _json_problem(error: json.JSONDecodeError, start: int) -> str:
    rest = error.doc[error.pos :]
    if not rest.strip() or error.msg.startswith("Unterminated"):
        return "The request is cut off. Complete it, or take it out."
    if rest.startswith("\n"):
        problem = "A text is cut off, or has a line break that must be written as \\n"
    elif rest.startswith(tuple("'‘’“”")):
        problem = 'JSON takes only straight double quotes, as in "text"'
    elif rest.startswith(("}", "]")) and error.doc[start : error.pos].rstrip().endswith(","):
        problem = "JSON allows no comma after the last item"
    else:
        problem = error.msg.removesuffix(" at")
    lines_down = error.doc.count("\n", start, error.pos)
    place = f"its line {lines_down + 1}, column {error.colno}" if lines_down else f"column {error.colno}"
    return f"The request is not valid JSON at {place}. {problem}."


def decode_body(text: str) -> object:
    """Return the value of a text that is one JSON value and no more, or raise `BadRequest`."""
    text = text.removeprefix("\ufeff").strip()
    body, end = decode_json(text)
    if end < len(text):
        raise BadRequest("The request is not valid JSON, since more follows its end.")
    return body
