"""Each answer goes into the journal, so that asking the same questions again resumes a run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from perfbisect.journal.journal import Journal
from perfbisect.journal.records import Launch, Question
from perfbisect.stats.protocol import Trial

T = TypeVar("T")


@dataclass
class Replay:
    """Nothing is journalled that is not `lasting`."""

    _journal: Journal
    _experiment: str
    _target_run_id: str
    _settings_key: str
    _asked: Counter[str] = field(default_factory=Counter)

    def answer(
        self, words: Sequence[object], ask: Callable[[], T], lasting: Callable[[T], bool] = lambda _: True
    ) -> T:
        question = self._question(words)
        recorded = self._journal.answer(question)
        answer: T = ask() if recorded is None else recorded
        if recorded is None and lasting(answer):
            self._journal.add_answer(question, answer)
        return answer

    def round(
        self,
        purpose: str,
        nodes: Sequence[str],
        run: Callable[[], list[Launch]],
        lasting: Callable[[list[Launch]], bool],
    ) -> list[Launch]:
        question = self._question([purpose, *sorted(nodes)])
        launches = self._journal.round(question)
        if not launches and lasting(launches := run()):
            self._journal.add_round(self._target_run_id, self._settings_key, question, purpose, launches)
        return launches

    def note(self, trial: Trial) -> None:
        self._journal.add_trial(self._experiment, asdict(trial))

    def _question(self, words: Sequence[object]) -> Question:
        text = " ".join(map(str, words))
        self._asked[text] += 1
        return Question(self._experiment, text, self._asked[text])
