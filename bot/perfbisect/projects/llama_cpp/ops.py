"""The ops workload: `test-backend-ops perf`, with a metric for each case."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.projects.llama_cpp.devices import FIRST_DEVICE, backend_of
from perfbisect.projects.llama_cpp.flag_tables import OPS_FLAGS
from perfbisect.projects.llama_cpp.ops_cases import counterparts, operation
from perfbisect.projects.llama_cpp.ops_flags import OpsFlags, read_flags
from perfbisect.projects.llama_cpp.ops_output import times
from perfbisect.projects.llama_cpp.ops_program import SOURCE, OpsProgram, takes_pattern
from perfbisect.projects.names import OPS
from perfbisect.system.shell import Shell
from perfbisect.workloads.resources import MEMORY_METRICS, MemoryWatch, wanted_resources
from perfbisect.workloads.workload import Reading, Workload

_CASE = re.compile(r"[A-Z][A-Z\d_]*\([^()]*\)")
_MOST_NEEDED = 20  # more make too long a pattern for a command line on Windows
_MOST_KEPT = 0.75  # of the cases: those that are left out have to be measured afterwards


class BackendOps(Workload):
    flag_table = OPS_FLAGS
    source_folders = (SOURCE,)
    needs_model = False

    def check(self, commits: Sequence[str]) -> list[str]:
        flags = self.flags()
        for metric in self._named_case:
            self._check_metric(metric)
        wanted_resources(self)
        if (backend := backend_of(flags.device)) not in (None, self.target.backend):
            raise BadInput(
                f"-b {flags.device} is no device of target {self.target.name}, which uses "
                f"{self.target.backend}. Leave out -b, or add --backend {backend}."
            )
        self._check_operations(commits, {*map(operation, flags.selected)})
        return list(dict.fromkeys(self._notices(commits, flags)))

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        flags, watch = self.flags(args), MemoryWatch(self.target, wanted_resources(self))
        program = OpsProgram(self.repository, self.target, build, shell, timeout, watch)
        rows = program.rows("perf", flags)
        if values := times(rows):
            names = counterparts(values, read_flags(args).selected or self._named_case)
            return Reading({names.get(case, case): x for case, x in values.items()} | watch.values())
        asked = shlex.join(replace(flags, device="").words()) or "perf"
        if not rows:
            raise Broken(f"{OPS} has no case to time for `{asked}`", program.log)
        if all("not supported" in row.outcome for row in rows):
            raise Broken(f"its {self.target.backend} backend supports no case of `{asked}`", program.log)
        raise Broken(f"{OPS} printed no time for `{asked}`", program.log)

    def flags(self, args: Sequence[str] = ()) -> OpsFlags:
        own, more, one = self._asked, read_flags(args), self._named_case
        return OpsFlags(
            more.selected or one or own.selected, more.pattern or own.pattern, more.device or own.device
        )

    def describe(self, commit: str) -> str:
        flags = self.flags()
        device = flags.device or FIRST_DEVICE[self.target.backend]
        return shlex.join([OPS, "perf", *replace(flags, device=device).words()])

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        is_worth_it = len(needed) <= min(_MOST_NEEDED, _MOST_KEPT * len(usual))
        texts = [text for text, name in self._known_names.items() if name in needed]
        return ("-o", ",".join(texts)) if is_worth_it and all(map(_CASE.fullmatch, needed)) else ()

    def alone(self, commit: str, metric: str) -> tuple[str, ...]:
        return ("-o", metric) if _CASE.fullmatch(metric) else ()

    def known_names(self, metrics: Collection[str], settings: Mapping[str, str] = {}) -> Mapping[str, str]:
        """A case keeps the text that it first had in this run."""
        known = self._known_names
        taken = {known[name] for name in metrics if name in known}
        new = [name for name in metrics if name not in known]
        found = counterparts(new, set(known.values()) - taken)
        known.update({name: found.get(name, name) for name in new})
        # A commit that has both texts has two cases.
        return {name: known[name] for name in metrics if known[name] not in metrics}

    @property
    def _named_case(self) -> tuple[str, ...]:
        """That of --metric, if any."""
        metric = self.options.metric
        return (metric,) if metric and metric not in MEMORY_METRICS else ()

    @cached_property
    def _known_names(self) -> dict[str, str]:
        return {}

    @cached_property
    def _asked(self) -> OpsFlags:
        return read_flags(self.options.args[len(self._foreign_args) :])

    @cached_property
    def _foreign_args(self) -> Sequence[str]:
        """A target's serve all of its workloads, and -p and -b with a number are llama-bench's."""
        args = self.target.table.args
        with suppress(BadInput):
            flags = read_flags(args)
            if not any(value[:1].isdecimal() for value in (flags.pattern, flags.device)):
                return ()
        return args

    def _check_metric(self, metric: str) -> None:
        if not _CASE.fullmatch(metric):
            raise BadInput(
                f"There is no metric {metric!r}. Name a whole case as {OPS} prints it, such as "
                "'ADD(type=f32,ne=[4096,1,1,1],nr=[1,1,1,1])', or peak_ram or peak_vram. "
                "To choose several cases, give -o and -p after `--`."
            )
        if self._asked.selected and operation(metric) not in map(operation, self._asked.selected):
            raise BadInput(f"These flags cannot show {metric!r}: -o lacks {operation(metric)}.")

    def _check_operations(self, commits: Sequence[str], names: set[str]) -> None:
        """Only the program can say which have cases, but a misspelt one need not wait for a build."""
        nowhere = set(names)
        for commit in commits:
            paths = (SOURCE, "tests/CMakeLists.txt", "ggml/include/ggml.h", "ggml.h")
            source, lists, *headers = (self.repository.read(commit, path) or "" for path in paths)
            if not source and OPS not in lists:
                raise BadInput(f"At {commit[:9]}, llama.cpp has no {OPS} yet. It came in b1620.")
            if lists and OPS not in re.sub("#.*", "", lists):
                raise BadInput(f"At {commit[:9]}, tests/CMakeLists.txt does not build {OPS}.")
            text = source + "".join(headers)
            # The names of fused operations are put together as it runs.
            words = set(re.findall(r"[A-Z\d]+", text))
            lacked = {name for name in names if "GGML_OP_COUNT" in text and not words >= {*name.split("_")}}
            nowhere &= lacked
            if lacked and lacked == names:
                raise BadInput(f"At {commit[:9]}, ggml has no operation {' or '.join(sorted(lacked))}.")
        if nowhere:
            raise BadInput(f"ggml has no operation {' or '.join(sorted(nowhere))}. Correct -o.")

    def _notices(self, commits: Sequence[str], flags: OpsFlags) -> Iterator[str]:
        if not (flags.selected or flags.pattern):
            yield (
                f"Without -o, each launch times every case of {OPS}. llama.cpp has hundreds, at about a "
                "second each. To choose some, add for example `-- -o MUL_MAT -p type_a=q4_0`."
            )
        is_narrowed = flags.pattern or any("(" in each for each in flags.selected)
        if is_narrowed and not all(takes_pattern(self.repository, commit) for commit in commits):
            yield (
                f"Before b4805, {OPS} has no -p. There a launch takes longer: it runs all of an "
                "operation's cases, and only the chosen ones count."
            )
        if self._foreign_args:
            yield f"The `args` of target {self.target.name} are left out: they are not for {OPS}."
        if len(self.target.gpus) > 1 and not flags.device:
            yield f"Only the first GPU of target {self.target.name} is timed. --devices chooses another."
