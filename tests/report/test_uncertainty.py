"""What a report says where the launches say little: wide intervals, weak suspects and leeways."""

import pytest

from perfbisect.result import Span, Suspect
from tests.support import results


@pytest.fixture
def shown(cli, tmp_path):
    """Return a function that gives a result's reports: the terminal's, the Markdown and the HTML."""

    def show(result):
        file = tmp_path / "given.json"
        file.write_text(result.model_dump_json())
        out = tmp_path / "out"
        printed = cli("report", file, "--out", out).out
        return [printed, (out / "report.md").read_text(), (out / "report.html").read_text()]

    return show


def between(low, high, measured):
    return measured.model_copy(update={"interval": (low, high)})


def suspect(measured):
    span = {"good": results.sha(20), "bad": results.sha(26), "commit_count": 6, "commits": [results.sha(22)]}
    return Suspect(**dict(measured), **span)


@pytest.mark.parametrize("kind", ["bisect", "compare", "check"])
def test_an_interval_that_says_nothing_is_not_shown(shown, kind):
    unknown = between(-0.9999, 2.2e10, results.change("pp512"))
    surely_faster = between(0.5, 3.3e10, results.change(after=400))
    target = results.target("inconclusive", metrics=[unknown, surely_faster])

    for text in shown(results.result(target, kind=kind)):
        assert "too few launches" in text and ("at least +50.0%" in text or "at least 1.50" in text)
        assert "e+10" not in text and "-100.0%" not in text and "000000001" not in text


def test_a_span_is_no_suspect_on_an_interval_that_says_nothing(shown):
    result = results.with_suspects()
    result.targets[0].suspects[1] = suspect(between(-0.9999, 2.2e10, results.change()))

    for text in shown(result):
        assert "Likeliest suspect" in text and "Less likely" not in text and "Change 22" not in text


@pytest.mark.parametrize(("after", "is_small"), [(97.9, True), (70, False)])
def test_an_inconclusive_report_says_when_the_gap_is_small_and_its_suspect_weak(shown, after, is_small):
    gap = results.change(after=after, noise=0.023)
    result = results.inconclusive()
    result.targets[0].metrics = [gap]
    result.targets[0].suspects = [suspect(gap)]

    for text in shown(result):
        for words in ("wrong experiment", "--workload chat", "may well be no step at all"):
            assert (words in text) == is_small
        assert ("Likeliest suspect" in text) != is_small


def first_token(after, low, high):
    return between(low, high, results.change("ttft_later", 60, after, unit="ms", better="lower", leeway=56))


@pytest.mark.parametrize("kind", ["bisect", "compare", "check"])
@pytest.mark.parametrize(
    ("after", "low", "words"), [(130, 0.5, "may be within leeway"), (90, 0.2, "within leeway")]
)
def test_a_leeway_that_keeps_a_change_from_counting_is_named_and_explained_once(
    shown, kind, after, low, words
):
    targets = [results.target("inconclusive", name, metrics=[first_token(after, low, 2)]) for name in "ab"]

    for text in shown(results.result(*targets, kind=kind)):
        assert words in text and "no clear change" not in text
        assert text.count("56 ms in") == 1 and "has next to none" in text


def test_a_row_that_is_simply_unclear_is_not_put_down_to_its_leeway(shown):
    target = results.target("inconclusive", metrics=[first_token(65, -0.257, 0.589)])

    for text in shown(results.result(target)):
        assert "no clear change" in text and "leeway" not in text


def test_a_span_whose_commit_is_named_is_not_open(shown):
    named = Span(good=results.PARENT, bad=results.CULPRIT)
    target = results.target(remaining=[named], stopped="The time budget is spent.")

    for text in shown(results.result(target)):
        assert "Still open" not in text and "perfbisect resume" in text
