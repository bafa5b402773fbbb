"""The files of --out."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from perfbisect.report.escape import spreadsheet_text
from perfbisect.report.html import render_html
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Result

COLUMNS = ["target", "round", "order", "purpose", "commit", "args", "metric", "value", "unit", "at"]


def write_reports(result: Result, launches: Sequence[Mapping[str, object]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / "result.json", render_json(result))
    _replace(folder / "report.md", render_markdown(result))
    _replace(folder / "report.html", render_html(result))
    _replace(folder / "launches.csv", render_csv(launches))


def render_json(result: Result) -> str:
    return json.dumps(result, default=_fields, indent=2) + "\n"


def render_csv(launches: Sequence[Mapping[str, object]]) -> str:
    import pandas as pd

    table = pd.DataFrame(list(launches), columns=COLUMNS, dtype=object)
    safe = table.map(lambda value: spreadsheet_text(value) if isinstance(value, str) else value)
    return safe.to_csv(index=False, lineterminator="\n")


def _fields(record: BaseModel) -> dict[str, object]:
    """Without None, except where reading the file back requires the field."""
    fields = type(record).model_fields
    return {name: value for name, value in record if value is not None or fields[name].is_required()}


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whenever we are killed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
