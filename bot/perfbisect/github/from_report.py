"""From a bug report to a command. Its text chooses only versions, and settings that a comment could pass."""

import re
from contextlib import closing
from itertools import islice

from perfbisect.bug_reports.backend import check_gpus, read_backend
from perfbisect.bug_reports.complaint import read_complaint
from perfbisect.bug_reports.ends import Ends, name_unused_versions, read_ends
from perfbisect.bug_reports.figures import logged_speeds, read_figures, speeds_by_version
from perfbisect.bug_reports.mentions import mentions_in
from perfbisect.bug_reports.model import check_stand_in, read_model
from perfbisect.bug_reports.reading import OwnWords, Reading
from perfbisect.bug_reports.settings import SettingsFinder
from perfbisect.bug_reports.sizes import read_sizes
from perfbisect.bug_reports.tables import of_first_model, tables_in
from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.topics import check_topics
from perfbisect.bug_reports.versions import NamedVersions, Version, look_up
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.github.report_workload import check_other_project, read_workload
from perfbisect.github.trust import allowed_tips
from perfbisect.inputs.versions import resolve
from perfbisect.projects.commit_range import CommitRange, open_range
from perfbisect.projects.names import KOBOLDCPP_PROGRAM
from perfbisect.request import Request

_OF_LLAMA_CPP = re.compile(r"\bllama-(server|bench|cli)\b|\bversion: \d+ \(")
_MOST_MENTIONS = 1000


def read_report(text: str, written: str | None, config: Config, own: OwnWords) -> Reading:
    """`written` is the report's date, if that is known. The result can be run only if it has no doubts."""
    report = ReportText.of(text)
    newest = open_range(Request("latest", "latest", config, own.options), ordered=False)
    with closing(newest.repository):
        _check_project(report, newest)
        return _read(report, written, newest, config, own)


def _read(
    report: ReportText, written: str | None, newest: CommitRange, config: Config, own: OwnWords
) -> Reading:
    reading = Reading()
    named = _versions_in(report, newest, config)
    all_tables = tables_in(report)
    tables = of_first_model(all_tables)
    measured = speeds_by_version(report, tables, named.known)
    if own.versions:
        commits = [resolve(newest.repository, name, newest.project.naming).sha for name in own.versions]
        good = _version_at(commits[0], named) if len(commits) > 1 else None
        ends = Ends(good, _version_at(commits[-1], named))
    else:
        logged = logged_speeds(report, named.known)
        ends = read_ends(report, named, measured, logged, newest, written, reading)
        commits = [end.sha for end in (ends.good, ends.bad) if end]
    bad = commits[-1] if ends.bad or own.versions else newest.bad

    settings = read_workload(report, SettingsFinder(report, tables, newest, bad), config, own, reading)
    if not (own.has_command or settings.flags or settings.models):
        check_other_project(report, own, reading, has_ends=bool(ends.good and ends.bad))
    read_sizes(report, settings, own, reading)
    check_topics(report, settings, own, reading)
    read_backend(report, tables, settings.flags, own, reading)
    check_gpus(report, own, reading)
    read_figures(all_tables, measured, ends, reading)
    read_model(report, settings, all_tables, config, own, reading)
    check_stand_in(newest.repository, commits, reading)
    read_complaint(report, own, reading)
    name_unused_versions(report, named, ends, reading)
    return reading


def _versions_in(report: ReportText, newest: CommitRange, config: Config) -> NamedVersions:
    mentions = mentions_in(report, of_koboldcpp=newest.project.kind == KOBOLDCPP_PROGRAM)
    tips = [*allowed_tips(newest.repository, config).values(), newest.bad]
    return look_up(list(islice(mentions, _MOST_MENTIONS)), newest, tips)


def _version_at(commit: str, named: NamedVersions) -> Version | None:
    return next((version for version in named.known if version.sha == commit), None)


def _check_project(report: ReportText, newest: CommitRange) -> None:
    if not newest.project.needs_model:
        raise BadInput("Only reports of llama.cpp and KoboldCpp can be read. Give GOOD and BAD instead.")
    of_llama_cpp = bool(report.field("version") or _OF_LLAMA_CPP.search(report.whole))
    of_koboldcpp = "kobold" in report.whole.lower() and not report.field("version")
    meant = KOBOLDCPP_PROGRAM if of_koboldcpp else "llama.cpp"
    kind = newest.project.kind
    if of_llama_cpp != of_koboldcpp and meant != kind:
        raise BadInput(f"The report is of {meant}, and this repository is {kind}. Add --project {meant}.")
