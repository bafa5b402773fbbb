"""Say why a server failed on the user's own text, without a word of that text.

KoboldCpp prints each request and its reply, and any server may quote a request in an error. So nothing that a
server says about such a request is passed on, but for phrases that are known to be its own.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfbisect.search.last_words import DAMAGED_HEAP, OVERRUN
from perfbisect.search.log_text import OMISSION, is_harmless, printed_lines
from perfbisect.workloads.responses import UNPARSED_REPLY

_CAUSES = {
    r"bad_alloc|ErrorOutOf\w+Memory|^failed to allocate": "it ran out of memory",
    r"exceeds? the (available )?context|context size|too (long|large)": (
        "it does not fit the context or the batch. Raise that after `--`"
    ),
    r"mmproj|(image|audio) input|multimodal": "it has no projector for that image or sound. Give --mmproj",
    r"(load|decode|process) (the )?(image|audio)": "it cannot read an image or a sound",
    r"--jinja": "tools need --jinja",
    r"--embeddings|--reranking|[Pp]ooling": "it was not started for that route. Give its flag after `--`",
    r"[Uu]nsupported param": "this version does not support a field of the request",
    UNPARSED_REPLY: "it cannot parse the model's reply",
    r"grammar|[Ss]chema|initialize samplers": "it cannot use the grammar or the schema",
    r"[Jj]inja|template": "the model's chat template refuses the messages",
}
_WITHHELD = "its words are left out, as they may quote the request. Send that by hand to read them"
_PLACE = r"(?<![\w-])[\w-]++\.(?:c|cpp|cu|cuh|h):\d++: "
# Each is source text or a fixed phrase, so none is made of a request.
_SIGNS_OF_A_CRASH = re.compile(
    rf"(?:{_PLACE})?GGML_ASSERT\(.{{0,200}}?\) failed|{_PLACE}(?:fatal error|(?:CUDA|ROCm) error$)"
    r"|Assertion `.{1,200}?' failed|terminate called after throwing an instance of '[\w:]++'"
    r"|(?:CUDA|ROCm) error: [A-Za-z_ ()/-]{1,80}|vk::[\w:]++ Error[A-Z]\w++|undefined symbol: \w++"
    rf"|{DAMAGED_HEAP.pattern}|{OVERRUN.pattern}|ERROR: \w++: [a-z]++(?:-[a-z]++)++(?= on address)"
    r"|^Segmentation fault|cudaMalloc failed: out of memory|std::bad_alloc|^MemoryError|ErrorOutOf\w++"
    r"|(?<=: )failed to allocate (?:\w++ ){0,2}buffer|No space left on device"
)
# These have a folder or a message in them, so only their groups are kept.
_PARTLY_SAFE_SIGNS = {
    re.compile(rf"GGML_ASSERT: .*?({_PLACE}.{{1,200}})"): "GGML_ASSERT: {}",
    re.compile(r"CUDA error \d++ at .+?:\d++: ([A-Za-z ()/-]{1,80})"): "CUDA error: {}",
    re.compile(rf"^(?:[\w.~ :+-]*+[/\\])*+({_PLACE})"): "{}fatal error",
    re.compile(r"^([A-Z][A-Za-z]+Error)(?:: |$)"): "Traceback (most recent call last):\n{}",
}
_MOST_SIGNS = 20


@dataclass(frozen=True)
class Privacy:
    """The text that a server is about to be sent, and its log until then."""

    text: str = field(repr=False)
    earlier_log: str
    output_sizes: Sequence[int]

    def error(self, said: str) -> str:
        """Return the cause of an error in perfbisect's own words."""
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, said):
                return cause
        return _WITHHELD

    def log(self, printed: str, *, has_ended: bool) -> str:
        """Return the earlier log, and the signs of a crash among what was printed since."""
        # A server that only refused a request has said nothing about that before, so its command will do.
        earlier = self.earlier_log.rstrip() if has_ended else self.earlier_log.partition("\n")[0]
        # A server may echo the text with other escapes or spaces.
        letters = _letters_of(self.text)
        signs = []
        for line in printed_lines(printed):
            found, sign = _sign_in(line)
            if found and _letters_of(found) not in letters:
                signs.append(sign)
        return "\n".join([earlier, OMISSION, *list(dict.fromkeys(signs))[-_MOST_SIGNS:]]) + "\n"


def _sign_in(line: str) -> tuple[str, str]:
    """Return the part of a line that tells of a crash, and how to show it. Both are empty if none does."""
    if sign := _SIGNS_OF_A_CRASH.search(line):
        if not is_harmless(line[: sign.start()]):
            return sign[0], sign[0]
    else:
        for pattern, form in _PARTLY_SAFE_SIGNS.items():
            if sign := pattern.search(line):
                return sign[1], form.format(sign[1])
    return "", ""


def _letters_of(text: str) -> str:
    return re.sub(r"\\u[0-9a-fA-F]{4}|\\[nrt]|[^A-Za-z0-9]", "", text)
