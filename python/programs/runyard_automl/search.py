"""One trial's search: FLAML's local search, FLOW2, over one algorithm.

It is asked for one configuration at a time, so none of FLAML's own splitting, featurising or MLflow logging runs.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass

import numpy as np
from flaml import FLOW2

from .algorithms import ALGORITHMS
from .choice import Choice
from .fitting import LAGGED
from .messages import InputError
from .metrics import Scorer
from .model.values import Array
from .prepared import Prepared
from .spaces import Config, space_of
from .validation import Validator

STEPS_A_PARAMETER = 12
# One step of the search can make a configuration several times as costly.
COST_MARGIN = 3
# After so many trials without a gain, a search leaves the best configuration's neighbourhood.
TIMEOUT = 2


@dataclass
class Outcome:
    config: Config
    loss: float
    predictions: Array
    seconds: float


class Search:
    def __init__(self, prepared: Prepared, choice: Choice, scorer: Scorer, seconds: float, deadline: float) -> None:
        """It goes on for about `seconds`, and aims to have ended by the `deadline` on the monotonic clock."""
        self.choice, self.scorer, self.deadline = choice, scorer, deadline
        self.validator = Validator(prepared, choice.algorithm)
        self.space = space_of(choice.algorithm, len(prepared.folds[0].training), len(prepared.labels) > 0)
        self.starts = self.space.starts
        if prepared.timeline and not ALGORITHMS[choice.algorithm].classical:
            views = [True] if prepared.timeline.lags_required else [True, False]
            self.starts = [{**start, LAGGED: lagged} for start in self.starts for lagged in views]
        self.verbose = prepared.settings.choice("log_verbosity") == "debug"
        self.best: Outcome | None = None
        self.losses: dict[str, float] = {}
        self._failure = ""
        self._ends = time.monotonic() + seconds, time.process_time() + seconds

    def run(self, seed: int) -> Outcome:
        """The best that this trial tried itself. An earlier trial's best is already among the results."""
        earlier = self.choice.best
        start = earlier.config if earlier else self.starts[seed % len(self.starts)]
        self.validator.limit_rows(start, (self.deadline - time.monotonic()) / 2)
        loss = None
        if self.choice.opens:
            for config in self.starts:
                if self._has_time():
                    self._try(config)
            if self.best:
                start, loss = self.best.config, self.best.loss
        elif earlier:
            self.losses[_key(start)] = earlier.loss
            loss = earlier.loss if self.choice.stalled < TIMEOUT else None
        if self.space.domains:
            self._walk(start, loss, seed)
        if self.best is None:
            self.losses.pop(_key(start), None)
            self._try(start)
        if self.best is None:
            title = ALGORITHMS[self.choice.algorithm].title
            raise InputError(f"{title} cannot be fitted to this data: {self._failure}")
        return self.best

    def _walk(self, start: Config, loss: float | None, seed: int) -> None:
        """Without a loss to beat, the first step is taken whatever it scores."""
        domains = self.space.domains
        tuned = {name: start[name] for name in domains}
        flow = FLOW2(tuned, "loss", "min", domains, seed=seed)
        if loss is not None:
            flow = flow.create(tuned, loss, 1, domains)
        for step in map(str, range(STEPS_A_PARAMETER * len(domains))):
            suggestion = flow.suggest(step) if self._has_time() else None
            if suggestion is None:
                return
            config = {**start, **{name: _plain(value) for name, value in suggestion.items()}}
            flow.on_trial_complete(step, {"loss": self._try(config)})

    def _has_time(self) -> bool:
        if self.best is None:
            return not self._failure or time.monotonic() < self.deadline
        now, cost = time.monotonic(), self.best.seconds
        # On a busy node the search goes on until it has had its share of a core.
        wanted = now + cost / 2 < self._ends[0] or time.process_time() < self._ends[1]
        return wanted and now + COST_MARGIN * cost < self.deadline

    def _try(self, config: Config) -> float:
        if _key(config) not in self.losses:
            self.losses[_key(config)] = self._evaluate(config)
        return self.losses[_key(config)]

    def _evaluate(self, config: Config) -> float:
        began = time.monotonic()
        try:
            predictions = self.validator.predictions(config, self.deadline if self.best else None)
        except Exception as error:  # Each library has its own, and the next configuration may well work.
            self._failure = str(error) or type(error).__name__
            print(f"Failed: {_key(config)}: {self._failure}")
            return np.inf
        if predictions is None:
            return np.inf
        loss = self.scorer.loss(predictions)
        improves = self.best is None or loss < self.best.loss
        if improves:
            self.best = Outcome(config, loss, predictions, time.monotonic() - began)
        if improves or self.verbose:
            print(f"{self.scorer.primary} {self.scorer.score(predictions):.5f}: {_key(config)}", flush=True)
        return loss


def _plain(value: object) -> object:
    """Fit for JSON, and short enough to read."""
    value = value.item() if isinstance(value, np.generic) else value
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _key(config: Config) -> str:
    return json.dumps(config, sort_keys=True)
