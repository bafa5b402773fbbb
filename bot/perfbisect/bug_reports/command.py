"""The command that a report's writer ran."""

import re
from collections.abc import Iterator

from perfbisect.bug_reports.roles import BLAME
from perfbisect.bug_reports.text import ReportText
from perfbisect.flags import is_flag, split_flags
from perfbisect.pasted.command import ONLY_PRINT, OPS, PastedCommand, command_in
from perfbisect.pasted.words import split_words

# A line, with those that set its variables, those that continue it, and those that start with a flag.
_STATEMENT = re.compile(
    r"(?:^[ \t]*(?:export |set |\$env:)?[A-Z_\d]+ ?=\S* ?\n){0,20}"
    r"^.*\S.*(?:(?:(?<=\\)|(?<= [\^`]))\n+.+|\n[ \t]*--?[a-z].*){0,200}",
    re.MULTILINE,
)
_YAML_LIST = re.compile(r"""^[ \t]*- +["']?--?[a-z].*(?:\n[ \t]*- .*){1,200}""", re.MULTILINE)
_FLAGS_ALONE = re.compile(r"(?:^|:)[ \t>|]*(--?[a-z](?s:.*))", re.MULTILINE)
_INLINE_CODE = re.compile(r"`+([^`\n]+)`")
_MEASURE_NOTHING = {*ONLY_PRINT, "--config", "--target"}
_LEAST_FLAGS = 2  # for a line with no program to be a command
_SAYS_FAST = re.compile(r".*\b(fast|works|working|good|fine|workaround)\b.*:\W*")
_MOST_STATEMENTS, _CAPTION = 300, 200


def commands_in(report: ReportText) -> list[PastedCommand]:
    """The likeliest first: the form's own field, then whole commands, then flags alone."""
    in_the_field, anywhere = (
        list(_commands(report.field("command"), 1)),
        list(_commands(report.whole, _LEAST_FLAGS)),
    )
    found = [*in_the_field, *(each for each in anywhere if each.program)]
    if not found:
        found = sorted(anywhere, key=lambda each: -len(each.args))[:1]
    return found and [found[0], *(each for each in found[1:] if each.args != found[0].args)]


def _commands(text: str, least_flags: int) -> Iterator[PastedCommand]:
    text = _YAML_LIST.sub(lambda items: re.sub(r"(?:^|\n)[ \t]*- +", " ", items[0]), text)
    statements = [each for each in _STATEMENT.finditer(text) if re.search(r"(?<!\w)--?[a-z]|\.gguf", each[0])]

    def is_the_fast_one(statement: re.Match[str]) -> bool:
        caption = text[max(0, statement.start() - _CAPTION) : statement.start()].rstrip().rpartition("\n")[2]
        return bool(_SAYS_FAST.fullmatch(caption.lower())) and not re.search(BLAME, caption.lower())

    for statement in (each[0] for each in sorted(statements[:_MOST_STATEMENTS], key=is_the_fast_one)):
        for part in [*_INLINE_CODE.findall(statement), statement]:
            command = command_in(split_words(part))
            if not command.program and (flags_alone := _FLAGS_ALONE.search(part)):
                command = command_in(split_words(flags_alone[1]))
            flags = [flag.name.rstrip("`.,)") for flag in split_flags(command.args) if flag.name]
            if (
                _starts_well(command)
                and command.program != OPS
                and set(flags) - _MEASURE_NOTHING
                and (command.program or len(flags) >= least_flags)
            ):
                yield command
                break


def _starts_well(command: PastedCommand) -> bool:
    """A program's name that other words follow is part of a sentence."""
    return bool(command.args) and (is_flag(command.args[0]) or command.args[0].endswith((".gguf", ".kcpps")))
