"""Reads a bug report of a built-in project, by rules, into the command that it stands for.

The text is a stranger's. It chooses only versions, and settings that a comment to the bot could pass.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.repository import Repository
from perfbisect.inputs.report_backend import check_gpus, read_backend
from perfbisect.inputs.report_complaint import read_complaint, read_conversation
from perfbisect.inputs.report_ends import Ends, EndsReader
from perfbisect.inputs.report_figures import of_first_model, read_figures, speeds_in_tables, within_limits
from perfbisect.inputs.report_model import check_stand_in, read_model
from perfbisect.inputs.report_reading import OwnWords, ReportReading
from perfbisect.inputs.report_settings import check_features, read_prompt_length
from perfbisect.inputs.report_subject import read_subject
from perfbisect.inputs.report_text import ReportText, Vocabulary
from perfbisect.inputs.report_versions import TrustedHistory, versions_in
from perfbisect.inputs.report_workload import ProjectReader, check_other_project, read_workload
from perfbisect.inputs.versions import resolve
from perfbisect.projects.commit_range import CommitRange, open_range
from perfbisect.projects.kinds import COMMAND_READER
from perfbisect.projects.koboldcpp import reports as koboldcpp
from perfbisect.projects.llama_cpp import reports as llama_cpp
from perfbisect.projects.names import Kind, built_in_titles
from perfbisect.request import Request

_VOCABULARY = Vocabulary.joined([llama_cpp.VOCABULARY, koboldcpp.VOCABULARY])
_READERS: dict[Kind, type[ProjectReader]] = {
    "llama.cpp": llama_cpp.LlamaReportReader,
    "koboldcpp": koboldcpp.KoboldReportReader,
}


def read_report(
    text: str,
    written: str | None,
    config: Config,
    own: OwnWords,
    trusted_tips: Callable[[Repository, Config], Mapping[str, str]],
) -> ReportReading:
    """Return the command that a report stands for, which can be run only if the reading has no doubts.

    `written` is the report's date, if that is known, and `trusted_tips` gives the commit of each branch whose
    history the report may name. Raises `BadInput` if the text is no usable report.
    """
    report = ReportText.parse(text, _VOCABULARY)
    newest = open_range(Request("latest", "latest", config, own.options), ordered=False)
    with closing(newest.repository):
        _check_project(report, newest.project.kind)
        tips = list(trusted_tips(newest.repository, config).values())
        return _reading_of(report, written, newest, tips, config, own)


def _check_project(report: ReportText, kind: Kind) -> None:
    """Raise `BadInput` if reports of this kind of project cannot be read, or this is surely another's."""
    if kind not in _READERS:
        raise BadInput(f"Only reports of {built_in_titles('and')} can be read. Give GOOD and BAD instead.")
    is_of_koboldcpp = koboldcpp.seems_to_be_meant(report)
    if is_of_koboldcpp == llama_cpp.seems_to_be_meant(report):
        return
    meant = "koboldcpp" if is_of_koboldcpp else "llama.cpp"
    if meant != kind:
        raise BadInput(f"The report is of {meant}, and this repository is {kind}. Add --project {meant}.")


def _reading_of(
    report: ReportText,
    written: str | None,
    newest: CommitRange,
    trusted_tips: Sequence[str],
    config: Config,
    own: OwnWords,
) -> ReportReading:
    """Return what a report that has passed `_check_project` stands for.

    `written` is its date, if that is known, and `newest` ends at the tip of the default branch. The report
    can name only commits that have a tag, or that lead to that tip or to one of `trusted_tips`.
    """
    repository = newest.repository
    naming = newest.project.naming
    reader_class = _READERS[newest.project.kind]
    history = TrustedHistory(repository, naming, newest.bad, [*trusted_tips, newest.bad], newest.is_own)
    reading = ReportReading()
    read_subject(report, own, reading)

    named = versions_in(report, history, reader_class.version_patterns)
    all_tables = within_limits([*llama_cpp.tables_in(report), *koboldcpp.tables_in(report)])
    tables = of_first_model(all_tables)
    measured = {} if reading.seeks_symptom else speeds_in_tables(report, tables, named.known)
    ends_reader = EndsReader(report, named, measured, history, written, reading.find)
    if own.versions:
        commits = [resolve(repository, name, naming).sha for name in own.versions]
        bad = commits[-1]
        ends = Ends(named.at(commits[0]) if len(commits) > 1 else None, named.at(bad))
    else:
        ends = ends_reader.read(reading)
        commits = [end.sha for end in (ends.good, ends.bad) if end]
        bad = ends.bad.sha if ends.bad else newest.bad

    # Each of these may look at what the ones before it have put into the reading.
    project = reader_class(report, tables, history, bad, COMMAND_READER)
    invocation = read_workload(project, config.github.args, own, reading)
    if not (own.has_command or invocation.flags or invocation.models):
        check_other_project(report, own, reading, has_ends=bool(ends.good and ends.bad))
    read_conversation(report, invocation, own, reading)
    read_prompt_length(report, invocation, own, reading)
    check_features(project, invocation, own, reading)
    read_backend(report, tables, invocation.flags, naming.spellings, own, reading)
    check_gpus(report, own, reading)
    read_figures(all_tables, measured, ends.good, ends.bad, reading)
    read_model(report, invocation, all_tables, config.models, own, reading)
    if lacked_by := newest.project.lacked_by:
        check_stand_in(commits, partial(lacked_by, repository), reading)
    read_complaint(report, own, reading)
    ends_reader.name_unused_versions(ends, reading)
    return reading
