"""`/perfbisect check` tells what the command line does."""


def test_a_pull_request_that_crashes_at_times_is_undecided(bot, github, tmp_path):
    bot.repo.git("checkout", "-q", "-b", "side")
    count = tmp_path / "count"
    crash = f"echo >> {count}; [ $(($(wc -l < {count}) % 2)) = 0 ] && exit 139\n"
    head = bot.repo.commit("Crash", {"work.sh": crash + (bot.repo.path / "work.sh").read_text()})
    bot.repo.git("checkout", "-q", "main")
    bot.configure("pull_requests = true")
    github.pull_heads[2], github.pull_bases[2] = head, bot.commits[-1]

    assert bot.say(f"/perfbisect check {head} --target wide", issue=2)
    assert bot.step("bisect", PERFBISECT_TARGET="wide", PERFBISECT_FALSE_BLAME="0.01") == 0
    github.upload("wide", {"result.json": (tmp_path / "out/result.json").read_text()})
    bot.step("report")

    [headline] = [line for line in bot.answer.splitlines() if line.startswith("**Undecided**")]
    assert "launches of the change failed, and none of the base" in headline
    assert "`wide`: undecided" in github.bodies()[-1]
