"""--find failure and --find fix on published binaries."""

import sys

import pytest

from tests.support import llama_standin as llama
from tests.support.messages import flat

ASSERTION = 'sys.exit("ggml.c:{}: GGML_ASSERT(rows > 0) failed")'


def publish(history, failing):
    for number in (1, 5, 10, 14, 17, 20):
        history.publish(number, more=ASSERTION.format(number) if number in failing else "")


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(("find", "failing"), [("failure", {14, 17, 20}), ("fix", {1, 5, 10})])
def test_without_a_compiler_it_ends_between_two_releases(history, run, cli, find, failing):
    publish(history, failing)
    ran = run("b1", "b20", "--find", find)

    assert (ran.status, ran.blamed) == (1, [history.shas(11, 12, 13, 14)])
    assert f"--find {find}" in ran.target["findings"][0]["releases"]["command"]
    assert "rows > 0" in flat(cli("report", "last").out)


@pytest.mark.usefixtures("no_compiler")
def test_one_version_looks_back_through_the_releases(history, run):
    publish(history, {14, 17, 20})
    assert run("b20", "--find", "failure").blamed == [history.shas(11, 12, 13, 14)]


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("failing", [{20}, {14, 17, 20}], ids=["another stands in", "none near it runs"])
def test_a_search_for_speed_whose_release_of_bad_fails_gives_the_command(history, run, cli, failing):
    publish(history, failing)
    run("b1", "b20")
    assert "--releases --find failure" in flat(cli("report", "last").out)


@pytest.mark.usefixtures("cxx_and_make")
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in's source builds only there")
@pytest.mark.parametrize("condition", ["rows > 0", "another"])
@pytest.mark.slow(keep=1)
def test_source_builds_go_on_only_with_the_same_failure(history, repo, run, condition):
    repo.git("reset", "-q", "--hard", "b12")
    fails = f"(system(\"echo 'ggml.c:7: GGML_ASSERT({condition}) failed' >&2\"), abort(), 1)"
    for number in range(13, 21):
        history.commits[number] = repo.commit("Change", llama.speed(number, fails))
        repo.git("tag", "-f", f"b{number}")
    publish(history, {14, 17, 20})
    ran = run("b1", "b20", "--find", "failure")

    assert ran.blamed == [history.shas(13) if condition == "rows > 0" else history.shas(11, 12, 13, 14)]
