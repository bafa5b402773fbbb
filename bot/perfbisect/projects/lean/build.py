"""Build a checkout with only the wanted parts, or with more where its source is not understood."""

import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from perfbisect.builds.source import BuildContext, Parts
from perfbisect.errors import Broken, FailureKind
from perfbisect.projects.lean import instances, placeholders
from perfbisect.projects.lean.definitions import Definitions
from perfbisect.projects.lean.kernel_files import KernelFiles

_COMPILE_ERROR = re.compile(r"(:\d+|\(\d+\)): (fatal |catastrophic )?error")
_BUILD_FILES = ("CMakeLists.txt", "*.cmake", "Makefile")


class LeanBuild:
    """Edits the checkout. The caller links with `placeholders.LINKER_FLAGS`, in `folder`."""

    def __init__(
        self, context: BuildContext, folder: Path, host_files: Collection[str], backend: str
    ) -> None:
        """`host_files` may be left out."""
        self._context, self._folder, source = context, folder, context.source
        has_cuda = backend in ("cuda", "hip")
        self._kernels = KernelFiles.of(source) if has_cuda else KernelFiles({})
        found = (path for path in source.rglob("*.cu*") if path.suffix in (".cu", ".cuh"))
        self._cuda = {str(path.relative_to(source)) for path in found if backend == "cuda"}
        self._optional = {*host_files, *self._kernels.cases}
        self._texts = {path: _read(source / path) for path in self._cuda | self._optional}
        self._definitions = Definitions({path: self._texts[path] for path in host_files})
        lists = (path for pattern in _BUILD_FILES for path in source.rglob(pattern))
        self._listed = set(re.findall(r"[\w.-]+(?=\.(?:cu|o)\b)", "\n".join(map(_read, lists))))
        self._written: Mapping[str, str | None] = self._texts
        self.left_out: set[str] = set()

    def run(self, configure: Callable[[], None], compile_and_link: Callable[[], None]) -> bool:
        """False: the checkout is as it was, and has to be built whole."""
        parts = self._context.parts
        parts = parts and replace(parts, by_instance=parts.by_instance and bool(self._cuda))
        while parts and (parts.by_instance or self._optional):
            self._edit(parts)
            placeholders.write_library(self._context, self._folder, {}, ())
            configure()
            try:
                if lacking := self._link(compile_and_link):
                    parts = replace(parts, compiled=parts.compiled | lacking)
                    continue
            except Broken as failure:
                is_link = not _COMPILE_ERROR.search(failure.log)
                if failure.kind is FailureKind.TIME_LIMIT or not (is_link or parts.by_instance):
                    raise
                parts = None if is_link else replace(parts, by_instance=False)
                continue
            shutil.copy(self._folder / placeholders.LIBRARY, self._context.keep)
            parts.write(self._context.keep)
            return True
        self._edit(Parts(frozenset(self._optional)))
        (self._folder / placeholders.LIBRARY).unlink(missing_ok=True)
        return False

    def _link(self, compile_and_link: Callable[[], None]) -> set[str]:
        """Gives the files that have to be compiled first, for their variables."""
        unlinked = None
        try:
            compile_and_link()
        except Broken as failure:
            if _COMPILE_ERROR.search(failure.log) or failure.kind is FailureKind.TIME_LIMIT:
                raise
            unlinked = failure
        owners, lacking = {}, set()
        for symbol, name in placeholders.undefined_symbols(self._context, self._folder).items():
            if "_" not in symbol:
                continue  # the C library's read or write, of which a file may have a namesake in a namespace
            lacking |= self._definitions.of_data(name) & self.left_out
            if files := (self._kernels.files_for(name) | self._definitions.of_code(name)) & self.left_out:
                owners[symbol] = files
        if not lacking:
            placeholders.write_library(self._context, self._folder, owners, self._kernels.cases)
            if unlinked:
                compile_and_link()
        return lacking

    def _edit(self, parts: Parts) -> None:
        self.left_out = self._optional - parts.compiled
        texts: dict[str, str | None] = {}
        for path, text in self._texts.items():
            if path in self.left_out:
                # Even an empty file takes nvcc seconds, so one that only a glob finds is deleted.
                texts[path] = None if path.endswith(".cu") and Path(path).stem not in self._listed else ""
            elif parts.by_instance and path in self._cuda:
                texts[path] = instances.edited(path, text, parts.compiled)
            else:
                texts[path] = text
            if texts[path] != self._written[path]:
                self._write(path, texts[path])
        self._written = texts

    def _write(self, path: str, text: str | None) -> None:
        """Through a copy that keeps its time, so that adding a part recompiles only the files that change."""
        file, copy = self._context.source / path, self._context.scratch / "edited" / path
        file.unlink(missing_ok=True)
        if text is not None:
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists() or _read(copy) != text:
                copy.write_bytes(text.encode(errors="surrogateescape"))
            shutil.copy2(copy, file)


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")
