"""Python imports by name, so any installed release of a project can stand in for each build's own code."""

import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from perfbisect.builds.foreign import Differences

_SOURCE_FOLDERS = ("src", "lib", "python")


def imported_instead(
    differences: Differences, foreign: Collection[Path], own: Collection[Path]
) -> tuple[Path, Path] | None:
    """Return a module from elsewhere, and a file that differs and goes unread because of it."""
    installed: dict[str, Path] = {}
    loose = []
    for file in sorted(file for file in foreign if file.suffix == ".py"):
        if package := _package(file, os.path.exists):
            installed.setdefault(package, file)
        elif file.stem not in sys.stdlib_module_names:
            loose.append(file)
    # A launch may import both, to measure a build beside a release.
    also_own = {_package(path, differences.exists) for path in own if path.name == "__init__.py"}
    shadowed = installed.keys() - also_own - sys.stdlib_module_names
    for path in sorted(differences.paths().difference(own)):
        package = _package(path, differences.exists)
        if package in shadowed:
            return installed[package], path
        if not package and not any(each.name == path.name for each in own):
            parts = _as_installed(path)
            for file in loose:
                if file.parts[-len(parts) :] == parts:
                    return file, path
    return None


def _package(file: Path, exists: Callable[[Path], bool]) -> str:
    """Return the name of the outermost package that holds the file, or nothing."""
    folders = (folder for folder in reversed(file.parents) if folder.name)
    return next((folder.name for folder in folders if exists(folder / "__init__.py")), "")


def _as_installed(path: Path) -> tuple[str, ...]:
    is_in_sources = len(path.parts) > 1 and path.parts[0] in _SOURCE_FOLDERS
    return path.parts[1:] if is_in_sources else path.parts
