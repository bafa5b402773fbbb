"""Makes the command that `--from` stands for: the bug report's, with the user's own words on top."""

import os
from collections.abc import Sequence
from pathlib import Path

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.flags import is_flag, split_flags, words_of
from perfbisect.github.issues import names_an_issue, read_issue
from perfbisect.github.trust import allowed_tips
from perfbisect.inputs.mentions import split_range
from perfbisect.inputs.report_reading import OwnWords, ReportReading
from perfbisect.inputs.report_text import MAX_BYTES
from perfbisect.options import Options, field_name
from perfbisect.projects.kinds import read_command
from perfbisect.projects.pasted import file_here
from perfbisect.projects.reports import read_report
from perfbisect.system.files import read_input_text
from perfbisect.system.secrets import shown_command


def command_from_report(
    words: Sequence[str], operands: Sequence[str], options: Options, config: Config
) -> tuple[list[str], ReportReading]:
    """Return the words of the command without `--from`, and how the report was read.

    Raises `BadInput`, with the command to complete, if a part of it would be a guess.
    """
    text, written = _load_report(str(options.from_).strip())
    versions: list[str] = []
    for operand in operands:
        versions += split_range(operand) or [operand]
    own = OwnWords(
        options,
        versions,
        has_flags="--" in words,
        has_command=bool(read_command(options.args).program),
        has_find=any(word.partition("=")[0] == "--find" for word in _without_from(words)),
    )
    reading = read_report(text, written, config, own, allowed_tips)
    command = _combined_command(words, own, reading)
    if reading.doubts:
        lines = [
            "The report cannot be read without a guess.",
            *(f"- {doubt}" for doubt in reading.doubts),
            "Add that to your command, or complete this one:",
            f"  {shown_command(['perfbisect', *command])}",
            *reading.notices,
        ]
        raise BadInput("\n".join(lines))
    return command, reading


def _load_report(source: str) -> tuple[str, str | None]:
    """Return the text of a file or an issue, and the date of an issue."""
    path = file_here(source)
    if not path and names_an_issue(source):
        return read_issue(source)
    if not path and not os.path.lexists(source):
        raise BadInput(
            f"There is no report at {source[:200]}. Give a text file, "
            "OWNER/REPO#NUMBER or the URL of an issue."
        )
    return read_input_text(path or Path(source), "report", MAX_BYTES), None


def _combined_command(words: Sequence[str], own: OwnWords, reading: ReportReading) -> list[str]:
    own_words = _without_from(words)
    command = []
    if own_words and own_words[0] in ("run", "plan"):
        command.append(own_words.pop(0))
    command += [*reading.versions, *own_words]

    for option, value in reading.options.items():
        is_given = getattr(own.options, field_name(option)) != getattr(Options(), field_name(option))
        is_implied = option == "--workload" and (own.has_command or own.options.replay)
        if not is_given and not is_implied:
            command += [option, value]

    # A whole command of the user's replaces all of the report's flags.
    args = own.options.args if own.has_command else _merged_flags(reading.args_to_show, own.options.args)
    if args:
        command += ["--", *args]
    return command


def _without_from(words: Sequence[str]) -> list[str]:
    """Return the words before `--`, without `--from` and its value."""
    kept = []
    previous = ""
    for word in words:
        if word == "--":
            break
        if previous != "--from" and word.partition("=")[0] != "--from":
            kept.append(word)
        previous = word
    return kept


def _merged_flags(of_report: Sequence[str], own: Sequence[str]) -> list[str]:
    """Return both, but the user's flags replace the report's of the same name. Variables stay in front."""
    first_flag = next((position for position, word in enumerate(own) if is_flag(word)), len(own))
    own_names = {flag.name for flag in split_flags(own)}
    kept = words_of(flag for flag in split_flags(of_report) if flag.name not in own_names)
    return [*own[:first_flag], *kept, *own[first_flag:]]
