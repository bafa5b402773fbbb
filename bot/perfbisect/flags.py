"""Another program's arguments: as flags with their values, and as a table of the flags that are known."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from perfbisect.errors import BadInput
from perfbisect.projects.names import SECRET_FLAGS

NO_VALUE = ""  # the pattern of values for a flag that takes none

# Whatever a pattern in the config lets through, it must still be no path, address or shell text.
_PLAIN_VALUE = re.compile(r"(?!.*\.\.)(-?\w[\w.,:+= -]*)?", re.ASCII)

# The flags of `github.args`, each with the pattern of its value.
ConfiguredFlags = Mapping[str, re.Pattern[str]]


class Flag(NamedTuple):
    name: str  # empty for words that follow no flag
    values: list[str]
    attached: bool = False  # written as NAME=VALUE


def is_flag(word: str) -> bool:
    """Return whether a word is a flag. A negative number, or a list that starts with one, is not."""
    return bool(re.match(r"--?\w", word)) and not re.fullmatch(r"-\d[\d.,e+-]*", word)


def split_flags(words: Iterable[str]) -> list[Flag]:
    """Group the words into flags, each with the words that follow it."""
    flags: list[Flag] = []
    for word in words:
        is_secret = flags and flags[-1].name in SECRET_FLAGS and not flags[-1].values
        if is_flag(word) and not is_secret:
            name, *values = word.split("=", 1)
            flags.append(Flag(name, values, attached=bool(values)))
        elif flags:
            flags[-1].values.append(word)
        else:
            flags.append(Flag("", [word]))
    return flags


def words_of(flags: Iterable[Flag]) -> tuple[str, ...]:
    """Return the words that `split_flags` would read as these flags."""
    words: list[str] = []
    for name, values, attached in flags:
        if attached:
            words += [f"{name}={values[0]}", *values[1:]]
        elif name:
            words += [name, *values]
        else:
            words += values
    return tuple(words)


class FlagTopic(Enum):
    """What a flag is about, in terms that hold for every program that runs a language model."""

    BATCH_SIZE = auto()
    CACHE_TYPE = auto()
    CHAT = auto()
    EMBEDDINGS = auto()
    EXPERTS = auto()  # how many of them run
    EXPERTS_ON_CPU = auto()
    FLASH_ATTENTION = auto()
    GPU_LAYERS = auto()
    IMAGES = auto()
    KERNELS = auto()
    LOADING = auto()
    NUMA = auto()
    PROMPT_CACHE = auto()
    RERANKING = auto()
    SAMPLING = auto()
    SPECULATION = auto()
    SPLIT_MODE = auto()
    TENSOR_PLACEMENT = auto()
    THREADS = auto()


@dataclass(frozen=True)
class KnownFlag:
    """One row of a program's table of flags. A project adds its own columns in a subclass."""

    names: str = ""  # all that the flag has been called, with spaces between
    # The pattern of the words that a comment may put after it, joined by spaces. None forbids the flag.
    in_comment: str | None = None
    _: KW_ONLY
    family: str = ""  # a pattern of further flags that this row describes, none of which a comment may pass
    about: FlagTopic | None = None
    setting: str = ""  # what a launch's settings call it
    is_essential: bool = False  # other code runs without it, so a run that leaves it out proves nothing
    takes_words: bool = False  # many words after it are still its values, and no sentence

    @property
    def spellings(self) -> tuple[str, ...]:
        return tuple(self.names.split())

    @property
    def name(self) -> str:
        """The spelling by which perfbisect knows the flag. Some spellings are words after another flag."""
        return next(filter(is_flag, self.spellings), self.names)

    def describes(self, flag: str) -> bool:
        """Return whether this is one of the row's spellings, or of its family."""
        if flag in self.spellings:
            return True
        return bool(self.family and re.fullmatch(self.family, flag))


_Row = TypeVar("_Row", bound=KnownFlag, covariant=True)


class FlagTable(Generic[_Row]):
    """All that perfbisect knows of one program's flags without reading its source.

    For a comment it is an allow-list: a flag passes only if its row has a pattern for its values. No such
    pattern may admit a path, an address or a variable.
    """

    def __init__(self, program: str, rows: Sequence[_Row] = (), *, mode: str | None = None) -> None:
        """`mode` is a word that may stand before the flags, and that perfbisect passes anyway."""
        self.program = program
        self.rows = rows
        self._mode = mode
        self._by_spelling = {spelling: row for row in rows for spelling in row.spellings}

    def __contains__(self, flag: str) -> bool:
        return flag in self._by_spelling

    def __getitem__(self, flag: str) -> _Row:
        return self._by_spelling[flag]

    def find(self, flag: str) -> _Row | None:
        """Return the row that has this spelling, or None."""
        return self._by_spelling.get(flag)

    def name_of(self, flag: str) -> str:
        """Return the name that all of a flag's spellings share. An unknown flag keeps its own."""
        row = self.find(flag) or self.find(flag.replace("_", "-"))
        return row.name if row else flag

    def describing(self, flag: str) -> list[_Row]:
        """Return the flag's own row and those of its families."""
        return [row for row in self.rows if row.describes(flag)]

    def is_about(self, flag: str, *subjects: FlagTopic) -> bool:
        """Return whether the flag is about any of these subjects."""
        return any(row.about in subjects for row in self.describing(flag))

    def is_essential(self, flag: str) -> bool:
        """Return whether other code runs without the flag."""
        return any(row.is_essential for row in self.describing(flag))

    def comment_may_pass(self, flag: str) -> bool:
        """Return whether a comment may pass the flag with some value."""
        row = self.find(flag)
        return is_flag(flag) and row is not None and row.in_comment is not None

    def check_comment(
        self, words: Sequence[str], configured: ConfiguredFlags, max_tests: int | None = None
    ) -> list[str]:
        """Return a comment's arguments in their plain spelling. Raise `BadInput` if it may not pass them."""
        if words and words[0] == self._mode:
            words = words[1:]
        patterns = {**self._comment_patterns(), **configured}
        plain: list[str] = []
        value_counts: Counter[str] = Counter()
        for typed, given, _ in _comment_flags(words):
            flag = self._allowed_spelling(typed, patterns)
            value = " ".join(given)
            parts = self._tested_values(flag, value)
            is_unsafe = flag in configured and not _PLAIN_VALUE.fullmatch(value)
            if is_unsafe or not all(patterns[flag].fullmatch(part) for part in parts):
                pattern = patterns[flag].pattern
                form = f"a value of the form {pattern}" if pattern else "no value"
                raise BadInput(f"{flag} takes {form}, not {value!r}.")
            value_counts[self.name_of(flag)] += len(parts)
            plain += [flag, *given]
        tests = self._count_tests(value_counts)
        if max_tests is not None and tests > max_tests:
            raise BadInput(
                f"These arguments make {tests} tests, and github.max_tests allows {max_tests}. "
                "Each comma and each repeated flag multiplies them."
            )
        return plain

    def _tested_values(self, flag: str, value: str) -> list[str]:
        """Split a value into those that the program runs a test for. Most programs run one."""
        return [value]

    def _count_tests(self, value_counts: Mapping[str, int]) -> int:
        """Return how many tests one launch runs, given the number of values of each flag."""
        return 1

    def _comment_patterns(self) -> dict[str, re.Pattern[str]]:
        patterns = {}
        for spelling, row in self._by_spelling.items():
            if is_flag(spelling) and row.in_comment is not None:
                patterns[spelling] = re.compile(row.in_comment)
        return patterns

    def _allowed_spelling(self, typed: str, patterns: ConfiguredFlags) -> str:
        # A phone's long dash stands for two hyphens, or for one.
        for flag in (typed, typed.lower(), typed.lower().removeprefix("-")):
            if flag in patterns:
                return flag
        allowed = f"Allowed: {' '.join(patterns)}." if patterns else "None is allowed."
        raise BadInput(
            f"A comment may not pass {typed!r} to {self.program}. {allowed} github.args can add flags."
        )


@dataclass
class PassingFlags:
    """What a run takes from the flags of one command in a bug report."""

    options: dict[str, str] = field(default_factory=dict)  # perfbisect's own options
    args: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # of those, settings with a value such as $THREADS
    table: FlagTable[KnownFlag] = field(default=FlagTable("the workload"), kw_only=True)


def _comment_flags(words: Sequence[str]) -> list[Flag]:
    """Split a comment's arguments. Raise `BadInput` for a word that is not the plain value of a flag."""
    flags = split_flags(word.removesuffix("=") if is_flag(word) else word for word in words)
    for flag in flags:
        for word in flag.values:
            if not flag.name or is_flag(word) or word.split() != [word]:
                raise BadInput(f"After -- come flags, each with its value as a plain word, not {word!r}.")
    return flags
