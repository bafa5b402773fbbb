import csv
import json
import re

import pytest

from perfbisect.errors import BadInput
from perfbisect.report.files import read_result, write_reports
from perfbisect.report.html import render_html
from perfbisect.result import Probe, Result
from tests.support import results

COLUMNS = ["round", "args", "metric", "value", "unit"]
NO_LAUNCHES = [COLUMNS]


@pytest.mark.parametrize("sample", results.SAMPLES)
def test_the_files_are_written_and_the_result_reads_back(sample, tmp_path):
    written = sample()
    written.targets[0].probes.append(Probe(commit=results.UPSTREAM, position=None))
    write_reports(written, NO_LAUNCHES, tmp_path / "out")
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert sorted(files) == ["launches.csv", "report.html", "report.md", "result.json"]
    assert Result.model_validate_json(files["result.json"]) == written
    assert files["launches.csv"] == ",".join(COLUMNS) + "\n"


def test_result_json_leaves_out_what_is_not_there(tmp_path):
    write_reports(results.culprit(), NO_LAUNCHES, tmp_path)
    target = json.loads((tmp_path / "result.json").read_text())["targets"][0]
    assert "error" not in target
    assert not {"upstream", "explanation"} & set(target["findings"][0])


def test_a_result_that_powershell_saved_is_read(tmp_path):
    file = tmp_path / "result.json"
    file.write_text(results.culprit().model_dump_json(), encoding="utf-16")
    assert read_result(file) == results.culprit()


@pytest.mark.parametrize("content", [None, "", "{}", "[" + "{}," * 5000 + "{}]"], ids=range(4))
def test_a_file_that_is_no_result_is_refused_by_name(tmp_path, content):
    file = tmp_path / "other.json"
    if content is not None:
        file.write_text(content)
    with pytest.raises(BadInput, match=r"other\.json"):
        read_result(file)


def test_launches_hold_no_formulas(tmp_path):
    row = dict.fromkeys(COLUMNS, "a") | {"round": 3, "value": 1083.25, "unit": "+1", "args": "-fa 1"}
    formula = row | {"metric": '\t=cmd|"x",\nb'}
    write_reports(results.culprit(), [COLUMNS, list(formula.values()), list(row.values())], tmp_path)
    with (tmp_path / "launches.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert first["metric"] == '\' =cmd|"x", b'
    assert second == row | {"round": "3", "value": "1083.25", "unit": "'+1", "args": "'-fa 1"}


def test_the_page_stands_alone_and_plots_what_moved():
    page = render_html(results.culprit())
    assert not re.search(r"<script|<link|<img|src=|url\(", page)
    (plot,) = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    assert 'aria-label="tg128 ' in plot
    assert "b1025: skipped" in plot
    dots = {name: (x, float(y)) for x, y, name in re.findall(r'cx="(\S+)" cy="(\S+)".*?<title>(\w+)', plot)}
    assert len(dots) == 7
    assert dots["b1030"][1] > dots["b1029"][1]
    assert f'class="step" x1="{dots["b1030"][0]}"' in plot
