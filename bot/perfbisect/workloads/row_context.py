"""Read what a benchmark prints around a number, in text or in JSON.

That context gives a row its *details*, which are the words and settings that tell it from other rows. It
also says whether a row is a statistic of others, or is counted as a repetition.
"""

import csv
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import pairwise, takewhile

from perfbisect.workloads.units import is_unit


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


CENTRES = ("median", "med", "p50", "mean", "avg", "average", "geomean")  # The sturdiest comes first.
SPREADS = _word_set(
    "stddev stdev std sd sigma σ deviation dev mad variance var cv cov rsd iqr sem stderr error err "
    "margin spread ci rms bigo outliers skewness kurtosis"
)
_EXTREMES = re.compile(r"min|max|minimum|maximum|best|worst|fastest|slowest|p\d[\d.]*|q[13]")
_SPELLED_OUT = {
    r"(?:rel(?:ative)?[ _.-]*)?(?:std|standard|st)[ _.-]*dev(?:iation)?": "stddev",
    r"(?:std|standard)[ _.-]*err(?:or)?|score[ _]?error|margin[ _]of[ _]error": "stderr",
    r"(?:median|mean|med)[ _.-]*abs(?:olute)?[ _.-]*dev(?:iation)?": "mad",
    r"coeff?(?:icient)?[ _.-]*(?:of[ _])?var(?:iation)?": "cv",
}
# A number beside one of these counts repetitions or tells the time, so it differs between true repetitions.
_COUNTERS = _word_set(
    "run runs rep reps repeat repetition repetitions iter iters iteration iterations it i trial round "
    "pass attempt try sample epoch step loop fork seed pid tid thread worker rank index idx no num number "
    "of date time timestamp ts datetime uuid started finished start end at"
)
# A number beside one of these is a setting, so rows that differ in it measure different things.
_SETTINGS = _word_set(
    "size sizes n m k len length threads batch bs dim depth width height level workers concurrency arg "
    "param benchmark test case shape prompt gen family"
)
_HOLDS_SETTINGS = _word_set("params parameters args arguments config options settings tags")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_INTEGER = re.compile(r"(?:([^\W\d]\w*)[ \t=#]+|^\s*)(\d{1,12})(?=:?\s|,\s)(?!\s[a-zµμ]s\b)")
_COUNT = re.compile(r"(?P<word>[^\W\d_]+)[ \t=#:_]*\d+(?![\d.])|\b\d+/\d+\b")
_LEAST_SIZE = 16
# Hashes, times, dates and paths differ between launches.
_GENERATED = re.compile(r"(?=[a-f]*\d)[\da-f]{7}|\d\d:\d\d|\d{4}-\d\d|^/|\btmp")

# A longer line is no row of a table, and searching all of it for each match would take too long.
_LONGEST_ROW = 400
_MOST_HEADINGS = 30
_STANDALONE_NUMBER = re.compile(r"(?<![^\s,|;(\[=:])[-+]?\d[\d.,]*(?![^\s,|;)\]])")
_WORD = re.compile(r"[^\W\d_]{2}")
# This is "== encode ==", "# Benchmark: encode", "[encode]" or "encode:". The group that matches says which.
_HEADING = re.compile(r"(#+ *[^\W\d][^:\d]*:|#+|[-=*~_+>━─═]{2,})(?=.*\w).*|(\[)[^]]+\]\s*|\w[^:]*(:)\s*")
_ALIGNED_CELL = re.compile(r"\S+(?: \S+)*")


@dataclass(frozen=True)
class Column:
    title: str
    cell: str  # This is in the number's row.


@dataclass(frozen=True)
class Preceding:
    """What the lines before a line say of it. Each is empty if there is none."""

    table_header: str
    section: str  # It is indented under this line.
    headings: tuple[str, ...]  # It stands under these, the outermost first.
    last_words: str  # This is the last line before it that has words and is no row.


@dataclass(frozen=True)
class NumberContext:
    """What stands around one number in a text."""

    before: str  # This is the start of the number's line.
    after: str  # This is the rest of that line.
    preceding: Preceding
    columns: list[Column]
    title: str  # This is the title of the number's own column, or empty.


class TextLayout:
    """Reads a text once, and then gives the context of each number in it."""

    def __init__(self, text: str, number_starts: Collection[int]) -> None:
        """`number_starts` say where the rows' numbers are, since a row is never a heading."""
        self._text = text
        self._line_starts: list[int] = []
        self._preceding: list[Preceding] = []
        row_starts = {text.rfind("\n", max(0, start - _LONGEST_ROW), start) + 1 for start in number_starts}
        headings: dict[str, str] = {}
        table_header = ""
        unindented = ""
        go_package = ""
        last_words = ""
        for found in re.finditer(r"^.*", text, re.MULTILINE):
            line = found[0][:_LONGEST_ROW]
            is_indented = line.startswith((" ", "\t"))
            section = unindented if is_indented else go_package
            self._line_starts.append(found.start())
            self._preceding.append(Preceding(table_header, section, tuple(headings.values()), last_words))

            if found.start() not in row_starts and _WORD.search(line):
                last_words = line.strip()
                headings = _headings_after(line, headings)
            if not line.strip():
                table_header = ""
            elif _is_table_header(line):
                table_header = line
            if line.startswith("pkg: "):  # Go's benchmarks of two packages may share a name.
                go_package = line
            if line and not is_indented:
                unindented = line

    def context(self, start: int, end: int) -> NumberContext:
        """Return the context of the number that lies from `start` to `end`."""
        index = bisect_right(self._line_starts, start) - 1
        before = self._text[max(self._line_starts[index], start - _LONGEST_ROW) : start]
        after, _, _ = self._text[end : end + _LONGEST_ROW].partition("\n")
        preceding = self._preceding[index]
        columns, title = _columns(preceding.table_header, before, self._text[start:end], after)
        return NumberContext(before, after, preceding, columns, title)


def _headings_after(line: str, headings: dict[str, str]) -> dict[str, str]:
    """Return the headings in force, by kind. A heading ends the last of its kind, and all after that."""
    found = _HEADING.fullmatch(line)
    if not found:
        return headings
    kind = next(group for group in found.groups() if group)
    outer = takewhile(lambda heading: heading[0] != kind, headings.items())
    return dict([*outer, (kind, line)][-_MOST_HEADINGS:])


def _is_table_header(line: str) -> bool:
    has_columns = re.search(r"\S(?:  |\t| ?[,|;]).*\w", line)
    return bool(has_columns and _WORD.search(line) and not _STANDALONE_NUMBER.search(line))


def _columns(header: str, before: str, number: str, after: str) -> tuple[list[Column], str]:
    """Return the row's cells under their titles, and the title above the number."""
    if not header:
        return [], ""
    line = before + number + after
    for delimiter in "|\t,;":
        if delimiter not in header:
            continue
        titles = _split_cells(header, delimiter)
        cells = _split_cells(line, delimiter)
        if len(titles) == len(cells):
            own_index = len(_split_cells(before + "0", delimiter)) - 1
            return list(map(Column, titles, cells)), titles[own_index]

    # Without a delimiter, a cell belongs to each title that it stands below.
    columns = []
    own_title = ""
    words = list(re.finditer(r"\S+", line))
    for title in _ALIGNED_CELL.finditer(header):
        below = [word[0] for word in words if word.start() < title.end() and title.start() < word.end()]
        columns.append(Column(title[0], " ".join(below)))
        if len(before) < title.end() and title.start() < len(before + number):
            own_title = title[0]
    return columns, own_title


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]


def words_of(name: str) -> list[str]:
    """Split `scoreUnit`, `real_time` or `Std Dev` into lower-case words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def label_text(value: object) -> str:
    """Return a JSON value as it appears in a row's name. A whole number has no decimal point."""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def is_statistic(word: str) -> bool:
    """Return whether a lower-case word names a centre, a spread or an extreme."""
    return word in CENTRES or word in SPREADS or bool(_EXTREMES.fullmatch(word))


def split_statistic(name: str) -> tuple[str, str]:
    """Split `BM_sort/64_stddev` or `stddev sort` into the name and the statistic, which may be empty."""
    name = _abbreviate_statistics(name).strip(" .:")
    at_end = re.fullmatch(r"(?:(?P<stem>.*?)[\W_]+)?(?P<word>[^\W_]+)\W*", name[-200:])
    at_start = re.fullmatch(r"(?P<word>[^\W_]+)[ _](?P<stem>.*)", name)
    for found in (at_end, at_start):
        if found and is_statistic(found["word"].lower()):
            return found["stem"] or "", found["word"].lower()
    return name, ""


def _abbreviate_statistics(text: str) -> str:
    for spelling, word in _SPELLED_OUT.items():
        text = re.sub(rf"(?<![a-z])(?:{spelling})(?![a-z])", word, text, flags=re.IGNORECASE)
    return text


def text_details(context: NumberContext) -> list[str]:
    """Return what a row's line, section and table say of it, without all that may be counted or measured."""
    details: list[str] = []
    for line in dict.fromkeys([*context.preceding.headings, context.preceding.section]):
        details += _line_details(line)

    own = list(_line_details(context.before))
    if not own:
        # The 0 stands for the number, so that a unit after it is not taken for a name.
        own = list(_line_details("0 " + context.after.lstrip()))
    details += own
    # criterion pads a name such as "fib 20" to its column.
    padded = re.match(r"([^\W\d]\S*) (\d{1,4})  ", context.before)
    if padded and padded[1] in own:
        details.append(f"{padded[1]}={padded[2]}")

    for column in context.columns:
        # JMH puts the names of its parameters in brackets.
        is_setting = column.title.lower() in _SETTINGS or re.fullmatch(r"\(\w+\)|Param: .*", column.title)
        if is_setting and column.title != context.title and _NUMBER.fullmatch(column.cell):
            details.append(f"{column.title.strip('()')}={column.cell}")
    return details


def _line_details(text: str) -> Iterator[str]:
    """Yield the names in a line, and its settings as `key=value`."""
    text = re.sub(r" *= *", "=", _abbreviate_statistics(text))
    previous = ""
    for index, token in enumerate(re.findall(r'[^\s,|;"]+', text)):
        word = token.strip("()[]{}:=.*#'-")
        key, _, setting = word.rpartition("=")
        if _NUMBER.fullmatch(setting):
            name = key or previous
            if name.lower() in _SETTINGS and setting.isdigit():
                yield f"{name}={setting}"
        elif _is_name(word, is_first=index == 0):
            is_a_numbers_unit = _NUMBER.fullmatch(previous) and _may_be_unit(word)
            if not is_a_numbers_unit:
                yield word
        previous = word


def _is_name(word: str, *, is_first: bool) -> bool:
    if not word[:1].isalpha() or word.lower() in _COUNTERS or _varies_by_itself(word):
        return False
    # Further on in a line, "load=3ms" is a measurement.
    return is_first or not re.search(r"[=:]\d|\d\.\d", word)


def _varies_by_itself(text: str) -> bool:
    """Return whether a text is generated, or is a counter such as `run3`, `iter=3` or `trial 3`."""
    if _GENERATED.search(text):
        return True
    counted = re.search(r"([^\W\d_]+)[\W_]*\d[\d/]*$", text)
    return counted is not None and counted[1].lower() in _COUNTERS


def _may_be_unit(word: str) -> bool:
    return is_unit(word) or "/" in word or word in ("k", "K", "M", "G")


def field_details(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield what a JSON object says of a row, as `key=value`, without all that may be counted or measured."""
    for key, field in fields.items():
        if isinstance(field, dict) and key in _HOLDS_SETTINGS:
            for name, setting in field.items():
                if not _names_a_counter(name):
                    yield f"{key}.{name}={label_text(setting)}"
        elif isinstance(field, bool):
            yield f"{key}={field}"
        elif isinstance(field, str) and not _NUMBER.match(field):
            if not _names_a_counter(key) and not _varies_by_itself(field):
                yield f"{key}={field}"
        elif isinstance(field, float | str) and _is_whole(field) and _SETTINGS.intersection(words_of(key)):
            yield f"{key}={label_text(field)}"


def text_integers(context: NumberContext) -> dict[str, int]:
    """Return the whole numbers before a row's value, each under the word before it. Some may be sizes."""
    if re.match(r"Benchmark[A-Z_]", context.before):
        return {}  # Go's first number counts iterations, and is often round.
    integers: dict[str, int] = {}
    for word, digits in _INTEGER.findall(context.before):
        if word.lower() not in _COUNTERS and word.lower() not in _SETTINGS:
            integers.setdefault(word or "size", int(digits))
    return integers


def field_integers(fields: Mapping[str, object]) -> dict[str, int]:
    """Return the whole numbers of a JSON object that are known neither as counters nor as settings."""
    integers = {}
    for key, field in fields.items():
        words = words_of(key)
        is_known = not _COUNTERS.isdisjoint(words) or not _SETTINGS.isdisjoint(words)
        if isinstance(field, float) and _is_whole(field) and not is_known:
            integers[key] = int(field)
    return integers


def text_counter(context: NumberContext) -> str:
    """Return what counts a row as a repetition, such as `run 2` or `[2/5]`. It may be empty."""
    text = " ".join([*context.preceding.headings, context.preceding.section, context.before])
    counts = []
    for found in _COUNT.finditer(text):
        if not found["word"] or found["word"].lower() in _COUNTERS:
            counts.append(found[0])
    return " ".join(counts)


def field_counter(fields: Mapping[str, object]) -> str:
    """Return the numbers of a JSON object that count a row as a repetition. It may be empty."""
    counts = []
    for key, field in fields.items():
        if isinstance(field, float) and _is_whole(field) and _names_a_counter(key):
            counts.append(label_text(field))
    return " ".join(counts)


def are_sizes(integers: Set[int]) -> bool:
    """Return whether numbers look chosen, like 64, 128 and 1000.

    Measured numbers are less round, and counters rise evenly.
    """
    ordered = sorted(integers)
    if len(ordered) < 2 or ordered[-1] < _LEAST_SIZE:
        return False
    distances = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > 2 and len(distances) == 1:
        return False
    return all(each.bit_count() == 1 or re.fullmatch("[125]0+", str(each)) for each in ordered)


def _names_a_counter(key: str) -> bool:
    return _COUNTERS.issuperset(words_of(key))


def _is_whole(field: float | str) -> bool:
    return label_text(field).isdigit()
