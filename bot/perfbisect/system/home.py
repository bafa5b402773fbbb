"""Where perfbisect keeps things."""

import os
from pathlib import Path

from platformdirs import user_config_path, user_data_path


def home() -> Path:
    chosen = os.environ.get("PERFBISECT_HOME")
    return Path(chosen).expanduser().resolve() if chosen else user_data_path("perfbisect", appauthor=False)


def personal_config() -> Path:
    return user_config_path("perfbisect", appauthor=False) / "config.toml"


def downloads() -> Path:
    """Holds a folder for each release that is being fetched, or was when its run stopped."""
    return home() / "downloads"


def claim_folder(target_run_id: str) -> Path:
    """A run holds a lock on that of each of its targets."""
    return home() / "claims" / target_run_id


def run_folder(run_id: str) -> Path:
    """Holds a run's logs, patches and reports."""
    return home() / "runs" / run_id
