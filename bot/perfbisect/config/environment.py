"""Where GitHub is, and the token for it, as the environment says."""

import os
import re

from perfbisect.errors import BadInput
from perfbisect.system.secrets import note_secrets

PUBLIC_API = "https://api.github.com"
TOKENS = ("GITHUB_TOKEN", "GH_TOKEN")


def api_url() -> str:
    url = os.environ.get("GITHUB_API_URL", "").strip().rstrip("/") or PUBLIC_API
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/\S*)?", url):
        raise BadInput("GITHUB_API_URL must be an address such as https://HOST/api/v3.")
    return url


def read_token(*variables: str) -> str:
    for name in variables:
        if token := os.environ.get(name, "").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise BadInput(f"{name} holds spaces or other characters that no token has. Copy it again.")
            note_secrets({name: token})
            return token
    raise BadInput(f"There is no token for GitHub. Set {' or '.join(variables)}.")


def users_token() -> str | None:
    """For what also works without one."""
    return read_token(*TOKENS) if any(os.environ.get(name, "").strip() for name in TOKENS) else None
