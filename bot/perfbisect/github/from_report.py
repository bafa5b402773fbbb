"""From a bug report to a command. Its text chooses only versions, and settings that a comment could pass."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import get_args

from perfbisect.bug_reports import facts
from perfbisect.bug_reports.ends import ends_among
from perfbisect.bug_reports.mentions import mentions_in
from perfbisect.bug_reports.settings import Settings, settings_in
from perfbisect.bug_reports.tables import figures, tables_in
from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.versions import Version, known_versions
from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.github.report_flags import passing_flags
from perfbisect.github.trust import allowed_tips
from perfbisect.history.versions import resolve
from perfbisect.models.choice import Room, choose_model
from perfbisect.models.lookalike import lookalike
from perfbisect.options import Backend, Options
from perfbisect.pasted.command import KOBOLDCPP
from perfbisect.projects.commit_range import CommitRange, open_range
from perfbisect.projects.llama_cpp.model_support import lacked_by
from perfbisect.projects.pasted import file_name
from perfbisect.request import Request
from perfbisect.result import Reported

_OF_LLAMA_CPP = re.compile(r"\bllama-(server|bench|cli)\b|\bversion: \d+ \(")
_PARTS = ("version", "command", "backend", "model")
_MOST_NAMED, _MOST_MENTIONS = 8, 1000


@dataclass
class MadeCommand:
    versions: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    args: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    reported: list[Reported] = field(default_factory=list)


def command_from(
    text: str, written: str | None, config: Config, given: Options, named: Sequence[str]
) -> MadeCommand:
    """`written`: the report's date, if that is known. `given` and the `named` versions are the user's own."""
    report = ReportText.of(text)
    newest = open_range(Request("latest", "latest", config, given), ordered=False)
    with closing(newest.repository):
        _check_project(report, newest)
        return _Maker(report, newest, config, given).make(written, named)


def _check_project(report: ReportText, newest: CommitRange) -> None:
    if not newest.project.needs_model:
        raise BadInput("Only reports of llama.cpp and KoboldCpp can be read. Give GOOD and BAD instead.")
    of_llama_cpp = bool(report.field("version") or _OF_LLAMA_CPP.search(report.whole))
    of_koboldcpp = "kobold" in report.whole.lower() and not report.field("version")
    meant, kind = KOBOLDCPP if of_koboldcpp else "llama.cpp", newest.project.kind
    if of_llama_cpp != of_koboldcpp and meant != kind:
        raise BadInput(f"The report is of {meant}, and this repository is {kind}. Add --project {meant}.")


class _Maker:
    def __init__(self, report: ReportText, newest: CommitRange, config: Config, given: Options) -> None:
        self._report, self._newest, self._config, self._given = report, newest, config, given
        self._tables, self._made = tables_in(report), MadeCommand()
        self._say = self._made.notices.append
        self._found: set[str] = set()

    def make(self, written: str | None, named: Sequence[str]) -> MadeCommand:
        made, repository, naming = self._made, self._newest.repository, self._newest.project.naming
        versions = [] if named else self._add_versions(written)
        self._found.update(["version"] * bool(named))
        ends = [resolve(repository, name, naming).sha for name in named or made.versions]
        settings = settings_in(self._report, self._tables, self._newest, ends[-1])
        made.reported = figures(self._report, self._tables, versions)
        self._add_backend()
        self._add_workload(settings)
        self._add_metric(settings)
        self._add_model(settings, ends)
        if not (self._found or self._tables):
            raise BadInput(
                "Found no version, command, backend or model in the report. Check that it is the report's "
                "text, or name the slow version: perfbisect BAD --from ..."
            )
        if missing := [part for part in _PARTS if part not in self._found]:
            self._say(f"Not found in the report: {', '.join(missing)}.")
        return made

    def _add_versions(self, written: str | None) -> list[Version]:
        """Gives all that the report names."""
        newest = self._newest
        mentions = [
            *islice(mentions_in(self._report, of_koboldcpp=newest.project.kind == KOBOLDCPP), _MOST_MENTIONS)
        ]
        tips = [*allowed_tips(newest.repository, self._config).values(), newest.bad]
        versions, notices = known_versions(mentions, newest, tips)
        good, bad = ends_among(versions, self._report.field("title"))
        self._found.update(["version"] * bool(good or bad))
        self._made.versions = [*([good.name] if good else []), bad.name if bad else written or "latest"]
        self._made.notices += notices
        if not bad:
            which = "the last commit by the day of the report" if written else "the newest commit"
            self._say(f"The report names no slow version, so BAD is {which}.")
        if not good:
            self._say(
                "The report names no version that is surely fast, so one is looked for. "
                "If you know one, give GOOD and BAD before --from."
            )
        if others := [each.name for each in versions if each not in (good, bad)][:_MOST_NAMED]:
            self._say(f"It also names {', '.join(others)}. For other ends, give them before --from.")
        return versions

    def _add_backend(self) -> None:
        backends, given = facts.backends_in(self._report, self._tables), self._given
        usable = [each for each in backends if each in get_args(Backend)]
        self._found.update(["backend"] * bool(backends))
        if backends and not usable:
            self._say("perfbisect cannot build the report's backend, so this run may not show the change.")
        elif usable and (given.backend or given.target):
            self._made.notices += [f"The report's backend is {usable[0]}."] * (given.backend != usable[0])
        elif usable:
            self._made.options["--backend"] = usable[0]
            self._made.notices += [f"It also names {', '.join(usable[1:])}."] * (len(usable) > 1)
        if options := ", ".join(facts.build_options_in(self._report)[:_MOST_NAMED]):
            self._say(f"Left out the build options {options}. --cmake gives any that you trust.")

    def _add_workload(self, settings: Settings) -> None:
        options, self._made.args, notices = passing_flags(settings, self._given, self._config.github)
        self._found.update(["command"] * bool(settings.flags or settings.models))
        self._made.options |= options
        self._made.notices += [*settings.notices, *notices]
        if names := ", ".join(name[:60] for name in settings.variables[:_MOST_NAMED]):
            self._say(f"Left out {names}: a report sets no variable. To set one, put NAME=VALUE after --.")

    def _add_metric(self, settings: Settings) -> None:
        made, given, metric = self._made, self._given, facts.metric_in(self._report)
        if not (metric or given.metric or facts.is_about_speed(self._report)):
            self._say("The title does not speak of speed, which is what this measures. --metric chooses.")
        if not metric or given.metric:
            return
        sees_vram = given.target or (given.backend or made.options.get("--backend")) in ("cuda", "hip")
        has_bench_flags = settings.program == "llama-bench" and bool(made.args)
        if (metric == "load_time" and has_bench_flags) or (metric == "peak_vram" and not sees_vram):
            fix = "--backend cuda or hip" if metric == "peak_vram" else "the server's flags"
            self._say(
                f"The title is about {metric}, but this measures speed. Give --metric {metric} and {fix}."
            )
        else:
            made.options["--metric"] = metric
            self._say(f"The title is about {metric}, so that is what is bisected.")

    def _add_model(self, settings: Settings, ends: Sequence[str]) -> None:
        name, models = facts.model_in(self._report, settings.models, self._tables), self._config.models
        self._found.update(["model"] * bool(name))
        if not name or self._given.model:
            return
        if known := next((key for key in models if file_name(models[key]).lower() == name.lower()), None):
            self._made.options["--model"] = known
            return
        alike = lookalike(name)
        header = choose_model(alike, {}, None, Room(False, 0)).header if alike else None
        lacked = [
            what for end in ends if header and (what := lacked_by(self._newest.repository, end, header))
        ]
        if lacked:
            self._say(f"{alike} would be most like its model, but an end does not know {lacked[0]}.")
        elif alike:
            self._made.options["--model"] = alike
        own = facts.hub_model_in(self._report, settings.models) or "hf:OWNER/REPO:QUANT"
        self._say(
            f"The report's model is {name}. A report chooses no file or download, so a generated one stands "
            f"in. Give --model twin:{own} for its shape, or --model FILE for the model itself."
        )
