"""Puts the stored results of all mini-batches together as the step's outputs."""

from __future__ import annotations

import os
from contextlib import contextmanager
from itertools import count
from typing import Iterator, NamedTuple

from . import bundle, history, joining, losses, tree
from .bundle import Stored
from .destination import Destination
from .history import Version
from .joining import Collision
from .step import Step, StepError, say, shown

_ROWS_NAME = "parallel_run_step.txt"
_ROWS_WRITER = "append_row_to"
_MAX_PROBLEMS_SHOWN = 20
_MAX_WRITERS_SHOWN = 3
_MAX_NAME_BYTES = 255


class _Content(NamedTuple):
    writer: str  # as it is put in a file's name
    pieces: list[Stored]
    mode: int | None = None


def collect(step: Step, results: str, append_row_to: str = "") -> None:
    """Writes everything that it can before it fails."""
    pieces = list(_pieces(results))
    roots = step.output_folders()
    by_path: dict[str, list[Stored]] = {}
    for stored in pieces:
        if stored.piece.output:
            by_path.setdefault(os.path.join(roots[stored.piece.output], stored.piece.path), []).append(stored)
    versions = {path: history.versions(found) for path, found in by_path.items()}
    versions = {path: found for path, found in versions.items() if found}
    rows = [stored for stored in pieces if stored.piece.kind == "rows"]
    rows_path = _rows_path(append_row_to) if append_row_to else ""

    collector = _Collector(roots, versions, rows_path, rows)
    collector.write()
    for name in step.file_outputs:
        path = step.output_paths()[name]
        if not os.path.lexists(path) and not collector.problems:
            open(path, "wb").close()
    say(f"Files collected: {collector.files}." + (f" The returned rows are in {rows_path}." if rows_path else ""))

    problems = collector.problems + losses.find(pieces, [version for own in versions.values() for version in own])
    if step.returns_any_number and rows_path and not rows and not versions:
        problems.append("run() returned no row for any mini-batch, and wrote no file. Check the script and its input.")
    if problems:
        _fail(problems)


def _fail(problems: list[str]) -> None:
    """The last line becomes the run's reason."""
    first, *others = problems
    for problem in others[:_MAX_PROBLEMS_SHOWN]:
        say(problem)
    raise StepError(first + (f" Other problems: {len(others)}." if others else ""))


def _pieces(results: str) -> Iterator[Stored]:
    """Mini-batches by number, then what shutdown() wrote."""
    names = os.listdir(results)
    for number in sorted(int(name) for name in names if name.isdigit()):
        yield from bundle.read(os.path.join(results, str(number), bundle.NAME), number)
    for name in sorted(name for name in names if not name.isdigit()):
        yield from bundle.read(os.path.join(results, name, bundle.NAME), None)


def _rows_path(given: str) -> str:
    path = os.path.join("outputs", given)
    return os.path.abspath(os.path.join(path, _ROWS_NAME) if os.path.isdir(path) or path.endswith("/") else path)


class _Collector:
    def __init__(
        self, roots: dict[str, str], versions: dict[str, list[Version]], rows_path: str, rows: list[Stored]
    ) -> None:
        self.problems: list[str] = []
        self.files = 0
        self._roots = roots
        self._versions = {rows_path: [], **versions} if rows_path else versions
        self._rows_path = rows_path
        self._rows = rows
        self._destination = Destination()
        self._processes: dict[str, int] = {}
        self._folders = {path for path, found in versions.items() if any(one.kind == "folder" for one in found)}
        for path in self._versions:
            self._folders.update(tree.parents(path, self._root_of(path)[1]))
        self._taken = self._folders | set(self._versions)

    def write(self) -> None:
        for path in sorted(self._folders):
            with self._noting_errors(path):
                self._destination.make_folder(path)
        for path, versions in sorted(self._versions.items()):
            with self._noting_errors(path):
                self._write_path(path, [version for version in versions if version.kind != "folder"])
        # Last and from the bottom, since a folder may be read-only.
        for path in sorted(self._folders, reverse=True):
            versions = [version for version in self._versions.get(path, []) if version.kind == "folder"]
            with self._noting_errors(path):
                self._destination.set_mode(path, _mode(versions))

    def _write_path(self, path: str, versions: list[Version]) -> None:
        contents, remedy = [], joining.OWN_NAMES
        try:
            if versions:
                contents = [_Content(self._writer(versions[0]), joining.join(path, versions), _mode(versions))]
        except Collision as collision:
            contents = [_Content(self._writer(one), one.pieces, _mode([one])) for one in collision.versions]
            remedy = collision.remedy
        if path == self._rows_path and (self._rows or not contents):
            rows = _Content(_ROWS_WRITER, self._rows)
            differing = [content for content in contents if _adds_to(content, rows)]
            contents = [rows, *differing]
            remedy = "Have the script write to another name than append_row_to's."
        if not contents:
            return
        if path in self._folders:
            self._keep_apart(path, contents, "is a folder, and also a file from", "Give the two different names.")
        elif len(contents) > 1:
            self._keep_apart(path, contents, "has different contents from", remedy)
        else:
            self._write(path, contents[0])

    def _keep_apart(self, path: str, contents: list[_Content], cause: str, remedy: str) -> None:
        writers = ", ".join(content.writer for content in contents[:_MAX_WRITERS_SHOWN])
        if len(contents) > _MAX_WRITERS_SHOWN:
            writers += f" and {len(contents) - _MAX_WRITERS_SHOWN} more"
        self.problems.append(f"{self._name(path)} {cause} {writers}, kept under those names. {remedy}")
        for content in contents:
            self._write(self._free_path(path, content.writer), content)

    def _write(self, path: str, content: _Content) -> None:
        self._destination.write(path, content.pieces, content.mode)
        self.files += 1

    def _free_path(self, path: str, writer: str) -> str:
        names = (_with_writer(path, f"{writer}-{number}" if number > 1 else writer) for number in count(1))
        free = next(name for name in names if name not in self._taken)
        self._taken.add(free)
        return free

    def _writer(self, version: Version) -> str:
        author = version.author
        if not author.is_from_init and not author.is_from_shutdown:
            return f"mini-batch-{author.batch}"
        process = self._processes.setdefault(version.writer, len(self._processes))
        return f"{'init' if author.is_from_init else 'shutdown'}-{process}"

    def _root_of(self, path: str) -> tuple[str, str]:
        """The name and folder of its output. The rows may be in none."""
        outputs = ((name, root) for name, root in self._roots.items() if tree.is_within(path, root))
        return next(outputs, ("outputs", os.path.dirname(path)))

    def _name(self, path: str) -> str:
        output, root = self._root_of(path)
        return shown(output + path[len(root) :])

    @contextmanager
    def _noting_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problems.append(
                f"{self._name(path)} cannot be written: {error.strerror}. Check the name, and the output's storage."
            )


def _mode(versions: list[Version]) -> int | None:
    return max((version.latest for version in versions), key=Stored.order).piece.mode if versions else None


def _adds_to(content: _Content, rows: _Content) -> bool:
    if content.pieces and content.pieces[0].piece.target:
        return True
    return bundle.digest(content.pieces) not in (bundle.digest([]), bundle.digest(rows.pieces))


def _with_writer(path: str, writer: str) -> str:
    """As in scores.mini-batch-3.csv. A name that has no room for the writer is shortened."""
    folder, name = os.path.split(path)
    stem, extension = os.path.splitext(name)
    while len(os.fsencode(f"{stem}.{writer}{extension}")) > _MAX_NAME_BYTES:
        if len(stem) >= len(extension):
            stem = stem[:-1]
        else:
            extension = extension[:-1]
    return os.path.join(folder, f"{stem}.{writer}{extension}")
