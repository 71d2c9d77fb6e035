"""The first run: reads and checks the data, and decides all that the trials share."""

from __future__ import annotations

from pathlib import Path

import pandas as pd
from runyard_tables.columns import Notation
from runyard_tables.parsing import ParseError

from . import algorithms, prepare_series, prepare_table
from .messages import InputError, Notices, counted, listed, require_column
from .metrics import primary_metric
from .model.timeline import SERIES
from .prepared import Prepared
from .reading import read_tables
from .settings import Settings


def run(settings: Settings, paths: dict[str, str], folder: Path) -> None:
    """`paths` are under their keys in the job file."""
    notices = Notices()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tables, notation = read_tables(paths, settings)
        prepared = prepare(tables, notation, settings, notices)
    finally:
        (folder / "notices.txt").write_text("".join(f"{line}\n" for line in notices.lines), encoding="utf-8")
    prepared.save(folder)
    _describe(prepared)


def prepare(tables: dict[str, pd.DataFrame], notation: Notation, settings: Settings, notices: Notices) -> Prepared:
    # An unknown one is refused before any work.
    primary_metric(settings)
    settings.note_those_without_effect(notices)
    for source, table in tables.items():
        require_column(table, settings.target, "target_column_name", source)
    for_task = prepare_series.prepare if settings.task == "forecasting" else prepare_table.prepare
    try:
        prepared = for_task(dict(tables), notation, settings, notices)
    except ParseError as error:
        raise InputError(str(error)) from error
    horizons = len(prepared.validated) // prepared.timeline.horizon if prepared.timeline else 0
    prepared.algorithms = algorithms.usable(settings, len(prepared.rows), horizons, notices)
    prepared.inputs = list(tables["training_data"])
    return prepared


def _describe(prepared: Prepared) -> None:
    settings, timeline = prepared.settings, prepared.timeline
    lines = {"Task": f"{settings.task} of `{settings.target}`, by {primary_metric(settings)}"}
    lines["Rows"] = f"{len(prepared.rows):,}" + (f", and {len(prepared.test):,} to test" if prepared.test else "")
    if len(prepared.labels):
        lines["Classes"] = listed(prepared.labels)
    if timeline:
        lines["Series"] = f"{prepared.rows.table[SERIES].nunique():,}, with a row every {timeline.frequency}"
        lines["Horizon"] = f"{counted(timeline.horizon, 'period')}, with a season of {timeline.season}"
        lines["Lags"] = f"{', '.join(map(str, timeline.lags))}, and a window of {timeline.window}"
    for kind, title in (("number", "Numbers"), ("category", "Categories"), ("date", "Dates"), ("text", "Text")):
        if names := [column.name for column in prepared.columns if column.kind == kind]:
            lines[title] = listed(names, 50)
    lines["Validation"] = prepared.validation
    lines["Algorithms"] = ", ".join(algorithms.ALGORITHMS[name].title for name in prepared.algorithms)
    for title, text in lines.items():
        print(f"{title + ':':<12}{text}")
