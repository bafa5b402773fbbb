"""The files of --out."""

import json
from pathlib import Path

from pandas import DataFrame
from pydantic import BaseModel

from perfbisect.report.escape import spreadsheet_text
from perfbisect.report.html import render_html
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Result
from perfbisect.system.files import write_whole


def write_reports(result: Result, launches: DataFrame, folder: Path) -> None:
    write_whole(folder / "result.json", render_json(result).encode())
    write_whole(folder / "report.md", render_markdown(result).encode())
    write_whole(folder / "report.html", render_html(result).encode())
    write_whole(folder / "launches.csv", render_csv(launches).encode())


def render_json(result: Result) -> str:
    return json.dumps(result, default=_fields, indent=2) + "\n"


def render_csv(launches: DataFrame) -> str:
    safe = launches.map(lambda value: spreadsheet_text(value) if isinstance(value, str) else value)
    return safe.to_csv(index=False, lineterminator="\n")


def _fields(record: BaseModel) -> dict[str, object]:
    """Without None, except where reading the file back requires the field."""
    fields = type(record).model_fields
    return {name: value for name, value in record if value is not None or fields[name].is_required()}
