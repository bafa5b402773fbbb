"""Stable names. Stored runs and builds are found by them, so what goes into one is a stored format."""

import hashlib
import json


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
