"""Take a launch's log apart, and take out of its lines what changes from one launch to the next.

Lines are cut to a bounded length, so that no pattern can take long over a log.
"""

import re

# In the log of a private conversation, this stands for what was printed once the requests began.
OMISSION = "[The rest of its output is left out, as that may quote the requests.]"

_HEAD_OF_LONG_LINE = 200
_TAIL_OF_LONG_LINE = 400
# A quoted word of the command may have several lines.
_COMMAND = re.compile(r"""\$ (?:(?<=[ "])'[^']*+'|"'"|[^\n])*+\n?""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_NAME = r"""[^\s/\\:'"`()\[\]=,]++"""
_HOME = re.compile(rf"[/\\](?:home|Users)[/\\]{_NAME}(?![/\\]| {_NAME}[/\\])")
_FOLDERS = re.compile(
    rf"(?<![\w/\\])(?!/v1/|/api/)(?:[A-Za-z]:|~|\.\.?)?[/\\]++(?:{_NAME}(?: {_NAME}){{0,2}}[/\\]++)++"
)
_SOURCE_FOLDERS = re.compile(r"(?<![\w.+@/\\-])(?:[\w.+@-]*+[/\\])++(?=[\w.+-]++:\d)")

# These are times, levels, threads, and the names of programs, files and functions.
_PREFIXES = re.compile(
    r"(?:[\s.*-]++|\[[^\]]*+\]:?|==\d++==|[IWEF]?\d[\d:.,/TZ+-]*+\s|[IWED]\s|(?:srv|slot|ERROR|FATAL|ERR)\s"
    r"|(?:thread|worker|rank|pid|line) \S++(?<=:)|\S++(?<=[:\]])\s)*+"
)
_UNIT = r"(?:[kmgt]i?b|bytes?|[kmgb]|[nuµm]?s|sec(?:ond)?s?|min(?:ute)?s?)\b"
_CHANGING = re.compile(
    rf"""(?<![^\s'"`(=])(?:[^\s'"`(=/\\]*+[/\\])++                            # a path's folders
    | (?<![\w.+-])[\w+-]++\.(?:[ch](?:pp|c)?|cuh?|py|rs|go|so|dll|gguf|tmp|log)\b[\d:.]*+
    | \btmp[\w.]{{6,}}+ | \bin\ function\ \S++ | (?:\bin\ )?(?<![\w:.])[\w:.]++\(\)
    | \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),?\ [\d\ ]*+[A-Z][a-z]{{2}}\b          # a date
    | \b0x[0-9a-f]++ | \b(?=[a-f]*+\d)[0-9a-f]{{7,}}+(?:-[0-9a-f]{{4,}}+)*+\b # an address or a hash
    | (?<!\w)(?<!code\ )(?<!errno\ )(?<!status\ )(?<!answered\ )
      [-+]?[bv]?\d[\d.:,]*+(?:[eT][-+]?\d[\d.:]*+Z?)?(?:\ ?{_UNIT})?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"\bwarn(?:ing)?\b|^[\d.]*+ ?W |^\W*+(?:info|debug|note|hint)\b|\[(?:info|debug)\]|pinned|\bretrying\b"
    r"|fall(?:ing|s)? ?back|\bcontinuing\b|\bignor(?:ed|ing)\b|\bskipping\b|\breserving\b|\bnon-?fatal\b"
    r"|[,;] (?:using|trying|will) |\binstead$|\boptional\b|\bdisabling\b|\bdeprecated\b"
    r"|\b(?:0|no) (?:errors|fail)|\b(?:errors|failed|failures) ?[:=] ?0$",
    re.IGNORECASE,
)
_FATAL = re.compile(r"(?<![\w-])(?<!not )fatal(?: error)?[:\]]", re.IGNORECASE)


def without_command(log: str) -> str:
    """Return what a launch printed."""
    command = _COMMAND.match(log)
    return log[command.end() :] if command else log


def printed_lines(log: str) -> list[str]:
    """Return the lines that may tell how a launch ended: not its command, nor the files that it wrote."""
    printed = without_command(log).rpartition(OMISSION)[2].partition("\n$ cat ")[0]
    lines = []
    for line in printed.splitlines():
        if len(line) > _HEAD_OF_LONG_LINE + _TAIL_OF_LONG_LINE:
            line = f"{line[:_HEAD_OF_LONG_LINE]} … {line[-_TAIL_OF_LONG_LINE:]}"
        line = _CONTROL.sub("", line).rstrip()
        if line:
            lines.append(line)
    return lines


def is_harmless(line: str) -> bool:
    """Tell whether a line is a warning, or says that the program goes on."""
    return bool(_HARMLESS.search(line)) and not _FATAL.search(line)


def without_folders(line: str) -> str:
    """Return a line whose paths are cut down to the names of their files."""
    return _SOURCE_FOLDERS.sub("", _FOLDERS.sub("", _HOME.sub("/~", line)))


def lasting_words(message: str) -> str:
    """Return a message without its prefixes, paths, addresses, times and amounts."""
    message = _FOLDERS.sub("/", message)
    prefixes = _PREFIXES.match(message)
    assert prefixes
    for text in (message[prefixes.end() :], message):
        words = re.findall(r"\w+|[<>=!]=|[<>]", _CHANGING.sub(" ", text))
        if words:
            return " ".join(words).lower()
    return ""
