"""The /perfbisect comment: finding it in a workflow's event, and reading it as people really type it."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from markdown_it import MarkdownIt
from markdown_it.token import Token

from perfbisect.errors import BadInput
from perfbisect.github.actions import variable
from perfbisect.github_client import GitHubClient
from perfbisect.inputs.mentions import split_range
from perfbisect.options import SYNTAX, Syntax, plain_choice, read_options
from perfbisect.sought import SYMPTOMS
from perfbisect.system.secrets import shown_command

ACCEPT = "--accept"
USAGE = """\
/perfbisect GOOD BAD [--target NAME]... [--model NAME] [options] [-- WORKLOAD ARGS]
/perfbisect BAD [the same options]
/perfbisect compare A B [the same options]
/perfbisect check [FULL_HASH] [the same options]
/perfbisect
/perfbisect cancel
/perfbisect help

Options: --find slower|faster|failure|output|fix, --metric NAME, --workload bench|server|chat|embeddings|ops,
--replay NAME, --prompt-tokens N, --gen-tokens N, --concurrency N, --request NAME, --layers N, --budget 2h,
--fresh, --explain, --sweep, --first, --full-launches
Models: NAME, twin:NAME, or generated:FAMILY[-QUANT], such as generated:moe-q4_k_m"""

_MAX_COMMENT = 20_000
_MAX_COMMAND = 1000
_MAX_TOKENS = 131_072
_COMMAND_LINE = re.compile(r" {0,3}/perfbisect(?![^\s:])\:?(.*)", re.IGNORECASE)
_QUOTING_BLOCKS = ("fence", "code_block", "blockquote_open", "html_block")
# This HTML can quote or hide text within a paragraph, or across several.
_QUOTING_HTML = re.compile(r"<(blockquote|pre|code)\b.*?(</\1>|$)|<!--.*?(-->|$)", re.IGNORECASE | re.DOTALL)
_TYPOGRAPHY = str.maketrans(
    {"\r": "\n", "\xa0": " ", "\u202f": " ", "—": "--", "–": "--", "−": "-", "…": "..."}
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("\u200b\u200e\u200f\ufeff", "")
)
_VERSION = re.compile(r"[\w#][\w#./:+~^() -]{0,199}", re.ASCII)
_METRIC = re.compile(r"\w[\w .,:@+=/()\[\]-]{0,299}")
_OPTIONS = {flag: syntax for flag, syntax in SYNTAX.items() if "comment" in syntax.uses}
_OPTIONS[ACCEPT] = Syntax({"comment"}, "the commits of a pull request that the bot has listed", "CODE")


@dataclass(frozen=True)
class Trigger:
    """The comment that started this workflow run."""

    repository: str
    issue: int
    comment: int
    asker: str
    body: str
    written_at: str | None = None
    was_edited: bool = False  # It changed after it was relayed.

    def dispatch_inputs(self) -> dict[str, str]:
        """Return what another repository needs to find the comment. Its text is never sent on."""
        return {"issue": str(self.issue), "comment": str(self.comment), "digest": _digest(self.body)}


def read_event() -> dict[str, Any]:
    """Return the event that started this workflow run."""
    event: dict[str, Any] = json.loads(Path(variable("GITHUB_EVENT_PATH")).read_bytes())
    return event


def direct_trigger(event: dict[str, Any]) -> Trigger | None:
    """Return the comment of an issue_comment event, or None unless a person has just written a command."""
    if event.get("action") != "created" or "comment" not in event:
        return None
    return _trigger_from(event["comment"], event["repository"]["full_name"], event["issue"]["number"])


def relayed_trigger(event: dict[str, Any], api: GitHubClient, repository: str) -> Trigger | None:
    """Fetch the comment that a workflow_dispatch event points at. Nothing but the pointer is believed."""
    inputs = event.get("inputs") or {}
    issue = str(inputs.get("issue"))
    comment_id = str(inputs.get("comment"))
    if not (issue.isdecimal() and comment_id.isdecimal()):
        raise BadInput("Only the relay starts this workflow. Write a /perfbisect comment instead.")

    def fetch() -> Trigger | None:
        comment = api.send("GET", f"/repos/{repository}/issues/comments/{comment_id}")
        if not comment["issue_url"].endswith(f"/issues/{issue}"):
            raise BadInput(f"Comment {comment_id} is not on issue {issue}.")
        if _digest(comment["body"]) == inputs.get("digest"):
            return _trigger_from(comment, repository, int(issue))
        return Trigger(repository, int(issue), comment["id"], comment["user"]["login"], "", was_edited=True)

    return api.call(fetch)


def _trigger_from(comment: dict[str, Any], repository: str, issue: int) -> Trigger | None:
    user = comment.get("user")
    body = comment.get("body") or ""
    if not user or user.get("type") == "Bot" or command_line(body) is None:
        return None
    return Trigger(repository, issue, comment["id"], user["login"], body, comment.get("created_at"))


def _digest(body: str) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


@dataclass
class Command:
    """What a comment asks for. A switch among its options has the value ""."""

    verb: Literal["run", "compare", "check", "cancel", "help", "suggest"]
    ends: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    args: list[str] = field(default_factory=list)

    def as_comment(self, more_options: Mapping[str, str] | None = None) -> str:
        """Return the comment that asks for this command, with any more options."""
        words = ["/perfbisect"]
        if self.verb != "run":
            words.append(self.verb)
        words += self.ends
        for target in self.targets:
            words += ["--target", target]
        for option, value in {**self.options, **(more_options or {})}.items():
            words.append(option)
            if value:
                words.append(value)
        if self.args:
            words += ["--", *self.args]
        return shown_command(words)


def command_line(body: str) -> str | None:
    """Return what follows /perfbisect on the first line that starts with it, or None if no line does.

    A line that Markdown shows as a quotation or as code is just text.
    """
    text = body[:_MAX_COMMENT].replace("\r\n", "\n").translate(_TYPOGRAPHY)
    quoted = _quoted_line_numbers(text)
    # Each line of quoted HTML becomes an x, so that the other lines keep their numbers.
    visible = _QUOTING_HTML.sub(lambda html: re.sub(".+", "x", html[0]), text)
    for number, line in enumerate(visible.split("\n")):
        match = _COMMAND_LINE.match(line)
        if match and number not in quoted:
            return match[1]
    return None


def _quoted_line_numbers(text: str) -> set[int]:
    quoted: set[int] = set()
    for block in MarkdownIt().parse(text):
        if not block.map:
            continue
        first, end = block.map
        if block.type in _QUOTING_BLOCKS:
            quoted.update(range(first, end))
        elif _has_command_as_code(block):
            # A paragraph's first line cannot start inside the code that the paragraph holds.
            quoted.update(range(first + 1, end))
    return quoted


def _has_command_as_code(paragraph: Token) -> bool:
    parts = paragraph.children or []
    return any(part.type == "code_inline" and "/perfbisect" in part.content.lower() for part in parts)


def parse_command(body: str) -> Command:
    """Return the command in a comment, or raise `BadInput` with the cause."""
    line = command_line(body) or ""
    if len(body) > _MAX_COMMENT or len(line) > _MAX_COMMAND:
        raise BadInput(
            f"The command may have {_MAX_COMMAND} characters and its comment {_MAX_COMMENT}. "
            "Put logs in a comment of their own."
        )
    try:
        words = shlex.split(line.replace("`", ""))
    except ValueError as error:
        raise BadInput(f"Cannot read the command: {error}. Put other text on a later line.") from error
    if not words:
        return Command("suggest")
    match words[0].lower().rstrip(".!"):
        case "help" | "--help" | "-h":
            return Command("help")
        case "cancel":
            return Command("cancel")
        case "compare" | "check" | "run" as verb:
            command = Command(verb)
            _read_words(command, words[1:])
        case _:
            command = Command("run")
            _read_words(command, words)
    _check_form(command)
    return command


def choose(what: str, typed: str, known: Iterable[str]) -> str:
    """Return the name among `known` that was typed, whatever its capitals, or raise `BadInput`."""
    names = list(known)
    if typed in names:
        return typed
    by_lower_case = {name.lower(): name for name in names}
    if typed.lower() in by_lower_case:
        return by_lower_case[typed.lower()]
    message = f"There is no {what} {typed!r}."
    if nearest := get_close_matches(typed.lower(), by_lower_case, n=1):
        message += f" Did you mean {by_lower_case[nearest[0]]}?"
    if not names:
        raise BadInput(f"{message} The config names none.")
    raise BadInput(f"{message} The choices are: {', '.join(names)}.")


def _read_words(command: Command, words: list[str]) -> None:
    while words:
        word = words.pop(0)
        if word == "--":
            command.args = words
            return
        if word.startswith("-"):
            _read_option(command, word, words)
        else:
            command.ends += _versions_in(word.rstrip(".,"))


def _versions_in(word: str) -> list[str]:
    versions = [version for version in split_range(word) or [word] if version]
    for version in versions:
        if not _VERSION.fullmatch(version):
            raise BadInput(f"{version!r} is not a version. Write a hash, a tag, a branch or a build number.")
    return versions


def _read_option(command: Command, word: str, later_words: list[str]) -> None:
    """Add an option to the command, and take its value from `later_words` if it stands apart."""
    typed, _, value = word.partition("=")
    try:
        option = choose("option", typed, _OPTIONS)
    except BadInput as error:
        raise BadInput(f"{error} Workload arguments go after a lone --.") from error
    if not _OPTIONS[option].value:
        if value:
            raise BadInput(f"{option} takes no value.")
        command.options[option] = ""
        return
    if not value and later_words and not later_words[0].startswith("-"):
        value = later_words.pop(0)
    if not value:
        raise BadInput(f"{option} needs a value.")
    if option == "--target":
        command.targets += value.strip(",").split(",")
    elif option in command.options:
        raise BadInput(f"{option} is given twice. Keep one, or write two comments.")
    else:
        command.options[option] = _checked_value(option, value)


def _checked_value(option: str, value: str) -> str:
    if option == ACCEPT:
        return value
    if SYNTAX[option].choices:
        return choose(f"value of {option}", plain_choice(value), SYNTAX[option].choices)
    if option == "--metric" and not _METRIC.fullmatch(value):
        raise BadInput(f"{value!r} is not the name of a metric, such as tg128.")
    if option.endswith("-tokens") and not (re.fullmatch("[0-9]+", value) and int(value) <= _MAX_TOKENS):
        raise BadInput(f"{option} takes a whole number up to {_MAX_TOKENS}, not {value!r}.")
    read_options({option: value})  # This refuses what the command line would.
    return value


def _check_form(command: Command) -> None:
    count = len(command.ends)
    for option in ("--first", "--full-launches"):
        if option in command.options and command.verb in ("check", "compare"):
            raise BadInput(f"{option} is for a bisect, and not for {command.verb}. Leave it out.")
    if command.verb == "check":
        if count > 1 or "--find" in command.options:
            raise BadInput("check takes no --find, and no version but the pull request's head.")
        return
    fewest = 2 if command.verb == "compare" else 1
    if not fewest <= count <= 2:
        found = f"found {count}: {', '.join(command.ends)}" if count else "found none"
        raise BadInput(f"Name two versions, the good one first ({found}). Put other text on a later line.")
    if command.verb == "compare" and command.options.get("--find") in SYMPTOMS:
        raise BadInput(
            f"compare measures speed. For --find {command.options['--find']}, leave out `compare`."
        )
    if command.verb == "compare" and "--explain" in command.options:
        raise BadInput("--explain needs a culprit, and compare looks for none. Leave it out.")
