"""The parts of a lean build that a workload has turned out to need, remembered for later builds."""

from collections.abc import Set

from perfbisect.builds.source import BuildSource, Parts
from perfbisect.digest import digest
from perfbisect.system.home import home
from perfbisect.system.ledger import write_own
from perfbisect.workloads.workload import Workload


class NeededParts:
    def __init__(self, workload: Workload, source: BuildSource, *purpose: str) -> None:
        asked, model = workload.options, workload.model
        use = [model and model.sha256, asked.args, asked.prompt_tokens, asked.gen_tokens]
        self._file = home() / "kernels" / digest("parts", source.settings(), use, *purpose)
        self._likely = source.likely_parts(model.architecture) if model else set()

    @property
    def known(self) -> bool:
        return self._file.exists()

    def parts(self) -> Parts:
        remembered = self._file.read_text("utf-8").split() if self.known else ()
        return Parts(frozenset(self._likely.union(remembered)), by_instance=True)

    def add(self, more: Set[str]) -> None:
        write_own(self._file, "\n".join(sorted(self.parts().compiled | more)).encode())
