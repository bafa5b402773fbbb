"""The configuration: the tables of config.toml, how that file is found and read, and the access to GitHub."""

import os
import re
import tomllib
from collections import Counter
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from perfbisect.errors import BadInput
from perfbisect.options import Backend, WorkloadKind, parse_path, plain_choice
from perfbisect.projects.names import Kind
from perfbisect.quantities import parse_duration, parse_size
from perfbisect.system import native
from perfbisect.system.files import read_input_text
from perfbisect.system.home import personal_config
from perfbisect.system.secrets import note_secrets

CONFIG_FILE = "config.toml"
PUBLIC_API = "https://api.github.com"
TOKENS = ("GITHUB_TOKEN", "GH_TOKEN")
_MAX_CONFIG_BYTES = 1024 * 1024


def _split_words(value: object) -> object:
    if isinstance(value, str):
        return native.split_words(value)
    return value


def _split_keys(value: object) -> object:
    if isinstance(value, str):
        return value.split(".")
    return value


def _spell_plainly(value: object) -> object:
    if isinstance(value, str):
        return plain_choice(value)
    return value


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        message = f"'{pattern}' is not a regular expression: {error}"
        if "?<" in str(error):
            message += "; write a named group as (?P<name>...)"
        raise ValueError(message) from error
    return pattern


def _check_inside_folder(file: str) -> str:
    path = PurePosixPath(file)
    if path.is_absolute() or file.startswith("~") or ".." in path.parts or not path.parts:
        raise ValueError(f"{file!r} is not a file in the folder that the command runs in; give a path in it")
    return file


def _expand_home(file: str) -> str:
    if not file.strip() or "\0" in file:
        raise ValueError("give the path of a file")
    return str(parse_path(file))


Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Bytes = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Words = Annotated[list[str], BeforeValidator(_split_words)]
Keys = Annotated[list[str], BeforeValidator(_split_keys)]
Regex = Annotated[str, AfterValidator(_check_regex)]
# Names become folder names, artifact names and words of a comment.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
RepositoryName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]*/[\w.-]+$")]
FlagName = Annotated[str, StringConstraints(pattern=r"^--?[A-Za-z0-9][\w.-]*$")]
FilePath = Annotated[str, AfterValidator(_expand_home)]
NumberStyle = Literal["1234.5", "1,234.5", "1.234,5"]
_ANY_SPELLING = BeforeValidator(_spell_plainly)


class Table(BaseModel):
    """A table of config.toml, which refuses an unknown key and suggests the nearest known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key in known:
                continue
            if nearest := get_close_matches(key.lower(), known, n=1, cutoff=0.5):
                raise ValueError(f"unknown key {key!r}; did you mean {nearest[0]!r}?")
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(known)}")
        return data


class ProjectTable(Table):
    kind: Annotated[Kind, _ANY_SPELLING] | None = None
    repo: str | None = None
    releases: str | None = None
    build: str | None = None
    keep: list[str] = Field(default_factory=list)
    cmake: Words = Field(default_factory=list)
    make: Words = Field(default_factory=list)
    build_timeout: Seconds = 3 * 3600


class MetricTable(Table):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    pattern: Regex | None = None
    json_path: Keys | None = Field(default=None, alias="json")
    labels: list[str] = Field(default_factory=list)
    wall_time: bool = False
    file: Annotated[str, AfterValidator(_check_inside_folder)] | None = None
    unit: str = ""
    better: Literal["higher", "lower"]
    plausible: tuple[float, float] | None = None
    numbers: NumberStyle | None = None

    @model_validator(mode="before")
    @classmethod
    def _wall_time_is_seconds(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("wall_time"):
            return {"unit": "s", "better": "lower", **data}
        return data

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        sources = [source for source in (self.pattern, self.json_path, self.wall_time) if source]
        if len(sources) != 1:
            raise ValueError(f"metric {self.name!r} needs exactly one of pattern, json and wall_time")
        if self.pattern and "value" not in re.compile(self.pattern).groupindex:
            raise ValueError(f"the pattern of {self.name!r} must mark its number as (?P<value>[0-9.]+)")
        if self.labels and not self.json_path:
            raise ValueError("labels go with json; in a pattern, label rows with groups such as (?P<n>\\d+)")
        if self.wall_time and (self.file or self.unit != "s"):
            raise ValueError(f"{self.name!r} is wall time in seconds; leave out file and unit")
        if self.plausible and self.plausible[0] >= self.plausible[1]:
            raise ValueError(f"plausible of {self.name!r} must be [lowest, highest]")
        return self


class WorkloadTable(Table):
    command: str | None = None
    must_match: Regex | None = None
    metrics: list[MetricTable] = Field(default_factory=list)
    check: str | None = None
    timeout: Seconds = 3600
    take_turns: bool = False  # Several launches of the command may exist at once.

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, count in Counter(metric.name for metric in self.metrics).items():
            if count > 1:
                raise ValueError(f"{count} metrics are named {name!r}; give each its own name")
        return self


class SearchTable(Table):
    min_effect: float = Field(default=0.02, gt=0, lt=1)
    false_blame: float = Field(default=0.01, gt=0, le=0.5)
    max_launches: int = Field(default=5000, gt=0)
    long_launch: Seconds = 15


class CacheTable(Table):
    max_size: Bytes = 20 * 1000**3
    remote_storage: str | None = None


class TargetTable(Table):
    backend: Annotated[Backend, _ANY_SPELLING] | None = None
    devices: list[NonNegativeInt] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    args: Words = Field(default_factory=list)
    runs_on: list[str] = Field(default_factory=list)
    wrapper: Words = Field(default_factory=list)
    arch: str | None = None
    cmake: Words = Field(default_factory=list)
    make: Words = Field(default_factory=list)
    lean: bool | None = None


class GithubTable(Table):
    branches: list[str] = Field(default_factory=list)
    pull_requests: bool = False
    # The comments of this repository are relayed to the one that holds the config.
    repository: RepositoryName | None = None
    budget: Seconds = 2 * 3600
    max_budget: Seconds = 5 * 3600
    max_commits: int = Field(default=3000, gt=0)
    max_tests: int = Field(default=8, gt=0)
    # A comment may also pass these workload flags. Each has a pattern for its value, and '' takes none.
    args: dict[FlagName, re.Pattern[str]] = Field(default_factory=dict)


class WatchedWorkload(Table):
    """A workload that `watch` measures. Each key is the option of that name."""

    model: str | None = None
    layers: int | None = Field(default=None, ge=1, le=1024)
    workload: Annotated[WorkloadKind, _ANY_SPELLING] | None = None
    prompt_tokens: int | None = Field(default=None, ge=0, le=10_000_000)
    gen_tokens: int | None = Field(default=None, ge=0, le=10_000_000)
    concurrency: int | None = Field(default=None, ge=1, le=256)
    replay: Name | None = None  # It is one of those under [replays].
    request: str | None = None
    metric: str | None = None
    args: Words = Field(default_factory=list)

    def words(self) -> list[str]:
        """Return the words of a command line that choose this workload."""
        words = []
        for name, value in self.model_dump(exclude={"args"}, exclude_none=True).items():
            words += [f"--{name.replace('_', '-')}", str(value)]
        if self.args:
            words += ["--", *self.args]
        return words


class WatchTable(Table):
    branch: str | None = None
    accept: str | None = None
    workloads: dict[Name, WatchedWorkload] = Field(default_factory=dict)


class Config(Table):
    project: ProjectTable = Field(default_factory=ProjectTable)
    workload: WorkloadTable = Field(default_factory=WorkloadTable)
    search: SearchTable = Field(default_factory=SearchTable)
    cache: CacheTable = Field(default_factory=CacheTable)
    models: dict[Name, str] = Field(default_factory=dict)
    requests: dict[Name, dict[str, JsonValue]] = Field(default_factory=dict)
    replays: dict[Name, FilePath] = Field(default_factory=dict)
    targets: dict[Name, TargetTable] = Field(default_factory=dict)
    github: GithubTable = Field(default_factory=GithubTable)
    watch: WatchTable = Field(default_factory=WatchTable)

    @model_validator(mode="after")
    def _check_watched_replays(self) -> Self:
        for name, workload in self.watch.workloads.items():
            if workload.replay and workload.replay not in self.replays:
                raise ValueError(f"watch.workloads.{name}.replay must be a name under [replays]")
        return self

    @model_validator(mode="after")
    def _check_custom_project(self) -> Self:
        custom_only = {
            "project.build": self.project.build,
            "project.keep": self.project.keep,
            "workload.command": self.workload.command,
            "[[workload.metrics]]": self.workload.metrics,
        }
        given = [key for key, value in custom_only.items() if value]
        # A search for a failure needs no metric, and one for an output only the check.
        needed = ["project.build", "project.keep"]
        if not self.workload.check:
            needed.append("workload.command")
        missing = [key for key in needed if key not in given]
        if given and self.project.kind not in (None, "custom"):
            raise ValueError(f'{given[0]} is only for project.kind = "custom"')
        if missing and (given or self.project.kind == "custom"):
            raise ValueError(f"a custom project also needs {' and '.join(missing)}")
        return self


# Other programs have a [watch] table too, so that one counts only with one of our keys.
_TABLE_NAMES = "|".join([*Config.model_fields.keys() - {"watch"}, r"watch(?=\.workloads|\]\s*branch)"])
# This finds a table's header, or a dotted key that starts with its name.
_OUR_TABLE = re.compile(rf"^[ \t]*(\[+[ \t]*({_TABLE_NAMES})\s*([].]|$)|({_TABLE_NAMES})\s*\.)", re.MULTILINE)


def find_config(named: Path | None) -> Path | None:
    """Return the file that the user named, else ./config.toml if it is ours, else the personal one."""
    if named:
        return named.expanduser()
    if is_our_config(Path(CONFIG_FILE)):
        return Path(CONFIG_FILE)
    if personal_config().is_file():
        return personal_config()
    return None


def find_config_of_clone() -> Path | None:
    """Return the config at the top of the clone that we are in, unless the current folder has its own."""
    if is_our_config(Path(CONFIG_FILE)):
        return None
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / ".git").exists():
            path = folder / CONFIG_FILE
            return path if is_our_config(path) else None
    return None


def is_our_config(path: Path) -> bool:
    """Tell whether the file has one of perfbisect's tables, since other programs use the same file name.

    TOML is always UTF-8, so any other file counts as ours: loading it then tells the user what is wrong.
    """
    if not path.is_file():
        return False
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CONFIG_BYTES)
    except UnicodeDecodeError:
        return True
    return "\0" in text or _OUR_TABLE.search(text) is not None


def load_config(path: Path | None) -> Config:
    """Read and check a config, or return the defaults if there is no path."""
    if path is None:
        return Config()
    text = read_input_text(path, "config", _MAX_CONFIG_BYTES)
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message = f"{path} is not valid TOML: {error}."
        if re.search(r"'\\'|hex value|Unicode scalar", str(error)):
            message += " Put patterns and paths with backslashes in 'single quotes'."
        raise BadInput(message) from error
    note_secrets(tables)  # A complaint may quote a value.
    try:
        config = Config.model_validate(tables)
    except ValidationError as error:
        raise BadInput(f"{path}: {_first_problem(error)}") from error
    return _with_absolute_paths(config, path.parent)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    if not problem["loc"]:
        return message
    key = ".".join(map(str, problem["loc"]))
    return f"{key}: {message}"


def _with_absolute_paths(config: Config, folder: Path) -> Config:
    """Resolve relative paths from the config's folder, so that the config works from anywhere."""
    places = {"repo": config.project.repo, "releases": config.project.releases}
    project = config.project.model_copy(
        update={key: _absolute(place, folder) for key, place in places.items() if place}
    )
    models = {name: _absolute_model(source, folder) for name, source in config.models.items()}
    workloads = dict(config.watch.workloads)
    for name, workload in config.watch.workloads.items():
        if workload.model and workload.model not in models:
            workloads[name] = workload.model_copy(update={"model": _absolute_model(workload.model, folder)})
    watch = config.watch.model_copy(update={"workloads": workloads})
    # A replay file need not be on this machine, which may only be the bot's gate.
    replays = {name: str((folder / file).absolute()) for name, file in config.replays.items()}
    return config.model_copy(
        update={"project": project, "models": models, "replays": replays, "watch": watch}
    )


def _absolute(place: str, folder: Path) -> str:
    """Return the absolute path of a place that exists. Anything else, such as a URL, stays as it is."""
    path = folder / Path(place).expanduser()
    return str(path.absolute()) if path.exists() else place


def _absolute_model(source: str, folder: Path) -> str:
    if source.startswith("twin:"):
        return "twin:" + _absolute(source.removeprefix("twin:"), folder)
    return _absolute(source, folder)


def api_url() -> str:
    """Return the address of GitHub's API, or of the server that GITHUB_API_URL names in its place."""
    url = os.environ.get("GITHUB_API_URL", "").strip().rstrip("/")
    if not url:
        return PUBLIC_API
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/\S*)?", url):
        raise BadInput("GITHUB_API_URL must be an address such as https://HOST/api/v3.")
    return url


def read_token(*variables: str) -> str:
    """Return the token in the first of these environment variables that is set, or raise `BadInput`."""
    for name in variables:
        token = os.environ.get(name, "").strip()
        if not token:
            continue
        if not re.fullmatch(r"[!-~]+", token):
            raise BadInput(f"{name} holds spaces or other characters that no token has. Copy it again.")
        note_secrets({name: token})
        return token
    raise BadInput(f"There is no token for GitHub. Set {' or '.join(variables)}.")


def users_token() -> str | None:
    """Return the user's token for GitHub, or None if there is none."""
    if any(os.environ.get(name, "").strip() for name in TOKENS):
        return read_token(*TOKENS)
    return None
