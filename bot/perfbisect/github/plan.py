"""What the gate accepted: all that the later jobs know of the comment."""

import base64
import math
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, Field

from perfbisect.errors import BadInput
from perfbisect.result import Result, TargetResult
from perfbisect.system.secrets import shown_command

# For the checkout, the installation and the upload, and for a run to wind down after its budget.
SPARE_MINUTES = 30


def minutes_for(budget: float) -> int:
    return math.ceil(budget / 60) + SPARE_MINUTES


class JobPlan(BaseModel):
    repository: str  # where the comment is
    issue: int
    comment: int
    asker: str
    verb: Literal["run", "compare", "check"]
    repo: str  # what is bisected
    project: str
    good: str
    bad: str
    looks_back: bool = False  # `good` is only the oldest commit that may be tried
    labels: tuple[str, str]
    pull_head: str | None = None  # an end that is on no allowed branch
    accepted: list[str] = Field(default_factory=list)  # more such commits, which the asker was shown
    commits: int
    steps: int  # of a bisection that skips nothing
    targets: list[str]
    options: dict[str, str]
    args: list[str]
    budget: float
    notices: list[str]
    # For the gate's comment alone: these repeat what was typed.
    resolutions: list[str] = Field(default_factory=list, exclude=True)

    @property
    def timeout_minutes(self) -> int:
        return minutes_for(self.budget)

    def argv(self, targets: Iterable[str]) -> list[str]:
        options = [f"{name}={value}" if value else name for name, value in self.options.items()]
        chosen = [f"--target={name}" for name in targets]
        args = ["--", *self.args] if self.args else []
        ends = (
            [self.bad, f"--base={self.good}"]
            if self.verb == "check"
            else [self.good, self.bad][self.looks_back :]
        )
        return [self.verb, *ends, *chosen, *options, *args]

    def command(self) -> str:
        return shown_command(["perfbisect", *self.argv(self.targets)])

    def result(self, targets: list[TargetResult]) -> Result:
        return Result(
            run=f"comment-{self.comment}",
            repo=self.repo,
            kind="bisect" if self.verb == "run" else self.verb,
            project=self.project,
            find="faster" if self.options.get("--find") == "faster" else "slower",
            good=self.good,
            bad=self.bad,
            commit_count=self.commits,
            command=self.command(),
            targets=targets,
        )

    def encode(self) -> str:
        """One word that no expression or shell can misread."""
        return base64.b64encode(self.model_dump_json().encode()).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(base64.b64decode(text))
        except ValueError as error:
            raise BadInput("PERFBISECT_PLAN does not hold the plan output of the gate job.") from error
