"""What the words of a row say: whether it is a statistic of other rows, and what sets it apart from them."""

import re
from collections.abc import Iterator, Mapping, Set
from itertools import pairwise

from perfbisect.workloads.tables import Place
from perfbisect.workloads.units import is_unit


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


CENTRES = ("median", "med", "p50", "mean", "avg", "average", "geomean")  # the sturdiest first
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
_LEAST_SIZE = 16
_GENERATED = re.compile(r"(?=[a-f]*\d)[\da-f]{7}|\d\d:\d\d|\d{4}-\d\d|^/|\btmp")


def words_of(name: str) -> list[str]:
    """Split `scoreUnit`, `real_time` or `Std Dev` into lower-case words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_statistic(word: str) -> bool:
    return word in CENTRES or word in SPREADS or bool(_EXTREMES.fullmatch(word))


def split_statistic(name: str) -> tuple[str, str]:
    """Split `BM_sort/64_stddev` or `stddev sort` into the name and the statistic, which may be empty."""
    name = _abbreviated(name).strip(" .:")
    at_end = re.fullmatch(r"(?:(?P<stem>.*?)[\W_]+)?(?P<word>[^\W_]+)\W*", name[-200:])
    at_start = re.fullmatch(r"(?P<word>[^\W_]+)[ _](?P<stem>.*)", name)
    for found in (at_end, at_start):
        if found and is_statistic(found["word"].lower()):
            return found["stem"] or "", found["word"].lower()
    return name, ""


def text_details(place: Place) -> list[str]:
    """Return what a row's line, section and table say of it, without all that may be counted or measured."""
    own = list(_line_details(place.before)) or list(_line_details("0 " + place.after.lstrip()))
    above = dict.fromkeys([*place.headings, place.section])
    details = [*(detail for line in above for detail in _line_details(line)), *own]
    # criterion pads a name such as "fib 20" to its column.
    padded = re.match(r"([^\W\d]\S*) (\d{1,4})  ", place.before)
    if padded and padded[1] in own:
        details.append(f"{padded[1]}={padded[2]}")
    for column in place.columns:
        # JMH puts the names of its parameters in brackets.
        is_setting = column.title.lower() in _SETTINGS or re.fullmatch(r"\(\w+\)|Param: .*", column.title)
        if is_setting and column.title != place.title and _NUMBER.fullmatch(column.cell):
            details.append(f"{column.title.strip('()')}={column.cell}")
    return details


def field_details(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield the same of a JSON object, as `key=value`."""
    for key, field in fields.items():
        key_words = set(words_of(key))
        if isinstance(field, dict) and key in _HOLDS_SETTINGS:
            for name, setting in field.items():
                if not set(words_of(name)) <= _COUNTERS:
                    yield f"{key}.{name}={label_text(setting)}"
        elif isinstance(field, bool):
            yield f"{key}={field}"
        elif isinstance(field, str) and not _NUMBER.match(field):
            if not (key_words <= _COUNTERS or _GENERATED.search(field) or _is_counter(field)):
                yield f"{key}={field}"
        elif isinstance(field, float | str) and key_words & _SETTINGS and _is_whole(field):
            yield f"{key}={label_text(field)}"


def text_integers(place: Place) -> dict[str, int]:
    """Return the whole numbers before a row's value, each under the word before it. Some may be sizes."""
    if re.match(r"Benchmark[A-Z_]", place.before):  # Go's first number counts iterations, and is often round.
        return {}
    integers: dict[str, int] = {}
    for word, digits in _INTEGER.findall(place.before):
        if word.lower() not in _COUNTERS and word.lower() not in _SETTINGS:
            integers.setdefault(word or "size", int(digits))
    return integers


def field_integers(fields: Mapping[str, object]) -> dict[str, int]:
    """Return the same of a JSON object."""
    return {
        key: int(field)
        for key, field in fields.items()
        if isinstance(field, float) and _is_whole(field) and _COUNTERS.isdisjoint(words_of(key))
        if _SETTINGS.isdisjoint(words_of(key))
    }


def text_counter(place: Place) -> str:
    """Return what counts a row as a repetition, such as `run 2` or `[2/5]`. It may be empty."""
    text = " ".join([*place.headings, place.section, place.before])
    counts = re.finditer(r"([^\W\d_]+)[ \t=#:_]*\d+(?![\d.])|\b\d+/\d+\b", text)
    return " ".join(found[0] for found in counts if not found[1] or found[1].lower() in _COUNTERS)


def field_counter(fields: Mapping[str, object]) -> str:
    """Return the same of a JSON object."""
    return " ".join(
        label_text(field)
        for key, field in fields.items()
        if isinstance(field, float) and _is_whole(field) and set(words_of(key)) <= _COUNTERS
    )


def are_sizes(integers: Set[int]) -> bool:
    """Sizes are chosen, like 64, 128 and 1000. Measured numbers are less round, and counters step evenly."""
    ordered = sorted(integers)
    if len(ordered) < 2 or ordered[-1] < _LEAST_SIZE:
        return False
    steps = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > 2 and len(steps) == 1:
        return False
    return all(each.bit_count() == 1 or re.fullmatch("[125]0+", str(each)) for each in ordered)


def label_text(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _abbreviated(text: str) -> str:
    for spelling, word in _SPELLED_OUT.items():
        text = re.sub(rf"(?<![a-z])(?:{spelling})(?![a-z])", word, text, flags=re.IGNORECASE)
    return text


def _is_whole(field: float | str) -> bool:
    return label_text(field).isdigit()


def _is_counter(text: str) -> bool:
    """Return whether it is like `run3`, `iter=3` or `trial 3`."""
    found = re.search(r"([^\W\d_]+)[\W_]*\d[\d/]*$", text)
    return bool(found and found[1].lower() in _COUNTERS)


def _line_details(text: str) -> Iterator[str]:
    previous = ""
    for index, spaced in enumerate(re.findall(r'[^\s,|;"]+', re.sub(r" *= *", "=", _abbreviated(text)))):
        word = spaced.strip("()[]{}:=.*#'-")
        key, _, setting = word.rpartition("=")
        if _NUMBER.fullmatch(setting):
            name = key or previous
            if name.lower() in _SETTINGS and setting.isdigit():
                yield f"{name}={setting}"
        elif _is_name(word, is_first=index == 0) and not (_NUMBER.fullmatch(previous) and _may_be_unit(word)):
            yield word
        previous = word


def _is_name(word: str, *, is_first: bool) -> bool:
    if not word[:1].isalpha() or word.lower() in _COUNTERS or _GENERATED.search(word) or _is_counter(word):
        return False
    # Further on in a line, "load=3ms" is a measurement.
    return is_first or not re.search(r"[=:]\d|\d\.\d", word)


def _may_be_unit(word: str) -> bool:
    return is_unit(word) or "/" in word or word in ("k", "K", "M", "G")
