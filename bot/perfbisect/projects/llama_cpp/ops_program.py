"""Run test-backend-ops on the target's device, with filters that work in every commit."""

import re
from dataclasses import dataclass, replace

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.llama_cpp.devices import FIRST_DEVICE, backend_of
from perfbisect.projects.llama_cpp.ops_cases import fits, operation, parameter_text, pattern_for
from perfbisect.projects.llama_cpp.ops_flags import OpsFlags
from perfbisect.projects.llama_cpp.ops_output import Listing, Row
from perfbisect.projects.names import OPS
from perfbisect.system import native
from perfbisect.system.shell import PidCallback, Shell
from perfbisect.workloads.server_log import emulated_gpu

SOURCE = f"tests/{OPS}.cpp"


def takes_pattern(repository: Repository, treeish: str) -> bool:
    return '"-p"' in (repository.read(treeish, SOURCE) or "")


@dataclass
class OpsProgram:
    """One launch, which starts the program once for each operation: -o takes no list before b6018."""

    repository: Repository
    target: Target
    build: Build
    shell: Shell
    timeout: float
    watch: PidCallback | None = None
    log: str = ""

    def rows(self, mode: str, flags: OpsFlags) -> list[Row]:
        """Those that the flags select."""
        rows = []
        for name in dict.fromkeys(map(operation, flags.selected or [""])):
            own = [each for each in flags.selected if operation(each) == name]
            rows += self._of_operation(mode, flags, name, [] if name in own else own)
        return rows

    def _of_operation(self, mode: str, flags: OpsFlags, name: str, cases: list[str]) -> list[Row]:
        pattern, filters = flags.pattern, takes_pattern(self.repository, self.build.tree)
        if cases:
            pattern = pattern_for(cases) + f".*(?:{pattern})" * bool(pattern)
        rows = self._run(mode, OpsFlags((name,), pattern * filters, flags.device))
        rows = [row for row in rows if filters or re.search(pattern, parameter_text(row.case))]
        return [row for row in rows if not cases or any(fits(row.case, case) for case in cases)]

    def _run(self, mode: str, flags: OpsFlags) -> list[Row]:
        backend, folder = self.target.backend, self.build.folder
        # Without -b, the CPU is run beside the GPUs before b2412, and skipped since.
        device = flags.device or FIRST_DEVICE[backend]
        command = [str(folder / (OPS + native.PROGRAM_SUFFIX)), mode, *replace(flags, device=device).words()]
        finished = self.shell.loading_from(folder).run(
            command, folder, timeout=self.timeout, watch=self.watch
        )
        self.log += finished.log
        listing = Listing.of(finished.stdout, device)
        if not (mode == "test" and finished.status == 1 and listing.rows):  # its way to say that cases failed
            finished.checked(OPS)
        # A name that it does not know makes it skip every device, and succeed.
        if device not in (listing.devices or ["CPU"]):
            own = [each for each in listing.devices if backend_of(each) == backend]
            if own and (not flags.device or (backend == "metal" and flags.device != own[0])):
                return self._run(mode, replace(flags, device=own[0]))
            wanted = f"device {device}" if flags.device else f"{backend} device"
            raise Broken(f"{OPS} found no {wanted}, only {', '.join(listing.devices) or 'none'}", self.log)
        if problem := emulated_gpu(f"{finished.log}\n{device}: {listing.description}", self.target):
            raise Broken(problem, self.log)
        return listing.rows
