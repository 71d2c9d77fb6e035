"""A trial: a short search of one algorithm."""

from __future__ import annotations

import math
from pathlib import Path

from threadpoolctl import threadpool_limits

from . import records, tracking
from .algorithms import ALGORITHMS, lightgbm_loads
from .choice import choose
from .fitting import cores_for
from .messages import counted
from .metrics import Scorer
from .prepared import Prepared

MIN_SECONDS, MAX_SECONDS = 5, 900
# The cells, summed over the folds, up to which a search takes the shortest time.
SMALL = 100_000
# The search has this share of the trial's time. The rest is for its last fit to overrun, and for the results.
SEARCH_SHARE = 0.7


def run(
    prepared: Prepared, number: int, began: float, seconds: float, earlier: Path, summary: Path, result: Path
) -> None:
    """The trial may take `seconds` from `began` on the monotonic clock."""
    lightgbm_loads()  # This must come before FLAML's import.
    from .search import Search

    choice = choose(number, prepared.algorithms, list(records.summaries_in(earlier).values()))
    title = ALGORITHMS[choice.algorithm].title
    print(title + (f", from the configuration of trial {choice.best.number}" if choice.best else ""), flush=True)
    scorer = Scorer(prepared, prepared.rows.take(prepared.validated))
    with threadpool_limits(cores_for(prepared)):
        search = Search(prepared, choice, scorer, search_seconds(prepared), began + SEARCH_SHARE * seconds)
        best = search.run(seed=number)
    print(f"{scorer.primary} {scorer.score(best.predictions):.5f} after {counted(len(search.losses), 'configuration')}")

    parameters = {"algorithm": title, **best.config}
    if rows := search.validator.most_rows:
        print(f"Each fit had a sample of {rows:,} rows. To use them all, raise `trial_timeout_minutes`.")
        parameters["sampled_rows"] = rows
    found = records.Summary(number, choice.algorithm, best.config, best.loss, scorer.shortfall(best.predictions))
    found.save(summary)
    found.save(result)
    records.save_predictions(result, best.predictions)
    tracking.record(title, scorer.all(best.predictions), parameters)


def search_seconds(prepared: Prepared) -> float:
    cells = sum(len(fold.training) for fold in prepared.folds) * max(len(prepared.columns), 10)
    return min(MIN_SECONDS * math.sqrt(max(cells / SMALL, 1)), MAX_SECONDS)
