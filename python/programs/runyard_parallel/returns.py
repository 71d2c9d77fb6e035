"""What run() returned: whether it is enough, and its rows."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from .batches import Batch


def as_items(result: Any) -> Any:
    """None, a pandas object or a list."""
    if result is None or _is_pandas(result):
        return result
    is_one = isinstance(result, (str, bytes, Mapping)) or not isinstance(result, Iterable)
    return [result] if is_one or getattr(result, "ndim", 1) == 0 else list(result)


def missing(items: Any, batch: Batch, keeps_rows: bool) -> int:
    """Azure takes each returned item as one processed file or row, with two exceptions.

    A script whose rows are not kept need not return anything. And a partition is processed as a whole: Azure's own
    example trains a model on each and returns an empty list.
    """
    if items is None:
        return len(batch.items) if keeps_rows else 0
    return 0 if batch.partition else max(len(batch.items) - len(items), 0)


def write_rows(items: Any, path: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        for part in [items] if _is_pandas(items) else items:
            if _is_pandas(part) and (part is items or part.ndim == 2):
                part.to_csv(file, sep=" ", header=False, index=False)
            else:
                file.write(f"{part!s}\n")


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "to_csv") and hasattr(value, "iloc")
