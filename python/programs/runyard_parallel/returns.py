"""What run() returned: whether it is enough, and its rows."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any, Iterable, Mapping

from .batches import Batch
from .step import Step


def as_items(result: Any) -> Any:
    """None, a pandas object or a list."""
    if result is None or _is_pandas(result):
        return result
    # Iterating over a table of Arrow or Polars gives its columns.
    if hasattr(result, "to_pandas"):
        return result.to_pandas()
    is_one = isinstance(result, (str, bytes, Mapping)) or not isinstance(result, Iterable)
    return [result] if is_one or getattr(result, "ndim", 1) == 0 else list(result)


def missing(items: Any, batch: Batch, step: Step) -> int:
    """Azure takes each returned item as one processed file or row, with three exceptions.

    A script whose rows are not kept need not return anything. A batch deployment may return any number of rows. And a
    partition is processed as a whole: Azure's own example trains a model on each and returns an empty list.
    """
    if items is None:
        return len(batch.items) if step.keeps_rows else 0
    if step.returns_any_number or batch.partition:
        return 0
    return max(len(batch.items) - len(items), 0)


def write_rows(items: Any, path: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file, _arrays_in_full():
        for item in [items] if _is_pandas(items) else items:
            if isinstance(item, str):
                file.write(f"{item!s}\n")
            elif _is_pandas(item) or hasattr(item, "to_pandas"):
                table = as_items(item)
                is_row = table.ndim == 1 and item is not items
                (table.to_frame().T if is_row else table).to_csv(file, sep=" ", header=False, index=False)
            else:
                file.write(f"{_text(item)}\n")


def _arrays_in_full() -> Any:
    """Left alone, numpy rounds an array, wraps it, and prints `...` for the middle of a long one."""
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return nullcontext()
    return numpy.printoptions(threshold=sys.maxsize, linewidth=sys.maxsize, floatmode="unique")


def _text(item: object) -> str:
    text = str(item)
    # pandas and PyTorch abridge and round too.
    return str(_plain(item)) if "..." in text or "tensor(" in text else text


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if _is_pandas(value):
        return value.values.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return value


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "to_csv") and hasattr(value, "iloc")
