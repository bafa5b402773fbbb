"""The /perfbisect comment, as people really type it."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal

from markdown_it import MarkdownIt

from perfbisect.errors import BadInput
from perfbisect.inputs.addresses import split_range
from perfbisect.options import SYNTAX, Syntax, plain_choice, read_options
from perfbisect.system.secrets import shown_command

MAX_COMMENT = 20_000
MAX_COMMAND = 1000
MAX_TOKENS = 131_072
ACCEPT = "--accept"
USAGE = """\
/perfbisect GOOD BAD [--target NAME]... [--model NAME] [options] [-- WORKLOAD ARGS]
/perfbisect BAD [the same options]
/perfbisect compare A B [the same options]
/perfbisect check [FULL_HASH] [the same options]
/perfbisect
/perfbisect cancel
/perfbisect help

Options: --metric NAME, --find slower|faster, --workload bench|server|embeddings|ops, --prompt-tokens N,
--gen-tokens N, --concurrency N, --request NAME, --layers N, --budget 2h, --fresh, --explain, --sweep
Models: NAME, twin:NAME, or generated:SHAPE-QUANT, such as generated:moe-q4_k_m"""

_START = re.compile(r" {0,3}/perfbisect(?![^\s:])\:?(.*)", re.IGNORECASE)
_SET_APART = ("fence", "code_block", "blockquote_open", "html_block")
# What Markdown sets apart within a paragraph, or across several.
_ENCLOSED = re.compile(r"<(blockquote|pre|code)\b.*?(</\1>|$)|<!--.*?(-->|$)", re.IGNORECASE | re.DOTALL)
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


@dataclass
class Command:
    verb: Literal["run", "compare", "check", "cancel", "help", "suggest"]
    ends: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)  # a switch has the value ""
    args: list[str] = field(default_factory=list)

    def written(self, more: Mapping[str, str]) -> str:
        """The comment that asks for the same with `more` options."""
        options = [*(("--target", name) for name in self.targets), *{**self.options, **more}.items()]
        words = [*[self.verb] * (self.verb != "run"), *self.ends]
        words += [word for option in options for word in option if word]
        return shown_command(["/perfbisect", *words, *(["--", *self.args] if self.args else [])])


def command_line(body: str) -> str | None:
    """What follows /perfbisect on the first line that starts with it. Quoted or fenced, it is just text."""
    text = body[:MAX_COMMENT].replace("\r\n", "\n").translate(_TYPOGRAPHY)
    apart: set[int] = set()
    for block in MarkdownIt().parse(text):
        in_code = any(
            x.type == "code_inline" and "/perfbisect" in x.content.lower() for x in block.children or ()
        )
        if block.map and (block.type in _SET_APART or in_code):
            # A paragraph's first line cannot be inside the code that it holds.
            apart.update(range(block.map[0] + (block.type == "inline"), block.map[1]))
    lines = _ENCLOSED.sub(lambda found: re.sub(".+", "x", found[0]), text).split("\n")
    found = (_START.match(line) for number, line in enumerate(lines) if number not in apart)
    return next((match[1] for match in found if match), None)


def parse_command(body: str) -> Command:
    line = command_line(body) or ""
    if len(body) > MAX_COMMENT or len(line) > MAX_COMMAND:
        raise BadInput(
            f"The command may have {MAX_COMMAND} characters and its comment {MAX_COMMENT}. "
            "Put logs in a comment of their own."
        )
    try:
        words = shlex.split(line.replace("`", ""))
    except ValueError as error:
        raise BadInput(f"Cannot read the command: {error}. Put other text on a later line.") from error
    if not words:
        return Command("suggest")
    first = words[0].lower().rstrip(".!")
    if first in ("help", "--help", "-h"):
        return Command("help")
    if first == "cancel":
        return Command("cancel")
    command = Command("compare" if first == "compare" else "check" if first == "check" else "run")
    _read_words(command, words[first == command.verb :])
    if command.verb == "check":
        if command.ends[1:] or "--find" in command.options:
            raise BadInput("check takes no --find, and no version but the pull request's head.")
        return command
    if len(command.ends) not in ((2,) if command.verb == "compare" else (1, 2)):
        given = f"found {len(command.ends)}: {', '.join(command.ends)}" if command.ends else "found none"
        raise BadInput(f"Name two versions, the good one first ({given}). Put other text on a later line.")
    if command.verb == "compare" and "--explain" in command.options:
        raise BadInput("--explain needs a culprit, and compare looks for none. Leave it out.")
    return command


def choose(what: str, typed: str, known: Iterable[str]) -> str:
    """The name among `known` that was meant, whatever its capitals."""
    names = list(known)
    if typed in names:
        return typed
    lowered = {name.lower(): name for name in names}
    if typed.lower() in lowered:
        return lowered[typed.lower()]
    nearest = get_close_matches(typed.lower(), lowered, n=1)
    hint = f" Did you mean {lowered[nearest[0]]}?" if nearest else ""
    choices = f"The choices are: {', '.join(names)}." if names else "The config names none."
    raise BadInput(f"There is no {what} {typed!r}.{hint} {choices}")


def _read_words(command: Command, words: list[str]) -> None:
    while words:
        word = words.pop(0)
        if word == "--":
            command.args = words
            return
        if not word.startswith("-"):
            word = word.rstrip(".,")
            command.ends += [_version(end) for end in split_range(word) or [word] if end]
            continue
        typed, _, value = word.partition("=")
        try:
            option = choose("option", typed, _OPTIONS)
        except BadInput as error:
            raise BadInput(f"{error} Workload arguments go after a lone --.") from error
        if not _OPTIONS[option].value:
            if value:
                raise BadInput(f"{option} takes no value.")
            command.options[option] = ""
            continue
        if not value and words and not words[0].startswith("-"):
            value = words.pop(0)
        if not value:
            raise BadInput(f"{option} needs a value.")
        if option == "--target":
            command.targets += value.strip(",").split(",")
        elif option in command.options:
            raise BadInput(f"{option} is given twice. Keep one, or write two comments.")
        else:
            command.options[option] = _checked(option, value)


def _version(text: str) -> str:
    if not _VERSION.fullmatch(text):
        raise BadInput(f"{text!r} is not a version. Write a hash, a tag, a branch or a build number.")
    return text


def _checked(option: str, value: str) -> str:
    if option == ACCEPT:
        return value
    if SYNTAX[option].choices:
        return choose(f"value of {option}", plain_choice(value), SYNTAX[option].choices)
    if option == "--metric" and not _METRIC.fullmatch(value):
        raise BadInput(f"{value!r} is not the name of a metric, such as tg128.")
    if option.endswith("-tokens") and not (re.fullmatch("[0-9]+", value) and int(value) <= MAX_TOKENS):
        raise BadInput(f"{option} takes a whole number up to {MAX_TOKENS}, not {value!r}.")
    read_options({option: value})
    return value
