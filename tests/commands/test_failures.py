"""--find failure and --find fix, on a custom project of shell scripts."""

import json
import subprocess

import pytest

from tests.support.messages import flat

RUNS = ""


def assertion(line, condition="size > 0"):
    return f'echo "src/pool.c:{line}: GGML_ASSERT({condition}) failed" >&2; kill -ABRT $$'


def at_times(toy, failure, pattern="0010010001"):
    """Fail in the launches that have a 1, whichever commits those are of."""
    counter = toy.folder / "counter"
    count = f"echo >> {counter}; n=$(($(wc -l < {counter}) % {len(pattern)} + 1))"
    return f'{count}; if [ "$(echo {pattern} | cut -c$n)" = 1 ]; then {failure}; fi'


def history(toy, *launches):
    """Each version notes its launch before it fails. One of None does not build."""
    for version, launch in enumerate(launches):
        note = f'echo "began {version}" >> {toy.journal}'
        toy.add(100, launch=f"{note}; {launch or ':'}", build="exit 1" if launch is None else "")
    return toy.commits


def find(cli, toy, what="failure", *more):
    return cli(*toy.ends, "--find", what, "--json", *more)


def test_a_certain_failure_is_followed_through_its_line_numbers_with_a_launch_a_probe(cli, toy):
    commits = history(toy, *[RUNS] * 11, *(assertion(100 + 7 * place) for place in range(21)))
    ran = find(cli, toy)
    assert (ran.status, ran.blamed, ran.result["find"]) == (0, [[commits[11]]], "failure")
    [finding] = ran.target["findings"]
    symptom = finding["symptom"]
    assert symptom["kind"] == "assertion" and "size > 0" in symptom["summary"]
    assert symptom["before"]["shown"] == 0 and symptom["after"]["shown"] == symptom["after"]["launches"] >= 4
    assert (finding["before"], finding["after"], finding["parent"]) == (0, 1, commits[10])
    assert len(toy.noted("built")) <= 10
    others = [version for version in toy.noted("began") if version not in (0, 10, 11, 31)]
    assert len(others) <= len(set(others)) + 1


def test_the_report_gives_the_error_and_a_log_that_git_replays(cli, toy, tmp_path):
    commits = history(toy, RUNS, RUNS, assertion(12), assertion(14))
    ran = cli(*toy.ends, "--find", "failure", "--out", tmp_path / "out")
    text = flat(ran.out)
    assert f"Culprit: {commits[2][:9]}" in text and "brought in an assertion" in text
    assert "pool.c:12: GGML_ASSERT(size > 0) failed" in text and "t/s" not in text
    assert "Confirmed" in ran.err and "GGML_ASSERT(size > 0)" in flat(cli("runs").out)
    [finding] = json.loads((tmp_path / "out/result.json").read_text())["targets"][0]["findings"]
    assert "GGML_ASSERT" in (tmp_path / "out" / finding["symptom"]["log"]).read_text()
    replay = ["git", "bisect", "replay", tmp_path / "out" / finding["bisect_log"]]
    replayed = subprocess.run(replay, cwd=toy.repo.path, capture_output=True, text=True, check=True)
    assert f"{commits[2]} is the first" in replayed.stdout


def test_another_failure_and_a_broken_build_on_the_way_are_skipped_and_listed(cli, toy):
    other = assertion(12, "count < 4")
    commits = history(toy, RUNS, RUNS, RUNS, other, None, other, other, RUNS, assertion(12), assertion(12))
    ran = find(cli, toy)
    assert ran.blamed == [[commits[8]]]
    skipped = {probe["commit"]: probe["skipped"] for probe in ran.target["probes"] if "skipped" in probe}
    assert "does not build" in skipped[commits[4]]
    assert any("fails in another way" in reason and "count < 4" in reason for reason in skipped.values())
    assert "Skipped" in cli(*toy.ends, "--find", "failure").out


def test_a_failure_that_begins_behind_another_is_a_range(cli, toy):
    commits = history(toy, RUNS, RUNS, "kill -SEGV $$", "kill -SEGV $$", assertion(1), assertion(2))
    ran = find(cli, toy)
    assert (ran.status, ran.target["verdict"], ran.blamed) == (1, "range", [commits[2:5]])


def test_a_failure_that_comes_3_times_in_10_gets_the_launches_that_it_needs(cli, toy):
    commits = history(toy, *[RUNS] * 5, *[at_times(toy, assertion(9))] * 7)
    ran = find(cli, toy, "failure", "--false-blame", "0.0001")
    assert ran.blamed == [[commits[5]]]
    symptom = ran.target["findings"][0]["symptom"]
    assert (
        symptom["before"]["launches"] >= 15 and 0 < symptom["after"]["shown"] < symptom["after"]["launches"]
    )


def test_a_failure_that_good_has_too_blames_nobody(cli, toy):
    history(toy, *[at_times(toy, assertion(9))] * 6)
    ran = find(cli, toy, "failure", "--false-blame", "0.00001")
    assert (ran.status, ran.blamed) == (1, [])
    assert "already fails" in ran.target["instead"]
    assert ran.target["next_command"].startswith(f"perfbisect {toy.commits[0][:12]} --find failure")


@pytest.mark.parametrize("again", ["wrong", "wrong again"], ids=["the same lines", "other lines"])
def test_a_failure_that_was_fixed_and_came_back_is_blamed_on_its_return(cli, toy, again):
    check = "grep -q wrong out/size.sh && " + f"{{ {assertion(3)}; }}"
    sizes = ["right"] * 2 + ["wrong"] * 10 + ["right"] * 2 + [again] * 3
    for size in sizes:
        files = {"size.sh": f"# The size\n# is {size}\n# here.\n", "bench.sh": f"{check}\necho speed: 100\n"}
        toy.add(100, files=files)
    ran = find(cli, toy)
    assert ran.blamed == [[toy.commits[14]]]
    assert any("undone" in notice for notice in ran.target["notices"])


def test_a_fix_in_another_file_is_seen_although_the_revert_conflicts(cli, toy):
    script = f"[ $(cat out/a.sh) -gt $(cat out/b.sh) ] && {{ {assertion(3)}; }}\necho speed: 100\n"
    changes = {3: {"a.sh": "2"}, 13: {"b.sh": "2"}, 17: {"a.sh": "3"}}
    toy.add(100, files={"bench.sh": script, "a.sh": "1", "b.sh": "1"})
    for place in range(1, 20):
        toy.commits.append(toy.repo.commit("Change", {"notes.sh": f"{place}", **changes.get(place, {})}))
    assert find(cli, toy).blamed == [[toy.commits[17]]]


def test_a_message_with_a_random_word_is_followed_by_its_other_words(cli, toy):
    word = "$(tr -dc g-z < /dev/urandom | head -c 9)"
    fails = f'echo "error: session {word} lost" >&2; exit 1'
    other = "echo 'error: config file missing' >&2; exit 1"
    commits = history(toy, RUNS, other, other, other, RUNS, fails, fails)
    assert find(cli, toy).blamed == [[commits[5]]]


@pytest.mark.parametrize("is_renamed", [False, True], ids=["two crashes", "one that is renamed"])
def test_segmentation_faults_in_two_functions_are_told_apart(cli, toy, tool, is_renamed):
    def add(called, functions):
        bodies = "".join(f"void {name}(void) {{ *(volatile int *) 0 = 1; }}\n" for name in functions)
        source = f"{bodies}int main(void) {{ {called}; return 0; }}\n"
        toy.add(
            100,
            build=f"{tool('cc')} -o main.sh main.c",
            launch="out/main.sh || exit",
            files={"main.c": source},
        )

    for called in ("", "parse()", "parse()", "parse()"):
        add(called, ["parse", "solve"])
    for _ in range(2):
        add("solve()", ["solve"] if is_renamed else ["parse", "solve"])
    ran = find(cli, toy)
    assert ran.blamed == [toy.commits[1:2] if is_renamed else toy.commits[1:5]]


def test_a_hang_is_a_failure(cli, toy):
    toy.configure(workload='timeout = "1s"')
    commits = history(toy, RUNS, RUNS, "sleep 60")
    ran = find(cli, toy, "failure", "--false-blame", "0.1")
    assert ran.blamed == [[commits[2]]] and ran.target["symptom"]["kind"] == "hang"


def test_a_full_disk_is_never_the_failure(cli, toy):
    history(toy, RUNS, RUNS, "echo 'write: No space left on device' >&2; exit 1")
    ran = find(cli, toy)
    assert (ran.status, ran.blamed) == (3, []) and "disk is full" in ran.target["error"]


def test_ends_that_both_run_say_how_rare_a_failure_could_be(cli, toy):
    history(toy, RUNS, RUNS, RUNS)
    ran = find(cli, toy)
    assert (ran.status, ran.target["verdict"]) == (1, "not_reproduced")
    assert "did not fail in 30 launches" in ran.target["instead"] and "10%" in ran.target["instead"]
    assert "in 60 launches" in find(cli, toy).target["instead"]


def test_the_fix_is_found_between_two_versions_or_after_one(cli, toy):
    commits = history(toy, *[assertion(5)] * 4, *[RUNS] * 3)
    assert find(cli, toy, "fix").blamed == [[commits[4]]]
    ran = cli(commits[1], "--find", "fix")
    assert ran.status == 0 and f"Fix: {commits[4][:9]}" in flat(ran.out)
    assert "It is not fixed" in flat(cli(commits[0], commits[2], "--find", "fix").out)


@pytest.mark.parametrize(
    ("launches", "asked", "advised"),
    [
        ([RUNS, RUNS, assertion(1)], "slower", "failure"),
        ([assertion(1), RUNS, RUNS], "slower", "fix"),
        ([assertion(1), RUNS, RUNS], "failure", "fix"),
        ([RUNS, RUNS, assertion(1)], "fix", "failure"),
    ],
)
def test_the_wrong_question_is_answered_with_the_command_for_the_right_one(
    cli, toy, launches, asked, advised
):
    history(toy, *launches)
    ran = cli(*toy.ends, "--find", asked)
    command = f"perfbisect {toy.ends[0][:12]} {toy.ends[1][:12]} --find {advised}"
    assert ran.status in (1, 3) and command in flat(ran.out)
    assert cli(*command.split()[1:]).status == 0


def test_an_end_that_does_not_build_gets_no_such_command(cli, toy):
    history(toy, RUNS, RUNS, None)
    assert "next_command" not in cli(*toy.ends, "--json").target
    assert "does not build" in find(cli, toy).target["error"]


def test_with_one_version_it_looks_back_for_one_that_runs(cli, toy):
    commits = history(toy, *[RUNS] * 14, *[assertion(1)] * 6)
    ran = cli(commits[-1], "--find", "failure", "--json")
    assert ran.blamed == [[commits[14]]] and ran.target["look_back"]["good"] == commits[3]
    healthy = cli(commits[10], "--find", "failure", "--json")
    assert "did not fail" in healthy.target["instead"] and len(healthy.target["look_back"]["tried"]) == 1


def test_a_stopped_search_goes_on_from_its_launches(cli, toy):
    commits = history(toy, *[RUNS] * 9, *[assertion(1)] * 7)
    toy.configure("[search]\nmax_launches = 9")
    first = find(cli, toy)
    assert (first.status, first.blamed) == (4, []) and first.target["remaining"]
    second = cli("resume", first.result["run"], "--json")
    assert second.blamed == [[commits[9]]] and second.result["run"] == first.result["run"]
    assert len(toy.noted("built")) == len(set(toy.noted("built")))


def test_stored_failures_are_given_up_once_their_cause_is_gone(cli, toy):
    flag = toy.folder / "licence"
    missing = f"[ -e {flag} ] || {{ echo 'error: no licence' >&2; exit 1; }}"
    commits = history(toy, missing, missing, f"{missing}; {assertion(1)}")
    assert "already fails" in find(cli, toy).target["instead"]
    flag.touch()
    assert find(cli, toy).blamed == [[commits[2]]]


def test_a_merged_branch_is_searched(cli, toy):
    [base] = history(toy, RUNS)
    repo = toy.repo
    script = f"[ -e out/fault.sh ] && {{ {assertion(1)}; }}\necho speed: 100\n"
    base = repo.commit("Look for a fault", {"bench.sh": script})
    repo.git("checkout", "-b", "side")
    side = [repo.commit(name, {f"{name}.sh": name}) for name in ("one", "fault", "three")]
    repo.git("checkout", "-")
    repo.commit("Meanwhile", {"other.sh": ""})
    repo.git("merge", "--no-ff", "-m", "Merge", "side")
    ran = cli(base, "HEAD", "--find", "failure", "--json")
    assert ran.blamed == [[side[1]]] and len(ran.target["findings"][0]["merges"]) == 1


def test_explain_gives_the_revert_the_tip_and_the_lines(cli, toy):
    script = f"grep -q wrong out/b.sh && {{ {assertion(1)}; }}\necho speed: 100\n"
    good = toy.add(100, files={"bench.sh": script, "a.sh": "old\n", "b.sh": "right\n"})
    culprit = toy.repo.commit("Change both", {"a.sh": "new\n", "b.sh": "wrong\n"})
    bad = toy.repo.commit("Go on", {"c.sh": "\n"})
    toy.repo.commit("Mend it", {"b.sh": "mended\n"})
    ran = cli(good, bad, "--find", "failure", "--explain", "--json")
    assert ran.blamed == [[culprit]]
    explanation = ran.target["findings"][0]["explanation"]
    assert [explanation[name]["status"] for name in ("revert", "tip", "lines")] == ["yes", "no", "yes"]
    assert [hunk["path"] for hunk in explanation["hunks"]] == ["b.sh"]


def test_a_failure_needs_no_metric_in_the_config(cli, toy):
    commits = history(toy, RUNS, assertion(1), assertion(1))
    config = toy.folder / "config.toml"
    config.write_text(config.read_text().partition("[[workload.metrics]]")[0])
    assert find(cli, toy).blamed == [[commits[1]]]
    ran = cli(*toy.ends)
    assert ran.status == 2 and "[[workload.metrics]]" in ran.err


@pytest.mark.parametrize("words", [["--metric", "speed"], ["--sweep"]])
def test_options_about_speed_are_refused(cli, toy, words):
    history(toy, RUNS, assertion(1))
    ran = cli(*toy.ends, "--find", "failure", *words)
    assert ran.status == 2 and "about speed" in ran.err and not toy.noted("built")
