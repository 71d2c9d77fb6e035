"""The three kinds of run in an AutoML job. RUNYARD_AUTOML holds the job file's AutoML keys as JSON."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
import warnings
from pathlib import Path

from runyard_automl.messages import InputError, one_line


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(description=__doc__)
    commands = root.add_subparsers(dest="command", required=True)

    prepare = commands.add_parser("prepare", help="check the data, and decide column kinds and splits")
    prepare.add_argument("--training-data", required=True)
    prepare.add_argument("--validation-data")
    prepare.add_argument("--test-data")

    trial = commands.add_parser("trial", help="search one algorithm")
    trial.add_argument("--number", type=int, required=True)
    trial.add_argument("--seconds", type=float, required=True)
    for folder in ("--earlier", "--summary", "--result"):
        trial.add_argument(folder, type=Path, required=True)

    finish = commands.add_parser("finish", help="choose, fit and save the best model")
    for folder in ("--trials", "--best-model"):
        finish.add_argument(folder, type=Path, required=True)

    for command in (prepare, trial, finish):
        command.add_argument("--prepared", type=Path, required=True)
    return root


def dispatch(arguments: argparse.Namespace) -> None:
    # Imports take seconds. They count in a trial's time, and each run makes only those it needs.
    began = time.monotonic()
    from runyard_automl.prepared import Prepared
    from runyard_automl.settings import Settings

    if arguments.command == "prepare":
        from runyard_automl import prepare

        paths = {
            key: path for key in ("training_data", "validation_data", "test_data") if (path := vars(arguments)[key])
        }
        prepare.run(Settings(json.loads(os.environ["RUNYARD_AUTOML"])), paths, arguments.prepared)
    elif arguments.command == "trial":
        from runyard_automl import trial

        folders = arguments.earlier, arguments.summary, arguments.result
        trial.run(Prepared.load(arguments.prepared), arguments.number, began, arguments.seconds, *folders)
    else:
        from runyard_automl import finish

        finish.run(Prepared.load(arguments.prepared), arguments.trials, arguments.best_model)


def main(argv: list[str]) -> int:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    try:
        # A search tries poor configurations on purpose, and the learners' warnings of them would fill the log.
        with warnings.catch_warnings(action="ignore"):
            dispatch(parser().parse_args(argv))
    except InputError as error:
        sys.stdout.flush()
        print(one_line(str(error)), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
