"""A report's workload: its program and flags, from wherever it gives them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from perfbisect.bug_reports.command import commands_in
from perfbisect.bug_reports.tables import Table, bench_args, stated_args
from perfbisect.bug_reports.text import ReportText
from perfbisect.errors import BadInput, Broken
from perfbisect.flags import Flag, split_flags
from perfbisect.pasted.command import KOBOLDCPP, PastedCommand, program_named
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.koboldcpp.pasted import without_models
from perfbisect.projects.koboldcpp.printed import printed_flags
from perfbisect.projects.llama_cpp.bench_parser import parser_at
from perfbisect.projects.llama_cpp.pasted import WORKLOADS, take_models
from perfbisect.projects.llama_cpp.presets import preset_flags
from perfbisect.projects.llama_cpp.server_parser import server_at

# argparse's Namespace, a settings file, or the benchmark's lines.
_PRINTED = re.compile(
    r"""Namespace\(.*|\{\s*["']\w+["']: [^{}]{0,9999}|Flags: .*(?:\n\w+: .*){0,7}|NoAVX2=.*"""
)
_PRESETS = re.compile(r"^\s*\[[^\]\n]+\]\n(?:(?:[ \t]*(?:[\w-]+ *=|[;#\[]).*)?(?:\n|$)){1,300}", re.MULTILINE)
_SERVER_VARIABLE = re.compile(r"""\b(LLAMA_ARG_\w+)["']?[=:] ?["']?([^\s"']+)""")
_VARIABLE = re.compile(r"\b((?:GGML|RADV|HSA|ROCBLAS|OMP|CUDA|HIP)_[A-Z_\d]{1,50})=(?!ON|OFF)")
_SERVER_LOG = re.compile(r"^\W*(slot|srv) +\w+:|llama[- ]server", re.I | re.M)


@dataclass
class Settings:
    program: str
    flags: list[Flag] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def settings_in(report: ReportText, tables: Sequence[Table], history: CommitRange, bad: str) -> Settings:
    at = replace(history, line=[bad])
    is_koboldcpp = at.project.kind == KOBOLDCPP
    commands = [x for x in commands_in(report) if not x.program or (x.program == KOBOLDCPP) == is_koboldcpp]
    command = commands[0] if commands else PastedCommand(())
    settings = _of_koboldcpp(report, command) if is_koboldcpp else _of_llama_cpp(report, command, tables, at)
    settings.variables = list(dict.fromkeys([*command.variables, *_VARIABLE.findall(report.whole)]))
    if len(commands) > 1:
        settings.notices.append(
            "The report has several commands. The first that it does not call fast is used."
        )
    if command.wrappers:
        settings.notices.append(
            f"Left out {', '.join(command.wrappers)}. A target's `wrapper` can run such a program."
        )
    return settings


def _of_koboldcpp(report: ReportText, command: PastedCommand) -> Settings:
    """Those who use its launcher have no command, only what it printed."""
    printed = next(
        (flags for text in _PRINTED.findall(report.whole) if (flags := [*printed_flags(text)])), []
    )
    given = split_flags(command.args)
    flags, models = without_models(given if command.program else printed or given)
    flags += [Flag("--benchmark", [])] * bool(flags and "GenerationSpeed:" in report.whole)
    return Settings(KOBOLDCPP, flags, models)


def _of_llama_cpp(
    report: ReportText, command: PastedCommand, tables: Sequence[Table], at: CommitRange
) -> Settings:
    settings = Settings(command.program, split_flags(command.args))
    if not command.program and (args := bench_args(tables) or stated_args(report) * (not command.args)):
        settings = Settings("llama-bench", split_flags(args))
        settings.notices.append(
            "The report has no command, so the flags are read from its table or its text."
        )
    with suppress(Broken):
        settings.program = settings.program or _likely_program(report, settings.flags, at)
        if WORKLOADS.get(settings.program) != "bench":
            _add_presets(settings, report, at)
    settings.flags, settings.models = take_models(settings.flags, is_bench=settings.program == "llama-bench")
    return settings


def _likely_program(report: ReportText, flags: Sequence[Flag], at: CommitRange) -> str:
    named = [program_named(word) for word in re.findall(r"[\w-]+", report.field("module"))]
    known = parser_at(at.repository, at.bad).names
    if any(flag.name not in known for flag in flags) or _PRESETS.search(report.whole):
        return "llama-server"
    if "llama-bench" in named or not (
        {"llama-server", "llama-cli"} & set(named) or _SERVER_LOG.search(report.whole)
    ):
        return "llama-bench"
    return "llama-server"


def _add_presets(settings: Settings, report: ReportText, at: CommitRange) -> None:
    """A container's variables are the keys of a preset too."""
    source, presets = server_at(at.repository, at.bad), _PRESETS.search(report.whole)
    variables = "\n".join(f"{name} = {value}" for name, value in _SERVER_VARIABLE.findall(report.whole))
    for text in filter(None, (presets[0] if presets else "", variables)):
        with suppress(BadInput):
            flags, notice = preset_flags(text, None, source)
            if any(flag.name in source.options for flag in flags):
                settings.flags[:0] = flags
                settings.notices += [notice] * (text != variables)
