"""Find the commits that change only the code of some architectures, by reading the library's source.

KoboldCpp has a copy of the same files. A builder is a class that makes the graph of some architectures.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository
from perfbisect.projects.project import ArchitectureChange

_NAMES = "src/llama-arch.cpp"
_MODEL = "src/llama-model.cpp"  # It chooses each architecture's builder. Until late 2025 it held them too.
_FOLDER = "src/models/"
_DECLARATIONS = f"{_FOLDER}models.h"
# A change of an architecture brings changes of these along, and they take no time of their own.
_ACCOMPANYING = re.compile(r"src/(models/models\.h|llama-arch\.(cpp|h))|(conversion|scripts)/.*")

_BUILDER = r"\b(?:llm_build|llm_graph_context|llama_model)_\w+"
_STRUCT = re.compile(rf"^struct ({_BUILDER})(?![^{{;]*;)(.*?)^}};", re.MULTILINE | re.DOTALL)
_METHOD = re.compile(rf"^(?=\w)[^(\n]*?({_BUILDER})(?:<[^>]*>)?::", re.MULTILINE)
_CASE = re.compile(r"case (LLM_ARCH_\w+):")
_CASES_AND_BODY = re.compile(r"((?:case LLM_ARCH_\w+:\s*)+)(.*?)(?=\bcase |\bdefault:)", re.DOTALL)
_NEW_BUILDER = re.compile(rf"(?:new |make_unique<)({_BUILDER})")
_HUNK = re.compile(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@.*\n((?:[-+\\].*\n?)*)", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*")|//.*|/\*(?s:.*?)\*/""")


def architecture_changes(
    repository: Repository, good: str, bad: str, matters: Callable[[str], bool]
) -> list[ArchitectureChange]:
    """Return those commits of the range, the oldest first. `matters` tells whether a path counts."""
    candidates = {}
    for commit, subject, all_paths in _commits_near_models(repository, good, bad):
        paths = [path for path in all_paths if matters(path) and not _ACCOMPANYING.fullmatch(path)]
        if paths and all(path == _MODEL or path.startswith(_FOLDER) for path in paths):
            candidates[commit] = (subject, paths)
    if not candidates:
        return []

    # Files and builders get new names, so both ends are read.
    users = _Users()
    users.read(repository, good)
    users.read(repository, bad)
    patches = _patches(repository, list(candidates))
    of_hunks = dict(_users_of_hunks(repository, patches, users))
    changes = []
    for commit, (subject, paths) in candidates.items():
        changed = [
            of_hunks.get(commit, set()) if path == _MODEL else users.of[path]
            for path in paths
            if (commit, path) not in patches or _changes_code(patches[commit, path])
        ]
        if changed and all(changed):
            changes.append(ArchitectureChange(commit, subject, tuple(sorted(set().union(*changed)))))
    return changes


def _commits_near_models(repository: Repository, good: str, bad: str) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each commit that touches the architectures' files, with its subject and all its paths."""
    options = ("--reverse", "--no-merges", "--full-history", "--full-diff", "--no-renames", "--name-only")
    listing = repository.git("log", *options, "--format=%x00%H %s", f"{good}..{bad}", "--", _FOLDER, _MODEL)
    for entry in listing.split("\0")[1:]:
        title, *paths = entry.split("\n")
        commit, _, subject = title.partition(" ")
        yield commit, subject, [path for path in paths if path]


class _Users:
    """The architectures that use each file, each builder and each `LLM_ARCH_` constant."""

    def __init__(self) -> None:
        self.of: dict[str, set[str]] = defaultdict(set)

    def read(self, repository: Repository, commit: str) -> None:
        """Add what one commit's source shows."""
        paths = [path for path in repository.files(commit) if path.startswith(_FOLDER)]
        paths += [_NAMES, _MODEL]
        contents = repository.read_many([(commit, path) for path in paths])
        texts = {path: re.sub("//.*", "", text or "") for path, text in zip(paths, contents, strict=True)}
        names = dict(re.findall(r'\{\s*(LLM_ARCH_\w+),\s*"([\w.-]+)"', texts.pop(_NAMES)))
        model = texts.pop(_MODEL)

        needs: dict[str, set[str]] = defaultdict(set)
        for cases, body in _CASES_AND_BODY.findall(model):
            for constant in _CASE.findall(cases):
                needs[constant].update(_NEW_BUILDER.findall(body))
        for builder, definition in _STRUCT.findall(model + texts.pop(_DECLARATIONS, "")):
            needs[builder].update(re.findall(_BUILDER, definition))
        for path, text in texts.items():
            for builder in _METHOD.findall(text):
                needs[builder].add(path)

        for constant, architecture in names.items():
            for needed in _reached_from(constant, needs):
                self.of[needed].add(architecture)


def _reached_from(start: str, needs: dict[str, set[str]]) -> set[str]:
    reached = {start}
    waiting = [start]
    while waiting:
        further = needs[waiting.pop()] - reached
        reached |= further
        waiting += further
    return reached


def _patches(repository: Repository, commits: Sequence[str]) -> dict[tuple[str, str], str]:
    """Return the patch of each of the architectures' files, by commit and path, from one run of git."""
    asked = "".join(f"{commit}\n" for commit in commits).encode()
    try:
        listing = repository.git("diff-tree", "--stdin", "-p", "-U0", "--", _FOLDER, _MODEL, stdin=asked)
    except GitFailed:  # A partial clone may lack the contents.
        return {}
    patches = {}
    for commit, of_commit in _sections(r"^([0-9a-f]{40,64})$", listing):
        for path, patch in _sections(r"^diff --git a/(\S+) .*$", of_commit):
            patches[commit, path] = patch
    return patches


def _sections(heading: str, text: str) -> Iterator[tuple[str, str]]:
    """Yield the group of each heading, with the text under it."""
    _, *fields = re.split(heading, text, flags=re.MULTILINE)
    return zip(fields[::2], fields[1::2], strict=True)


def _changes_code(patch: str) -> bool:
    """Tell whether a patch changes more than comments, blank lines and indentation."""
    return any(_code(hunk[3], "-") != _code(hunk[3], "+") for hunk in _HUNK.finditer(patch))


def _code(hunk: str, sign: str) -> list[str]:
    """Return the lines of code that a hunk removes, or those that it adds."""
    text = "\n".join(line[1:] for line in hunk.split("\n") if line.startswith(sign))
    code = _STRING_OR_COMMENT.sub(r"\1", text)
    return [line.strip() for line in code.split("\n") if line.strip()]


def _users_of_hunks(
    repository: Repository, patches: Mapping[tuple[str, str], str], users: _Users
) -> Iterator[tuple[str, set[str]]]:
    """Yield each commit whose changes of llama-model.cpp concern only some architectures, with those."""
    files = [(commit, path) for commit, path in patches if path == _MODEL]
    for (commit, path), text in zip(files, repository.read_many(files), strict=True):
        yield commit, _users_of_patch(patches[commit, path], (text or "").split("\n"), users)


def _users_of_patch(patch: str, lines: Sequence[str], users: _Users) -> set[str]:
    """Return the architectures whose code a patch changes, or none if it changes other code too."""
    changed: set[str] = set()
    for start, length, _ in _HUNK.findall(patch):
        first = int(start) - 1
        # Where lines were only removed, those on both sides of the gap tell whose they were.
        last = first + 1 if length == "0" else first + int(length or 1) - 1
        owners = _owners_of_line(lines, first)
        if not owners or owners != _owners_of_line(lines, last):
            return set()
        for owner in owners:
            changed |= users.of[owner]
    return changed


def _owners_of_line(lines: Sequence[str], number: int) -> list[str]:
    """Return the builder that a line is in, or the constants of its `case`. Indentation tells which."""
    depth = None
    for position in range(min(number, len(lines) - 1), -1, -1):
        line = lines[position]
        code = line.lstrip()
        indentation = len(line) - len(code)
        if not code or code.startswith("#") or (depth is not None and indentation >= depth):
            continue
        depth = indentation
        if _CASE.match(code):
            # A change of a label itself only moves an architecture, whichever others share the body.
            return _CASE.findall(code) if position == number else _labels_ending_at(lines, position)
        if not depth:
            return re.findall(rf"^struct ({_BUILDER})", line)
    return []


def _labels_ending_at(lines: Sequence[str], position: int) -> list[str]:
    labels = []
    while label := _CASE.match(lines[position].lstrip()):
        labels.append(label[1])
        position -= 1
    return labels
