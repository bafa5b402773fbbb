"""--from on reports of a crash or of wrong output."""

import re

import pytest

from tests.support.messages import gives
from tests.support.reports import TABLE, form

BACKTRACE = """
/src/llama.cpp:1003: GGML_ASSERT(n <= 1004) failed
[New LWP 1005]
#1  0x00007f3a2b1c1005 in ggml_abort () at ggml.c:1001
"""


def find_of(planned):
    found = re.search(r"--find[ =](\w+)", planned.command)
    return found[1] if found else None


@pytest.mark.parametrize(
    ("title", "text", "find"),
    [
        ("Segmentation fault while loading", "", "failure"),
        ("ggml.c:1004: GGML_ASSERT(n < GGML_MAX_SRC) failed", "", "failure"),
        ("The model no longer fits in memory", "", "failure"),
        ("The server freezes", "It is not slow, it never answers.", "failure"),
        ("Regression", "The model won't load.", "failure"),
        ("llama-bench crashes in pp512", "Until then it makes 30 t/s.", "failure"),
        ("Only nonsense comes out", "There is no crash, and the speed is as usual.", "output"),
        ("New builds fail", "The model repeats one word.", "output"),
        ("Perplexity regression", "", "output"),
        ("Regression", "No crash, just slow.", None),
        ("Slow since the fix for the crash", "", None),
        ("Slower", "It hangs for 10 seconds before each answer.", None),
        ("Regression", "It is slower. The speed dropped by half. Once it crashed.", None),
    ],
)
def test_the_main_complaint_says_what_is_sought(plan, commits, title, text, find):
    planned = plan(form(title=title, text=f"b1002 is fine. {text}", command="llama-bench -t 2"))

    assert not planned.is_left_open, planned.error
    assert planned.command.startswith("b1002 b1008")
    assert find_of(planned) == find


@pytest.mark.parametrize(
    ("fields", "ends"),
    [
        ({"text": "Works on b1002, crashes on b1006."}, "b1002 b1006"),
        ({"text": "b1002 runs, b1006 does not work."}, "b1002 b1006"),
        ({"text": "b1002 doesn't crash but b1006 does."}, "b1002 b1006"),
        ({"text": "The crash does not happen with b1002.", "version": "b1008"}, "b1002 b1008"),
        ({"title": "Regression: b1002 was able to load it, but b1006 cannot load it"}, "b1002 b1006"),
        ({"text": "This is new in b1006."}, "b1006"),
        ({"text": "Last working: b1003\nBroken since b1005"}, "b1003 b1005"),
        ({"text": "It loads up to b1003 without any problem. b1006 loads fine, but hangs."}, "b1003 b1006"),
        (
            {"text": "b1002 is slow but works. b1006 is fast, until it segfaults.", "version": "b1006"},
            "b1002 b1006",
        ),
        ({"first_bad": "b1002 is O.K.\nb1007 is NOT O.K."}, "b1002 b1007"),
        ({"first_bad": "b1005", "version": "b1008"}, "b1005"),
        ({"title": "Crashes since b1005"}, "b1005"),
        ({"text": "I updated to b1006 and now it is gone."}, "b1006"),
        ({"text": "Anything newer than b1003 crashes.", "version": "b1008"}, "b1008"),
        ({"text": f"It used to work.\n{BACKTRACE}", "version": "b1008"}, "b1008"),
        (
            {"text": f"b1002:\n{TABLE.format(tg=20)}\nb1006 crashes:\n{TABLE.format(tg=30)}\nb1002 works."},
            "b1002 b1006",
        ),
    ],
)
def test_the_ends_are_read_from_the_words_of_a_failure(plan, commits, fields, ends):
    planned = plan(form(**{"title": "It crashes", "version": ""} | fields))

    assert not planned.is_left_open, planned.error
    assert planned.command.startswith(f"{ends} --")


def test_a_crash_that_may_always_have_been_there_is_refused(plan, commits):
    refused = plan(form(title="It crashes"))

    assert refused.status == 2 and "an earlier version was better" in refused.error
    assert refused.command.startswith("GOOD b1008") and find_of(refused) == "failure"


def test_the_users_own_find_wins_and_a_notice_names_the_other(plan, commits):
    report = form(title="It crashes", text="b1002 is fine. Before the crash it is slow.")

    assert gives(plan(report).notices, ("crashes", "give --find slower"))
    chosen = plan(report, "--find=slower")
    assert chosen.command.count("--find") == 1 and "give --find failure" in chosen.notices
    assert find_of(plan(report, "--metric", "tg128")) is None
    assert find_of(plan(report, "--workload", "server")) == "failure"


def test_a_fix_is_sought_from_the_version_that_fails(plan, commits):
    fixed = form(title="It crashes", version="b1004", text="b1002 works, and b1007 works again.")
    assert plan(fixed, "--find", "fix").command.startswith("b1004 b1007 --find fix")
    unfixed = form(title="It crashes", version="b1004", text="b1002 works.")
    assert plan(unfixed, "--find", "fix").command.startswith("b1004 --find fix")


def test_a_report_of_perplexity_gives_the_flags_of_that_program(plan, commits):
    command = "llama-perplexity -m some-8B-Q8_0.gguf -f wiki.test.raw -c 512"
    planned = plan(form(title="Worse perplexity", text="b1002 is correct.", command=command))

    assert not planned.is_left_open, planned.error
    assert gives(planned.command, ("b1002 b1008", "--find output", "q8_0", "-- -c 512"))
