"""Models on Hugging Face."""

import re

from perfbisect.errors import BadInput, MachineFailure
from perfbisect.system.home import home

_HUB = re.compile(r"hf:([\w.-]+/[\w.-]+)/(.+\.gguf)", re.IGNORECASE)
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def part_names(name: str) -> list[str]:
    split = _SPLIT.fullmatch(name)
    numbers = range(1, int(split[2]) + 1) if split else ()
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in numbers if split] or [name]


def hub_address(location: str) -> tuple[str, str]:
    match = _HUB.fullmatch(location)
    if not match or ".." in location.split("/"):
        raise BadInput(f"{location!r} does not name a model. Write hf:OWNER/REPO/FILE.gguf.")
    return match[1], re.sub(r"^(blob|resolve)/main/", "", match[2])


def download(location: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    repo, file = hub_address(location)
    try:
        paths = [hf_hub_download(repo, name, cache_dir=home() / "models" / "hf") for name in part_names(file)]
    except errors.GatedRepoError as error:
        raise BadInput(f"{repo} is gated. Accept its terms on Hugging Face, and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"Hugging Face has no repository {repo}. Check the name; for a private one, set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise MachineFailure(
            f"Cannot reach Hugging Face for {location}. Check the network, or give a downloaded file's path."
        ) from error
    except errors.EntryNotFoundError as error:
        raise BadInput(f"{repo} has no file {file}. Check the name in the repository's file list.") from error
    except Exception as error:  # its HTTP library, and so its errors, differ between versions
        raise MachineFailure(
            f"The download of {location} failed ({error}). Run the command again."
        ) from error
    return str(paths[0])
