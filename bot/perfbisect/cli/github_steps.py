"""`perfbisect github STEP`: run one step of the bot's workflows."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from perfbisect.cli.console import failure_message, report_failure
from perfbisect.cli.delivery import Work, run_and_deliver
from perfbisect.cli.watch import run_watch
from perfbisect.commands.bisect import bisect
from perfbisect.commands.check import check
from perfbisect.commands.compare import compare
from perfbisect.errors import BadInput
from perfbisect.github.actions import variable
from perfbisect.github.gate import bot_config, gate, relay
from perfbisect.github.plan import JobPlan, check_plan
from perfbisect.github.results import failed_target, post_final_result, post_results_so_far
from perfbisect.github.tracker import announce_news, schedule_passes
from perfbisect.github.uploads import receipt
from perfbisect.options import Options, read_options
from perfbisect.request import Request
from perfbisect.system.files import write_whole

_USAGE = """\
usage: perfbisect github STEP

The steps of the bot's workflow, which take their input from its variables:
  gate    check a /perfbisect comment, answer it and plan the run
  relay   check a comment and pass it on to the repository that has the runners
  bisect  run one target of the plan
  update  post the results so far, and tell of targets that get no runner
  report  post the final result

And those of the scheduled workflow:
  schedule  list the targets
  pass      make one target's pass of `perfbisect watch`
  announce  open and update the issues"""
_WORK: dict[str, Work] = {"run": bisect, "compare": compare, "check": check}
# These exit codes are answers, so the job has done its work.
_NO_CULPRIT = 1
_INCONCLUSIVE = 4


def run_step(args: list[str]) -> int:
    """Run the step that the words after `perfbisect github` name, and return the exit code."""
    match args:
        case ["gate"]:
            print(gate())
        case ["relay"]:
            print(relay())
        case ["bisect"]:
            return _run_plan(_read_plan(), variable("PERFBISECT_TARGET"), Path(variable("PERFBISECT_OUT")))
        case ["update"]:
            print(post_results_so_far(_read_plan(), bot_config()))
        case ["report"]:
            print(post_final_result(_read_plan(), bot_config()))
        case ["schedule"]:
            print(schedule_passes(bot_config()))
        case ["pass"]:
            return _run_pass(variable("PERFBISECT_TARGET"), Path(variable("PERFBISECT_OUT")))
        case ["announce"]:
            print(announce_news(bot_config()))
        case ["-h" | "--help"]:
            print(_USAGE)
        case [unknown]:
            raise BadInput(
                f"There is no step {unknown!r}. If a workflow file calls it, that file is from another "
                "version of perfbisect. Delete .github/workflows/perfbisect*.yml and "
                f".github/actions/perfbisect, run `perfbisect init`, and push the new files.\n\n{_USAGE}"
            )
        case _:
            raise BadInput(_USAGE)
    return 0


def _read_plan() -> JobPlan:
    return JobPlan.decode(variable("PERFBISECT_PLAN"))


def _run_plan(plan: JobPlan, target: str, out: Path) -> int:
    """Run one target of a plan. That leaves a result.json, unless the job is cancelled."""
    with _guarding_the_log(out), ExitStack() as stack:
        if plan.pull_head:
            # Unmerged code must leave nothing behind that a later run would trust.
            store = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            os.environ.update(PERFBISECT_HOME=store, CCACHE_READONLY="1")
        try:
            status = run_and_deliver(_WORK[plan.verb], _checked_request(plan, target, out))
        except Exception as error:
            status = report_failure(error)
            if not (out / "result.json").exists():
                result = plan.result([failed_target(target, failure_message(error)[:4000])])
                write_whole(out / "result.json", result.model_dump_json().encode())
    return 0 if status in (_NO_CULPRIT, _INCONCLUSIVE) else status


def _checked_request(plan: JobPlan, target: str, out: Path) -> Request:
    config = bot_config()
    check_plan(plan, config)
    flags = dict(plan.options)
    if plan.verb != "compare":
        flags["--false-blame"] = variable("PERFBISECT_FALSE_BLAME")
    options = replace(
        read_options(flags), args=tuple(plan.args), budget=plan.budget, target=(target,), out=out
    )
    words = tuple(plan.argv([target]))
    return Request(plan.good, plan.bad, config, options, words, looks_back=plan.looks_back)


def _run_pass(target: str, out: Path) -> int:
    """Make one target's pass of `watch`. If the budget runs out, the next night goes on from there."""
    with _guarding_the_log(out):
        try:
            config = bot_config()
            options = Options(target=(target,), out=out, budget=config.github.budget)
            request = Request("", "", config, options, ("watch", "--target", target))
            status = run_watch(request, with_progress=True)
        except Exception as error:
            status = report_failure(error)
    return 0 if status == _INCONCLUSIVE else status


@contextmanager
def _guarding_the_log(out: Path) -> Iterator[None]:
    """Make the job's log safe for other people's text, and end it with the receipt for the result in `out`.

    The runner obeys `::command::` lines, and commit subjects and build logs could hold one.
    """
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        if (out / "result.json").exists():
            print(receipt((out / "result.json").read_bytes()))
        print(f"::{token}::", flush=True)
