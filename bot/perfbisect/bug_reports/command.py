"""The commands that a report holds."""

import re
from collections.abc import Callable, Iterator

from perfbisect.bug_reports.text import ReportText
from perfbisect.flags import is_flag, split_flags
from perfbisect.inputs.pasted_command import ONLY_PRINT, PastedCommand
from perfbisect.projects.kinds import COMMAND_READER

# A line, with those that set its variables, those that continue it, and those that start with a flag.
_STATEMENT = re.compile(
    r"(?:^[ \t]*(?:export |set |\$env:)?[A-Z_\d]+ ?=\S* ?\n){0,20}"
    r"^.*\S.*(?:(?:(?<=\\)|(?<= [\^`]))\n+.+|\n[ \t]*--?[a-z].*){0,200}",
    re.MULTILINE,
)
_YAML_LIST = re.compile(r"""^[ \t]*- +["']?--?[a-z].*(?:\n[ \t]*- .*){1,200}""", re.MULTILINE)
# Flags that have their line to themselves, but for a label such as "args:" or an unknown program.
_FLAGS_ALONE = re.compile(
    r"^[ \t>|*`]*(?:[\w ]{0,20}\b(?:flags|args|arguments|options|param\w*|command|cmd|settings)[^\w-]{1,6}"
    r"|(?:\$ )?[\"']?[$%./~]\S* )?(--?[a-z](?s:.*))",
    re.MULTILINE | re.IGNORECASE,
)
_INLINE_CODE = re.compile(r"`+([^`\n]+)`")
_MEASURE_NOTHING = {*ONLY_PRINT, "-v", "--config", "--target"}
_LEAST_FLAGS = 2  # for a line with no program to be a command
_MOST_STATEMENTS = 300


def commands_in(report: ReportText, is_known: Callable[[str], bool]) -> list[PastedCommand]:
    """Return those of the form's own field, or else those with a program, or else flags alone."""
    if in_the_field := list(_commands(report.field("command"), 1, is_known)):
        return in_the_field
    anywhere = list(_commands(report.whole, _LEAST_FLAGS, is_known))
    return [command for command in anywhere if command.program] or anywhere


def _commands(text: str, least_flags: int, is_known: Callable[[str], bool]) -> Iterator[PastedCommand]:
    text = _YAML_LIST.sub(lambda items: re.sub(r"(?:^|\n)[ \t]*- +", " ", items[0]), text)
    statements = [each for each in _STATEMENT.findall(text) if re.search(r"(?<!\w)--?[a-z]|\.gguf", each)]
    for statement in statements[:_MOST_STATEMENTS]:
        in_code = (COMMAND_READER.read_text(code) for code in _INLINE_CODE.findall(statement))
        commands = [command for command in in_code if command.program] or [_command_of(statement)]
        for command in commands:
            flags = [flag.name.rstrip("`.,)") for flag in split_flags(command.args) if flag.name]
            known = list(filter(is_known, flags))
            is_ours = command.program or (len(known) >= least_flags and 2 * len(known) > len(flags))
            if is_ours and _starts_well(command) and set(flags) - _MEASURE_NOTHING:
                yield command


def _command_of(statement: str) -> PastedCommand:
    command = COMMAND_READER.read_text(statement)
    if command.program:
        return command
    flags_alone = _FLAGS_ALONE.search(statement)
    # Code that a sentence goes on after is part of that sentence.
    if not flags_alone or re.search(r"\S`+[^`\n]*\w", flags_alone[1]):
        return PastedCommand(())
    return COMMAND_READER.read_text(flags_alone[1].rstrip("`. "))


def _starts_well(command: PastedCommand) -> bool:
    """A program's name that other words follow is part of a sentence."""
    return bool(command.args) and (is_flag(command.args[0]) or command.args[0].endswith((".gguf", ".kcpps")))
