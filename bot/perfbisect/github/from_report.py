"""Reads a bug report against the commits that the bot would trust."""

from contextlib import closing

from perfbisect.config import Config
from perfbisect.github.trust import allowed_tips
from perfbisect.inputs.report_reading import OwnWords, Reading
from perfbisect.projects.commit_range import open_range
from perfbisect.projects.reports import check_project, parse_report, reading_of
from perfbisect.request import Request


def read_report(text: str, written: str | None, config: Config, own: OwnWords) -> Reading:
    """Return the command that a report stands for, which can be run only if the reading has no doubts.

    `written` is the report's date, if that is known. Raises `BadInput` if the text is no usable report.
    """
    report = parse_report(text)
    newest = open_range(Request("latest", "latest", config, own.options), ordered=False)
    with closing(newest.repository):
        check_project(report, newest.project.kind)
        tips = list(allowed_tips(newest.repository, config).values())
        return reading_of(report, written, newest, tips, config, own)
