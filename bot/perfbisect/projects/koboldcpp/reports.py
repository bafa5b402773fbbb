"""What KoboldCpp's releases, benchmark, log and commands look like in a bug report."""

import re
from collections.abc import Sequence

from perfbisect.flags import ConfiguredFlags, Flag, FlagTopic, PassingFlags, split_flags
from perfbisect.inputs.mentions import UNIT
from perfbisect.inputs.pasted_command import PastedCommand
from perfbisect.inputs.report_figures import ReportedRow, ReportedTable
from perfbisect.inputs.report_text import Field, ReportText, Vocabulary
from perfbisect.inputs.report_workload import ProjectReader, ReportedCommand
from perfbisect.options import Options
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS, BackendFlag, SettingFlag
from perfbisect.projects.koboldcpp.pasted import passing_koboldcpp_flags, printed_flags, without_models
from perfbisect.projects.names import KOBOLDCPP_PROGRAM

_BENCHMARK_FLAG = "--benchmark"

VOCABULARY = Vocabulary(
    project_names=("koboldcpp",),
    printed_lines=(
        r"^(?:welcome to kobold|output: |\[context shift)",
        r"\(\d+ / \d+ tokens\)|ctxlimit:|namespace\(",
    ),
    backend_libraries=(
        ("hip", "koboldcpp_hipblas"),
        ("vulkan", "koboldcpp_vulkan"),
        ("cuda", "koboldcpp_cublas"),
        ("OpenCL", "koboldcpp_clblast"),
        ("cpu", "koboldcpp_(openblas|failsafe)"),
    ),
    printed_models=(r"^Model: (\S{3,150})$",),
    generation_speeds=(r"generate:[^)]*?(\d+\.\d+)t/s",),
    prompt_lengths=(r"processing prompt[^(\n]{0,12}\(\d+ / (\d{1,7}) tokens",),
    context_depths=(r"ctxlimit: ?(\d{4,7})\b",),
    flag_tables=(KOBOLDCPP_FLAGS,),
    settings_files=(".kcpps",),
    backend_flags=(r"--use(.*)",),
    context_size_flags=KOBOLDCPP_FLAGS["--contextsize"].spellings,
    built_in_prompt_flags=(_BENCHMARK_FLAG,),
    speculating_arguments=KOBOLDCPP_FLAGS["--usemtp"].spellings,
)

_BENCHMARK_SPEED = re.compile(r"(Processing|Generation)Speed: (\d{1,7}\.\d+)")
# These are argparse's Namespace, a settings file, and the benchmark's lines.
_PRINTED_SETTINGS = re.compile(
    r"""Namespace\(.*|\{\s*["']\w+["']: [^{}]{0,9999}|Flags: .*(?:\n\w+: .*){0,7}|NoAVX2=.*"""
)
# These never reach the script, but they mark a line of flags as KoboldCpp's all the same.
_OTHER_TELLING_FLAGS = ("--model", "--useclblast", "--draftmodel")


def seems_to_be_meant(report: ReportText) -> bool:
    """Tell whether the report speaks of KoboldCpp, and is not on llama.cpp's form."""
    return "kobold" in report.whole.lower() and not report.field(Field.VERSION)


def tables_in(report: ReportText) -> list[ReportedTable]:
    """Return the two speeds of each run of KoboldCpp's benchmark as a table."""
    tables: list[ReportedTable] = []
    for number, line in enumerate(report.lines):
        for phase, speed in _BENCHMARK_SPEED.findall(line.text):
            is_prompt = phase == "Processing"
            if is_prompt or not tables:
                tables.append(ReportedTable(number, number))
            tables[-1].last_line = number
            if float(speed):
                tables[-1].rows.append(ReportedRow("pp" if is_prompt else "tg", float(speed)))
    return tables


class KoboldReportReader(ProjectReader):
    version_patterns = (
        r"(?:(?<![\w.])|(?<=cpp))(?P<named>v|(?:version|koboldcpp|kcpp)[ :_-]{0,3}v?)?"
        r"(?P<release>1\.(?:[3-9]\d|1\d\d)(?:\.\d{1,2})?)(?P<fork>[.-]?yr\d)?"
        # With three parts it is no figure, whatever follows.
        rf"(?!\.?\d)(?:(?<=\d\d\.\d)|(?!{UNIT}| ?(?:to|->|-|vs) ?[\d.]+{UNIT}))",
        # Since 1.100, many leave out the "1.".
        rf"(?<![\w.,#-])(?P<named>v|(?:version|koboldcpp|kcpp) v?)?(?P<short>1\d\d(?:\.\d)?)(?!\.?\w|{UNIT})",
    )

    def invocations(self) -> list[ReportedCommand]:
        commands = [command for command in self.commands() if command.program in ("", KOBOLDCPP_PROGRAM)]
        # Those who use its launcher have no command, only what it printed.
        printed = self._printed_flags()
        if printed and not any(command.program for command in commands):
            return [self._invocation(flags) for flags in printed]
        if commands:
            return [self._invocation(split_flags(command.args), command) for command in commands]
        return [ReportedCommand(KOBOLDCPP_PROGRAM)]

    def passing_flags(
        self, invocation: ReportedCommand, given: Options, configured: ConfiguredFlags
    ) -> PassingFlags:
        return passing_koboldcpp_flags(invocation.flags, configured)

    def is_known(self, flag: str) -> bool:
        is_passed_on = isinstance(KOBOLDCPP_FLAGS.find(flag), SettingFlag | BackendFlag)
        return is_passed_on or flag in _OTHER_TELLING_FLAGS

    def shared_name(self, flag: str) -> str:
        row = KOBOLDCPP_FLAGS.find(flag)
        return row.name if isinstance(row, SettingFlag) else flag

    def stands_for(self, word: str, subjects: Sequence[FlagTopic]) -> bool:
        return KOBOLDCPP_FLAGS.is_about(word, *subjects)

    def _printed_flags(self) -> list[list[Flag]]:
        """Return the flags of each printout of the settings, the longest first."""
        printouts = [list(printed_flags(text)) for text in _PRINTED_SETTINGS.findall(self.report.whole)]
        printouts = sorted(filter(None, printouts), key=len, reverse=True)
        if not printouts:
            return []
        # The benchmark prints only some settings, and a paste may be cut short.
        longest, *others = printouts
        differing = [flags for flags in others if any(flag not in longest for flag in flags)]
        return [longest, *differing]

    def _invocation(self, flags: list[Flag], command: PastedCommand | None = None) -> ReportedCommand:
        flags, models = without_models(flags)
        if "GenerationSpeed:" in self.report.whole:
            flags.append(Flag(_BENCHMARK_FLAG, []))
        return ReportedCommand(KOBOLDCPP_PROGRAM, flags, models, command)
