"""The files of --out."""

import json
from pathlib import Path

from pandas import DataFrame
from pydantic import BaseModel, ValidationError

from perfbisect.errors import BadInput
from perfbisect.report.escape import spreadsheet_text
from perfbisect.report.html import render_html
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Result
from perfbisect.system.ledger import write_own

# Well above the largest that a release has written.
MAX_RESULT_BYTES = 128 * 1024 * 1024


def render_reports(result: Result, launches: DataFrame) -> dict[str, bytes]:
    return {
        "result.json": render_json(result).encode(),
        "report.md": render_markdown(result).encode(),
        "report.html": render_html(result).encode(),
        "launches.csv": render_csv(launches).encode(),
    }


def write_reports(result: Result, launches: DataFrame, folder: Path) -> None:
    for name, content in render_reports(result, launches).items():
        write_own(folder / name, content)


def read_result(file: Path) -> Result:
    if file.stat().st_size > MAX_RESULT_BYTES:
        raise BadInput(f"{file} is over {MAX_RESULT_BYTES >> 20} MiB, which is too large for a result.json.")
    try:
        raw = file.read_bytes()
        # Validation keeps a complaint for each item, which for `[{},{},…]` takes 400 times the file's size.
        if raw.count(b"{") > 1000 + len(raw) // 40 or raw.count(b",") > 1000 + len(raw) // 8:
            raise ValueError("too many items for its size")
        return Result.model_validate_json(raw.decode(json.detect_encoding(raw)))  # PowerShell writes UTF-16
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}.") from error
    except ValueError as error:
        raise BadInput(f"{file} is not a result.json that perfbisect wrote ({_cause(error)}).") from error


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors(include_input=False)[0]
    return ": ".join(filter(None, (".".join(map(str, first["loc"]))[:200], first["msg"])))


def render_json(result: Result) -> str:
    return json.dumps(result, default=_fields, indent=2) + "\n"


def render_csv(launches: DataFrame) -> str:
    safe = launches.map(lambda value: spreadsheet_text(value) if isinstance(value, str) else value)
    return safe.to_csv(index=False, lineterminator="\n")


def _fields(record: BaseModel) -> dict[str, object]:
    """Without None, except where reading the file back requires the field."""
    fields = type(record).model_fields
    return {name: value for name, value in record if value is not None or fields[name].is_required()}
