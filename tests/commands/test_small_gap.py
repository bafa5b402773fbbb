"""A run says early that its ends differ by little, and one that ends without an answer names its suspects."""

import pytest

from perfbisect.commands.other_experiments import other_experiments
from perfbisect.result import LookBack, Model
from tests.support import results


def words(text):
    return " ".join(text.split())


def test_a_small_real_gap_is_told_once_and_the_search_goes_on(toy, cli):
    commits = toy.history("100.00", "100.00", "96.00", "96.00")

    ran = cli(*toy.ends, "--first", "--json")

    assert ran.blamed == [[commits[2]]] and ran.err.count("Small gap") == 1
    before, _, after = ran.err.partition("Small gap")
    assert "search, building" not in before
    assert "speed 100 → 96 t/s (-4.0%)" in words(after) and f"perfbisect {commits[-1][:9]}," in after
    assert not any(option in after for option in ("--model", "--workload", "--sweep", "--backend", "--find"))


def test_a_gap_the_other_way_gets_the_same_advice_early_and_at_the_end(toy, cli):
    toy.history("50.00", "50.00", "100.00")

    ran = cli(*toy.ends)

    for text in (ran.err, ran.out):
        assert "The ends differ the other way" in words(text) and "--find faster" in words(text)


def test_a_large_gap_is_not_called_small(toy, cli):
    toy.history("100.00", "100.00", "70.00")
    assert "Small gap" not in cli(*toy.ends, "--first").err


def suggested(command="", project="llama.cpp", **fields):
    target = results.target("not_reproduced", **fields)
    result = results.result(target, command=f"perfbisect a b {command}", project=project)
    return " ".join("".join(vars(each).values()) for each in other_experiments(result, target))


@pytest.mark.parametrize(
    ("advice", "in_use"),
    [
        ("--workload chat", {"command": "--workload chat"}),
        ("--workload chat", {"command": "--replay mine.jsonl"}),
        ("--replay FILE", {"command": "--replay mine.jsonl"}),
        ("--workload server", {"workload": "llama-server -m tiny.gguf"}),
        ("--workload server", {"project": "koboldcpp"}),
        ("--sweep", {"command": "--sweep"}),
        ("generated:qwen3next", {"model": Model(name="mine.gguf", sha256="5e", architecture="qwen3next")}),
        ("generated:FAMILY", {"workload": "test-backend-ops perf"}),
        ("--backend", {"project": "custom"}),
        ("widens the range", {"look_back": LookBack()}),
    ],
)
def test_nothing_is_suggested_that_is_in_use_or_that_the_project_lacks(advice, in_use):
    assert advice in suggested() and advice not in suggested(**in_use)


def test_a_spent_budget_names_its_suspects_in_every_format(toy, cli, tmp_path):
    toy.configure("[search]\nmax_launches = 5\n")
    for place in range(15):
        toy.add("100.00" if place < 10 else "50.00", subject=f"Change {place} for <b>@everyone</b>")

    ran = cli(*toy.ends, "--json", "--out", tmp_path / "out")

    [suspect] = ran.target["suspects"]
    assert ran.status == 4 and (suspect["good"], suspect["bad"]) == (toy.commits[7], toy.commits[14])
    assert (suspect["commit_count"], suspect["commits"]) == (7, toy.commits[8:13])
    assert suspect["interval"][0] <= suspect["change"] == pytest.approx(-0.5)
    markdown, html = ((tmp_path / "out" / name).read_text() for name in ("report.md", "report.html"))
    for text in (cli("report", ran.result["run"]).out, markdown, html):
        assert "Likeliest suspect, not confirmed" in text and "-50.0%" in text and "95% interval" in text
        assert toy.commits[10][:9] in text and "Change 10 for" in text and "and 2 more" in text
    assert "`Change 10 for <b>@everyone</b>`" in markdown and "<b>@everyone" not in html
