"""What every table of config.toml has in common."""

from difflib import get_close_matches
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, model_validator

from perfbisect.quantities import parse_duration, parse_size
from perfbisect.system.native import native

Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Bytes = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Words = Annotated[
    list[str], BeforeValidator(lambda value: native.split_words(value) if isinstance(value, str) else value)
]
# Names become folder names, artifact names and words of a comment.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, data: object) -> object:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in known:
                nearest = get_close_matches(key.lower(), known, n=1, cutoff=0.5)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return data
