"""Write the files of --out, and read a result.json back."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar, overload

from pydantic import BaseModel, ValidationError

from perfbisect.errors import BadInput
from perfbisect.report.document import one_line
from perfbisect.report.html import render_html
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Result
from perfbisect.system.files import read_input
from perfbisect.system.ledger import write_own

# The first row is the header.
Table = Sequence[Sequence[object]]
_Form = TypeVar("_Form", bound=BaseModel)

# This is well above the largest that perfbisect has been seen to write.
MAX_RESULT_BYTES = 128 * 1024 * 1024


def render_reports(result: Result, launches: Table) -> dict[str, bytes]:
    """Return the content of each report by its file name."""
    return {
        "result.json": render_json(result).encode(),
        "report.md": render_markdown(result).encode(),
        "report.html": render_html(result).encode(),
        "launches.csv": render_csv(launches).encode(),
    }


def write_reports(result: Result, launches: Table, folder: Path) -> None:
    """Write all the reports into a folder."""
    for name, content in render_reports(result, launches).items():
        write_own(folder / name, content)


def render_json(result: Result) -> str:
    """Return the text of result.json."""
    return json.dumps(result, default=_fields_to_write, indent=2) + "\n"


def _fields_to_write(record: BaseModel) -> dict[str, object]:
    """Leave out the fields that are None, unless reading the file back requires them."""
    fields = type(record).model_fields
    return {name: value for name, value in record if value is not None or fields[name].is_required()}


def render_csv(launches: Table) -> str:
    """Return the text of launches.csv."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in launches:
        writer.writerow(map(_spreadsheet_cell, row))
    return text.getvalue()


def _spreadsheet_cell(value: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + text
    return text


@overload
def read_result(file: Path) -> Result: ...
@overload
def read_result(file: Path, form: type[_Form]) -> _Form: ...
def read_result(file: Path, form: type[BaseModel] = Result) -> BaseModel:
    """Read a result.json, or the part of it that `form` has. Raise `BadInput` if the file is not one."""
    raw = read_input(file, "result file", MAX_RESULT_BYTES)
    try:
        return parse_result(raw, form)
    except ValueError as error:
        raise BadInput(
            f"{file} is not a result.json that perfbisect wrote ({_first_fault(error)})."
        ) from error


def parse_result(raw: bytes, form: type[_Form]) -> _Form:
    """Parse a result.json, which may come from anywhere. Raise `ValueError` if it is not one."""
    # Validation keeps a complaint for each item, which for `[{},{},…]` takes 400 times the file's size.
    if raw.count(b"{") > 1000 + len(raw) // 40 or raw.count(b",") > 1000 + len(raw) // 8:
        raise ValueError("it has too many items for its size")
    # A redirection in PowerShell writes UTF-16.
    return form.model_validate_json(raw.decode(json.detect_encoding(raw)))


def _first_fault(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors(include_input=False)[0]
    field = ".".join(map(str, first["loc"]))[:200]
    return f"{field}: {first['msg']}" if field else first["msg"]
