"""Find config.toml and read it."""

import re
import tomllib
from pathlib import Path

from pydantic import ValidationError

from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.system.home import personal_config
from perfbisect.system.secrets import note_secrets

MAX_BYTES = 1024 * 1024
# Other programs have a [watch] too, so only our own keys within it count.
_NAMES = "|".join([*Config.model_fields.keys() - {"watch"}, r"watch(?=\.workloads|\]\s*branch)"])
_OUR_TABLE = re.compile(rf"^[ \t]*(\[+[ \t]*({_NAMES})\s*([].]|$)|({_NAMES})\s*\.)".encode(), re.MULTILINE)


def find_config(named: Path | None) -> Path | None:
    """The file named, else ./config.toml if it is ours, else the user's own."""
    if named:
        return named.expanduser()
    if is_ours(here := Path("config.toml")):
        return here
    return personal_config() if personal_config().is_file() else None


def clones_config() -> Path | None:
    """From a subfolder: the config at the top of the clone, unless the folder has one itself."""
    top = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".git").exists()), None)
    if top is None or is_ours(Path("config.toml")):
        return None
    return top / "config.toml" if is_ours(top / "config.toml") else None


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # Without the mark and the NULs, a file of ours in UTF-16 is noticed and refused, not passed over.
        return bool(
            _OUR_TABLE.search(file.read(MAX_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\0", b""))
        )


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is over 1 MiB, which is too large for a config.")
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        note_secrets(tables)  # a complaint may quote a value
        config = Config.model_validate(tables)
    except OSError as error:
        raise BadInput(f"Cannot read the config {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    except tomllib.TOMLDecodeError as error:
        hint = " Put patterns and paths with backslashes in 'single quotes'." * bool(
            re.search(r"'\\'|hex value|Unicode scalar", str(error))
        )
        raise BadInput(f"{path} is not valid TOML: {error}.{hint}") from error
    except ValidationError as error:
        raise BadInput(f"{path}: {_first_problem(error)}") from error
    return _anchored(config, path.parent)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    where = ".".join(map(str, problem["loc"]))
    return f"{where}: {message}" if where else message


def _anchored(config: Config, folder: Path) -> Config:
    """Read relative paths from the config's folder, so that it works from anywhere."""

    def anchor(text: str) -> str:
        path = folder / Path(text).expanduser()
        return str(path.absolute()) if path.exists() else text

    def anchor_model(source: str) -> str:
        return "twin:" * source.startswith("twin:") + anchor(source.removeprefix("twin:"))

    places = {"repo": config.project.repo, "releases": config.project.releases}
    project = config.project.model_copy(update={key: anchor(text) for key, text in places.items() if text})
    models = {name: anchor_model(source) for name, source in config.models.items()}
    workloads = {
        name: each.model_copy(update={"model": anchor_model(each.model)})
        for name, each in config.watch.workloads.items()
        if each.model and each.model not in models
    }
    watch = config.watch.model_copy(update={"workloads": config.watch.workloads | workloads})
    return config.model_copy(update={"project": project, "models": models, "watch": watch})
