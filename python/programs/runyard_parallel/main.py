"""The command line of parallel.py."""

from __future__ import annotations

import signal

from runyard_tables import TableError

from .step import Step, StepError, say


def main(arguments: list[str]) -> int:
    """Each command imports only its own modules: the script's process starts again after every crash."""
    command, *rest = arguments or [""]
    if command == "child":
        from .child import serve

        return serve(*rest)
    # The first process of a container ignores the signals that it has no handler for.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    try:
        if command == "work":
            from .worker import work

            work(Step.from_environment(), rest)
        elif command == "collect" and len(rest) in (1, 2):
            from .collect import collect

            collect(Step.from_environment(), *rest)
        else:
            raise StepError("Usage: parallel.py work [ARGUMENT...] | parallel.py collect RESULTS [APPEND_ROW_TO]")
    except (StepError, TableError, OSError) as error:
        say(str(error))
        return 1
    return 0


def _stop(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)
