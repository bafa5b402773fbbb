"""Stable names. Stored runs and builds are found by them, so what goes into one is a stored format."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """Return 20 hex digits that name these values. What JSON cannot hold counts by its `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
