"""perfbisect github STEP: what each job of the bot's workflow runs."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from perfbisect.cli.delivery import run_and_deliver
from perfbisect.cli.failures import fail, message_for
from perfbisect.cli.watch import run_watch
from perfbisect.commands.bisect import bisect
from perfbisect.commands.check import check
from perfbisect.commands.compare import compare
from perfbisect.errors import BadInput
from perfbisect.github.actions import variable
from perfbisect.github.gate import bot_config, gate
from perfbisect.github.nightly import announce, schedule
from perfbisect.github.outcomes import failed
from perfbisect.github.plan import JobPlan
from perfbisect.github.relay import relay
from perfbisect.github.reporting import report
from perfbisect.github.trust import check_plan, open_history
from perfbisect.github.uploads import receipt
from perfbisect.github.watch import update, watch
from perfbisect.options import Options, read_options
from perfbisect.request import Request
from perfbisect.system.files import write_whole

USAGE = """\
usage: perfbisect github STEP

The steps of the bot's workflow, which take their input from its variables:
  gate    check a /perfbisect comment, answer it and plan the run
  relay   check a comment and pass it on to the repository that has the runners
  bisect  run one target of the plan
  update  post the results so far, and tell of targets that get no runner
  watch   do that for as long as targets run, for workflow files that lack the post job
  report  post the final result

And those of the scheduled workflow:
  schedule  list the targets
  pass      make one target's pass of `perfbisect watch`
  announce  open and update the issues"""


def main(args: list[str]) -> int:
    match args:
        case ["gate"]:
            print(gate())
        case ["relay"]:
            print(relay())
        case ["bisect"]:
            return _bisect(_plan(), variable("PERFBISECT_TARGET"), Path(variable("PERFBISECT_OUT")))
        case ["update"]:
            print(update(_plan(), bot_config()))
        case ["watch"]:
            print(watch(_plan(), bot_config()))
        case ["report"]:
            print(report(_plan(), bot_config()))
        case ["schedule"]:
            print(schedule(bot_config()))
        case ["pass"]:
            return _pass(variable("PERFBISECT_TARGET"), Path(variable("PERFBISECT_OUT")))
        case ["announce"]:
            print(announce(bot_config()))
        case ["-h" | "--help"]:
            print(USAGE)
        case _:
            raise BadInput(USAGE)
    return 0


def _plan() -> JobPlan:
    return JobPlan.decode(variable("PERFBISECT_PLAN"))


def _bisect(plan: JobPlan, target: str, out: Path) -> int:
    """Leaves a result.json unless it is cancelled. Any verdict but an error is a success of the job."""
    with ExitStack() as stack:
        stack.enter_context(_workflow_commands_off())
        stack.callback(_print_receipt, out / "result.json")
        if plan.pull_head:
            # Unmerged code must leave nothing behind that a later run would trust.
            store = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            os.environ.update(PERFBISECT_HOME=store, CCACHE_READONLY="1")
        try:
            config = bot_config()
            with closing(open_history(config, plan.repository, plan.pull_head)) as history:
                check_plan(history, config, plan)
            share = {"--false-blame": variable("PERFBISECT_FALSE_BLAME")} if plan.verb != "compare" else {}
            options = replace(read_options(plan.options | share), args=tuple(plan.args), budget=plan.budget)
            options = replace(options, target=(target,), out=out)
            words = tuple(plan.argv([target]))
            request = Request(plan.good, plan.bad, config, options, words, looks_back=plan.looks_back)
            status = run_and_deliver({"run": bisect, "compare": compare, "check": check}[plan.verb], request)
        except Exception as error:
            status = fail(error)
            if not (out / "result.json").exists():
                result = plan.result([failed(target, message_for(error)[:4000])])
                write_whole(out / "result.json", result.model_dump_json().encode())
    return 0 if status in (0, 1, 4) else status


def _pass(target: str, out: Path) -> int:
    """A budget that runs out is no failure: the next night goes on from there."""
    with ExitStack() as stack:
        stack.enter_context(_workflow_commands_off())
        stack.callback(_print_receipt, out / "result.json")
        try:
            config = bot_config()
            options = Options(target=(target,), out=out, budget=config.github.budget)
            status = run_watch(
                Request("", "", config, options, ("watch", "--target", target)), with_progress=True
            )
        except Exception as error:
            status = fail(error)
    return 0 if status == 4 else status


def _print_receipt(result: Path) -> None:
    if result.exists():
        print(receipt(result.read_bytes()), flush=True)


@contextmanager
def _workflow_commands_off() -> Iterator[None]:
    """The runner obeys `::command::` lines, and commit subjects and build logs could hold one."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", flush=True)
