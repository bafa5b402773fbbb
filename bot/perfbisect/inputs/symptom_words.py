"""The words in which reporters tell of a failure or of wrong output. All are patterns for lower case."""

import re

from perfbisect.inputs.lookup import any_of

_NO_MORE = (
    r"(?:not|\w+n['’]t|(?:do|does|did|wo|ca)nt|cannot|never|no longer|unable to|fail(?:s|ed|ing|ure)? to)"
)
# What stands still only for some time is slow.
_FOR_GOOD = r"(?! (?:\w+ ){0,2}for (?:[\w~.-]+ ){0,3}(?:\d*s|seconds?|secs?|minutes?|while|moment)\b)"
FAILURE = any_of(
    [
        r"crash\w*|seg\w*[ -]?faults?|segv|sig(?:segv|abrt|ill|bus|fpe|kill)|core ?dump\w*|abort\w*",
        r"(?:\w+_)?assert\w*|ggml_abort|dies|died|killed|access violation|illegal (?:instruction|memory)",
        r"bus error|floating point exception|double free|(?:stack|buffer) (?:overflow|smashing)",
        r"(?:heap|stack|memory) corruption|device ?lost|(?:cuda|rocm|hip|fatal|runtime) error",
        rf"(?:hang(?:s|ing)?|hung|freez\w+|frozen?|unresponsive|stuck(?! (?:in|at \d|repeat))){_FOR_GOOD}",
        r"deadlock\w*|(?:stops?|stopped) responding|never (?:finish|return|respond|answer)\w*",
        r"oom\w*|out[ -]?of[ -]?(?:\w+ )?(?:memory|v?ram)|bad_alloc",
        r"(?:not enough|insufficient) (?:memory|v?ram)",
        r"(?:closes|exits|quits|terminates) (?:\w+ )?(?:immediately|instantly|silently|unexpectedly|itself)",
        r"(?:errors?|fail\w*) (?:(?:on|at|when|while|during) )?(?:model )?(?:load|start|launch|alloc)\w*",
        r"(?:load|start|launch|alloc)\w* (?:errors?|fail\w*)",
        # These start at their negation, and so it does not count as their denial.
        rf"{_NO_MORE} (?:(?:even|be|able to|longer) )*(?:load|start|launch|allocat|initiali[sz]|fit)\w*",
        rf"{_NO_MORE} (?:(?:even|be|able to|longer) )*runs?(?! (?:as|at|faster|on (?:the )?gpu))",
        r"(?:stopped|stops) (?:loading|starting|fitting)",
    ]
)
# These tell of a failure only where nothing else is complained of.
VAGUE_FAILURE = (
    r"errors?|exceptions?|throws|exits"
    r"|fail(?:s|ed|ing|ure)?(?! to (?:re-?use|use|hit|cache|keep|offload)\b)"
)

_WRITTEN = (
    r"(?:output|answer|result|response|repl(?:y|ie)|text|token|character|word|symbol|logit|embedding)s?"
)
_QUALITY = r"(?:quality|accuracy)"
_WORSE = r"(?:wors\w+|poor\w*|bad|low\w*|degrad\w+|drop\w*|loss|lost|regress\w*)"
WRONG_OUTPUT = any_of(
    [
        r"garbage|gibberish|jibberish|garbled|nonsens\w+|incoheren\w+|word salad|babbl\w+|nans?|g{6,}",
        r"(?<!llama-)perplexity(?! tool)|ppl|kl[ -]?d(?:ivergence)?",
        r"repetit\w+(?![ _-]pen)|repeat(?:s|ing)(?![ _-]pen)|repeat (?:itself|themselves|the same)",
        rf"(?:wrong|incorrect|broken|bad|empty|repeated|corrupt\w*|strange|weird|random|junk) {_WRITTEN}",
        rf"{_WRITTEN} (?:(?:is|are|gets?|becomes?) (?:\w+ )?)?(?:wrong|incorrect|corrupt\w*|broken|junk)",
        rf"{_WORSE} (?:\w+ ){{0,2}}{_QUALITY}|{_QUALITY} (?:\w+ ){{0,2}}{_WORSE}",
    ]
)

_BUILD_STEP = r"(?:compil\w+|link(?:er|ing)|cmake)"
FAILED_BUILD = any_of(
    [
        rf"{_BUILD_STEP} (?:bug|errors?|fail\w*|crash\w*|breaks|(?:is )?broken)",
        r"build(?:ing)? (?:errors?|failures?|(?:is )?broken|breaks)",
        # A build that fails to load a model has been built.
        r"(?<!latest )(?<!this )(?<!new )build(?:ing)? fail(?:s|ed)(?! (?:to|at|when|while|after|during)\b)",
        rf"{_NO_MORE} (?:(?:even|be|able to|longer) )*(?:compiles?|builds?(?! (?:the |a )?graph)|links?)",
        r"(?:errors?|fail\w*) (?:(?:when|while|during) )(?:compil|build|link)\w*|broke the (?:\w+ )?build",
    ]
)

FAILURE_IN_A_LOG = re.compile(
    r"core dumped|segmentation fault|assert.{0,200} failed|assertion failed|(cuda|rocm) error: \w+"
    r"|:\d+: fatal error$|terminate called|access violation|illegal instruction|sig(segv|abrt)|devicelost"
    r"|(failed to load|error loading) model|cudamalloc failed|outofdevicememory",
    re.MULTILINE,
)
FAILED_BUILD_IN_A_LOG = re.compile(
    r"make(\[\d+\])?: \*\*\*|ninja: build stopped|cmake error|undefined reference to|error (c|lnk)\d{4}"
)

_SYMPTOM = rf"\b(?:{FAILURE}|{WRONG_OUTPUT}|{VAGUE_FAILURE}|broke|breaks)\b"
_WELL = r"(?:work(?:s|ed|ing)?|fine|ok(?:ay)?|good|correct(?:ly)?|properly|normally|successfully)"
_TOKENS = r"\ue000-\uf8ff"
_VERSION = rf"[{_TOKENS}]"
_ALONE = rf"[^.;{_TOKENS}]*(?:[.;]|$)"  # The rest of the sentence names no version.
_RUNS = r"\b(?:loads|loaded|runs|fits?|starts)"
_NO_COMPLAINT = rf"(?![^.;{_TOKENS}]*\bbad\b{_ALONE})"
# The order counts: each sees what the ones before it have left.
_TONES = (
    (r"\b(?:fast|slow|quick)\w*\b(?:,? but\b)?|\b(?:full|expected) speed\b", ""),
    (r"\bregression[\]:]", ""),  # It heads a title, and says nothing of the first version in it.
    (r"\bo\.k\b\.?", "ok"),
    # What goes well before a failure says nothing of the version.
    (rf"\b(?:load|start|compil)\w*(?: {_WELL})?,? (?:but|and)(?= [^.;{_TOKENS}]*?{_SYMPTOM}{_ALONE})", "-"),
    (rf"\b(?:no|without|never|not|\w+n['’]t)(?: longer| any| an?| get| see| produce)* {_SYMPTOM}", "good"),
    (rf"{_SYMPTOM}(?: \w+)? {_NO_MORE} (?:happen|occur|appear|reproduc|present|there)\w*", "good"),
    (r"\b(?:without|with no)(?: any)? (?:issue|problem|trouble)s?\b", "good"),
    (rf"\b(?:{_NO_MORE}|stopped|stops|non)[ -]{_WELL}(?: {_WELL})?\b", "bad"),
    (_SYMPTOM, "bad"),
    (r"\b(?:(?:is|was|are|were) able to (?:load|run)|correct(?:ly)?|coherent|successful(?:ly)?)\b", "good"),
    # That a version runs is praise only where no complaint follows before the next version.
    (rf"{_RUNS}(?= (?:on|in|with) {_VERSION}{_NO_COMPLAINT})", "good"),
    (rf"({_VERSION}(?: still)?) {_RUNS}(?={_NO_COMPLAINT})", r"\1 good"),
    (rf"(?<!{_VERSION} )\b(?:up to(?: and including)?|through)\b", "on"),
    (r"\b(?:newer|later|higher) than\b", "after"),
    (r"\b(?:older|earlier|lower) than\b", "before"),
)


def in_plain_tones(line: str) -> str:
    """Return a line with "good" and "bad" for what it says of a symptom, and without its words of speed.

    Each version in the line is one character of Unicode's private area.
    """
    for pattern, tone in _TONES:
        line = re.sub(pattern, tone, line)
    return line
