"""What else to try when the ends differ by little. A run says it early, and again in its report."""

import shlex
from collections.abc import Iterator

from perfbisect.commands.command_words import command_options
from perfbisect.events import Suggestion
from perfbisect.models.generated import CONVERSATION_FAMILIES
from perfbisect.projects.names import facts_of
from perfbisect.result import Result, TargetResult
from perfbisect.sought import OPPOSITE

_WIDE_GAP = 0.1  # A gap the other way that is this wide is worth telling before it is clear of the noise.


def other_experiments(result: Result, target: TargetResult) -> Iterator[Suggestion]:
    """Yield the changes to this run that may show a gap, the likeliest first."""
    yield from _other_direction(result, target)
    if any(other.findings for other in result.targets):
        return  # The change was reproduced on another target.
    if result.runs_a_model:
        yield from _other_models(target)
        yield from _other_workloads(result, target)
    if result.project != "custom" and target.backend and len(result.targets) == 1:
        option = "--target" if "--target" in _options_in_use(result) else "--backend"
        yield Suggestion(
            "If it showed on another backend than ", target.backend, f", choose it with `{option}`."
        )
    if not target.look_back:
        command = shlex.join(["perfbisect", result.brief(result.bad)])
        yield Suggestion("If GOOD is not old enough, ", command, ", with the same options, widens the range.")


def bare_bisect(result: Result) -> str:
    """Return the command that bisects the result's ends, without any option."""
    return shlex.join(["perfbisect", result.brief(result.good), result.brief(result.bad)])


def _other_direction(result: Result, target: TargetResult) -> Iterator[Suggestion]:
    contrary = [change for change in target.metrics if change.is_worse != (result.find == "slower")]
    if not any(change.is_clear(result.min_effect) or change.is_large(_WIDE_GAP) for change in contrary):
        return
    own, separator, workload_args = (result.command or bare_bisect(result)).partition(" -- ")
    own = own.replace(" --find faster", "")
    command = f"{own} --find {OPPOSITE[result.find]}{separator}{workload_args}"
    yield Suggestion("The ends differ the other way. ", command, " looks for that commit.")


def _other_models(target: TargetResult) -> Iterator[Suggestion]:
    model = target.model
    if not model:
        return
    if model.twin:
        yield Suggestion(
            "Try the real model, with all its layers: a twin hides a change that depends on the weights."
        )
    if model.generated:
        yield Suggestion(
            "Give the model that showed the change with `--model`, and its flags after `--`. "
            "`--model twin:MODEL` needs only its header."
        )
    example = next(family for family in CONVERSATION_FAMILIES if family != model.architecture)
    yield Suggestion(
        "If it showed with another architecture, `--model generated:FAMILY` runs that with no download, "
        f"such as `generated:{example}`."
    )


def _other_workloads(result: Result, target: TargetResult) -> Iterator[Suggestion]:
    options = _options_in_use(result)
    workload = options.get("--workload")
    if "--replay" not in options and workload not in ("chat", "embeddings"):
        yield Suggestion("If it showed from the second message of a conversation on, use `--workload chat`.")
    project = facts_of(result.project)
    if project.server_program and project.benchmark_program and project.benchmark_program in target.workload:
        yield Suggestion("If it showed in the server, add `--workload server`.")
    if "--replay" not in options:
        yield Suggestion("`--replay FILE` sends your own requests, which `perfbisect record` writes down.")
    if not target.sweep and "--sweep" not in options:
        command = f"{bare_bisect(result)} --sweep"
        if result.find == "faster":
            command += " --find faster"
        purpose = "looks for the gap under other settings, and without `--model` under other models too"
        yield Suggestion("", command, f", with the same options, {purpose}.")


def _options_in_use(result: Result) -> dict[str, str]:
    options, _ = command_options(result)
    return dict(options)
