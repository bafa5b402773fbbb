"""Which model was measured, and which others a sweep tried."""

import re

from perfbisect.quantities import format_size
from perfbisect.report import changes
from perfbisect.report.document import Folded, Grid, Paragraph
from perfbisect.report.escape import one_line
from perfbisect.report.text import Line, literal, plural, series
from perfbisect.result import Model, Result, Sweep, SweepCell, TargetResult

MAX_CELLS = 80


def model_phrase(target: TargetResult, model: Model) -> Line:
    if len(swept := dict.fromkeys(each.model for each in target.metrics if each.model)) > 1:
        return [f"{len(swept)} models: ", series(map(literal, swept), most=3)]
    size = [format_size(model.size)] if model.size else []
    if model.twin:
        about = [*size, "random weights in the shapes and types of the real model"]
        return ["a twin, ", literal(model.name), " (", series(about), ")"]
    about = [*size, *["random weights"] * model.generated]
    named: Line = [literal(model.name), [" (", series(about), ")"] if about else ""]
    return [f"the {'generated ' * model.generated}model ", named]


def sweep_summary(sweep: Sweep, result: Result) -> Paragraph:
    measured = sum(bool(cell.metrics) for cell in sweep.cells)
    tried = f"`--sweep` compared the ends under {plural(measured, 'choice')} of model and settings"
    tried += f", and left {sweep.untried} untried" * bool(sweep.untried)
    if chosen := sweep.chosen:
        gap = changes.brief([each for each in chosen.metrics if each.metric == chosen.metric], result)
        where: Line = ["with ", literal(options)] if (options := options_of(chosen)) else "as given"
        return Paragraph(
            [f"{tried}. It bisected the clearest gap, seen again on fresh launches: ", gap, " ", where, "."]
        )
    wanted, opposite = ("slowdown", "faster") if result.find == "slower" else ("speed-up", "slower")
    moved = [each for cell in sweep.cells for each in cell.metrics if changes.moved(each, result)]
    is_opposite = any(changes.worse(each) == (opposite == "slower") for each in moved)
    other = f" Some differ the other way, which `--find {opposite}` looks for." * is_opposite
    return Paragraph(f"{tried}. None showed a {wanted} that lasted.{other}")


def sweep_table(sweep: Sweep, result: Result) -> Folded:
    rows = [_row(cell, result) for cell in sweep.cells[:MAX_CELLS]]
    return Folded("What the sweep tried", [Grid("", ["Model", "Setting", "Change", "Result"], "llll", rows)])


def options_of(cell: SweepCell) -> str:
    return " ".join(
        [f"--model {cell.model}"] * bool(cell.model) + [f"-- {cell.setting}"] * bool(cell.setting)
    )


def _row(cell: SweepCell, result: Result) -> list[Line]:
    largest = changes.largest_first(cell.metrics)[:1]
    shown = [each for each in cell.metrics if changes.moved(each, result)]
    measured = series(([literal(x.metric), " ", changes.marked(x, result)] for x in shown or largest), most=2)
    outcome = (
        "bisected" if cell.chosen else "did not last" if cell.metric else "" if shown else "no clear change"
    )
    if cell.skipped:
        outcome = one_line(re.split(r", which |\. ", cell.skipped)[0], 100)
    return [
        *(literal(text) if text else "as given" for text in (cell.model, cell.setting)),
        measured,
        outcome,
    ]
