"""Commits as a report names and links them."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from perfbisect.report.text import Fragment, Line, literal, plural, series
from perfbisect.result import WORKING_TREE, Commit, Hunk, Result, Source

_REPOSITORY_URL = re.compile(r"https?://[A-Za-z0-9.-]+(:[0-9]+)?(/(?!\.\.?(/|$))[A-Za-z0-9._-]{1,100}){2}")
_SHA = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_UNKNOWN = Commit(subject="")


@dataclass(frozen=True)
class Names:
    result: Result
    upstream: bool = False  # links go to the merged project

    def commit(self, sha: str) -> Commit:
        return self.result.commits.get(sha, _UNKNOWN)

    def brief(self, sha: str) -> str:
        return self.commit(sha).label or sha[:9]

    def name(self, sha: str) -> Fragment:
        return literal(self.brief(sha))

    def both(self, sha: str) -> Line:
        """The hash, and the build number or tag if it has one."""
        label = self.commit(sha).label
        return [literal(sha[:9]), [" (", literal(label), ")"] if label else ""]

    def subject(self, sha: str) -> Line:
        return [": ", literal(self.commit(sha).subject)] if self.commit(sha).subject else ""

    def culprit(self, sha: str, *, link_pull_request: bool) -> Line:
        """Hash, build number, pull request, size and author. A link to a pull request leaves a mark on it."""
        commit = self.commit(sha)
        facts: list[Line] = [literal(commit.label)] if commit.label else []
        if number := commit.pull_request:
            url = self._url(f"pull/{number}") if link_pull_request else None
            facts.append(Fragment(f"#{number}", url=url) if url else literal(f"#{number}"))
        if commit.files:
            facts.append(f"{plural(commit.files, 'file')}, +{commit.added} -{commit.removed}")
        url = self._url(f"commit/{sha}") if _SHA.fullmatch(sha) else None
        return [literal(sha[:9], url), [" (", series(facts), ")"] if facts else "", self.by(sha)]

    def by(self, sha: str) -> Line:
        author = self.commit(sha).author
        return [" by ", literal(author)] if author else ""

    def hunk(self, sha: str, hunk: Hunk) -> Fragment:
        first, last = _line_numbers(hunk)
        return literal(f"{hunk.path}:{first}" + f"-{last}" * (last > first), self.permalink(sha, hunk))

    def permalink(self, sha: str, place: Hunk | Source) -> str | None:
        first, last = _line_numbers(place)
        safe = _SHA.fullmatch(sha) and place.path.isprintable() and ".." not in place.path.split("/")
        if not safe or self.commit(sha).label == WORKING_TREE:  # which no server has
            return None
        return self._url(f"blob/{sha}/{quote(place.path[:500])}#L{first}-L{last}")

    def _url(self, path: str) -> str | None:
        base = self.result.upstream_web_url if self.upstream else self.result.web_url
        return f"{base}/{path}" if base and len(base) < 300 and _REPOSITORY_URL.fullmatch(base) else None


def _line_numbers(place: Hunk | Source) -> tuple[int, int]:
    first = max(place.start, 1)
    return first, first + max(place.lines, 1) - 1
