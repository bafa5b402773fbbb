"""The [github] table."""

import re
from typing import Annotated

from pydantic import Field, StringConstraints

from perfbisect.config.table import Seconds, Table

RepositoryName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]*/[\w.-]+$")]
FlagName = Annotated[str, StringConstraints(pattern=r"^--?[A-Za-z0-9][\w.-]*$")]


class GithubTable(Table):
    branches: list[str] = Field(default_factory=list)
    pull_requests: bool = False
    repository: RepositoryName | None = None  # the one whose comments are relayed here
    budget: Seconds = 2 * 3600
    # A hosted job, which posts the early results, lives for 6 hours.
    max_budget: Seconds = 5 * 3600
    max_commits: int = Field(default=3000, gt=0)
    max_tests: int = Field(default=8, gt=0)
    # More workload flags that a comment may pass, each with a pattern for its value; '' takes none.
    args: dict[FlagName, re.Pattern[str]] = Field(default_factory=dict)
