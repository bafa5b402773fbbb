"""--find output, on a custom project whose check prints what each test gives it."""

import pytest

from tests.support.messages import flat


def history(toy, *checks):
    toy.configure(workload='check = "sh out/check.sh"')
    for check in checks:
        toy.add(100, files={"check.sh": check})
    return toy.commits


def printing(*texts):
    return [f"echo '{text}'" for text in texts]


def find(cli, toy, *more):
    return cli(*toy.ends, "--find", "output", "--json", *more)


@pytest.mark.parametrize(
    ("figures", "culprit"),
    [
        (["6.2000", "6.2003", "6.2110", "6.2110", "6.9000", "6.9004", "6.8911"], 4),
        (["6.20000", "6.20001", "6.20001", "6.20410", "6.20411"], 3),
        (["6.2", "6.21", "3100.5", "3100.5", "3100.5", "912000.0"], 2),
        (["6.2", "6.3", "6.3", "nan", "-nan"], 3),
        (["6", "6.00001", "6.00001", "5.2", "5.2"], 3),
        (["1.1e-16", "4.4e-16", "4.4e-16", "0.37", "0.37"], 3),
    ],
    ids=[
        "rounding on the way",
        "a tiny gap",
        "garbage that changes",
        "not a number",
        "a whole number",
        "near zero",
    ],
)
def test_the_tolerance_comes_from_the_gap_between_the_ends(cli, toy, figures, culprit):
    commits = history(toy, *printing(*(f"perplexity {figure}" for figure in figures)))
    ran = find(cli, toy)
    assert (ran.status, ran.blamed) == (0, [[commits[culprit]]])
    outputs = ran.target["findings"][0]["symptom"]["outputs"]
    assert outputs == [f"perplexity {figures[culprit - 1]}", f"perplexity {figures[culprit]}"]


def test_a_new_label_a_banner_and_a_time_are_not_blamed(cli, toy):
    clock = "echo took 0.$(date +%N) s"
    lines = ["version 1\nsum 2.5", "version 2\nsum 2.5", "version 2\nthe total is 2.5"]
    lines += ["version 2\nthe total is 2.5", "version 2\nthe total is 2.9", "version 3\nthe total is 2.9"]
    commits = history(toy, *(f"{check}; {clock}" for check in printing(*lines)))
    assert find(cli, toy).blamed == [[commits[4]]]


@pytest.mark.parametrize(
    ("first", "harmless", "wrong"),
    [
        ("residual 0.0\nanswer 3.14", "residual 2.2e-16\nanswer 3.14", "residual 2.2e-16\nanswer 3.9"),
        ("version 1.2\nsum 1.2345", "version 1.3\nsum 1.2345", "version 1.3\nsum 1.2545"),
        ("took 0.01 s\nsum 42", "took 0.02 s\nsum 42", "took 0.02 s\nsum 43"),
    ],
    ids=["a residual", "a version", "a time"],
)
def test_a_larger_change_in_what_is_no_result_is_not_followed(cli, toy, first, harmless, wrong):
    commits = history(toy, *printing(first, harmless, harmless, wrong, wrong))
    assert find(cli, toy).blamed == [[commits[3]]]


def test_a_second_line_that_differs_is_told(cli, toy):
    commits = history(toy, *printing("a 1.0\nb 2.0", "a 9.0\nb 2.0", "a 9.0\nb 2.1"))
    [finding] = find(cli, toy).target["findings"]
    assert finding["commits"] == [commits[1]] and "b 2.1" in finding["notes"][0]


def test_lines_in_any_order_are_compared_in_one(cli, toy):
    flip = toy.folder / "flip"
    reorder = f"if rm {flip} 2>/dev/null; then sort; else touch {flip}; sort -r; fi"
    texts = ["a 1.5\nb 2.5\nc 3.5"] * 2 + ["a 1.5\nb 9.5\nc 3.5"] * 2
    commits = history(toy, *(f"{check} | {reorder}" for check in printing(*texts)))
    assert find(cli, toy).blamed == [[commits[2]]]


def test_a_checksum_is_compared_as_text(cli, toy):
    commits = history(toy, *printing("ab12f", "ab12f", "ab12f", "90c3e", "90c3e"))
    ran = cli(*toy.ends, "--find", "output")
    text = flat(ran.out)
    assert f"Culprit: {commits[3][:9]}" in text and "ab12f" in text and "90c3e" in text


def test_a_check_that_begins_to_fail_is_told_from_one_that_crashes(cli, toy):
    crash = "kill -SEGV $$"
    commits = history(toy, "echo 1", "echo 2", crash, crash, "exit 125", "echo 3", "exit 1", "exit 1")
    ran = find(cli, toy)
    assert ran.blamed == [[commits[6]]]
    assert any("crashed" in probe.get("skipped", "") for probe in ran.target["probes"])


def test_a_drift_names_nobody(cli, toy):
    history(toy, *printing(*(f"loss {2 + step / 100:.3f}" for step in range(12))))
    ran = find(cli, toy)
    assert (ran.status, ran.target["verdict"], ran.blamed) == (1, "gradual", [])


def test_the_rest_of_a_gap_is_told(cli, toy):
    commits = history(toy, *printing("2.00", "2.03", "2.03", "2.10", "2.10"))
    [finding] = find(cli, toy).target["findings"]
    assert finding["commits"] == [commits[3]] and 0.6 < finding["share"] < 0.8
    assert "comes before it" in finding["notes"][0]


@pytest.mark.parametrize(
    ("last", "said"), [("2.5000000", "the same output"), ("2.5000001", "harmless rounding")]
)
def test_ends_that_agree_are_not_searched(cli, toy, last, said):
    history(toy, *printing("2.5000000", "2.5000000", last))
    ran = find(cli, toy)
    assert (ran.status, ran.target["verdict"]) == (1, "not_reproduced") and said in ran.target["instead"]
    assert 1 not in toy.noted("built")


def test_a_gap_within_rounding_is_searched_on_request(cli, toy):
    commits = history(toy, *printing("2.5000000", "2.5000000", "2.5000001", "2.5000001"))
    assert "--rounding 0" in find(cli, toy).target["instead"]
    assert find(cli, toy, "--rounding", "0").blamed == [[commits[2]]]


def test_with_one_version_and_explain(cli, toy):
    commits = history(toy, *printing(*["1.5"] * 5, *["7.5"] * 3))
    ran = cli(commits[-1], "--find", "output", "--explain", "--json")
    assert ran.blamed == [[commits[5]]]
    explanation = ran.target["findings"][0]["explanation"]
    assert [hunk["path"] for hunk in explanation["hunks"]] == ["check.sh"]
    assert explanation["tip"]["status"] == "yes"


def test_another_check_is_another_run(cli, toy):
    commits = history(toy, "echo 1 a", "echo 2 a", "echo 2 b")
    toy.configure(workload='check = "sh out/check.sh | cut -c1"')
    assert find(cli, toy).blamed == [[commits[1]]]
    toy.configure(workload='check = "sh out/check.sh | cut -c3"')
    assert find(cli, toy).blamed == [[commits[2]]]


def test_it_needs_a_check(cli, toy):
    toy.history(100, 100)
    ran = find(cli, toy)
    assert ran.status == 2 and "workload.check" in ran.err and not toy.noted("built")
