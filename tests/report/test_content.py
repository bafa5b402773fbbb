"""Which facts a report gives for each kind of result, and what it leaves out to fit."""

import io
import re

import pytest
from rich.console import Console

from perfbisect.report.markdown import render_markdown
from perfbisect.report.terminal import print_result
from perfbisect.result import Check, Span
from tests.support import results
from tests.support.results import CULPRIT, UPSTREAM, change, finding, result, sha, target


def printed(sample):
    out = io.StringIO()
    print_result(sample, Console(file=out, width=80))
    return out.getvalue()


def advice(sample):
    """Return the lines of a report's list of things to do next."""
    return printed(sample).partition("\nNext\n")[2].partition("\n\n")[0]


def first_line(sample):
    return printed(sample).splitlines()[0]


@pytest.mark.parametrize(
    ("sample", "parts"),
    [
        (results.culprit, [CULPRIT[:9], "b1030", "#530", "+120 -45", "100 → 80 t/s", "-20.0%"]),
        (results.through_upstream, [CULPRIT[:9], "llama.cpp", UPSTREAM[:9], "10 → 12.5 ms/T"]),
        (results.in_a_range, ["3 commits", "b1028", "b1030"]),
        (results.gradual, ["b1000", "b1040", "2%", "tg128 -1.2%"]),
        (results.not_reproduced, ["b1000", "b1040", "generated", "tg128 -1.2%"]),
        (results.inconclusive, ["b1020", "b1030"]),
        (results.failed, ["b1000 does not build"]),
        (results.several_targets, [CULPRIT[:9], "h100", "a100"]),
        (results.compared, ["b1040", "b1000", "-20.2%"]),
        (results.across_targets, ["flash", "plain", "b1040", "-14.0%"]),
        (results.swept, ["2 of 4", "-fa 1.", "-fa 1 -d 4096", "-30.0%"]),
        (results.many_metrics, ["150 metrics", "a_t=t"]),
    ],
)
def test_the_first_line_answers(sample, parts):
    line = first_line(sample())
    assert [part for part in parts if part not in line] == []


def test_a_clear_change_below_the_least_effect_is_not_called_unclear():
    metrics = [change("pp512", 2000, 1970, noise=0.002), change()]
    text = render_markdown(result(target(findings=[finding(metrics=metrics)])))
    assert "| -1.5% | -1.7% to -1.3% | under 2% |" in text


def test_everything_learned_about_a_culprit_is_shown_in_order():
    text = render_markdown(results.explained())
    parts = [
        "generated model",
        "`Split by layer (#530)`",
        "| `pp512` | 2000 t/s | 2004 t/s | +0.2% | -0.8% to +1.2% | no clear change |",
        "| `tg128` | 100 t/s | 80 t/s | **-20.0%** | -21.0% to -19.0% | worse |",
        "99%",
        f"merge `{sha(31)[:9]}`",
        "`-sm row`",
        "97%",
        "`-fa 0`",
        "`one-gpu`",
        "+12.0%",
        "It changes the benchmark itself.",
        "The output differs",
        "96% of the step",
        "The tip is still slow",
        "-19.0%",
        f"/blob/{CULPRIT}/src/split%20mode.cpp#L10-L12",
        "+    split = LAYER;",
        "40 commits",
        "`b1020`",
        "`b1026`",
        "merge base",
        "`-fa on` is spelled `-fa 1`",
        "`-sm row`",
        "`b1030`",
        "`git apply local/undo-1.patch`",
        "perfbisect b1000 b1040",
        "llama-bench -m tiny.gguf",
        "<details><summary>8 commits",
        "`fix.patch`",
        "it does not build (`local/25.log`)",
        "5 min 10 s",
        "local/bisect-1.log",
        "5e" * 32,
        "gpus: `2 x Example GPU`",
    ]
    position = 0
    for part in parts:
        position = text.index(part, position)


def test_findings_are_grouped_by_commit():
    both = [finding(), finding(change("pp512", 2000, 1500))]
    earlier = finding(change("tg64"), commits=[sha(20)], parent=sha(19))
    text = printed(result(target(findings=[earlier, *both])))
    assert re.match(f"2 .*{sha(20)[:9]}.*{CULPRIT[:9]}", text)
    assert text.count("Split by layer") == 1
    assert "tg128 100 → 80 t/s (-20.0%), pp512 2000 → 1500 t/s (-25.0%)" in text.splitlines()[0]


def test_a_speed_up_is_not_called_a_culprit_and_gets_no_workaround():
    sample = results.explained()
    sample.find = "faster"
    text = printed(sample)
    assert "culprit" not in text.lower()
    assert "-sm row" not in advice(sample) and "-sm row" in advice(results.explained())


def test_a_range_can_lead_to_an_upstream_culprit():
    sample = results.through_upstream()
    found = sample.targets[0].findings[0]
    found.kind = "range"
    found.commits = [sha(29), CULPRIT]
    assert re.match(f"Culprit.*2 commits.*llama.cpp.*{UPSTREAM[:9]}", first_line(sample))


def test_a_fixed_tip_is_advised_over_the_patch():
    sample = results.explained()
    sample.targets[0].findings[0].explanation.tip = Check(status="no", summary="The tip is fast again.")
    assert "tip" in advice(sample)
    assert "git apply" not in advice(sample)


def test_spans_left_open_are_shown_beside_a_culprit():
    sample = result(target(remaining=[Span(good=sha(30), bad=sha(40))], stopped="The budget is spent."))
    text = printed(sample)
    assert "b1030 and b1040" in text
    assert "The budget is spent." in text
    assert f"perfbisect resume {sample.run}" in advice(sample)


def test_gradual_draws_the_curve_and_names_nobody():
    text = render_markdown(results.gradual())
    assert "| 20 | `b1020` | 90 | -10.0% | █" in text
    assert "culprit" not in text.lower()
    assert "/pull/" not in text


def test_a_sweep_is_suggested_only_where_there_is_one():
    sample = results.not_reproduced()
    assert "`perfbisect b1000 b1040 --sweep`" in render_markdown(sample)
    sample.project = "custom"
    assert "--sweep" not in render_markdown(sample)


def test_a_change_within_its_interval_is_not_called_one():
    noisy = result(target("compared", metrics=[change(after=90, noise=0.2)]), kind="compare")
    assert "-10.0%" not in first_line(noisy)


def test_an_unfinished_comparison_does_not_speak_of_blame():
    line = first_line(result(target("inconclusive"), kind="compare"))
    assert "-20.2%" in line and "commit" not in line


def test_targets_are_tabled_right_after_the_first_lines():
    blocks = render_markdown(results.several_targets(), pending={"p40": "no runner"}).split("\n\n")
    assert blocks[3].splitlines()[2:] == [
        f"| `h100` | `{CULPRIT[:9]}` | -0.2% | **-20.2%** |",
        f"| `a100` | `{CULPRIT[:9]}` | -0.2% | **-20.2%** |",
        "| `mi300x` | not reproduced | +0.1% | **+11.0%** |",
        "| `local` | failed |  |  |",
        "| `p40` | no runner |  |  |",
    ]


def test_targets_without_a_culprit_or_a_result():
    nobody = result(target("not_reproduced", "h100"), target("error", "p40", error="Lost."))
    assert re.search("not reproduced.*h100.*failed.*p40", first_line(nobody))
    assert "| `p40` | cancelled |" in render_markdown(result(), pending={"p40": "cancelled"})


def test_a_comparison_on_several_targets_leads_with_the_largest_change():
    sides = [target("compared", "h100"), target("compared", "p40", metrics=[change(after=50)])]
    line = first_line(result(*sides, kind="compare"))
    assert "p40" in line and "100 → 50" in line and "h100" not in line


@pytest.mark.parametrize("sample", [results.explained, results.several_targets])
def test_only_the_culprits_pull_request_is_linked_and_only_once(sample):
    text = render_markdown(sample())
    assert text.count("/pull/") == 1
    assert "[#530](https://github.com/example/llama.cpp/pull/530)" in text.splitlines()[0]


def test_an_upstream_pull_request_is_linked_in_its_own_repository():
    text = render_markdown(results.through_upstream())
    assert text.count("/pull/") == 1
    assert "https://github.com/example/llama.cpp/pull/77" in text


def test_hundreds_of_metrics_stay_short():
    text = render_markdown(results.many_metrics())
    assert "| 150 metrics with `a_t=n` |" in text
    assert "**+30.0%** to **+30.6%**" in text
    assert len(text) < 3000


def test_metrics_that_moved_by_different_amounts_are_kept_apart():
    rows = [change(f"t:n={n},size={size}", after=size) for n in range(10) for size in (50, 80, 130)]
    text = render_markdown(result(target("compared", metrics=rows), kind="compare"))
    assert [f"10 metrics with `size={size}`" in text for size in (50, 80, 130)] == [True] * 3


def test_the_chart_is_drawn_only_on_request():
    assert "mermaid" not in render_markdown(results.culprit())
    text = render_markdown(results.culprit(), chart=True)
    assert (
        'x-axis ["b1000", "b1020", "b1025 broken", "b1026", "b1028", "b1029", "b1030 step", "b1040"]' in text
    )
    assert '"t/s" 70 --> 110\n  bar [100, 100, 70, 100, 100, 100, 80, 80]\n' in text


@pytest.mark.parametrize("limit", [0, 20, 150, 400, 900, 2000])
@pytest.mark.parametrize("sample", [results.explained, results.several_targets, results.failed])
def test_markdown_fits_any_limit_and_leaves_nothing_open(sample, limit):
    text = render_markdown(sample(), limit=limit, chart=True)
    assert len(text.encode()) <= limit
    assert text.count("```") % 2 == 0
    assert text.count("<details>") == text.count("</details>")


def test_detail_is_cut_before_conclusions():
    whole = render_markdown(results.explained())
    text = render_markdown(results.explained(), limit=1400)
    assert text.splitlines()[0] == whole.splitlines()[0]
    assert "97%" in text
    assert "perfbisect b1000 b1040" in text
    assert "<details>" not in text
    assert "report.html" in text


def test_a_long_diff_is_cut_in_the_terminal_only():
    sample = results.explained()
    assert "split = LAYER;" in printed(sample)
    sample.targets[0].findings[0].explanation.hunks[0].diff = "".join(f"+line {n};\n" for n in range(200))
    assert re.search(r"\+line 19;\n.*result\.json", printed(sample))
    assert "+line 199;" not in printed(sample)
    assert "+line 199;" in render_markdown(sample)
