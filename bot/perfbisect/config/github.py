"""The [github] table."""

from pydantic import Field

from perfbisect.config.table import Table


class GithubTable(Table):
    branches: list[str] = Field(default_factory=list)
    pull_requests: bool = False
