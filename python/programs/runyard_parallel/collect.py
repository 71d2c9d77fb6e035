"""Puts the stored results of all mini-batches together as the step's outputs."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from typing import IO, Iterable, Iterator

from . import bundle, joining
from .bundle import Stored
from .step import Step, StepError, say

_ROWS_NAME = "parallel_run_step.txt"
_WARNINGS = 20


def collect(step: Step, results: str, append_row_to: str = "") -> None:
    roots = step.output_paths()
    rows_path = _rows_path(append_row_to) if append_row_to else None
    files: dict[str, list[Stored]] = {}
    with ExitStack() as stack:
        rows = stack.enter_context(_create(rows_path)) if rows_path else None
        for stored in _pieces(results):
            piece = stored.piece
            if piece.kind == "rows":
                if rows:
                    rows.writelines(stored.blocks())
                continue
            path = os.path.abspath(os.path.join(roots[piece.output], piece.path))
            if piece.kind == "folder":
                _make_folder(path)
            else:
                files.setdefault(path, []).append(stored)
    warnings = []
    if rows_path and files.pop(rows_path, None):
        warnings.append(f"the script wrote to {rows_path}, which is also append_row_to. Only the rows are kept.")
    for path, pieces in files.items():
        blocks, warning = joining.content(path, pieces)
        _write(path, blocks, pieces[-1].piece.executable)
        warnings.extend([warning] if warning else [])
    for name in step.file_outputs:
        if not os.path.exists(roots[name]):
            _create(roots[name]).close()
    for warning in warnings[:_WARNINGS]:
        say(f"Warning: {warning}")
    if len(warnings) > _WARNINGS:
        say(f"Warning: {len(warnings) - _WARNINGS} more paths have such warnings.")
    say(f"Files collected: {len(files)}." + (f" The returned rows are in {rows_path}." if rows_path else ""))


def _pieces(results: str) -> Iterator[Stored]:
    """Mini-batches by number, then what shutdown() wrote."""

    def order(name: str) -> tuple[bool, list[int], str]:
        return not name.isdigit(), list(map(int, re.findall(r"\d+", name))), name

    for name in sorted(os.listdir(results), key=order):
        path = os.path.join(results, name, bundle.NAME)
        if os.path.exists(path):
            yield from bundle.read(path)


def _rows_path(given: str) -> str:
    path = os.path.join("outputs", given)
    return os.path.abspath(os.path.join(path, _ROWS_NAME) if os.path.isdir(path) or path.endswith("/") else path)


def _make_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise _clash(path) from None


def _create(path: str) -> IO[bytes]:
    _make_folder(os.path.dirname(path))
    if os.path.isdir(path):
        raise _clash(path)
    return open(path, "wb")


def _write(path: str, blocks: Iterable[bytes], executable: bool) -> None:
    with _create(path) as file:
        file.writelines(blocks)
    if executable:
        os.chmod(path, os.stat(path).st_mode | 0o111)


def _clash(path: str) -> StepError:
    return StepError(
        f"{path} is needed both as a file and as a folder. Check the output's type and the script's paths."
    )
