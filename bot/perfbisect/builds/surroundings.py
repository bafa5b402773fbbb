"""What commands take from outside the tree: the variables, programs and files that they name."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from perfbisect.digest import digest, file_hash
from perfbisect.journal.journal import Journal
from perfbisect.journal.records import Question
from perfbisect.machine.targets import Target
from perfbisect.system.native import native

# With a $, or bare as in `docker run -e NAME` and `os.environ["NAME"]`.
_MENTION = re.compile(r"(?:(?<=\$)|(?<=\$\{))\w+|\b[A-Z][A-Z0-9_]+\b")
_EXPANSION = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^}]*))?\})")
_INCIDENTAL = {"PWD", "OLDPWD", "SHLVL", "_", "HOME", "USER", "TMPDIR"}
_REDIRECTION = re.compile(r""">+ *("[^"]*"|'[^']*'|\S+)""")
_LARGEST_READ = 4 * 1024 * 1024  # a larger file goes by its size and time


class Surroundings:
    """`key` holds all that has to be part of a build's or a launch's key, and is empty in the usual case."""

    def __init__(self, texts: object, ambient: Mapping[str, str], target: Target, journal: Journal) -> None:
        """`texts`: any nest of commands and arguments. `ambient`: variables that count without mention."""
        self._journal, self._scope = journal, digest("surroundings", texts)
        leaves, variables = list(_leaves(texts)), {**os.environ, **target.env}
        names = {name for text in leaves for name in _MENTION.findall(text)} - _INCIDENTAL - {*target.env}
        mentioned = {name: variables[name] for name in names if name in variables}
        self._files = _named_files([*leaves, *ambient.values()], variables)
        inputs = {word: path for word, path in self._files.items() if _stamp(path)}
        states = {word: _content(path) for word, path in inputs.items() if not self._is_output(path)}
        changed = {name: x for name, x in {"": dict(ambient), **states}.items() if self._has_changed(name, x)}
        self.key = [{"variables": mentioned, "changed": changed}] * bool(mentioned or changed)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A file that changes during our own work is a log or a result, and says nothing of the next run."""
        before = {path: _stamp(path) for path in self._files.values()}
        try:
            yield
        finally:
            for path in before:
                if _stamp(path) != before[path] and not _is_program(path):
                    self._journal.add_answer(self._question("is output", path), True)

    def _is_output(self, path: Path) -> bool:
        return bool(self._journal.answer(self._question("is output", path)))

    def _has_changed(self, name: str, state: object) -> bool:
        """Since it was first seen. Keys hold only what has, so they agree with those of earlier releases."""
        question = self._question("first", name)
        self._journal.add_answer(question, digest(state))
        return bool(self._journal.answer(question) != digest(state))

    def _question(self, about: str, name: object) -> Question:
        return Question(self._scope, f"{about} {digest(name)}", 1)


def named_paths(texts: Sequence[str], target: Target) -> set[Path]:
    """Return the real paths of the files and folders that `texts` spell out, rather than look up on PATH."""
    files = _named_files(texts, {**os.environ, **target.env})
    paths = (path for word, path in files.items() if Path(word).name != word)
    return {path.resolve() for path in paths if os.access(path, os.R_OK)}


def _leaves(nest: object) -> Iterator[str]:
    if isinstance(nest, str):
        yield nest
    elif isinstance(nest, Mapping | list | tuple):
        for each in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _leaves(each)


def _named_files(texts: Sequence[str], variables: Mapping[str, str]) -> dict[str, Path]:
    """By the word that names each. A relative path is in the checkout, or among the kept files."""
    files = {}
    for text in texts:
        text = _EXPANSION.sub(lambda found: variables.get(found[1] or found[2]) or found[3] or "", text)
        text = _REDIRECTION.sub("", text)
        words = {text, *re.split(r"""[\s;&|()<'"`=:,@]+""", text)}
        with suppress(ValueError):
            words |= {word.rpartition("=")[2] for word in native.split_words(text)}
        for word in words:
            if word.startswith("~/") or Path(word).is_absolute():
                files[word] = Path(word).expanduser()
            elif re.fullmatch(r"[\w.+-]+", word) and (
                found := shutil.which(word, path=variables.get("PATH"))
            ):
                files[word] = Path(found)
    return files


def _stamp(path: Path) -> tuple[int, int] | None:
    """None unless it is a plain file."""
    with suppress(OSError):
        if path.is_file():
            return path.stat().st_size, path.stat().st_mtime_ns
    return None


def _content(path: Path) -> object:
    stamp = _stamp(path)
    if stamp and 0 < stamp[0] <= _LARGEST_READ and os.access(path, os.R_OK):
        return file_hash(path)
    # The files of /proc say that they are empty, and never read the same twice.
    return stamp if stamp and stamp[0] else "empty"


def _is_program(path: Path) -> bool:
    """Which the user may well edit during a run."""
    return path.suffix in (".sh", ".py") or native.is_executable(path)
