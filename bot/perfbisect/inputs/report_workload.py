"""Takes the program and the flags from a report, if it leaves no choice of them. Other flags are named."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from perfbisect.flags import ConfiguredFlags, Flag, FlagTopic, PassingFlags, is_flag, split_flags
from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.pasted_command import CommandReader, PastedCommand
from perfbisect.inputs.report_figures import ReportedTable
from perfbisect.inputs.report_reading import OwnWords, ReportReading, listed
from perfbisect.inputs.report_text import Field, ReportText, without_ruled_out
from perfbisect.inputs.report_versions import TrustedHistory
from perfbisect.options import Options
from perfbisect.sought import Find

# A statement is a line, with those that set its variables, that continue it, or that start with a flag.
_STATEMENT = re.compile(
    r"(?:^[ \t]*(?:export |set |\$env:)?[A-Z_\d]+ ?=\S* ?\n){0,20}"
    r"^.*\S.*(?:(?:(?<=\\)|(?<= [\^`]))\n+.+|\n[ \t]*--?[a-z].*){0,200}",
    re.MULTILINE,
)
_FLAG_OR_MODEL = re.compile(r"(?<!\w)--?[a-z]|\.gguf")
_YAML_LIST = re.compile(r"""^[ \t]*- +["']?--?[a-z].*(?:\n[ \t]*- .*){1,200}""", re.MULTILINE)
_YAML_DASH = re.compile(r"(?:^|\n)[ \t]*- +")
# These flags have their line to themselves, but for a label such as "args:" or an unknown program.
_FLAGS_ALONE = re.compile(
    r"^[ \t>|*`]*(?:[\w ]{0,20}\b(?:flags|args|arguments|options|param\w*|command|cmd|settings)[^\w-]{1,6}"
    r"|(?:\$ )?[\"']?[$%./~]\S* )?(--?[a-z](?s:.*))",
    re.MULTILINE | re.IGNORECASE,
)
_INLINE_CODE = re.compile(r"`+([^`\n]+)`")
_WORDS_AFTER_CODE = re.compile(r"\S`+[^`\n]*\w")
# A line with only these asks another tool for its version, or builds the program.
_FLAGS_OF_OTHER_TOOLS = {"-v", "--config", "--target"}
_LEAST_FLAGS_WITHOUT_A_PROGRAM = 2
_MOST_STATEMENTS = 300
# A flag of one letter may be any program's, unless a number follows it.
_FLAG_IN_TEXT = re.compile(r"(?<![\w/.=-])--?[a-z](?:[\w-]{1,40}|(?= \d))")
_COMMAND_OF_ANOTHER_TOOL = re.compile(r"\b(?:cmake|make|git|pip3?|grep|curl|nvidia-smi) +-?[\w-]+[^`\n]*")
# A run on a GPU offloads every layer anyway.
_ALL_LAYERS = re.compile(r"(?<![\w-])(-?ngl|--(n-)?gpu-?layers)[ =]+(99+|\d{3,}|all)\b")
_VARIABLE = re.compile(r"\b((?:GGML|RADV|HSA|ROCBLAS|OMP|CUDA|HIP)_[A-Z_\d]{1,50})=(?!ON|OFF)")
_OPTION_THAT_CHOOSES_NO_CODE = re.compile(
    r"\w+?_(CUDA|CUBLAS|HIP|HIPBLAS|VULKAN|METAL|SYCL|CURL|OPENSSL|CCACHE|BUILD_\w+)="
)
_QUOTED_ASSERTION = re.compile(r"\w+_(?:ASSERT|ABORT)\b(?::? ?\(.*\))?")
_MOST_LEFT_OUT = 30


@dataclass
class ReportedCommand:
    """A program with its flags, as a report gives it in a command, a table, a preset or a log."""

    program: str
    flags: list[Flag] = field(default_factory=list)  # These are without those that name a model.
    models: list[str] = field(default_factory=list)
    command: PastedCommand | None = None
    is_benchmark: bool = False  # It sets its own sizes, and generates from an empty context.
    has_several_presets: bool = False
    notices: list[str] = field(default_factory=list)


class ProjectReader(ABC):
    """Reads what only the project understands in a report: its programs and their flags."""

    # These find its versions. `mentions_in_report` describes them.
    version_patterns: ClassVar[Sequence[str]]
    # A report may speak of these, but none of the project's flags is for them.
    subjects_without_flags: ClassVar[Sequence[FlagTopic]] = ()

    def __init__(
        self,
        report: ReportText,
        tables: Sequence[ReportedTable],
        history: TrustedHistory,
        bad: str,
        command_reader: CommandReader,
    ) -> None:
        self.report = report
        self.tables = tables
        self.history = history
        self.bad = bad
        self.command_reader = command_reader

    @abstractmethod
    def invocations(self) -> list[ReportedCommand]:
        """Return one for each command. Without a command there is still one, which may have no flags."""

    @abstractmethod
    def passing_flags(
        self, invocation: ReportedCommand, given: Options, configured: ConfiguredFlags
    ) -> PassingFlags:
        """Return the invocation's flags that a comment could pass, and the options that it stands for."""

    @abstractmethod
    def is_known(self, flag: str) -> bool:
        """Tell whether one of the project's programs takes the flag."""

    @abstractmethod
    def shared_name(self, flag: str) -> str:
        """Return the name under which the spellings of a flag are compared."""

    @abstractmethod
    def stands_for(self, word: str, subjects: Sequence[FlagTopic]) -> bool:
        """Tell whether a run with this word among its arguments exercises one of the subjects."""

    def objection_to(self, invocation: ReportedCommand, find: Find) -> str | None:
        """Return why a run of this program would not answer the report, or None if it would."""
        return None

    def flags_in(self, text: str) -> list[str]:
        """Return the project's flags that the text names."""
        text = _COMMAND_OF_ANOTHER_TOOL.sub("", text)
        words = dict.fromkeys(_FLAG_IN_TEXT.findall(text))
        flags = [word for word in words if self.is_known(word) and not self.command_reader.only_prints(word)]
        return list(dict.fromkeys([*flags, *self.flags_named_otherwise(text)]))

    def flags_named_otherwise(self, text: str) -> list[str]:
        """Return the flags that the text names without their hyphens."""
        return []

    def commands(self) -> list[PastedCommand]:
        """Return the commands in the form's field for one, or else those with a program, or else flags."""
        if in_the_field := list(self._commands_in(self.report.field(Field.COMMAND), least_flags=1)):
            return in_the_field
        anywhere = list(self._commands_in(self.report.whole, _LEAST_FLAGS_WITHOUT_A_PROGRAM))
        with_a_program = [command for command in anywhere if command.program]
        return with_a_program or anywhere

    def _commands_in(self, text: str, least_flags: int) -> Iterator[PastedCommand]:
        text = _YAML_LIST.sub(lambda items: _YAML_DASH.sub(" ", items[0]), text)
        statements = list(filter(_FLAG_OR_MODEL.search, _STATEMENT.findall(text)))
        for statement in statements[:_MOST_STATEMENTS]:
            for command in self._commands_of_statement(statement):
                if self._is_a_run_of_the_project(command, least_flags):
                    yield command

    def _commands_of_statement(self, statement: str) -> list[PastedCommand]:
        read = self.command_reader.read_text
        in_code = [command for command in map(read, _INLINE_CODE.findall(statement)) if command.program]
        if in_code:
            return in_code
        command = read(statement)
        if command.program:
            return [command]
        flags_alone = _FLAGS_ALONE.search(statement)
        # Code that a sentence goes on after is part of that sentence.
        if not flags_alone or _WORDS_AFTER_CODE.search(flags_alone[1]):
            return []
        return [read(flags_alone[1].rstrip("`. "))]

    def _is_a_run_of_the_project(self, command: PastedCommand, least_flags: int) -> bool:
        if not command.args:
            return False
        # A program's name that other words follow is part of a sentence.
        first = command.args[0]
        if not is_flag(first) and not first.endswith((".gguf", *self.report.vocabulary.settings_files)):
            return False
        flags = [flag.name.rstrip("`.,)") for flag in split_flags(command.args) if flag.name]
        if all(flag in _FLAGS_OF_OTHER_TOOLS or self.command_reader.only_prints(flag) for flag in flags):
            return False
        if command.program:
            return True
        known = list(filter(self.is_known, flags))
        return len(known) >= least_flags and 2 * len(known) > len(flags)


def read_workload(
    project: ProjectReader, configured: ConfiguredFlags, own: OwnWords, reading: ReportReading
) -> ReportedCommand:
    """Put the report's program and flags into the reading. Return its first invocation, with all models."""
    invocations = project.invocations()
    all_passing = [project.passing_flags(each, own.options, configured) for each in invocations]
    invocation = invocations[0]
    passing = all_passing[0]
    objection = project.objection_to(invocation, reading.find)
    if objection and not own.has_command:
        _doubt_workload(objection, own, reading)

    effects = {_effect(project, each) for each in all_passing}
    if len(effects) > 1:
        commands = list(map(_shown, invocations, all_passing))
        passing = _shared_part(project, passing, frozenset.intersection(*effects))
        if own.has_flags:
            reading.name_unused("but for the flags that they share", commands)
        else:
            reading.doubt_flags(f"The report has several commands: {listed(commands)}.")
    if invocation.has_several_presets and not own.has_flags:
        reading.doubt_flags("The report has presets for several models, and the first may not be the one.")

    invocation.models = list(dict.fromkeys(model for each in invocations for model in each.models))
    reading.options = passing.options | reading.options
    reading.args = passing.args
    reading.notices += [*invocation.notices, *passing.notices]
    _account_for_flags(project, invocation, passing, own, reading)
    _account_for_variables(project.report, invocation, reading)
    _account_for_build_options(project.report, own, reading)
    return invocation


def check_other_project(report: ReportText, own: OwnWords, reading: ReportReading, *, has_ends: bool) -> None:
    """Doubt a report that seems to be of another program. Beside both ends, only its title can say so."""
    if report.other_project and (report.other_project in report.title or not has_ends):
        reason = f"The report seems to be of {report.other_project}, which has its own versions and settings."
        _doubt_workload(reason, own, reading)


def _doubt_workload(reason: str, own: OwnWords, reading: ReportReading) -> None:
    if own.options.workload:
        reading.notices.append(reason)
    else:
        reading.doubt_option("--workload", "WORKLOAD", f"{reason} Give --workload, or a command after `--`.")


def _shown(invocation: ReportedCommand, passing: PassingFlags) -> str:
    command = " ".join([invocation.program, *passing.args])
    return f"`{command[:300]}`"


def _essential_among(flags: Iterable[str], report: ReportText) -> list[str]:
    """Return the flags without which other code runs."""
    tables = report.vocabulary.flag_tables
    return [flag for flag in flags if any(table.is_essential(flag) for table in tables)]


def _effect(project: ProjectReader, passing: PassingFlags) -> frozenset[tuple[str, ...]]:
    """Return what is left of a command when spellings and order do not count."""
    flags = [(project.shared_name(flag.name), *flag.values) for flag in split_flags(passing.args)]
    missing = [(flag,) for flag in _essential_among(passing.left_out, project.report)]
    return frozenset([*flags, *missing, *passing.options.items()])


def _shared_part(
    project: ProjectReader, passing: PassingFlags, shared: frozenset[tuple[str, ...]]
) -> PassingFlags:
    """Return only the options and flags that are in `shared`, a part of the command's effect."""
    options = {option: value for option, value in passing.options.items() if (option, value) in shared}
    args = []
    for flag in split_flags(passing.args):
        if (project.shared_name(flag.name), *flag.values) in shared:
            args += [flag.name, *flag.values]
    return PassingFlags(options=options, args=args)


def _account_for_flags(
    project: ProjectReader,
    invocation: ReportedCommand,
    passing: PassingFlags,
    own: OwnWords,
    reading: ReportReading,
) -> None:
    """Doubt the flags if the run would lack one that the complaint needs, and name all other unused ones."""
    report = project.report
    passed = {project.shared_name(flag.name) for flag in split_flags([*passing.args, *own.options.args])}
    in_command = passed | {project.shared_name(flag.name) for flag in invocation.flags}

    def flags_beyond(used: set[str], text: str) -> list[str]:
        flags = [flag for flag in project.flags_in(text) if flag not in report.vocabulary.plumbing_flags]
        return [flag for flag in flags if project.shared_name(flag) not in used]

    if passing.left_out:
        reading.notices.append(
            f"Left out {listed(passing.left_out, _MOST_LEFT_OUT)}: a report may pass only what a comment "
            "may, with plain values. Add any that you trust after --."
        )
    # Logs give advice about flags, which is not the reporter's.
    written = "\n".join(line.text for line in report.lines if not line.is_printed)
    unused = flags_beyond(in_command, written)
    # Beside a command, the text may well tell of other flags that were tried, so only conditions count.
    needed = flags_beyond(passed, _ALL_LAYERS.sub("", report.conditions))
    if not passing.args:
        sentences = re.split(r"[.;]\s|\n", _ALL_LAYERS.sub("", written))
        needed += flags_beyond(in_command, without_ruled_out(sentences))
    needed += _essential_among(passing.left_out, report)
    needed += passing.unreadable
    if needed and not own.has_flags:
        reading.doubt_flags(f"The report names {listed(needed)}, but not in a command that can be passed on.")
        unused = [flag for flag in unused if flag not in needed]
    reading.name_unused("flags outside the command", unused)


def _account_for_variables(report: ReportText, invocation: ReportedCommand, reading: ReportReading) -> None:
    """Name the variables and the wrappers that the run goes without."""
    variables = []
    if command := invocation.command:
        read_as_flags = report.vocabulary.flag_variable_prefixes
        variables += [name[:60] for name in command.variables if not name.startswith(read_as_flags)]
        if command.wrappers:
            reading.notices.append(
                f"Left out {listed(command.wrappers)}. A target's `wrapper` can run such a program."
            )
    variables += _VARIABLE.findall(report.whole)
    if variables:
        reading.notices.append(
            f"Left out {listed(variables)}: a report sets no variable. To set one, put NAME=VALUE after --."
        )


def _account_for_build_options(report: ReportText, own: OwnWords, reading: ReportReading) -> None:
    """Name the build options that the run goes without, and doubt a title about an option or a variable."""
    prefix = any_of(report.vocabulary.variable_prefixes)
    options = re.findall(rf"-D({prefix}_\w{{1,40}}=\w{{1,20}})\b", report.whole)
    options = [option for option in options if not _OPTION_THAT_CHOOSES_NO_CODE.match(option)]
    if options:
        reading.notices.append(
            f"Left out the build options {listed(options)}. --cmake gives any that you trust."
        )
    title = _QUOTED_ASSERTION.sub("", report.title).replace("-D", " ")
    in_title = re.findall(rf"\b(?:{prefix}|RADV|HSA|OMP)_[A-Z_\d]{{1,50}}", title)
    if in_title and not own.has_flags and not own.options.cmake:
        reading.doubt_flags(
            f"The title is about {listed(in_title)}, and a report sets no variable or build option."
        )
