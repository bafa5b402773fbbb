"""The ends that --from takes from a report, and the figures that it gives to each."""

import pytest

from tests.support.messages import gives
from tests.support.reports import TABLE, form


def with_hashes(fields, commits):
    for number, sha in commits.items():
        fields = {name: text.replace(f"{{{number}}}", sha[:12]) for name, text in fields.items()}
    return fields


@pytest.mark.parametrize(
    ("fields", "ends"),
    [
        ({"text": "I upgraded from b1002."}, "b1002 b1008"),
        ({"text": "With b1002 I had 30 t/s, and now it has dropped to 20."}, "b1002 b1008"),
        ({"text": "Compared to b1002, it is slower."}, "b1002 b1008"),
        ({"text": "This did not happen in b1002."}, "b1002 b1008"),
        ({"version": "server-cuda12-b1007"}, "b1007"),
        ({"text": "| build | tg t/s |\n|-|-|\n| b1002 | 50 |\n| b1008 | 30 |"}, "b1002 b1008"),
        (
            {"version": "", "title": "Slower: 1002 vs 1007", "text": "My copy (1007) gives 41 t/s."},
            "b1002 b1007",
        ),
        (
            {"version": "", "text": "The culprit is [5006](https://example.org/o/llama.cpp/pull/5006)."},
            "b1006",
        ),
        (
            {"version": "version: 1008 ({1008})", "text": "Build 1003 is fine.", "first_bad": "b1006"},
            "b1003 b1008",
        ),
        ({"version": "1002 or 1007", "title": "Slow between b1002 and b1007"}, "b1002 b1007"),
        ({"version": "", "text": "https://github.com/o/r/compare/{1002}...{1006}"}, "b1002 b1006"),
        ({"version": "ghcr.io/ggml-org/llama.cpp:server-b1007", "text": "Before: b1004"}, "b1004 b1007"),
        ({"first_bad": "{1006}"}, "b1006"),
        ({"first_bad": "Change the kernel (#5006)"}, "b1006"),
        ({"first_bad": "Maybe #5006?"}, "b1008"),
        ({"text": "git bisect blames {1006}, which is small."}, "b1006"),
        ({"text": "It starts with b1006. I also ran b1005."}, "b1005 b1006"),
        ({"first_bad": "b1003 works, b1006 does not"}, "b1003 b1008"),
        ({"text": "It has been like this since b1006."}, "b1008"),
        ({"text": "I use the flag of #5002 on Windows build 1001."}, "b1008"),
        ({"text": "See https://github.com/o/r/blob/{1002}/a.c"}, "b1008"),
        ({"version": "", "text": "bad: b1006 good: b1002"}, "b1002 b1006"),
        ({"version": "", "text": "Good: b1002\nBad: b1006\nFixed: b1008"}, "b1002 b1006"),
        ({"version": "", "text": "**Before**\n\n{1002}\n\n**After**\n\n{1006}"}, "b1002 b1006"),
        ({"version": "", "text": "b1006: 20 t/s\nb1002: 40 t/s"}, "b1002 b1006"),
        ({"version": "", "text": "b1002 is fine. b1006 is slow. I have yet to try b1008."}, "b1002 b1006"),
        ({"text": "b1008 is slower than b1004. I saw the like in b1001."}, "b1004 b1008"),
        ({"version": "b1005", "text": "b1002 is fine too.", "first_bad": "b1006"}, "b1002 b1006"),
    ],
)
@pytest.mark.slow(keep=8)
def test_ends_that_are_certain_are_taken(plan, commits, fields, ends):
    planned = plan(form(**with_hashes(fields, commits)))
    assert (planned.status, planned.command.partition(" --")[0]) == (0, ends), planned.error


@pytest.mark.parametrize(
    ("fields", "ends", "said"),
    [
        (
            {"version": "", "text": "b1003 was fine, but master is slow."},
            "b1003 BAD",
            ("which version", "slow"),
        ),
        (
            {"version": "version: 0.4 (build 12, commit fedc0de)", "text": "I had abcd123."},
            "GOOD BAD",
            "abcd123",
        ),
        ({"version": "newest", "command": "llama-bench -p 8 -n 8"}, "GOOD BAD", "names no version"),
        ({"version": "version: 1006 (abc1234)", "first_bad": "#5003"}, "GOOD BAD", "fork"),
        ({"version": "", "text": "The culprit: https://example.org/o/other/pull/5006"}, "GOOD BAD", "#5006"),
        ({"version": "", "text": "I have b1003."}, "GOOD BAD", "b1003 (of 2023-"),
        ({"text": "I also have b1003."}, "GOOD b1008", "b1003 is fast"),
        ({"text": "A regression. It broke in b1003."}, "GOOD b1008", "b1003 is fast"),
        ({"text": "A regression. b1003 and b1008 give 10 t/s."}, "GOOD b1008", "b1003 is fast"),
        ({"text": "1003 was fine."}, "GOOD b1008", "1003 = b1003"),
        ({"version": "b1005", "title": "Slow after b1005"}, "GOOD BAD", ("b1005", "fast or slow")),
        ({"version": "b1005", "text": "So I downgraded."}, "GOOD BAD", ("b1005", "fast or slow")),
        ({"version": "b1005", "text": "Then came b1008."}, "GOOD BAD", "b1005 or b1008"),
        ({"version": "When I go to the commit {1002} and build it, all is well."}, "GOOD BAD", "is slow"),
        ({"text": "b1008 is good, b1004 is slow"}, "GOOD BAD", "--find faster"),
        ({"version": "", "text": "b1002: 20 t/s\nb1006: 40 t/s"}, "GOOD BAD", ("b1006", "no slower")),
        ({"title": "Slower from b1004 to b1008", "text": "I had b1002."}, "GOOD b1008", "b1002 or b1004"),
        ({"title": "Slower in all builds from b1004 to b1008"}, "GOOD b1008", "b1004 is fast"),
        ({"title": "Slower than another program"}, "GOOD b1008", "earlier version"),
    ],
)
@pytest.mark.slow(keep=6)
def test_an_end_that_would_be_a_guess_is_left_to_the_user(plan, commits, fields, ends, said):
    report = form(**with_hashes(fields, commits))

    refused = plan(report)

    assert (refused.status, refused.command.partition(" --")[0]) == (2, ends)
    assert refused.is_left_open and gives(refused.error, said)
    assert plan(report, "b1003", "b1007", "--workload", "bench").plan["bad"] == commits[1007]


def test_a_low_number_from_long_ago_may_be_a_repackagers(plan, commits, repo):
    repo.clock += 2 * 365 * 24 * 3600
    repo.commit("Years later")

    refused = plan(form(version="", text="b1002 is fine and b1006 is slow."))

    assert refused.status == 2 and "another project's number" in refused.error
    assert "b1006 (of 2023-" in refused.error
    assert plan(form(version="", text=f"{commits[1002]} is fine and {commits[1006]} is slow.")).status == 0


def test_another_projects_numbers_are_not_this_ones(plan, commits):
    refused = plan("Ollama 0.9.1 is slow\nThe culprit is #5006.")
    assert refused.command.startswith("GOOD BAD") and ": 0.9.1, #5006." in refused.error


def test_every_other_version_is_named(plan, commits):
    text = "b1002 is fine. I saw b1004 and abcd123, read #5003, and run Thing v2.4.1 on 6.1.2 with 1005 fans."
    notices = plan(form(text=text)).notices
    assert "#5003 = b1003, b1004." in notices
    assert ": abcd123, v2.4.1." in notices


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        ("version 1002\n{fast}", (40, None)),
        ("b1008:\n{slow}\nb1002:\n{fast}", (40, 20)),
        ("{fast}\nbuild: {1002} (1002)\n{slow}\nbuild: {1008} (1008)", (40, 20)),
        ("{fast}", None),
        ("{fast}\nb1002\n{slow}\nb1008", None),
        ("b1004:\n{fast}", None),
    ],
)
@pytest.mark.slow(keep=2)
def test_figures_go_to_their_own_end_or_to_none(plan, commits, text, figures):
    text = with_hashes({"text": text}, commits)["text"].format(
        fast=TABLE.format(tg=40), slow=TABLE.format(tg=20)
    )

    planned = plan(form(title="Slower from version 1002 to version 1008", text=text))

    reported = {each["metric"]: (each["before"], each["after"]) for each in planned.plan["reported"]}
    assert reported.get("tg16") == figures
    assert ("Not used: figures" in planned.notices) == (figures is None)
