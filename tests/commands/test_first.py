"""--first stops at the first confirmed commit."""


def test_it_stops_at_one_commit_and_goes_on_without_the_option(toy, cli):
    commits = toy.history(100, 100, 50, 50, 50, 40, 40)

    first = cli(*toy.ends, "--first", "--json")

    assert first.status == 0 and first.blamed == [[commits[2]]]
    assert first.target["stopped_at_first"] and "--first" in first.result["command"]
    assert "explanation" not in first.target["findings"][0]

    whole = cli(*toy.ends, "--json")

    assert whole.result["run"] == first.result["run"] and "stopped_at_first" not in whole.target
    assert whole.blamed == [[commits[2]], [commits[5]]]


def test_only_a_bisect_takes_it(toy, cli):
    toy.history(100, 50)
    assert cli("plan", *toy.ends, "--first").status == 0
    assert cli("compare", *toy.ends, "--first").status == 2
