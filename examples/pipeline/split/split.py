"""Keeps every fourth patient back, each in a file of its own and without the outcome."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("table", "training", "held_out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()

    header, *rows = arguments.table.read_text().splitlines()
    training = [header]
    for number, row in enumerate(rows):
        if number % 4:
            training.append(row)
        else:
            (arguments.held_out / f"patient-{number:03}.csv").write_text(row.rpartition(",")[0] + "\n")
    arguments.training.write_text("\n".join(training) + "\n")


if __name__ == "__main__":
    main()
