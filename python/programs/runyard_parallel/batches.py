"""Splits the input into numbered mini-batches, in the same way on every node."""

from __future__ import annotations

import hashlib
import os
import threading
from typing import Any, Iterable, NamedTuple, Sequence

from runyard_tables import read_table
from runyard_tables.definition import Definition, files_under
from runyard_tables.errors import Unsupported
from runyard_tables.partitions import PartitionFormat, named_in_folders

from .step import Step, StepError

_DEFAULT_TABLE_BYTES = 1 << 20
_SAMPLE_ROWS = 1000


class Batch(NamedTuple):
    number: int
    items: Any
    partition: dict[str, Any]
    label: str


class _Group(NamedTuple):
    positions: Sequence[int]
    partition: dict[str, Any]


class Batches:
    """`items` is a list of paths under `root`, or a DataFrame."""

    def __init__(self, root: str, items: Any, groups: list[_Group]) -> None:
        self._root, self._items, self._groups = root, items, groups
        self._lock = threading.Lock()
        self.total = len(groups)
        self.contents = f"{len(items)} {'files' if isinstance(items, list) else 'rows'}"

    def digest(self) -> str:
        """Leaves out where the input is mounted, which may differ between nodes."""
        digest = hashlib.sha256()
        names = map(self._name, self._items) if isinstance(self._items, list) else map(str, self._items.columns)
        for part in (*names, *(list(group.positions[:1]) + [len(group.positions)] for group in self._groups)):
            digest.update(ascii(part).encode())
        return digest.hexdigest()

    def get(self, number: int) -> Batch:
        positions, partition = self._groups[number]
        if isinstance(self._items, list):
            items = [self._items[position] for position in positions]
            label = self._name(items[0]) + (f" and {len(items) - 1} more" if len(items) > 1 else "")
        else:
            # pandas may reorganise a frame while reading it.
            with self._lock:
                items = self._items.take(list(positions)).reset_index(drop=True)
            label = f"rows {positions[0] + 1} to {positions[-1] + 1}"
        if partition:
            label = ", ".join(f"{key}={value}" for key, value in partition.items())
        return Batch(number, items, partition, label)

    def _name(self, file: str) -> str:
        return os.path.relpath(file, self._root)


def split(step: Step) -> Batches:
    path = os.path.abspath(step.input_path())
    if not os.path.exists(path):
        raise StepError(f"The input `{step.input}` is not at {path}. Give it the mode ro_mount or download.")
    definition = Definition.find(path) if step.is_table else None
    if step.is_table and (definition is None or definition.reads_rows):
        return _split_table(step, path)
    form = None
    if definition:
        root = definition.folder
        files, form = _listed_files(definition)
    elif os.path.isdir(path):
        root, files = path, files_under(path)
    else:
        root, files = os.path.dirname(path), [path]
    if not step.partition_keys:
        return Batches(root, files, _by_count(len(files), step.mini_batch_size or 1))
    keys = (_file_key(step, file, form.values(file, root) if form else named_in_folders(file, root)) for file in files)
    return Batches(root, files, _by_key(step.partition_keys, keys))


def _listed_files(definition: Definition) -> tuple[list[str], PartitionFormat | None]:
    try:
        definition.check_steps()
        files, form = sorted(set(definition.files())), None
    except Unsupported as refusal:
        raise StepError(
            f"{refusal.cause}, which a parallel step over files does not support. {refusal.remedy}."
        ) from None
    for name, argument in definition.steps:
        if name in ("take", "skip"):
            files = files[:argument] if name == "take" else files[argument:]
        elif name == "extract_columns_from_partition_format":
            form = PartitionFormat(argument)
    return files, form


def _file_key(step: Step, file: str, values: dict[str, object]) -> tuple[object, ...]:
    for key in step.partition_keys:
        if key not in values:
            raise StepError(
                f"The partition key `{key}` has no value for {file}. Make the input an mltable whose"
                f" extract_columns_from_partition_format names {{{key}}}, or put files in folders named {key}=VALUE."
            )
    return tuple(values[key] for key in step.partition_keys)


def _split_table(step: Step, path: str) -> Batches:
    frame = read_table(path)
    for key in step.partition_keys:
        if key not in frame.columns:
            columns = ", ".join(map(str, frame.columns))
            raise StepError(f"The partition key `{key}` is not a column of `{step.input}`. Use one of: {columns}.")
    if step.partition_keys:
        # NaN is not equal to itself, so each such row would be a partition.
        values = [
            [None if missing else value for value, missing in zip(frame[key].tolist(), frame[key].isna())]
            for key in step.partition_keys
        ]
        return Batches(path, frame, _by_key(step.partition_keys, zip(*values)))
    # Measured as CSV, since the size of a file says little once it is compressed or columns are dropped.
    sample = frame.iloc[:: len(frame) // _SAMPLE_ROWS + 1]
    sample_bytes = len(sample.to_csv(header=False, index=False).encode(errors="replace"))
    rows = (step.mini_batch_size or _DEFAULT_TABLE_BYTES) * len(sample) // max(sample_bytes, 1)
    return Batches(path, frame, _by_count(len(frame), max(rows, 1)))


def _by_count(total: int, size: int) -> list[_Group]:
    return [_Group(range(start, min(start + size, total)), {}) for start in range(0, total, size)]


def _by_key(names: Sequence[str], keys: Iterable[tuple[object, ...]]) -> list[_Group]:
    """In the order of first appearance."""
    positions: dict[tuple[object, ...], list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    return [_Group(members, dict(zip(names, key))) for key, members in positions.items()]
