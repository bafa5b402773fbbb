"""Whether the timed operations are right, by `test-backend-ops test`, which compares them with the CPU's."""

import re
from collections.abc import Sequence
from dataclasses import replace

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.projects.llama_cpp.ops import BackendOps
from perfbisect.projects.llama_cpp.ops_cases import operation
from perfbisect.projects.llama_cpp.ops_program import SOURCE, OpsProgram
from perfbisect.projects.names import OPS
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading


class OpsCheck(BackendOps):
    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        if self.target.backend == "cpu" and "use_ref" not in (self.repository.read(build.tree, SOURCE) or ""):
            raise Broken(f"at this commit, `{OPS} test` would compare the CPU with itself")
        # It tests other cases than it times, so a whole case stands for its operation.
        flags = replace(self.flags(), selected=tuple(map(operation, self.flags().selected)))
        program = OpsProgram(self.repository, self.target, build, shell, timeout)
        rows = [row for row in program.rows("test", flags) if re.search(r"\b(OK|FAIL)\b", row.outcome)]
        if not rows:
            raise Broken(f"`{OPS} test` has other cases than `perf`, and the flags choose none", program.log)
        failed = sorted({operation(row.case) for row in rows if "FAIL" in row.outcome})
        return Reading(output=f"FAIL in {', '.join(failed)}" if failed else "OK")

    def agreement(self, output: str) -> str | None:
        return f"both get {output} from `{OPS} test`"
