"""SDK v1's values, lists and tables as MLflow's metrics. What is not a number becomes a tag."""

from __future__ import annotations

import math
import threading
import time
from decimal import Decimal
from numbers import Real
from typing import Any, Iterable, Mapping, Sequence

from .rest import Server, pairs

# MLflow's limits.
_METRICS_PER_BATCH = 1000
_TAGS_PER_BATCH = 100

# Not a field, so that a run can be pickled for a worker process.
_steps_lock = threading.Lock()


class Metrics:
    def __init__(self, server: Server, run_id: str, latest: list[dict[str, Any]]) -> None:
        self._server = server
        self._run_id = run_id
        # Carries on where an earlier script of the same job stopped.
        self._next_step = {metric["key"]: int(metric.get("step", 0)) + 1 for metric in latest}
        self._texts: dict[str, list[str]] = {}

    def log(self, name: str, value: object, step: int | None) -> None:
        value = _plain(value)
        if _is_number(value) or isinstance(value, list):
            self._log_columns(name, {name: _cells(value)}, step)
        else:
            self._log_text(name, str(value))

    def log_list(self, name: str, values: object) -> None:
        self._log_columns(name, {name: _cells(values)})

    def log_table(self, name: str, columns: Mapping[Any, object]) -> None:
        if not hasattr(columns, "items"):
            raise TypeError(f"the table {name!r} must be a dict of columns, not a {type(columns).__name__}")
        self._log_columns(f"{name}.", {f"{name}.{column}": _cells(cells) for column, cells in columns.items()})

    def set_tags(self, tags: Mapping[str, object]) -> None:
        self._send([], pairs(tags))

    def history(self, name: str | None) -> dict[str, float | list[float]]:
        latest = self._server.get("runs/get", run_id=self._run_id)["run"].get("data", {}).get("metrics", [])
        found: dict[str, float | list[float]] = {}
        for key in (metric["key"] for metric in latest if name in (None, metric["key"])):
            points = self._server.get("metrics/get-history", run_id=self._run_id, metric_key=key)["metrics"]
            points.sort(key=lambda point: int(point.get("step", 0)))
            values = [float(point.get("value", 0)) for point in points]
            found[key] = values[0] if len(values) == 1 else values
        return found

    def _log_text(self, name: str, text: str) -> None:
        """The tag has the latest text, and each earlier one moves to a tag with its number."""
        with _steps_lock:
            texts = self._texts.setdefault(name, [])
            earlier = {f"{name}.{len(texts) - 1}": texts[-1]} if texts else {}
            texts.append(text)
        self.set_tags({**earlier, name: text})

    def _log_columns(self, group: str, columns: Mapping[str, Sequence[Any]], first_step: int | None = None) -> None:
        """The cells of a row share a step. `group` keeps count of the rows, whichever columns each has."""
        first = self._take_steps([group, *columns], max(map(len, columns.values()), default=0), first_step)
        now = int(time.time() * 1000)
        metrics, tags = [], {}
        for key, cells in columns.items():
            for step, cell in enumerate(cells, first):
                if _is_number(cell):
                    metrics.append({"key": key, "value": _json_number(float(cell)), "step": step, "timestamp": now})
                elif cell is not None:
                    tags[f"{key}.{step}"] = cell
        self._send(metrics, pairs(tags))

    def _take_steps(self, keys: list[str], count: int, first: int | None) -> int:
        with _steps_lock:
            free = max(self._next_step.get(key, 0) for key in keys)
            first = free if first is None else int(first)
            self._next_step.update(dict.fromkeys(keys, max(free, first + count)))
            return first

    def _send(self, metrics: Sequence[object], tags: Sequence[object]) -> None:
        for field, entries, size in (("metrics", metrics, _METRICS_PER_BATCH), ("tags", tags, _TAGS_PER_BATCH)):
            for start in range(0, len(entries), size):
                self._server.post("runs/log-batch", run_id=self._run_id, **{field: entries[start : start + size]})


def _plain(value: Any) -> Any:
    """`tolist` unwraps the scalars and arrays of numpy, pandas and torch, with no need to import them."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping)):
        return list(value)
    return value


def _cells(values: object) -> list[Any]:
    values = _plain(values)
    return [_plain(value) for value in values] if isinstance(values, list) else [values]


def _is_number(value: object) -> bool:
    return isinstance(value, (Real, Decimal))


def _json_number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
