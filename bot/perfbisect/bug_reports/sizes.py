"""The length of a report's prompt."""

import re
from collections.abc import Sequence

from perfbisect.bug_reports.reading import OwnWords, Reading, listed
from perfbisect.bug_reports.settings import BENCH, Settings
from perfbisect.bug_reports.text import ReportText
from perfbisect.flags import Flag, split_flags

_COUNT = r"(?<![\w.,])(\d{1,3}(?:,\d{3})+|\d{3,7}|\d{1,4}(?:\.\d)? ?k)(?![a-z\d])\+?"
_TIMED = re.compile(
    r"prompt eval time += +[\d.,]+ ms / +(\d{1,7}) tokens"
    r"|processing prompt[^(\n]{0,12}\(\d+ / (\d{1,7}) tokens"
)
_OF_A_PROMPT = re.compile(
    rf"{_COUNT}[ -](?:(?:tokens?[ -])?(?:prompt|input)|tokens?[ -]prefill)(?! proc| eval)"
    rf"|(?:prompt|prefill|input)s? of (?:about |~)?{_COUNT}"
    rf"|(?:prompt|input)s?\b(?:(?!gener|output|respon|context|max)[^\n\d.,]){{0,20}}{_COUNT}"
    r"[ -]?tokens\b(?! ?[/\\]| per | a sec)"
)
_OTHER_SIZE = re.compile(
    rf"{_COUNT}[ -]?(?:tok(?:en)?s?\b(?! ?/| per )|context|ctx|depth|words)"
    rf"|\b(?:context|ctx|depth|prompt)s?\b[^\n\d]{{0,20}}{_COUNT}(?!\.\d| ?(?:t/s|tok\w* ?/|tps|ms|[mg]i?b))"
    r"|(?<![\w.,])(\d{1,3}k)\b"
)
_ALLOCATED = re.compile(
    rf"{_COUNT}[ -]?(?:context|ctx)\b"
    rf"|\b(?:context|ctx)(?: size| length| window)?(?: is| of)?\W{{0,3}}{_COUNT}"
)
_IN_A_LOG = re.compile(
    r"(?:\bpp|\| *pp |@ ?d|(?:n_past|n_prompt_tokens|n_tokens) = +|ctxlimit: ?)(\d{4,7})\b"
)
_LONG = re.compile(
    r"\b(long|large|big|high|deep|full(?!.prompt))(er)?[ -]"
    r"(context|ctx|prompt|depth|input|conversation|chat|history|document|text)s?\b"
    r"|\bcontext (grows|increases|.{0,40}\bfill(s|ed))|\bat depth\b"
)
_CONTEXT_FLAGS = ("-c", "--ctx-size", "--contextsize", "-fitc", "--fit-ctx")
_SIZE_FLAGS = ("-p", "--n-prompt", "-d", "--n-depth", "-pg")
_SHORT = 1024  # tokens. Up to this, the default prompt runs the same code
_TOO_SHORT_TO_TIME = 64
_MOST_GENERATED = 2048
_ALIKE = 0.85


def read_sizes(report: ReportText, settings: Settings, own: OwnWords, reading: Reading) -> None:
    flags = split_flags(reading.args)
    prose = report.prose.lower()
    timed = _sizes(_TIMED, report.whole.lower())
    # Of the requests in one log, the longest runs the code of the others too.
    prompts = sorted(timed)[-1:] + _sizes(_OF_A_PROMPT, prose)
    # A context that is only allocated says nothing of how much of it was filled.
    allocated = _values(flags, _CONTEXT_FLAGS)
    spoken = _sizes(_OTHER_SIZE, f"{_ALLOCATED.sub('', prose)}\n{report.complaints.lower()}")
    vague = [x for x in spoken if not any(_are_alike(x, other) for other in allocated)]
    # A log counts on through the answer. Beyond that, earlier turns filled the context.
    deepest = max(_sizes(_IN_A_LOG, report.whole.lower()), default=0)
    if deepest > (max(timed) + _MOST_GENERATED if timed else 0):
        vague.append(deepest)
    sizes = sorted({*prompts, *vague})
    long_sizes = [size for size in sizes if size > _SHORT]
    used = [*_values(flags, _SIZE_FLAGS), int(reading.options.get("--prompt-tokens", 0))]
    # A benchmark's command or table sets its own sizes.
    is_given = "--prompt-tokens" in reading.options or (settings.program == BENCH and bool(flags))
    if _has_own_size(own):
        used = [own.options.prompt_tokens or 0]
    elif not is_given and _agree_on_a_size(prompts, long_sizes) and _fits_the_words(max(prompts), report):
        used = [max(timed or prompts)]
        reading.options["--prompt-tokens"] = str(used[0])
        if settings.program == BENCH:
            # llama-bench would generate from an empty context.
            reading.options["--workload"] = "server"
    elif max(used) <= _SHORT and (found := _long_prompt(prose, settings, sizes)):
        reason = f"The report speaks of {found}, but gives no sure length of prompt. Give --prompt-tokens."
        reading.doubt_option("--prompt-tokens", "N", reason)
        return
    unused = [size for size in sorted({*sizes, *timed}) if not any(_are_alike(size, x) for x in used)]
    reading.name_unused("sizes in tokens", map(str, unused))


def _agree_on_a_size(prompts: list[int], long_sizes: list[int]) -> bool:
    sizes = prompts + long_sizes
    return bool(prompts) and min(sizes) >= _TOO_SHORT_TO_TIME and _are_alike(min(sizes), max(sizes))


def _fits_the_words(size: int, report: ReportText) -> bool:
    """A log may be of another request than the one that is complained of."""
    if size > _SHORT:
        return not re.search(r"\b(short|small)\w* (prompt|input)", report.conditions.lower())
    return not _LONG.search(report.prose.lower())


def _long_prompt(prose: str, settings: Settings, sizes: list[int]) -> str | None:
    """Return what suggests a prompt that is longer than the default."""
    if sizes and sizes[-1] > _SHORT:
        return f"{listed(str(size) for size in sizes if size > _SHORT)} tokens"
    if words := _LONG.search(prose):
        return f'"{words[0]}"'
    for flag in settings.flags:
        is_long_text = flag.name in ("-p", "--prompt") and len(" ".join(flag.values)) > 2 * _SHORT
        if flag.name in ("-f", "--file") or is_long_text or (flag.name == "-p" and "$" in str(flag.values)):
            return f"a prompt of its own, after {flag.name}"
    return None


def _has_own_size(own: OwnWords) -> bool:
    options = own.options
    has_flag = any(flag.name in (*_SIZE_FLAGS, "-f", "--benchmark") for flag in split_flags(options.args))
    return options.prompt_tokens is not None or bool(options.prompt_file) or has_flag


def _sizes(pattern: re.Pattern[str], text: str) -> list[int]:
    sizes = []
    for found in pattern.finditer(text):
        count = found[found.lastindex or 0].replace(",", "")
        sizes.append(round(float(count[:-1]) * 1000) if count.endswith("k") else int(count))
    return sizes


def _values(flags: Sequence[Flag], names: Sequence[str]) -> list[int]:
    text = " ".join(value for flag in flags if flag.name in names for value in flag.values)
    return [int(number) for number in re.findall(r"\d+", text)]


def _are_alike(first: int, second: int) -> bool:
    return min(first, second) >= _ALIKE * max(first, second)
