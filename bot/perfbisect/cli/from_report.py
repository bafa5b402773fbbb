"""--from: the command that a bug report stands for, with the user's own options on top."""

from pathlib import Path

from perfbisect.bug_reports.reading import OwnWords, Reading
from perfbisect.bug_reports.text import MAX_BYTES
from perfbisect.cli.arguments import Invocation, parse
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.flags import is_flag, split_flags, words_of
from perfbisect.git.versions import split_range
from perfbisect.github.from_report import read_report
from perfbisect.github.issues import names_an_issue, read_issue
from perfbisect.options import field_name
from perfbisect.pasted.command import read_command
from perfbisect.projects.pasted import file_here
from perfbisect.system.secrets import shown_command


def invocation_from(given: Invocation, config: Config) -> tuple[Invocation, Reading]:
    text, written = _read(str(given.options.from_).strip())
    versions = [end for operand in given.operands for end in split_range(operand) or [operand]]
    reading = read_report(text, written, config, OwnWords(given.options, versions, "--" in given.words))
    words = _words(given, reading)
    if reading.doubts:
        lines = [
            "The report cannot be read without a guess.",
            *(f"- {doubt}" for doubt in reading.doubts),
            "Add that to your command, or complete this one:",
            f"  {shown_command(['perfbisect', *words])}",
            *reading.notices,
        ]
        raise BadInput("\n".join(lines))
    return parse(words), reading


def _read(source: str) -> tuple[str, str | None]:
    path = file_here(source)
    if names_an_issue(source) and not path:
        return read_issue(source)
    try:
        with (path or Path(source)).open(encoding="utf-8-sig") as file:
            return file.read(MAX_BYTES + 1), None
    except OSError as error:
        raise BadInput(
            f"Cannot read the report {source[:200]}: {error.strerror}. Give a text file, "
            "OWNER/REPO#NUMBER or the URL of an issue."
        ) from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{source} is not UTF-8 text. Save it with the UTF-8 encoding.") from error


def _words(given: Invocation, made: Reading) -> list[str]:
    own = list(given.words[: given.words.index("--")] if "--" in given.words else given.words)
    own = [
        word
        for before, word in zip(["", *own], own, strict=False)
        if "--from" not in (before, word.partition("=")[0])
    ]
    verb = [own.pop(0)] if own[:1] in (["run"], ["plan"]) else []
    unset = {flag: x for flag, x in made.options.items() if getattr(given.options, field_name(flag)) is None}
    if read_command(given.options.args).program:
        unset.pop("--workload", None)  # the user's own program chooses it
    args = _merged(made.args_to_show, list(given.options.args))
    words = [*verb, *made.versions, *own, *(word for pair in unset.items() for word in pair)]
    return [*words, "--", *args] if args else words


def _merged(theirs: list[str], own: list[str]) -> list[str]:
    """The user's flags replace the report's of the same name, and a whole command replaces all."""
    if read_command(own).program:
        return own
    leading = next((at for at, word in enumerate(own) if is_flag(word)), len(own))
    names = {flag.name for flag in split_flags(own)}
    kept = words_of(flag for flag in split_flags(theirs) if flag.name not in names)
    return [*own[:leading], *kept, *own[leading:]]
