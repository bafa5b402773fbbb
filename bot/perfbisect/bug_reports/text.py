"""A report's lines, each with the field of the form that it stands in."""

import html
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Self

from perfbisect.errors import BadInput

MAX_BYTES = 1 << 20
_MOST_LINES = 20_000
_LONGEST_LINE = 8000  # KoboldCpp prints all of its settings in one
_FIELDS = {
    "version": "name and version",
    "first bad": "first bad commit",
    "backend": "ggml backends",
    "model": "models?",
    "command": "command line",
    "module": r"which llama\.cpp modules do you know to be affected\??",
    "hardware": "hardware",
    "other": r"operating systems?|problem description.*|relevant log output|(what|which) .{0,80}\?",
}
# What programs print, and rows of tables with many columns.
_PRINTED = re.compile(
    r"^\W*(?:\w+_\w+ ?[:(=]|(?:srv|slot)\b +\w*:|main:|time=|device \d+:|author: .*@)"
    r"|^(?:built with |welcome to kobold|output: |\[context shift)|\b(?:eval|load|total) time +="
    r"|\(\d+ / \d+ tokens\)|ctxlimit:|namespace\(|\b(?:srv|slot) +\w+: |\b[a-z]+_\w+ += |(?:\|[^|]*){6}"
    r"""|\d\.\d{3}\.\d{3} [a-z]\b|^.{0,40}\d{4}-\d\d-\d\d[t ]\d\d:\d\d:|\{"\w+": ?|\{[%{]|<\|\w+\|>""",
    re.I,
)
_BY_THE_REPORTER = re.compile(r"\b(I|[Mm]y) |:$")
_LEAST_IN_A_LOG = 3  # printed lines
_BOILERPLATE = re.compile(
    r"\s*[-*] \[[ x]{1,3}\]|\W*(please (answer|provide|include|describe)|no response)", re.I
)
_A_CONDITION = re.compile(
    r"\b((?<!cpu.)(?<!not )only(?! (have|get|about|around|diff|~|\d))|unless|specific\w*"
    r"|(happens|occurs) (with|when|if))\b",
    re.I,
)
_A_COMPLAINT = re.compile(
    r"\b(slow|drop|regress|degrad|decreas|worse|halve|fell|falls|collaps|takes|crawl|no longer|anymore"
    r"|instead of|t/s|tok\w* ?(/|per )s)",
    re.I,
)
# What was tried in vain.
RULED_OUT = re.compile(
    r"\b(no (\w+ )?(difference|effect|change|improvement|luck)|(not|\w+n['’]t) (\w+ )?(help|matter|change"
    r"|fix)|regardless|(un|not )related|with (and|or) without|neither|same results?)\b",
    re.I,
)
_LINK = re.compile(r"https?://[^\s)\]>]+")
_OTHER_PROJECT = re.compile(
    r"\b(ollama|lm[ -]?studio(?!-community)|llama[-_]cpp[-_]python|node-llama-cpp|llamasharp|gpt4all"
    r"|text-?gen(?:eration)?[- ]webui|oobabooga|lemonade|ramalama|unsloth studio|jan\.ai|ik[_-]llama"
    r"|local-?ai|llamafile(?! =))(?![a-z])",
    re.I,
)
_BREAK = re.compile(r"<br ?/?>\n?|</(p|div|li)>", re.I)
_CODE = re.compile(r"<code\b[^<>\n]{0,500}>([^<\n]*)</code>", re.I)
_MARKUP = re.compile(
    r"</?(p|div|span|li|ul|pre|code|details|summary|b|i|em|strong|html|body|img)\b[^<>\n]{0,500}>|<!--.{0,500}?-->",
    re.I,
)


@dataclass(frozen=True)
class Line:
    text: str
    field: str  # "title", one of `_FIELDS`, or "other"
    is_fenced: bool
    is_printed: bool = False

    @cached_property
    def is_prose(self) -> bool:
        """Whether the reporter wrote it, and not a program or the form."""
        if self.field == "title":
            return True
        is_commit_message = self.field == "first bad" and self.text.startswith("    ")
        if self.is_fenced or self.field == "command" or is_commit_message:
            return False
        return not (self.is_printed or _BOILERPLATE.match(self.text))


@dataclass(frozen=True)
class ReportText:
    lines: list[Line]

    @classmethod
    def of(cls, text: str) -> Self:
        if len(text) > MAX_BYTES or text.count("\n") > _MOST_LINES:
            raise BadInput(f"The report is over 1 MiB or {_MOST_LINES} lines. Save it without its logs.")
        if not text.strip():
            raise BadInput("The report is empty. Save its title and its text to the file.")
        clipped = "\n".join(line[:_LONGEST_LINE] for line in text.replace("\xa0", " ").splitlines())
        clipped = _CODE.sub(r"`\1`", _BREAK.sub("\n", clipped))
        # Only named entities that end in a semicolon: `&copy` may be part of a command.
        plain = re.sub(r"&#?\w{1,8};", lambda x: html.unescape(x[0]), _MARKUP.sub("", clipped))
        lines: list[Line] = []
        field = "title"
        is_fenced = False
        is_in_the_form = False
        for line in plain.strip().split("\n"):
            heading = line.strip("#*_: \t").lower()
            named = next((name for name, words in _FIELDS.items() if re.fullmatch(words, heading)), None)
            if named and (lines or named != "other"):  # a title may be a question
                field = named
                is_fenced = False
                is_in_the_form = line.startswith("### ")
            elif re.fullmatch(r"\s*(```+|~~~+)\s*[\w+-]*\s*", line):
                is_fenced = not is_fenced
                lines.append(Line("", field, is_fenced))
            else:
                next_heading = "### " if is_in_the_form else ("#", "**")
                if lines and (field == "title" or (line.startswith(next_heading) and not is_fenced)):
                    field = "other"
                lines.append(Line(line.rstrip(), field, is_fenced, bool(_PRINTED.search(line[:400]))))
        return cls(_with_whole_logs(lines))

    def field(self, name: str) -> str:
        return "\n".join(line.text for line in self.lines if line.field == name).strip()

    @cached_property
    def whole(self) -> str:
        return "\n".join(line.text for line in self.lines)

    @cached_property
    def title(self) -> str:
        return self.field("title")[:300]

    @cached_property
    def prose(self) -> str:
        """The reporter's own sentences, the title first, without links and commands."""
        sentences = (line.text for line in self.lines if line.is_prose and line.text.count(" -") < 4)
        return _LINK.sub(" ", "\n".join(sentences))

    @cached_property
    def sentences(self) -> list[str]:
        return re.split(r"[.;!?]\s|\n", self.prose)

    @cached_property
    def conditions(self) -> str:
        """The title, and the sentences that say what it takes. A run must have what these name."""
        return "\n".join([self.title, *filter(_A_CONDITION.search, self.sentences[1:])])

    @cached_property
    def complaints(self) -> str:
        """The conditions, and the sentences that say what got worse."""
        return "\n".join([self.conditions, *filter(_A_COMPLAINT.search, self.sentences[1:])])

    @cached_property
    def other_project(self) -> str | None:
        """A program built on llama.cpp that the report may be about. On llama.cpp's form it is not."""
        found = _OTHER_PROJECT.search(self.whole)
        return found[1] if found and not self.field("version") else None


def _with_whole_logs(lines: list[Line]) -> list[Line]:
    """A log has plain sentences too. They are known by the printed lines around them in their block."""
    marked = []
    for _, group in groupby(lines, key=lambda line: (line.field, line.is_fenced or bool(line.text))):
        block = list(group)
        printed = [at for at, line in enumerate(block) if line.is_printed]
        if len(printed) >= _LEAST_IN_A_LOG:
            for at in range(printed[0], printed[-1]):
                if block[at].is_fenced or not _BY_THE_REPORTER.search(block[at].text):
                    block[at] = replace(block[at], is_printed=True)
        marked += block
    return marked
