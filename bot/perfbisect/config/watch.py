"""The [watch] table."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from perfbisect.config.table import Name, Table, Words
from perfbisect.options import plain_choice


class WatchedWorkload(Table):
    """Each key is the option of that name."""

    model: str | None = None
    layers: int | None = Field(default=None, ge=1, le=1024)
    workload: (
        Annotated[
            Literal["bench", "server", "embeddings", "ops"], BeforeValidator(lambda x: plain_choice(str(x)))
        ]
        | None
    ) = None
    prompt_tokens: int | None = Field(default=None, ge=0, le=10_000_000)
    gen_tokens: int | None = Field(default=None, ge=0, le=10_000_000)
    concurrency: int | None = Field(default=None, ge=1, le=256)
    request: str | None = None
    metric: str | None = None
    args: Words = Field(default_factory=list)

    def words(self) -> list[str]:
        given = self.model_dump(exclude={"args"}, exclude_none=True).items()
        options = [word for name, value in given for word in (f"--{name.replace('_', '-')}", str(value))]
        return [*options, *["--"] * bool(self.args), *self.args]


class WatchTable(Table):
    branch: str | None = None
    accept: str | None = None
    workloads: dict[Name, WatchedWorkload] = Field(default_factory=dict)
