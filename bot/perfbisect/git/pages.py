"""The versions that the address of a GitHub page names."""

import re
from urllib.parse import unquote

from perfbisect.errors import BadInput

WRAPPING = " \t\r\n`'\"<>“”‘’\u00a0\ufeff\u200b"
_PAGE = re.compile(r"(?:https?://[^/\s]+|(?:www\.)?github\.com)/([^/\s]+/[^/\s]+)/([^?#\s]+)\S*", re.I)
_PAGE_NAMES = (
    r"pull/\d+/(?:commits|changes)/(\w+)",
    r"commit/([^/]+?)(?:\.patch|\.diff)?",
    r"releases/download/([^/]+)/.*",
    r"archive/(?:refs/(?:tags|heads)/)?(.+)\.(?:zip|tar\.gz)",
    r"(?:releases/tag|tree|commits)/(.+)",
)


def name_in_url(text: str) -> str:
    """The text itself, if it is no address."""
    page = _PAGE.fullmatch(text.rstrip(".,;:!)"))
    if not page:
        return text
    path = unquote(page[2]).rstrip("/")
    for pattern in _PAGE_NAMES:
        if found := re.fullmatch(pattern, path):
            return found[1]
    if found := re.match(r"pulls?/(\d+)", path):
        return f"#{found[1]}"
    if path.startswith("releases/latest"):
        return "latest release"
    if path.startswith("pkgs/") and (found := re.search(r"[?&]tag=([\w.-]+)", page[0])):
        return found[1]
    raise BadInput(f"{page[1]}/{path} is not the page of a commit, a release, a branch or a pull request.")


def split_range(text: str) -> tuple[str, str] | None:
    """The ends of `A..B`, `A...B` or a compare URL."""
    text = text.strip(WRAPPING)
    if page := _PAGE.fullmatch(text):
        if not page[2].startswith("compare/"):
            return None
        # In a compare URL an end may be OWNER:NAME.
        text = re.sub(r"(^|(?<=\.\.))[\w-]+:([\w.-]+:)?", "", unquote(page[2][len("compare/") :]).rstrip("/"))
    ends = [end.strip(WRAPPING) for end in re.split(r"\.{2,3}|…", text)]
    return (ends[0], ends[1]) if len(ends) == 2 and all(ends) else None
