"""Reads the version or the range that the address of a GitHub page names."""

import re
from urllib.parse import unquote

from perfbisect.errors import BadInput

# A pasted name may come with any of these around it.
WRAPPING = " \t\r\n`'\"<>“”‘’\u00a0\ufeff\u200b"
_PAGE = re.compile(
    r"(?:https?://[^/\s]+|(?:www\.)?github\.com)/(?P<repository>[^/\s]+/[^/\s]+)/(?P<path>[^?#\s]+)\S*", re.I
)
_PATHS_WITH_A_NAME = (
    r"pull/\d+/(?:commits|changes)/(\w+)",
    r"commit/([^/]+?)(?:\.patch|\.diff)?",
    r"releases/download/([^/]+)/.*",
    r"archive/(?:refs/(?:tags|heads)/)?(.+)\.(?:zip|tar\.gz)",
    r"(?:releases/tag|tree|commits)/(.+)",
)
# In the address of a comparison, an end may be OWNER:NAME or OWNER:REPOSITORY:NAME.
_OWNER_OF_AN_END = re.compile(r"(^|(?<=\.\.))[\w-]+:([\w.-]+:)?")


def name_in_url(text: str) -> str | None:
    """Return the version that an address names, or None if the text is no address.

    Raises `BadInput` for the address of a page that names no version.
    """
    page = _PAGE.fullmatch(text.rstrip(".,;:!)"))
    if not page:
        return None
    path = unquote(page["path"]).rstrip("/")
    for pattern in _PATHS_WITH_A_NAME:
        if found := re.fullmatch(pattern, path):
            return found[1]
    if found := re.match(r"pulls?/(\d+)", path):
        return f"#{found[1]}"
    if path.startswith("releases/latest"):
        return "latest release"
    image_tag = re.search(r"[?&]tag=([\w.-]+)", page[0])
    if path.startswith("pkgs/") and image_tag:
        return image_tag[1]
    raise BadInput(
        f"{page['repository']}/{path} is not the page of a commit, a release, a branch or a pull request."
    )


def split_range(text: str) -> tuple[str, str] | None:
    """Return the ends of `A..B`, `A...B` or a comparison's address, or None if the text is no range."""
    text = text.strip(WRAPPING)
    if page := _PAGE.fullmatch(text):
        if not page["path"].startswith("compare/"):
            return None
        compared = unquote(page["path"].removeprefix("compare/")).rstrip("/")
        text = _OWNER_OF_AN_END.sub("", compared)
    ends = [end.strip(WRAPPING) for end in re.split(r"\.{2,3}|…", text)]
    if len(ends) == 2 and all(ends):
        return ends[0], ends[1]
    return None
