"""Wait out Hugging Face's rate limit, and name the true cause of any other refusal."""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Protocol, TypeVar

import tenacity

from perfbisect.errors import BadInput, MachineFailure, PerfbisectError

T = TypeVar("T")

# The hub counts requests in windows of five minutes, so a longer wait is for something else.
_MOST_SECONDS = 330
_ATTEMPTS = 6
_BACKOFF = tenacity.wait_exponential(max=16)
_USED_UP = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")


class Unreachable(MachineFailure):
    """The hub gave no answer, so what is on this machine will have to do."""


class _Answer(Protocol):
    """What the answers of requests and of the library's HTTP client have in common."""

    status_code: int
    headers: Mapping[str, str]


def ask(repo: str, file: str | None, request: Callable[[], T]) -> T:
    """Make a request about one file of a repository, or about its list of files."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_rate_limit),
        wait=_wait,
        stop=_gives_up,
        before_sleep=_announce,
        reraise=True,
    )
    try:
        return retrying(request)
    except PerfbisectError:
        raise
    except Exception as error:  # its HTTP library, and so its errors, differ between versions
        raise _explained(repo, file, error) from error


def _answer_of(error: BaseException | None) -> _Answer | None:
    """The library reports some refusals as a file that its cache lacks, with the refusal as the cause."""
    while error:
        answer: _Answer | None = getattr(error, "response", None)
        if answer is not None:
            return answer
        error = error.__cause__
    return None


def _is_rate_limit(error: BaseException) -> bool:
    answer = _answer_of(error)
    return answer is not None and answer.status_code == HTTPStatus.TOO_MANY_REQUESTS


def _seconds_asked(answer: _Answer) -> float | None:
    retry_after = answer.headers.get("Retry-After", "").strip()
    asked = [float(seconds) for seconds in _USED_UP.findall(answer.headers.get("RateLimit", ""))]
    if retry_after.isdecimal():
        asked.append(float(retry_after))
    elif date := parsedate_tz(retry_after):
        asked.append(max(0, mktime_tz(date) - time.time()))
    return max(asked, default=None)


def _wait(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    answer = _answer_of(state.outcome.exception())
    assert answer is not None
    asked = _seconds_asked(answer)
    return _BACKOFF(state) if asked is None else asked + 1  # The hub's seconds are rounded.


def _gives_up(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number >= _ATTEMPTS or state.idle_for + _wait(state) > _MOST_SECONDS


def _announce(state: tenacity.RetryCallState) -> None:
    logging.getLogger(__name__).warning(
        "Hugging Face limits the rate of requests. Waiting %.0f s.", _wait(state)
    )


def _explained(repo: str, file: str | None, error: Exception) -> PerfbisectError:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return BadInput(f"Hugging Face has no repository {repo}. Check the name.")
    answer = _answer_of(error)
    if answer is not None and (refusal := _refusal(repo, file, answer)):
        return refusal
    is_local = isinstance(error, errors.LocalEntryNotFoundError)
    cause = str(error.__cause__ if is_local else error).strip().partition("\n")[0]
    return Unreachable(
        f"Cannot get {repo} from Hugging Face ({cause}). "
        "Check the network and run this again, or give a downloaded file's path."
    )


def _refusal(repo: str, file: str | None, answer: _Answer) -> PerfbisectError | None:
    status, code = answer.status_code, answer.headers.get("X-Error-Code")
    said = answer.headers.get("X-Error-Message", "")[:200].rstrip(".")
    token = _token_in_use()
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        seconds = _seconds_asked(answer)
        when = f"in {seconds:.0f} s" if seconds else "later"
        advice = "" if token else ", or set HF_TOKEN for a higher limit"
        return Unreachable(f"Hugging Face's rate limit is reached (429). Run this again {when}{advice}.")
    if code == "GatedRepo":
        return BadInput(f"{repo} is gated. {_way_through_gate(status, token)}")
    if status == HTTPStatus.UNAUTHORIZED and token:
        return BadInput(
            f"Hugging Face rejects {token} (401): it is wrong or has expired. Replace or remove it."
        )
    if status == HTTPStatus.UNAUTHORIZED:
        # It answers alike for both, so as not to tell which private repositories exist.
        return BadInput(
            f"Hugging Face wants a token for {repo} (401), and none is set. "
            "If the repository is private, set HF_TOKEN; otherwise check its name."
        )
    if status == HTTPStatus.FORBIDDEN:
        advice = f"Check what {token} may read" if token else "No token is set; it may need HF_TOKEN"
        if said or code:
            return BadInput(f"Hugging Face forbids access to {repo} (403: {said or code}). {advice}.")
        return Unreachable(f"Access to {repo} is forbidden (403), by Hugging Face or a proxy. {advice}.")
    if code == "EntryNotFound" and file:
        return BadInput(f"{repo} has no file {file}. Check the name in its file list.")
    if code == "RevisionNotFound":
        return BadInput(f"{repo} has no branch main. Download the model, and give its path.")
    if code == "RepoNotFound" or (status == HTTPStatus.NOT_FOUND and not file):
        advice = f"{token} must be allowed to read it" if token else "set HF_TOKEN"
        return BadInput(
            f"Hugging Face has no repository {repo}. Check the name; for a private one, {advice}."
        )
    return None


def _way_through_gate(status: int, token: str) -> str:
    if not token:
        return "Accept its terms on Hugging Face, and set HF_TOKEN."
    if status == HTTPStatus.UNAUTHORIZED:
        return f"Hugging Face rejects {token} (401): it is wrong or has expired. Replace it."
    return (
        f"The account of {token} has no access yet. Accept the terms on Hugging Face, or wait for approval."
    )


def _token_in_use() -> str:
    """Return where the token that is sent comes from, or nothing if none is sent."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if "authorization" not in build_hf_headers():
        return ""
    return "the token in HF_TOKEN" if os.environ.get("HF_TOKEN") else "your saved token"
