"""How every part of a report names a commit and states a measured change."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from urllib.parse import quote

from perfbisect.events import Speed
from perfbisect.projects.names import facts_of
from perfbisect.quantities import plural
from perfbisect.report.document import (
    Fragment,
    Grid,
    TextLine,
    in_brackets,
    literal,
    one_line,
    safe_label,
    series,
    strong,
)
from perfbisect.result import (
    WORKING_TREE,
    Change,
    Commit,
    Hunk,
    Result,
    Source,
    TargetResult,
    largest_first,
    magnitude,
)

MAX_UNGROUPED = 12  # With more metrics than this, those that moved together share a row.
_MAX_SWEPT_ROWS = 60
_MAX_GROUPS_EACH_WAY = 4

_REPOSITORY_URL = re.compile(r"https?://[A-Za-z0-9.-]+(:[0-9]+)?(/(?!\.\.?(/|$))[A-Za-z0-9._-]{1,100}){2}")
_SHA = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_UNKNOWN_COMMIT = Commit(subject="")


@dataclass(frozen=True)
class CommitNames:
    """Names and links the commits of one result."""

    result: Result
    upstream: bool = False  # The commits belong to the project that the result's own project merges from.

    def commit(self, sha: str) -> Commit:
        """Return what the result says of a commit, which may be nothing."""
        return self.result.commits.get(sha, _UNKNOWN_COMMIT)

    def brief(self, sha: str) -> str:
        """Return the build number or tag of a commit, or else its short hash."""
        return self.result.brief(sha)

    def name(self, sha: str) -> Fragment:
        """Return the brief name as code."""
        return literal(self.brief(sha))

    def hash_and_label(self, sha: str) -> TextLine:
        """Return the short hash, followed by the build number or tag if there is one."""
        label = self.commit(sha).label
        if not label:
            return literal(sha[:9])
        return [literal(sha[:9]), " (", literal(label), ")"]

    def subject(self, sha: str) -> TextLine:
        """Return ": SUBJECT" to follow a name, or nothing if the subject is unknown."""
        subject = self.commit(sha).subject
        return [": ", literal(subject)] if subject else ""

    def with_subject(self, sha: str) -> TextLine:
        """Return the hash, the label and the subject."""
        return [self.hash_and_label(sha), self.subject(sha)]

    def by_author(self, sha: str) -> TextLine:
        """Return " by AUTHOR" to follow a name, or nothing if the author is unknown."""
        author = self.commit(sha).author
        return [" by ", literal(author)] if author else ""

    def culprit(self, sha: str, *, link_pull_request: bool) -> TextLine:
        """Return the hash, label, pull request, size and author of a commit.

        A link to a pull request leaves a mark on its page, so the caller decides whether to make one.
        """
        commit = self.commit(sha)
        facts: list[TextLine] = []
        if commit.label:
            facts.append(literal(commit.label))
        if commit.pull_request:
            number = f"#{commit.pull_request}"
            url = self._url(f"pull/{commit.pull_request}")
            if url and link_pull_request:
                facts.append(Fragment(number, url=url))
            else:
                facts.append(literal(number))
        if commit.files:
            facts.append(f"{plural(commit.files, 'file')}, +{commit.added} -{commit.removed}")
        commit_url = self._url(f"commit/{sha}") if _SHA.fullmatch(sha) else None
        return [literal(sha[:9], commit_url), in_brackets(facts), self.by_author(sha)]

    def hunk(self, sha: str, hunk: Hunk) -> Fragment:
        """Return the file and line numbers of a hunk, linked to those lines."""
        first, last = _line_numbers(hunk)
        text = f"{hunk.path}:{first}"
        if last > first:
            text += f"-{last}"
        return literal(text, self.permalink(sha, hunk))

    def permalink(self, sha: str, place: Hunk | Source) -> str | None:
        """Return the address of some lines at a commit, or None if there is no safe one."""
        if not _SHA.fullmatch(sha) or not place.path.isprintable() or ".." in place.path.split("/"):
            return None
        if self.commit(sha).label == WORKING_TREE:  # No server has a snapshot.
            return None
        first, last = _line_numbers(place)
        return self._url(f"blob/{sha}/{quote(place.path[:500])}#L{first}-L{last}")

    def _url(self, path: str) -> str | None:
        base = self.result.upstream_web_url if self.upstream else self.result.web_url
        if base and len(base) < 300 and _REPOSITORY_URL.fullmatch(base):
            return f"{base}/{path}"
        return None


def _line_numbers(place: Hunk | Source) -> tuple[int, int]:
    first = max(place.start, 1)
    return first, first + max(place.lines, 1) - 1


def split_error(target: TargetResult) -> tuple[str, str]:
    """Return the first line of a target's error, and the program output below it. Either may be empty."""
    cause, _, output = (target.error or "").strip().partition("\n")
    return cause, output


def percent(change: float) -> str:
    """Format a relative change with its sign."""
    if abs(change) < 1e4:
        return f"{change:+z.1%}"
    return f"{change:.1e}x"


def figure(value: float) -> str:
    """Format a value with four significant digits, and no exponent at any size that people write out."""
    if 1000 <= abs(value) < 1e12:
        return f"{value:.0f}"
    return f"{value:.4g}"


def unit_of(change: Change | Speed) -> str:
    """Return the unit with a space before it, or nothing if there is no unit."""
    return f" {one_line(change.unit, 30)}" if change.unit else ""


def speeds_text(speeds: Iterable[Speed], *, with_change: bool = False) -> str:
    """Return the speeds of a run in progress as plain text, such as "tg128 100 → 80 t/s"."""
    texts = []
    for speed in speeds:
        text = f"{one_line(speed.metric, 40)} {_before_and_after(speed)}"
        if with_change and not speed.is_count:
            text += f" ({percent(speed.after / speed.before - 1)})"
        texts.append(text)
    return ", ".join(texts)


def has_moved(change: Change, result: Result) -> bool:
    """Return whether a change is clear of the noise, and as large as the run's least effect."""
    return change.is_clear(result.min_effect)


def clear_changes(changes: Iterable[Change], result: Result) -> list[Change]:
    """Return the changes that have moved."""
    return [change for change in changes if has_moved(change, result)]


def sought_changes(changes: Iterable[Change], result: Result) -> list[Change]:
    """Return the changes that have moved in the direction that the run looks for."""
    return [each for each in clear_changes(changes, result) if each.is_worse == (result.find == "slower")]


def contrary_changes(changes: Iterable[Change], result: Result) -> list[Change]:
    """Return the changes that have moved against the direction that the run looks for."""
    return [each for each in clear_changes(changes, result) if each.is_worse != (result.find == "slower")]


def losses_or_all(changes: Sequence[Change]) -> Sequence[Change]:
    """Return the changes for the worse, which matter more than gains, or all if there is no such change."""
    return [change for change in changes if change.is_worse] or changes


def size_of(change: Change) -> str:
    """Return a change in percent, or that of a counter as an amount, such as "+64 tokens"."""
    return _in_its_terms(change.change, change)


def _in_its_terms(relative: float, change: Change) -> str:
    if not change.is_count:
        return percent(relative)
    amount = round(relative * change.before, 2)
    # This goes into bold text and titles, which cannot quote.
    unit = "points" if change.unit == "%" else safe_label(change.unit)
    return f"{'-' if amount < 0 else '+'}{figure(abs(amount))} {unit}".rstrip()


def relative_size(metric: str, change: float, target: TargetResult) -> str:
    """Return a change whose two figures are not known: in percent, or that of a counter as a factor."""
    if any(each.metric == metric and each.is_count for each in target.metrics):
        return f"a factor of {figure(1 + change)}"
    return percent(change)


def interval_of(change: Change) -> str:
    """Return the 95% interval of a change, in the terms of `size_of`."""
    if change.is_exact:
        return "exact"
    if change.could_be_anything:
        return "too few launches"
    if change.has_wide_interval:
        return f"at least {_in_its_terms(min(change.interval, key=abs), change)}"
    return " to ".join(_in_its_terms(bound, change) for bound in change.interval)


def marked_size(change: Change, result: Result) -> TextLine:
    """Return the size of a change, in bold if it has moved."""
    text = size_of(change)
    return strong(text) if has_moved(change, result) else text


def excuse_of(change: Change, result: Result) -> str:
    """Return the words for a change that only its leeway keeps from counting, or nothing for any other."""
    if not change.is_excused(result.min_effect):
        return ""
    return "may be within leeway" if change.is_large(result.min_effect) else "within leeway"


def size_and_excuse(change: Change, result: Result) -> TextLine:
    """Return the marked size for a table that has no column in which to name a leeway."""
    excuse = excuse_of(change, result)
    return [marked_size(change, result), f" ({excuse})" if excuse else ""]


def metric_and_percent(metric: str, change: float) -> TextLine:
    """Return a phrase such as "`tg128` -20.0%"."""
    return [literal(metric), f" {percent(change)}"]


def describe_changes(changes: Sequence[Change], result: Result) -> TextLine:
    """Return "`pp128` 313 → 158 t/s (-49.5%)" for each of a few metrics, or for the largest of many."""
    if len(changes) > 3:
        largest = largest_first(changes)[0]
        return [_count_metrics(changes), ", most of all ", describe_changes([largest], result)]
    described: list[TextLine] = []
    for change in changes:
        figures = _before_and_after(change)
        if _shows_milliseconds(change, result):
            figures += f", or {figure(1000 / change.before)} → {figure(1000 / change.after)} ms/T"
        if change.is_count:
            described.append([literal(change.metric), f" {figures}"])
        else:
            described.append([literal(change.metric), f" {figures} (", strong(percent(change.change)), ")"])
    return series(described)


def list_percentages(changes: Sequence[Change], result: Result) -> TextLine:
    """Return each metric with only its change in percent, and say which ones have not moved."""
    if len(changes) > 4:
        changes = largest_first(changes)
    items = []
    for change in changes:
        item: TextLine = [literal(change.metric), f" {size_of(change)}"]
        if not has_moved(change, result):
            item = [item, f" ({_outcome(change, result)})"]
        items.append(item)
    return series(items, most=4)


def unconfirmed_gaps(changes: Sequence[Change], result: Result) -> TextLine:
    """Return a sentence on the gaps of a run that reached no answer, or nothing if it saw none."""
    # A few rounds may leave even a large gap unclear, so only its size counts.
    gaps = [change for change in changes if change.is_large(result.min_effect)]
    if not gaps:
        return ""
    return [" So far, unconfirmed: ", describe_changes(losses_or_all(gaps), result), "."]


def bounds_of_speeds(target: TargetResult) -> dict[str, float]:
    """Return the largest change still possible in each metric but the counters, whose rows say it better."""
    counters = {change.metric for change in target.metrics if change.is_count}
    return {metric: bound for metric, bound in target.largest_possible.items() if metric not in counters}


def literal_or_as_given(choice: str | None) -> TextLine:
    """Return the model or setting of a sweep's cell, or "as given" where it uses the run's own."""
    return literal(choice) if choice else "as given"


def changes_table(
    title: TextLine, sides: tuple[TextLine, TextLine], changes: Sequence[Change], result: Result
) -> Grid:
    """Return a table of changes. `sides` are the titles of the columns for before and after."""
    header: list[TextLine] = ["Test", *sides, "Change", "95% interval", "Result"]
    if all(change.setting is None for change in changes):
        if len(changes) > MAX_UNGROUPED:
            rows = [_group_row(group, result) for group in group_alike(changes, result)]
        else:
            rows = [_change_row(change, result) for change in changes]
        return Grid(title, header, "lrrrrl", rows)

    # A sweep is read cell by cell, so it is cut rather than grouped.
    if len(changes) > _MAX_SWEPT_ROWS:
        title = [title, f" The {_MAX_SWEPT_ROWS} largest changes of {len(changes)}:"]
        changes = largest_first(changes)[:_MAX_SWEPT_ROWS]
    rows = [[literal_or_as_given(change.setting), *_change_row(change, result)] for change in changes]
    return Grid(title, ["Setting", *header], "llrrrrl", rows)


def group_alike(changes: Sequence[Change], result: Result) -> list[list[Change]]:
    """Group the metrics that moved alike: losses, then gains, then the rest. The largest leads each group."""
    moved = largest_first(clear_changes(changes, result))
    losses = [change for change in moved if change.is_worse]
    gains = [change for change in moved if not change.is_worse]
    unmoved = largest_first(change for change in changes if not has_moved(change, result))
    least_gap = 2 * result.min_effect
    groups = [*_split_at_gaps(losses, least_gap), *_split_at_gaps(gains, least_gap), unmoved]
    return [group for group in groups if group]


def _split_at_gaps(ordered: list[Change], least_gap: float) -> list[list[Change]]:
    """Split sorted changes at the few widest gaps between neighbours."""
    gaps = []
    for index, (larger, smaller) in enumerate(pairwise(ordered), 1):
        gaps.append((magnitude(larger) - magnitude(smaller), index))
    widest = sorted(gaps, reverse=True)[: _MAX_GROUPS_EACH_WAY - 1]
    cuts = sorted(index for gap, index in widest if gap > least_gap)
    return [ordered[start:end] for start, end in pairwise([0, *cuts, len(ordered)])]


def shared_parts(names: Iterable[str], separator: str) -> list[str]:
    """Split names at a regular expression, and return the parts that all have, in the first one's order."""
    first, *others = (re.split(separator, name[:500]) for name in names)
    common = set(first).intersection(*others)
    return [part for part in first if part and part in common]


def _outcome(change: Change, result: Result) -> str:
    if has_moved(change, result):
        return "worse" if change.is_worse else "better"
    if change.is_exact and change.before == change.after:
        return "the same"
    if change.is_excused(result.min_effect):
        return excuse_of(change, result)
    low, high = change.interval
    if low <= 0 <= high:
        return "no clear change"
    return f"under {100 * result.min_effect:g}%"


def _change_row(change: Change, result: Result) -> list[TextLine]:
    return [
        literal(change.metric),
        _amount(change.before, change, result),
        _amount(change.after, change, result),
        marked_size(change, result),
        interval_of(change),
        _outcome(change, result),
    ]


def _group_row(group: Sequence[Change], result: Result) -> list[TextLine]:
    largest = group[0]
    if len(group) == 1:
        return _change_row(largest, result)
    name = [_count_metrics(group)]
    if has_moved(largest, result):
        name += [", such as ", literal(largest.metric)]
    lowest, *_, highest = sorted(group, key=lambda change: change.change)
    spread = marked_size(highest, result)
    if size_of(lowest) != size_of(highest):
        spread = [marked_size(lowest, result), " to ", spread]
    outcomes = {_outcome(change, result) for change in group}
    return [name, "", "", spread, "", " or ".join(sorted(outcomes))]


def _count_metrics(group: Sequence[Change]) -> TextLine:
    """Count metrics, and give the row labels that they share, which say what kind of case is affected."""
    count = plural(len(group), "metric")
    parts = shared_parts((change.metric for change in group), "[:,]")
    labels = [part for part in parts if "=" in part]
    if not labels:
        return count
    return [count, " with ", literal(",".join(labels))]


def _before_and_after(change: Change | Speed) -> str:
    return f"{figure(change.before)} → {figure(change.after)}{unit_of(change)}"


def _amount(value: float, change: Change, result: Result) -> str:
    text = figure(value) + unit_of(change)
    if _shows_milliseconds(change, result):
        text += f" ({figure(1000 / value)} ms/T)"
    return text


def _shows_milliseconds(change: Change, result: Result) -> bool:
    """Return whether a speed is also given in milliseconds per token, as some projects' users expect."""
    is_speed = change.unit == "t/s" and change.before > 0 and change.after > 0
    return is_speed and facts_of(result.project).thinks_in_milliseconds
