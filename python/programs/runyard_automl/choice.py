"""Chooses a trial's algorithm. Trials that run at once see the same summaries, so the number sets them apart."""

from __future__ import annotations

from dataclasses import dataclass

from .algorithms import ALGORITHMS
from .records import Summary

# So many algorithms get a trial before any gets a second. The rest then get every other trial.
OPENING = 6
# Its multiples spread evenly between 0 and 1, and neighbours are far apart.
GOLDEN = 0.6180339887


@dataclass
class Choice:
    algorithm: str
    # Whether this is the one trial that tries the algorithm's starting points.
    opens: bool
    best: Summary | None = None
    # How many of its trials have ended since the best.
    stalled: int = 0


def choose(number: int, algorithms: list[str], earlier: list[Summary]) -> Choice:
    for position, name in enumerate(algorithms):
        if number == (position if position < OPENING else 2 * position - OPENING + 1):
            return Choice(name, opens=True)

    tunable = [name for name in algorithms if ALGORITHMS[name].tunable] or algorithms
    standings = []
    for name in tunable:
        if own := [summary for summary in earlier if summary.algorithm == name]:
            best = min(own, key=lambda summary: summary.loss)
            stalled = sum(summary.number > best.number for summary in own)
            standings.append((best.loss, Choice(name, False, best, stalled)))
    if not standings:
        return Choice(tunable[number % min(len(tunable), OPENING)], opens=False)

    ranked = [choice for _, choice in sorted(standings, key=lambda standing: standing[0])]
    shares = [0.5**rank / (1 + choice.stalled) for rank, choice in enumerate(ranked)]
    point = number * GOLDEN % 1 * sum(shares)
    for choice, share in zip(ranked, shares, strict=True):
        point -= share
        if point < 0:
            return choice
    return ranked[0]
