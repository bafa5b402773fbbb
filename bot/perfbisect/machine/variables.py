"""The environment variables that steer a benchmark, and how much of them may be published."""

import os
import re

from perfbisect.machine.targets import Target
from perfbisect.system.secrets import without_secrets

HIDDEN = "(set)"
_STEERING = re.compile(
    r"(GGML|LLAMA|CUDA|CUBLAS|NCCL|HIP|HSA|ROCR|ROCBLAS|RADV|SYCL|ZES?|UR_L0|HABANA|PT_HPU"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC)_\w+|GPU_MAX_HW_QUEUES|ONEAPI_DEVICE_SELECTOR|LD_PRELOAD|GLIBC_TUNABLES"
)
_PRIVATE_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|AUTH|CRED|PIN$|USER|LOGIN|HOST|ADDR|SERVER|RPC|NODE|ENDPOINT|URL|REPO|COMM_ID",
    re.IGNORECASE,
)
_NUMBER = r"-?\d{1,12}(\.\d{1,6}){0,2}"  # also a version, but never an IP address
_WORD = r"[A-Za-z][A-Za-z_]{0,23}\d{0,2}"
_SWITCH = re.compile(rf"({_NUMBER}([, -]{_NUMBER})*|on|off|true|false|yes|no)?", re.IGNORECASE)
_SETTING = re.compile(rf"({_NUMBER}|{_WORD}(:[\d*])?)([,;= ]({_NUMBER}|{_WORD}(:[\d*])?))*")


def steering_variables(target: Target) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if _STEERING.fullmatch(name)}
    return dict(sorted({**inherited, **target.env}.items()))


def is_private(name: str, value: str) -> bool:
    word = f"{name}={value}"
    return without_secrets([word]) != [word]


def publishable(name: str, value: str) -> str:
    """Only what is plainly a setting is shown: never a path, an address or an identifier."""
    if _PRIVATE_NAME.search(name) or len(value) > 80:
        return HIDDEN
    # A word in a variable that we do not know could be anything.
    plain = _SWITCH.fullmatch(value) or (_STEERING.fullmatch(name) and _SETTING.fullmatch(value))
    return (value or "(empty)") if plain else HIDDEN
