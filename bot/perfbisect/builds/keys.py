"""The digests that tell builds, and the runs that are made with them, apart.

The keys of builds only find things in a cache. To change what goes into them, or what a stored build
holds, raise `KEY_VERSION`: the store then frees all earlier builds.

`settings_key`, `BuildKeys.setup` and `ExternalInputs.key` are a stored format. The journal finds a run's
launches, a watch's series and the times for forecasts by them, so their values must never change.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from perfbisect.builds.source import BuildSource
from perfbisect.digest import digest, file_hash
from perfbisect.journal.journal import Journal
from perfbisect.machine.targets import Target
from perfbisect.system import host, native

KEY_VERSION = 3

_COMMON_FLAGS = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "HIPFLAGS", "LDFLAGS", "SOURCE_DATE_EPOCH")
# Compilers and CMake take these variables as options.
_OPTION_VARIABLES = (
    r"(?!MAKEFLAGS|MFLAGS)(CGO_)?[A-Z]+FLAGS|(NVCC|HIPCC|CCC|CARGO_PROFILE|CARGO_BUILD)_(?!JOBS)\w+|CUDAARCHS"
    r"|CMAKE_(?!BUILD_PARALLEL_LEVEL|\w*PATH$)\w+|(AMD)?GPU_TARGETS|HIP_PLATFORM|TORCH_CUDA_ARCH_LIST|LDLIBS"
)
# They take these as the places of tools, headers and libraries.
_PLACE_VARIABLES = (
    r"CC|CXX|CPP|FC|AR|AS|LD|HCC|HCXX|NVCC|CUDACXX|CUDAHOSTCXX|HIPCXX|RUSTC|RUSTUP_TOOLCHAIN|CPATH|SDKROOT"
    r"|(C_INCLUDE|CPLUS_INCLUDE|LIBRARY|LD_RUN|PKG_CONFIG|COMPILER|CUDA|HIP|HIP_CLANG|HIP_DEVICE_LIB|ROCM)_PATH"
    r"|CMAKE_\w*PATH|NCCL_ROOT"
    r"|CUDA_HOME|CUDAToolkit_ROOT|VULKAN_SDK|ONEAPI_ROOT|MKLROOT|GCC_EXEC_PREFIX|MACOSX_DEPLOYMENT_TARGET"
)
# Of a target's `env`, only these and the project's `launch_variables` are known to reach no build.
_LAUNCH_VARIABLES = r"\w+_VISIBLE_DEVICES|(OMP|GOMP|KMP|MALLOC|RADV|GGML|NCCL)_(?!ROOT)\w+"

# A command names a variable with a $, or bare as in `docker run -e NAME` and `os.environ["NAME"]`.
_MENTION = re.compile(r"(?:(?<=\$)|(?<=\$\{))\w+|\b[A-Z][A-Z0-9_]+\b")
_EXPANSION = re.compile(r"\$(?:(?P<bare>\w+)|\{(?P<braced>\w+)(?::?[-=](?P<default>[^}]*))?\})")
_INCIDENTAL_VARIABLES = {"PWD", "OLDPWD", "SHLVL", "_", "HOME", "USER", "TMPDIR"}
_REDIRECTION = re.compile(r""">+ *("[^"]*"|'[^']*'|\S+)""")
_BETWEEN_WORDS = re.compile(r"""[\s;&|()<'"`=:,@]+""")
_LARGEST_HASHED_FILE = 4 * 1024 * 1024  # A larger file goes by its size and time.


class ExternalInputs:
    """The variables, programs and files that commands take from outside the tree.

    `key` holds the parts that they add to the key of a build or a launch, and is usually empty. A file or
    an ambient variable is in it only if it differs from when this home first saw it. So the key stays the
    same when a file turns out to be one that the commands write.
    """

    def __init__(self, texts: object, ambient: Mapping[str, str], target: Target, journal: Journal) -> None:
        """`texts` is any nest of commands and arguments. `ambient` variables count without a mention."""
        self._journal = journal
        self._scope = digest("surroundings", texts)
        strings = list(_strings_in(texts))
        variables = _environment(target)
        self._files = _named_files([*strings, *ambient.values()], variables)

        states: dict[str, object] = {"": dict(ambient)}
        for word, path in self._files.items():
            if _size_and_time(path) and not self._is_output(path):
                states[word] = _state_of_file(path)
        changed = {name: state for name, state in states.items() if self._has_changed(name, state)}
        mentioned = _mentioned_variables(strings, target)
        self.key: list[object] = []
        if mentioned or changed:
            self.key.append({"variables": mentioned, "changed": changed})

    @contextmanager
    def noting_outputs(self) -> Iterator[None]:
        """Note each file that changes within the block as a log or a result, which is then no input."""
        before = {path: _size_and_time(path) for path in self._files.values()}
        try:
            yield
        finally:
            for path in before:
                if _size_and_time(path) != before[path] and not _is_program(path):
                    self._journal.remember(self._scope, f"is output {digest(path)}", True)

    def _is_output(self, path: Path) -> bool:
        return bool(self._journal.recall(self._scope, f"is output {digest(path)}"))

    def _has_changed(self, name: str, state: object) -> bool:
        """Return whether the state differs from the first one that was seen under this name."""
        first = f"first {digest(name)}"
        self._journal.remember(self._scope, first, digest(state))  # The journal keeps only the first value.
        return bool(self._journal.recall(self._scope, first) != digest(state))


@dataclass(frozen=True)
class BuildKeys:
    """The digests of one project's builds for one target."""

    builds: str  # It names the builds that differ only in their tree, whichever clone they come from.
    failures: str  # It names the failed builds of one clone, since another may have what this one lacked.
    setup: str  # It is the builds' share of the ids of runs and watch series.


def build_keys(source: BuildSource, external: ExternalInputs) -> BuildKeys:
    """Return the digests of a source's builds. This asks each build tool for its version."""
    machine_parts = _machine_parts(source, external)
    builds = digest(KEY_VERSION, source.kind, source.settings(), source.lean, machine_parts)
    setup = _settings_in_clone(source)
    if machine_parts:
        setup = digest(setup, *machine_parts)
    return BuildKeys(builds, digest(builds, source.repository.key), setup)


def settings_key(source: BuildSource, journal: Journal) -> str:
    """Return the digest of the builds that cost about the same, without asking any compiler."""
    project = source.kind
    if source.is_arbitrary:  # Custom projects are told apart by their first commit.
        tip = source.repository.default_tip
        project = source.repository.git("rev-list", "--max-parents=0", "--first-parent", tip, "--")
    parts = [project, source.settings()]
    if source.lean and not source.settings_tell_lean:
        parts.append("lean")
    key = digest(*parts)
    # Version 1 of the journal had a key for each clone. It is migrated here, as that needs the repository.
    journal.rename_key(_settings_in_clone(source), key)
    return key


def external_build_inputs(source: BuildSource, journal: Journal) -> ExternalInputs:
    """Return what a source's builds take from outside the tree."""
    target = source.target
    if source.is_published:
        return ExternalInputs([], {}, target, journal)
    texts = [source.settings(), target.table.wrapper, _configured_variables(source), compiler_options(target)]
    return ExternalInputs(texts, _variables_matching(_PLACE_VARIABLES, target), target, journal)


def compiler_options(target: Target) -> dict[str, str]:
    """Return the variables that compilers and CMake take as options, apart from the common flags."""
    options = _variables_matching(_OPTION_VARIABLES, target)
    return {name: value for name, value in options.items() if name not in _COMMON_FLAGS}


def named_paths(texts: Sequence[str], target: Target) -> set[Path]:
    """Return the real paths of the files and folders that `texts` spell out, rather than look up on PATH."""
    paths = set()
    for word, path in _named_files(texts, _environment(target)).items():
        if Path(word).name != word and os.access(path, os.R_OK):
            paths.add(path.resolve())
    return paths


def _settings_in_clone(source: BuildSource) -> str:
    return digest(source.repository.key, source.kind, source.settings())


def _machine_parts(source: BuildSource, external: ExternalInputs) -> list[object]:
    """Return all on this machine that has a part in making the builds. Published builds have none."""
    if source.is_published:
        return []
    target = source.target
    flags = [target.shell.variable(name) for name in _COMMON_FLAGS]
    parts: list[object] = [source.toolchain(), flags, target.shell.wrapper, host.cpu_name()]
    variables = compiler_options(target)
    if not source.is_arbitrary:  # A custom project's settings already hold the target's variables.
        variables |= _configured_variables(source)
    variables |= _variables_matching(source.option_variables, target)
    if variables:
        parts.append(variables)
    return [*parts, *external.key]


def _environment(target: Target) -> dict[str, str]:
    return {**os.environ, **target.env}


def _variables_matching(pattern: str, target: Target) -> dict[str, str]:
    return {name: value for name, value in _environment(target).items() if re.fullmatch(pattern, name)}


def _configured_variables(source: BuildSource) -> dict[str, str]:
    """Return the variables of the target's `env` that may reach a build, apart from the common flags."""
    variables = {}
    for name, value in source.target.table.env.items():
        is_for_launches = re.fullmatch(_LAUNCH_VARIABLES, name) or re.fullmatch(source.launch_variables, name)
        if not is_for_launches and name not in _COMMON_FLAGS:
            variables[name] = value
    return variables


def _mentioned_variables(texts: Sequence[str], target: Target) -> dict[str, str]:
    """Return the inherited variables that the texts name. The target's own are in the keys already."""
    names = set()
    for text in texts:
        names.update(_MENTION.findall(text))
    names -= {*_INCIDENTAL_VARIABLES, *target.env}
    environment = _environment(target)
    return {name: environment[name] for name in names if name in environment}


def _strings_in(nest: object) -> Iterator[str]:
    if isinstance(nest, str):
        yield nest
    elif isinstance(nest, Mapping):
        yield from _strings_in(list(nest.values()))
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from _strings_in(item)


def _named_files(texts: Sequence[str], variables: Mapping[str, str]) -> dict[str, Path]:
    """Return the paths and programs that the texts name, by the word that names each.

    Relative paths are left out, since they lie in the checkout or among the kept files.
    """
    files = {}
    for text in texts:
        for word in _words_of(text, variables):
            if word.startswith("~/") or Path(word).is_absolute():
                files[word] = Path(word).expanduser()
            elif re.fullmatch(r"[\w.+-]+", word):
                program = shutil.which(word, path=variables.get("PATH"))
                if program:
                    files[word] = Path(program)
    return files


def _words_of(command: str, variables: Mapping[str, str]) -> set[str]:
    """Return all that may be a word of a command, with its variables expanded and without redirections."""

    def expand(found: re.Match[str]) -> str:
        value = variables.get(found["bare"] or found["braced"])
        if value:
            return value
        return found["default"] or ""

    command = _REDIRECTION.sub("", _EXPANSION.sub(expand, command))
    words = {command, *_BETWEEN_WORDS.split(command)}
    with suppress(ValueError):  # The text need not be a well-quoted command.
        words |= {word.rpartition("=")[2] for word in native.split_words(command)}
    return words


class _SizeAndTime(NamedTuple):
    size: int
    modified_ns: int


def _size_and_time(path: Path) -> _SizeAndTime | None:
    """Return a plain file's size and time, or None if the path is anything else."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return _SizeAndTime(status.st_size, status.st_mtime_ns)
    return None


def _state_of_file(path: Path) -> object:
    """Return a value that changes when the file does."""
    found = _size_and_time(path)
    # The files of /proc say that they are empty, and never read the same twice.
    if found is None or found.size == 0:
        return "empty"
    if found.size <= _LARGEST_HASHED_FILE and os.access(path, os.R_OK):
        return file_hash(path)
    return found


def _is_program(path: Path) -> bool:
    """Return whether the file is a program or a script, which the user may well edit during a run."""
    return path.suffix in (".sh", ".py") or native.is_executable(path)
