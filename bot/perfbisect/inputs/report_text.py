"""Splits a bug report into lines, and tells the reporter's own words from the form's and the programs'."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import Self

from perfbisect.errors import BadInput
from perfbisect.flags import FlagTable, KnownFlag
from perfbisect.inputs.lookup import any_of

MAX_BYTES = 1 << 20
_MOST_LINES = 20_000
_LONGEST_LINE = 8000  # A program may print all of its settings in one line.
_LONGEST_TITLE = 300
_LEAST_PRINTED_LINES_OF_A_LOG = 3
_LEAST_FLAGS_OF_A_COMMAND = 4

# Any program prints such lines. So many bars are a row of a table.
_PRINTED = (
    r"^\W*(?:\w+_\w+ ?[:(=]|time=|device \d+:|author: .*@)|\b[a-z]+_\w+ += |(?:\|[^|]*){6}"
    r"""|\d\.\d{3}\.\d{3} [a-z]\b|^.{0,40}\d{4}-\d\d-\d\d[t ]\d\d:\d\d:|\{"\w+": ?|\{[%{]|<\|\w+\|>"""
    r"""|^\s*(?:#\d+ +0x|\[new lwp|file "[^"]+", line \d|\S+\(\S*\+0x)"""
)
_BY_THE_REPORTER = re.compile(r"\b(I|[Mm]y) |:$")
_BOILERPLATE = re.compile(
    r"\s*[-*] \[[ x]{1,3}\]|\W*(please (answer|provide|include|describe)|no response)", re.I
)
_CONDITION = re.compile(
    r"\b((?<!cpu.)(?<!not )only(?! (have|get|about|around|diff|~|\d))|unless|specific\w*"
    r"|(happens|occurs) (with|when|if))\b",
    re.I,
)
_COMPLAINT = re.compile(
    r"\b(slow|drop|regress|degrad|decreas|worse|halve|fell|falls|collaps|takes|crawl|no longer|anymore"
    r"|half (as|the|of)|as (long|slow)|longer|sluggish|instead of|t/s|tok\w* ?(/|per )s)",
    re.I,
)
_TRIED_IN_VAIN = re.compile(
    r"\b(no (\w+ )?(difference|effect|change|improvement|luck)|(not|\w+n['’]t) (\w+ )?(help|matter|change"
    r"|fix)|regardless|(un|not )related|with (and|or) without|neither|same results?)\b",
    re.I,
)
_LINK = re.compile(r"https?://[^\s)\]>]+")
_FENCE = re.compile(r"\s*(```+|~~~+)\s*[\w+-]*\s*")
_HTML_BREAK = re.compile(r"<br ?/?>\n?|</(p|div|li)>", re.I)
_HTML_CODE = re.compile(r"<code\b[^<>\n]{0,500}>([^<\n]*)</code>", re.I)
_HTML_MARKUP = re.compile(
    r"</?(p|div|span|li|ul|pre|code|details|summary|b|i|em|strong|html|body|img)\b[^<>\n]{0,500}>"
    r"|<!--.{0,500}?-->",
    re.I,
)
# Only an entity that ends in a semicolon counts, since `&copy` may be part of a command.
_HTML_ENTITY = re.compile(r"&#?\w{1,8};")


class Field(Enum):
    """A part of a report: its title, or a field of the project's form for issues."""

    TITLE = auto()
    VERSION = auto()
    FIRST_BAD = auto()
    BACKEND = auto()
    MODEL = auto()
    COMMAND = auto()
    MODULE = auto()
    HARDWARE = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Vocabulary:
    """What a project's form, programs and users put into reports. All but flags are regular expressions."""

    project_names: tuple[str, ...] = ()
    form_headings: tuple[tuple[Field, str], ...] = ()
    # These programs are built on the project, and have their own versions and settings.
    other_projects: tuple[str, ...] = ()
    # A build number after one of these is not the project's.
    other_owners_of_builds: tuple[str, ...] = ()
    # The names of the project's variables and build options start with these.
    variable_prefixes: tuple[str, ...] = ()
    # Variables with these prefixes are read as flags.
    flag_variable_prefixes: tuple[str, ...] = ()
    benchmark_programs: tuple[str, ...] = ()
    # These programs do something else than to run a model.
    tools: tuple[str, ...] = ()

    # Programs print these. The groups are named in the comments.
    printed_lines: tuple[str, ...] = ()
    backend_libraries: tuple[tuple[str, str], ...] = ()  # Each comes after its backend's name.
    printed_models: tuple[str, ...] = ()  # The group is the model's name.
    prompt_speeds: tuple[str, ...] = ()  # The groups are the prompt's length and its speed.
    generation_speeds: tuple[str, ...] = ()  # The group is the speed.
    prompt_lengths: tuple[str, ...] = ()  # The group is the length of a prompt that was timed.
    context_depths: tuple[str, ...] = ()  # The group is how much of the context was filled.

    flag_tables: tuple[FlagTable[KnownFlag], ...] = ()
    # A file with such an ending may stand before the flags.
    settings_files: tuple[str, ...] = ()
    # These flags say where things are, and change no speed.
    plumbing_flags: tuple[str, ...] = ()
    # These flags choose the backend by their name, and those by their value.
    backend_flags: tuple[str, ...] = ()
    device_flags: tuple[str, ...] = ()
    context_size_flags: tuple[str, ...] = ()
    prompt_size_flags: tuple[str, ...] = ()
    prompt_text_flags: tuple[str, ...] = ()
    prompt_file_flags: tuple[str, ...] = ()
    # These flags make the program choose its own prompt.
    built_in_prompt_flags: tuple[str, ...] = ()
    # These match flags with their values.
    speculating_arguments: tuple[str, ...] = ()
    tensor_splitting_arguments: tuple[str, ...] = ()

    @classmethod
    def joined(cls, vocabularies: Sequence[Self]) -> Self:
        """Return all of them as one, since a report of one project may well quote another."""
        values = {}
        for field in fields(cls):
            values[field.name] = tuple(item for each in vocabularies for item in getattr(each, field.name))
        return cls(**values)


@dataclass(frozen=True)
class TextLine:
    text: str
    field: Field
    is_fenced: bool
    is_printed: bool = False

    @cached_property
    def is_prose(self) -> bool:
        """Tell whether the reporter wrote the line, and not a program or the form."""
        if self.field == Field.TITLE:
            return True
        is_commit_message = self.field == Field.FIRST_BAD and self.text.startswith("    ")
        if self.is_fenced or self.field == Field.COMMAND or is_commit_message:
            return False
        return not (self.is_printed or _BOILERPLATE.match(self.text))


@dataclass(frozen=True)
class ReportText:
    lines: list[TextLine]
    vocabulary: Vocabulary

    @classmethod
    def parse(cls, text: str, vocabulary: Vocabulary) -> Self:
        """Split a report whose first line is its title. Raise `BadInput` if it is empty or too long."""
        if len(text) > MAX_BYTES or text.count("\n") > _MOST_LINES:
            raise BadInput(f"The report is over 1 MiB or {_MOST_LINES} lines. Save it without its logs.")
        if not text.strip():
            raise BadInput("The report is empty. Save its title and its text to the file.")
        lines = _split_lines(_without_html(text), vocabulary)
        return cls(_with_whole_logs(lines), vocabulary)

    def field(self, field: Field) -> str:
        """Return the text of a field, which is empty if the report lacks it."""
        return "\n".join(line.text for line in self.lines if line.field == field).strip()

    @cached_property
    def whole(self) -> str:
        return "\n".join(line.text for line in self.lines)

    @cached_property
    def title(self) -> str:
        return self.field(Field.TITLE)[:_LONGEST_TITLE]

    @cached_property
    def prose(self) -> str:
        """Return the reporter's own sentences, the title first, without links and commands."""
        written = (line.text for line in self.lines if line.is_prose)
        without_commands = (text for text in written if text.count(" -") < _LEAST_FLAGS_OF_A_COMMAND)
        return _LINK.sub(" ", "\n".join(without_commands))

    @cached_property
    def sentences(self) -> list[str]:
        return re.split(r"[.;!?]\s|\n", self.prose)

    @cached_property
    def conditions(self) -> str:
        """Return the title, and the sentences that say what it takes. A run must have what these name."""
        return "\n".join([self.title, *filter(_CONDITION.search, self.sentences[1:])])

    @cached_property
    def complaints(self) -> str:
        """Return the conditions, and the sentences that say what got worse."""
        return "\n".join([self.conditions, *filter(_COMPLAINT.search, self.sentences[1:])])

    @cached_property
    def other_project(self) -> str | None:
        """Return another program that the report may be about, unless it is on the project's own form."""
        if self.field(Field.VERSION):
            return None
        found = re.search(rf"\b{any_of(self.vocabulary.other_projects)}(?![a-z])", self.whole, re.I)
        return found[0] if found else None


def without_ruled_out(sentences: Iterable[str]) -> str:
    """Return the sentences as lines, without those that tell of something that was tried in vain."""
    return "\n".join(sentence for sentence in sentences if not _TRIED_IN_VAIN.search(sentence))


def _without_html(text: str) -> str:
    text = "\n".join(line[:_LONGEST_LINE] for line in text.replace("\xa0", " ").splitlines())
    text = _HTML_BREAK.sub("\n", text)
    text = _HTML_CODE.sub(r"`\1`", text)
    text = _HTML_MARKUP.sub("", text)
    return _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _split_lines(text: str, vocabulary: Vocabulary) -> list[TextLine]:
    """Return each line with its field. The form's headings are left out, and a fence is an empty line."""
    printed = re.compile(any_of([_PRINTED, *vocabulary.printed_lines]), re.I)
    lines: list[TextLine] = []
    field = Field.TITLE
    is_fenced = False
    is_in_the_form = False
    for line in text.strip().split("\n"):
        heading = _field_of_heading(line, vocabulary)
        # A title may be a question, as some of the form's headings are.
        is_the_title = not lines and heading == Field.OTHER
        if heading and not is_the_title:
            field = heading
            is_fenced = False
            is_in_the_form = line.startswith("### ")
        elif _FENCE.fullmatch(line):
            is_fenced = not is_fenced
            lines.append(TextLine("", field, is_fenced))
        else:
            heading_marks = ("### ",) if is_in_the_form else ("#", "**")
            is_another_heading = line.startswith(heading_marks) and not is_fenced
            if lines and (field == Field.TITLE or is_another_heading):
                field = Field.OTHER
            lines.append(TextLine(line.rstrip(), field, is_fenced, bool(printed.search(line[:400]))))
    return lines


def _field_of_heading(line: str, vocabulary: Vocabulary) -> Field | None:
    words = line.strip("#*_: \t").lower()
    for field, heading in vocabulary.form_headings:
        if re.fullmatch(heading, words):
            return field
    return None


def _with_whole_logs(lines: list[TextLine]) -> list[TextLine]:
    """Mark a log's plain sentences as printed too. They are known by the printed lines around them."""
    marked = []
    for _, group in groupby(lines, key=lambda line: (line.field, line.is_fenced or bool(line.text))):
        block = list(group)
        printed = [index for index, line in enumerate(block) if line.is_printed]
        if len(printed) >= _LEAST_PRINTED_LINES_OF_A_LOG:
            for index in range(printed[0], printed[-1]):
                line = block[index]
                if line.is_fenced or not _BY_THE_REPORTER.search(line.text):
                    block[index] = replace(line, is_printed=True)
        marked += block
    return marked
