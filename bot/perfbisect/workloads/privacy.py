"""Say why a server failed on the user's own text, without a word of that text.

KoboldCpp prints each request and its reply, and any server may quote a request in an error. So nothing that a
server says about such a request is passed on, but for phrases that are known to be its own.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfbisect.workloads.responses import UNPARSED_REPLY

_CAUSES = {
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
_SIGNS_OF_A_CRASH = re.compile(
    r"[\w-]+\.(?:c|cpp|cu|cuh|h):\d+: (?:GGML_ASSERT\(.{0,200}\) failed|fatal error)"
    r"|CUDA error: [a-z ]{1,80}|undefined symbol: \w+|Segmentation fault|out of memory"
    r"|terminate called after throwing an instance of '[\w:]+'"
)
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
        signs = [sign for sign in dict.fromkeys(_SIGNS_OF_A_CRASH.findall(printed)) if sign not in self.text]
        gap = "[The rest of its output is left out, as that may quote the requests.]"
        return "\n".join([earlier, gap, *signs[-_MOST_SIGNS:]]) + "\n"
