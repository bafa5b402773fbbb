"""A report's program and flags, if it leaves no choice of them. Every other flag in it is named."""

import re
from collections.abc import Iterable

from perfbisect.bug_reports.reading import OwnWords, Reading, listed
from perfbisect.bug_reports.settings import BENCH, Settings, SettingsFinder
from perfbisect.bug_reports.text import RULED_OUT, ReportText
from perfbisect.config import Config
from perfbisect.flags import PassingFlags, split_flags
from perfbisect.github.report_flags import passing_flags
from perfbisect.projects.koboldcpp.known import SPELLINGS
from perfbisect.projects.llama_cpp.pasted import WORKLOADS
from perfbisect.projects.llama_cpp.server_flags import first_spelling
from perfbisect.projects.names import KOBOLDCPP_PROGRAM, OPS

_VARIABLE = re.compile(r"\b((?:GGML|RADV|HSA|ROCBLAS|OMP|CUDA|HIP)_[A-Z_\d]{1,50})=(?!ON|OFF)")
_BUILD_OPTION = re.compile(r"-D((?:GGML|LLAMA)_\w{1,40}=\w{1,20})\b")
_CHOOSES_NO_CODE = re.compile(
    r"\w+?_(CUDA|CUBLAS|HIP|HIPBLAS|VULKAN|METAL|SYCL|CURL|OPENSSL|CCACHE|BUILD_\w+)="
)
_IN_CAPITALS = re.compile(r"\b(?:GGML|LLAMA|RADV|HSA|OMP)_[A-Z_\d]{1,50}")
# Without one of these, other code runs.
_ESSENTIAL = re.compile(
    r"-md|-hfr?d|--(model-draft|spec-draft-(model|hf)|draftmodel|rpc|lora.*|rerank.*|models-preset|config)"
)
_DENIAL = r"\b(?:no|not|nothing|\w{1,9}n['’]t|fine|normal|unaffected)\b"
_BENCH_IS_BLIND = re.compile(rf"llama-bench.{{0,25}}{_DENIAL}|{_DENIAL}.{{0,25}}llama-bench", re.I)
# A run on a GPU offloads every layer anyway.
_ALL_LAYERS = re.compile(r"(?<![\w-])(-?ngl|--(n-)?gpu-?layers)[ =]+(99+|\d{3,}|all)\b")
_MOST_LEFT_OUT = 30
_NO_SETTING = ("-m", "--model", "-hf", "--host", "--port", "-v", "--verbose")


def read_workload(
    report: ReportText, finder: SettingsFinder, config: Config, own: OwnWords, reading: Reading
) -> Settings:
    candidates = finder.candidates()
    passing = [passing_flags(settings, own.options, config.github) for settings in candidates]
    settings = candidates[0]
    chosen = passing[0]
    if not own.has_command:
        _check_program(report, settings, own, reading)
    commands = list(dict.fromkeys(map(_shown, candidates, passing)))
    if len({_effect(each) for each in passing}) > 1:
        chosen = _shared(passing)
        if own.has_flags:
            reading.name_unused("but for the flags that they share", commands)
        else:
            reading.doubt_flags(f"The report has several commands: {listed(commands)}.")
    if settings.has_several_presets and not own.has_flags:
        reading.doubt_flags("The report has presets for several models, and the first may not be the one.")
    settings.models = list(dict.fromkeys(model for each in candidates for model in each.models))
    reading.options = chosen.options | reading.options
    reading.args = chosen.args
    reading.notices += [*settings.notices, *chosen.notices]
    _account_for_flags(report, finder, settings, chosen, own, reading)
    _account_for_surroundings(report, settings, own, reading)
    return settings


def check_other_project(report: ReportText, own: OwnWords, reading: Reading, *, has_ends: bool) -> None:
    """Beside both of this project's ends, a name outside the title is an aside."""
    if report.other_project and (report.other_project in report.title or not has_ends):
        reason = f"The report seems to be of {report.other_project}, which has its own versions and settings."
        _doubt_workload(reason, own, reading)


def _check_program(report: ReportText, settings: Settings, own: OwnWords, reading: Reading) -> None:
    if settings.program == OPS or settings.program not in (*WORKLOADS, KOBOLDCPP_PROGRAM):
        _doubt_workload(f"The report ran {settings.program}, which --from does not run.", own, reading)
    elif settings.program == BENCH and any(map(_BENCH_IS_BLIND.search, report.sentences)):
        _doubt_workload("The report seems to say that llama-bench does not show it.", own, reading)


def _doubt_workload(reason: str, own: OwnWords, reading: Reading) -> None:
    if own.options.workload:
        reading.notices.append(reason)
    else:
        reading.doubt_option("--workload", "WORKLOAD", f"{reason} Give --workload, or a command after `--`.")


def _shown(settings: Settings, passing: PassingFlags) -> str:
    return f"`{' '.join([settings.program, *passing.args])[:300]}`"


def _effect(passing: PassingFlags) -> frozenset[tuple[str, ...]]:
    """Return what is left of a command when spellings and order do not count."""
    flags = ((_spelling(flag.name), *flag.values) for flag in split_flags(passing.args))
    essential = ((name,) for name in passing.left_out if _ESSENTIAL.fullmatch(name))
    return frozenset([*flags, *essential, *passing.options.items()])


def _shared(passing: list[PassingFlags]) -> PassingFlags:
    common = frozenset.intersection(*map(_effect, passing))
    shared = PassingFlags({name: x for name, x in passing[0].options.items() if (name, x) in common})
    for flag in split_flags(passing[0].args):
        if (_spelling(flag.name), *flag.values) in common:
            shared.args += [flag.name, *flag.values]
    return shared


def _account_for_flags(
    report: ReportText,
    finder: SettingsFinder,
    settings: Settings,
    chosen: PassingFlags,
    own: OwnWords,
    reading: Reading,
) -> None:
    passed = {_spelling(flag.name) for flag in split_flags([*chosen.args, *own.options.args])}
    in_command = passed | {_spelling(flag.name) for flag in settings.flags}

    def beyond(flags: Iterable[str], used: set[str]) -> list[str]:
        return [flag for flag in flags if _spelling(flag) not in used and flag not in _NO_SETTING]

    if chosen.left_out:
        reading.notices.append(
            f"Left out {listed(chosen.left_out, _MOST_LEFT_OUT)}: a report may pass only what a comment "
            "may, with plain values. Add any that you trust after --."
        )
    # Logs give advice about flags.
    written = [line.text for line in report.lines if not line.is_printed]
    elsewhere = beyond(finder.flags_named("\n".join(written)), in_command)
    # Beside a command, the text may well tell of other flags that were tried.
    needed = beyond(finder.flags_named(_ALL_LAYERS.sub("", report.conditions)), passed)
    if not chosen.args:
        sentences = re.split(r"[.;]\s|\n", _ALL_LAYERS.sub("", "\n".join(written)))
        in_use = "\n".join(sentence for sentence in sentences if not RULED_OUT.search(sentence))
        needed += beyond(finder.flags_named(in_use), in_command)
    needed += [name for name in chosen.left_out if _ESSENTIAL.fullmatch(name)] + chosen.unreadable
    if needed and not own.has_flags:
        reading.doubt_flags(f"The report names {listed(needed)}, but not in a command that can be passed on.")
        elsewhere = [flag for flag in elsewhere if flag not in needed]
    reading.name_unused("flags outside the command", elsewhere)


def _account_for_surroundings(
    report: ReportText, settings: Settings, own: OwnWords, reading: Reading
) -> None:
    variables = _VARIABLE.findall(report.whole)
    if settings.command:
        variables[:0] = (
            name[:60] for name in settings.command.variables if not name.startswith("LLAMA_ARG_")
        )
        if wrappers := listed(settings.command.wrappers):
            reading.notices.append(f"Left out {wrappers}. A target's `wrapper` can run such a program.")
    if variables:
        reading.notices.append(
            f"Left out {listed(variables)}: a report sets no variable. To set one, put NAME=VALUE after --."
        )
    if options := [each for each in _BUILD_OPTION.findall(report.whole) if not _CHOOSES_NO_CODE.match(each)]:
        reading.notices.append(
            f"Left out the build options {listed(options)}. --cmake gives any that you trust."
        )
    in_title = _IN_CAPITALS.findall(report.title.replace("-D", " "))
    if in_title and not (own.has_flags or own.options.cmake):
        reading.doubt_flags(
            f"The title is about {listed(in_title)}, and a report sets no variable or build option."
        )


def _spelling(flag: str) -> str:
    return first_spelling(SPELLINGS.get(flag, flag))
