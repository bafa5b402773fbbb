"""How llama.cpp's builds, packages and programs are named in text that people paste."""

import re
from pathlib import PureWindowsPath

from perfbisect.git.naming import Naming, Package, Spelling
from perfbisect.inputs.packages import package_of
from perfbisect.inputs.pasted_command import Programs
from perfbisect.projects.llama_cpp.flag_tables import SERVER_FLAGS, Role
from perfbisect.projects.names import OPS

_ARCHIVE = re.compile(
    r"(?<![\w-])(?:cudart-)?llama-(?:(?:(?P<build>b\d{1,6})|(?:[\w.]+-){1,4}?(?P<hash>[0-9a-f]{7,40}))-)?"
    r"bin-(?P<variant>[\w.-]*\w)",
    re.I,
)
_IMAGE_TAG = re.compile(
    r"(?<![\w./-])(?P<image>[\w./-]*llama[.-]?cpp:|:)?(?:full|light|server)"
    r"(?P<variant>-(?:cuda[\d.]*\d|cuda|vulkan|rocm|intel|musa|openvino|s390x))?"
    # For a time the tags ended in a wrong number and the right hash: `server--b1-1c5eba6`.
    r"(?:-{1,2}(?:b\d{1,6}-)?(?P<hash>[0-9a-f]{7,40})|-(?P<build>b\d{1,6}))?"
    r"(?:-(?:amd64|arm64))?(?:@sha256:[0-9a-f]+)?(?![\w-])",
    re.I,
)
# The plain `-cuda` tags have held this since before there was a choice.
_DEFAULT_CUDA = "cuda12"

_TOOLS = (
    "batched-bench|bench|server|cli|completion|embedding|perplexity|mtmd-cli|llava-cli|run|sweep-bench"
    "|speculative-simple|speculative|parallel|batched|imatrix"
)
# This is not anchored at a folder's end, since sh drops the backslashes of an unquoted Windows path.
_PROGRAM = re.compile(rf"llama[-_]({_TOOLS})(?:[-_][\w-]*)?(?:\.exe)?$", re.I)
_PROGRAM_BEFORE_PREFIXES = re.compile(r"(?:^\.?|[\\/])(main|server|embedding|perplexity)(?:\.exe)?$", re.I)
_IMAGE = re.compile(r"/llama\.cpp:(server|light|full)\b\S*$")
_DEFAULT_OF_IMAGE = {"server": "llama-server", "light": "llama-cli"}
# The `llama` program, the full container image and old builds have these names for the tools.
_OTHER_TOOL_NAMES = {
    "serve": "server",
    "-s": "server",
    "-b": "bench",
    "complete": "completion",
    **dict.fromkeys(("main", "light", "-r", "run", "client"), "cli"),
}


def llama_packages_in(text: str) -> list[Package]:
    """Return the archives and the container images that the text names."""
    packages = []
    for archive in _ARCHIVE.finditer(text):
        packages.append(package_of(archive[0], archive["variant"], archive["build"] or archive["hash"]))
    for image in _IMAGE_TAG.finditer(text):
        version = image["build"] or image["hash"]
        is_a_plain_word = not (image["image"] or image["variant"] or version)
        if is_a_plain_word:
            continue
        variant = (image["variant"] or "cpu").lower()
        if variant == "-cuda":
            variant = _DEFAULT_CUDA
        packages.append(package_of(image[0], variant, version))
    return packages


def _program_named(word: str) -> str:
    if tool := _PROGRAM.search(word):
        return f"llama-{tool[1].lower()}"
    if old := _PROGRAM_BEFORE_PREFIXES.search(word):
        name = old[1].lower()
        return f"llama-{_OTHER_TOOL_NAMES.get(name, name)}"
    if word.lower().removesuffix(".exe").endswith(OPS):
        return OPS
    return ""


def _started_by_verb(word: str, verb: str) -> str:
    takes_a_verb = _IMAGE.search(word) or PureWindowsPath(word).stem == "llama"
    verb = verb.removeprefix("--")
    tool = _OTHER_TOOL_NAMES.get(verb, verb)
    if takes_a_verb and re.fullmatch(_TOOLS, tool):
        return f"llama-{tool}"
    return ""


def _default_of_image(word: str) -> str:
    image = _IMAGE.search(word)
    return _DEFAULT_OF_IMAGE.get(image[1], "") if image else ""


SPELLING = Spelling(
    project_name=r"llama(?:[.-]?cpp)?",
    packages_in=llama_packages_in,
    forks=r"ik[_-]llama\S*|ollama|llamafile|lemonade\S*",
)
NAMING = Naming(
    build_numbers=True,
    printed_version="build that `llama-server --version` prints in it, such as b9144",
    spellings=(SPELLING,),
)
PROGRAMS = Programs(
    named=_program_named,
    started_by_verb=_started_by_verb,
    image=_IMAGE.pattern,
    default_of_image=_default_of_image,
    file_prefix="llama",
    only_prints=lambda flag: SERVER_FLAGS.has_role(flag, Role.ONLY_PRINTS),
)
