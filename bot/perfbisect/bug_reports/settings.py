"""The programs and flags that a report gives: in commands, tables, presets, or KoboldCpp's log."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from perfbisect.bug_reports.command import commands_in
from perfbisect.bug_reports.tables import COLUMNS, Table, alike_tables, bench_args
from perfbisect.bug_reports.text import ReportText
from perfbisect.errors import BadInput, Broken
from perfbisect.flags import Flag, split_flags
from perfbisect.inputs.pasted_command import ONLY_PRINT, PastedCommand
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.kinds import COMMAND_READER
from perfbisect.projects.koboldcpp.known import BACKEND_FLAGS, SPELLINGS
from perfbisect.projects.koboldcpp.pasted import printed_flags, without_models
from perfbisect.projects.llama_cpp.pasted import WORKLOADS, preset_flags, take_models
from perfbisect.projects.llama_cpp.programs import parser_at, server_at
from perfbisect.projects.names import KOBOLDCPP_PROGRAM

BENCH = "llama-bench"
SERVER = "llama-server"
# argparse's Namespace, a settings file, or the benchmark's lines.
_PRINTED = re.compile(
    r"""Namespace\(.*|\{\s*["']\w+["']: [^{}]{0,9999}|Flags: .*(?:\n\w+: .*){0,7}|NoAVX2=.*"""
)
_PRESETS = re.compile(r"^\s*\[[^\]\n]+\]\n(?:(?:[ \t]*(?:[\w-]+ *=|[;#\[]).*)?(?:\n|$)){1,300}", re.MULTILINE)
_SERVER_VARIABLE = re.compile(r"""\b(LLAMA_ARG_\w+)["']?[=:] ?["']?([^\s"']+)""")
_SERVER_LOG = re.compile(r"\b(slot|srv) +\w+:|\b(llama-server|server-\w+|eval time)\b", re.I)
_OF_A_SERVER = re.compile(r"\b(server(?!:)|llama-cli)\b(?!\S* +-+v)", re.I)
# A flag of one letter may be any program's, unless a number follows it.
_FLAG = re.compile(r"(?<![\w/.=-])--?[a-z](?:[\w-]{1,40}|(?= \d))")
_OTHER_TOOL = re.compile(r"\b(?:cmake|make|git|pip3?|grep|curl|nvidia-smi) +-?[\w-]+[^`\n]*")
_AS_A_COLUMN = re.compile(rf"(?<![\w-])({'|'.join(COLUMNS)}) ?= ?\w")


@dataclass
class Settings:
    program: str
    flags: list[Flag] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    command: PastedCommand | None = None
    has_several_presets: bool = False
    notices: list[str] = field(default_factory=list)


class SettingsFinder:
    def __init__(self, report: ReportText, tables: Sequence[Table], history: CommitRange, bad: str) -> None:
        self._report = report
        self._tables = tables
        self._history = history
        self._bad = bad
        self._is_koboldcpp = history.project.kind == KOBOLDCPP_PROGRAM

    def candidates(self) -> list[Settings]:
        """Return one for each command. Without a command there is one, which may have no flags."""
        commands = [
            command
            for command in commands_in(self._report, self._is_known)
            if not command.program or (command.program == KOBOLDCPP_PROGRAM) == self._is_koboldcpp
        ]
        if self._is_koboldcpp:
            return self._of_koboldcpp(commands)
        found = [
            Settings(command.program, split_flags(command.args), command=command) for command in commands
        ]
        if not found:
            notice = "The report has no command, so the flags are read from its tables."
            of_tables = filter(None, map(bench_args, alike_tables(self._tables)))
            found = [Settings(BENCH, split_flags(args), notices=[notice]) for args in of_tables]
        return [self._completed(settings) for settings in found or [Settings("")]]

    def flags_named(self, text: str) -> list[str]:
        """Return the project's flags in the text, also those written as in `fa=1`."""
        text = _OTHER_TOOL.sub("", text)
        flags = [flag for flag in dict.fromkeys(_FLAG.findall(text)) if self._is_known(flag)]
        flags = [flag for flag in flags if flag not in ONLY_PRINT]
        if not self._is_koboldcpp:
            flags += [COLUMNS[column][0] for column in _AS_A_COLUMN.findall(text)]
        return list(dict.fromkeys(flags))

    def _is_known(self, flag: str) -> bool:
        if self._is_koboldcpp:
            return flag in (*SPELLINGS, *BACKEND_FLAGS, "--model", "--useclblast", "--draftmodel")
        flag = flag.replace("_", "-")
        for commit in (self._bad, self._history.bad):
            with suppress(Broken):
                if server_at(self._history.repository, commit).offers(flag):
                    return True
        return self._bench_takes(flag)

    def _bench_takes(self, flag: str) -> bool:
        try:
            return flag in parser_at(self._history.repository, self._bad).names
        except Broken:
            return False

    def _of_koboldcpp(self, commands: Sequence[PastedCommand]) -> list[Settings]:
        """Those who use its launcher have no command, only what it printed."""
        printed = [list(printed_flags(text)) for text in _PRINTED.findall(self._report.whole)]
        found: list[tuple[list[Flag], PastedCommand | None]] = [(x, None) for x in printed if x]
        # The benchmark prints only some settings, and a paste may be cut short.
        found.sort(key=lambda each: -len(each[0]))
        found[1:] = [each for each in found[1:] if any(flag not in found[0][0] for flag in each[0])]
        if not found or any(command.program for command in commands):
            found = [(split_flags(command.args), command) for command in commands]
        candidates = []
        for flags, command in found:
            flags, models = without_models(flags)
            if "GenerationSpeed:" in self._report.whole:
                flags.append(Flag("--benchmark", []))
            candidates.append(Settings(KOBOLDCPP_PROGRAM, flags, models, command))
        return candidates or [Settings(KOBOLDCPP_PROGRAM)]

    def _completed(self, settings: Settings) -> Settings:
        if not settings.program:
            # Without a command, the user has to give the flags that the text names.
            names = [flag.name for flag in settings.flags] or self.flags_named(self._report.prose)
            settings.program = self._program_for(names)
        if WORKLOADS.get(settings.program) != "bench":
            with suppress(Broken):
                self._add_presets(settings)
        settings.flags, settings.models = take_models(settings.flags, is_bench=settings.program == BENCH)
        return settings

    def _program_for(self, flags: Sequence[str]) -> str:
        """Where both could be meant it is the server, which runs all the code that llama-bench does."""
        report = self._report
        words = re.findall(r"[\w-]+", f"{report.title}\n{report.field('module')}")
        named = [program for word in words if "-" in word and (program := COMMAND_READER.program_named(word))]
        if named and not set(named) & {BENCH, SERVER, "llama-cli"}:
            return named[0]
        if not all(map(self._bench_takes, flags)):
            return SERVER
        if set(named) == {BENCH} or (flags and bench_args(self._tables)):
            return BENCH
        has_presets = _PRESETS.search(report.whole) or _SERVER_VARIABLE.search(report.whole)
        is_spoken_of = _SERVER_LOG.search(report.whole) or _OF_A_SERVER.search(report.prose)
        return SERVER if named or flags or has_presets or is_spoken_of else BENCH

    def _add_presets(self, settings: Settings) -> None:
        """A container's variables are the keys of a preset too."""
        source = server_at(self._history.repository, self._bad)
        presets = _PRESETS.search(self._report.whole)
        variables = "\n".join(f"{x} = {value}" for x, value in _SERVER_VARIABLE.findall(self._report.whole))
        for text in filter(None, (presets[0] if presets else "", variables)):
            with suppress(BadInput):
                flags, notice = preset_flags(text, None, source)
                if any(flag.name in source.options for flag in flags):
                    settings.flags[:0] = flags
                    if text != variables:
                        settings.has_several_presets = len(re.findall(r"^\s*\[(?!\*)", text, re.M)) > 1
                        settings.flags = [flag for flag in settings.flags if flag.name != "--models-preset"]
                        settings.notices.append(notice)
