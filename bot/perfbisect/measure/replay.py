"""Each answer goes into the journal, so that asking the same questions again resumes a run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeVar

from perfbisect.journal.journal import Journal
from perfbisect.journal.records import Launch, Question
from perfbisect.stats.protocol import Trial

T = TypeVar("T")
Keep = Callable[[T], bool]  # whether a new answer is to be journalled
Round = list[Launch]


class Replay:
    def __init__(self, journal: Journal, experiment: str, target_run_id: str, settings_key: str) -> None:
        self._journal = journal
        self.experiment = experiment
        self._keys = target_run_id, settings_key
        self._asked: Counter[str] = Counter()

    def answer(self, words: Sequence[object], ask: Callable[[], T], keep: Keep[T] = lambda _: True) -> T:
        question = self._question(words)
        recorded = self._journal.answer(question)
        answer: T = ask() if recorded is None else recorded
        if recorded is None and keep(answer):
            self._journal.add_answer(question, answer)
        return answer

    def settled(self, words: Sequence[object], ask: Callable[[], T]) -> T:
        """An answer that stays the same however often it is asked for."""
        answer = self.answer(words, ask)
        self._asked[_text(words)] = 0
        return answer

    def round(self, purpose: str, nodes: Sequence[str], run: Callable[[], Round], keep: Keep[Round]) -> Round:
        question = self._question([purpose, *sorted(nodes)])
        launches = self._journal.round(question)
        if not launches and keep(launches := run()):
            self._journal.add_round(self._keys, question, purpose, launches)
        return launches

    def has_answered(self, words: Sequence[object]) -> bool:
        return self._journal.answer(Question(self.experiment, _text(words), 1)) is not None

    def note(self, trial: Trial) -> None:
        self._journal.add_trial(self.experiment, asdict(trial))

    def _question(self, words: Sequence[object]) -> Question:
        text = _text(words)
        self._asked[text] += 1
        return Question(self.experiment, text, self._asked[text])


def _text(words: Sequence[object]) -> str:
    return " ".join(map(str, words))
