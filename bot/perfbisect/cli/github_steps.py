"""perfbisect github STEP: what each job of the bot's workflow runs."""

import io
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from pathlib import Path
from typing import TextIO

from perfbisect.cli import main as command_line
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.actions import variable
from perfbisect.github.gate import bot_config, gate, relay
from perfbisect.github.outcomes import failed
from perfbisect.github.plan import Plan
from perfbisect.github.reporting import report, watch
from perfbisect.github.trust import check_ends, open_history

USAGE = """\
usage: perfbisect github STEP

The steps of the bot's workflow, which take their input from its variables:
  gate    check a /perfbisect comment, answer it and plan the run
  relay   check a comment and pass it on to the repository that has the runners
  bisect  run one target of the plan
  watch   post the targets' results as they come
  report  post the final result"""


def main(args: list[str]) -> int:
    match args:
        case ["gate"]:
            print(gate())
        case ["relay"]:
            print(relay())
        case ["bisect"]:
            return _bisect(_plan(), variable("PERFBISECT_TARGET"), Path(variable("PERFBISECT_OUT")))
        case ["watch"]:
            print(watch(_plan(), bot_config()))
        case ["report"]:
            print(report(_plan(), bot_config()))
        case ["-h" | "--help"]:
            print(USAGE)
        case _:
            raise BadInput(USAGE)
    return 0


def _plan() -> Plan:
    return Plan.decode(variable("PERFBISECT_PLAN"))


def _bisect(plan: Plan, target: str, out: Path) -> int:
    """Leaves a result.json unless it is cancelled. Any verdict but an error is a success of the job."""
    more = [f"--budget={plan.budget:.3f}s", f"--out={out}"]
    if plan.verb == "run":
        more.append(f"--false-blame={variable('PERFBISECT_FALSE_BLAME')}")
    log = _Copy(sys.stderr)
    with ExitStack() as stack:
        stack.enter_context(_workflow_commands_off())
        stack.enter_context(redirect_stderr(log))
        if plan.pull_head:
            # Unmerged code must leave nothing behind that a later run would trust.
            store = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            os.environ.update(PERFBISECT_HOME=store, CCACHE_READONLY="1")
        try:
            config = bot_config()
            with closing(open_history(config, plan.repository, plan.pull_head)) as history:
                check_ends(history, config, (plan.good, plan.bad), plan.pull_head)
            status = command_line.main(plan.argv([target], *more))
        except PerfbisectError as error:
            print(f"perfbisect: {error}", file=sys.stderr)
            status = error.exit_code
    if status in (2, 3) and not (out / "result.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        why = f"\n{log.getvalue()}".rpartition("\nperfbisect: ")[2].strip()[:4000]
        (out / "result.json").write_text(plan.result([failed(target, why)]).model_dump_json(), "utf-8")
    return 0 if status in (0, 1, 4) else status


@contextmanager
def _workflow_commands_off() -> Iterator[None]:
    """The runner obeys `::command::` lines, and commit subjects and build logs could hold one."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", flush=True)


class _Copy(io.StringIO):
    """Passes text on, and keeps it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text)
        self._stream.flush()
        return super().write(text)
