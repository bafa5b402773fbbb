"""Which questions are asked about a culprit, and in what order. None of them can harm the verdict."""

from collections.abc import Callable, Sequence
from functools import partial

from perfbisect.bisection.explain.affected import other_metrics, other_target
from perfbisect.bisection.explain.case import Case
from perfbisect.bisection.explain.defaults import benchmark_changed, changed_defaults
from perfbisect.bisection.explain.lines import responsible_lines
from perfbisect.bisection.explain.output import same_output
from perfbisect.bisection.explain.undo import branch_tip, revert
from perfbisect.bisection.station import Station
from perfbisect.errors import Broken, OutOfBudget
from perfbisect.result import Check, Explanation


def always(case: Case, stations: Sequence[Station]) -> None:
    """What needs little or no compiling."""
    case.station.account.step = "explain"
    questions: dict[str, Callable[[], object]] = {
        "The benchmark's own source": lambda: benchmark_changed(case),
        "Changed defaults": lambda: changed_defaults(case),
        "Other metrics": lambda: other_metrics(case),
    }
    for other in stations:
        if other is not case.station and case.station in stations:
            questions[f"Target {other.account.name}"] = partial(other_target, case, other)
    for subject, ask in questions.items():
        try:
            ask()
        except Exception as error:
            case.note(f"{subject} could not be checked: {_reason(error)}.")


def on_request(case: Case) -> None:
    """What --explain adds. The lines come last, as they can use up any budget."""
    explanation = Explanation()
    for finding in case.findings:
        finding.explanation = explanation
    explanation.same_output = _answer("The outputs were not compared", lambda: same_output(case))
    explanation.revert = _answer("The revert was not measured", lambda: revert(case))
    explanation.tip = _answer("The branch tip cannot be compared", lambda: branch_tip(case))
    explanation.lines = _answer("The lines were not narrowed", lambda: responsible_lines(case, explanation))


def _answer(otherwise: str, ask: Callable[[], Check]) -> Check:
    try:
        return ask()
    except Exception as error:
        return Check(status="unknown", summary=f"{otherwise}: {_reason(error)}.")


def _reason(error: Exception) -> str:
    text = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
    if isinstance(error, OutOfBudget):
        return f"{text[0].lower()}{text[1:]}; the same command goes on from here"
    return f"it {text}" if isinstance(error, Broken) and text.startswith(("does ", "gives ")) else text
