"""What the scheduler says about the step."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, fields

_PATH_CHARACTERS = 60
# Azure's runner reads these from program_arguments. Each takes a value.
_RUNNER_FLAGS = {
    "--allowed_failed_percent",
    "--copy_logs_to_parent",
    "--error_threshold",
    "--first_task_creation_timeout",
    "--metrics_name_prefix",
    "--progress_update_timeout",
    "--push_metrics_to_parent",
    "--resource_monitor_interval",
    "--task_overhead_timeout",
}


class StepError(Exception):
    """Ends the run, with the message last in its log."""


@dataclass(frozen=True)
class Step:
    entry_script: str
    input: str
    is_table: bool = False
    mini_batch_size: int = 0
    partition_keys: list[str] = field(default_factory=list)
    processes: int = 0
    timeout_seconds: int = 60
    logging_level: str = "info"
    keeps_rows: bool = False
    returns_any_number: bool = False
    outputs: list[str] = field(default_factory=list)
    file_outputs: list[str] = field(default_factory=list)

    @classmethod
    def from_environment(cls) -> Step:
        given = json.loads(setting("RUNYARD_PARALLEL"))
        return cls(**{known.name: given[known.name] for known in fields(cls) if given.get(known.name) is not None})

    def input_path(self) -> str:
        return _path("AZURE_ML_INPUT_", self.input)

    def output_paths(self) -> dict[str, str]:
        return {name: _path("AZURE_ML_OUTPUT_", name) for name in self.outputs}

    def output_folders(self) -> dict[str, str]:
        """A file output has a folder of its own, and what is written beside the file is kept too."""
        paths = {name: os.path.abspath(path) for name, path in self.output_paths().items()}
        return {name: os.path.dirname(path) if name in self.file_outputs else path for name, path in paths.items()}


def setting(name: str) -> str:
    value = os.environ.get(name)
    if not value:
        raise StepError(f"{name} is not set. This program runs only as part of a parallel step.")
    return value


def _path(prefix: str, name: str) -> str:
    return os.path.normpath(os.environ.get(prefix + name) or setting(prefix + name.upper()))


def without_runner_flags(arguments: list[str]) -> list[str]:
    kept = []
    for previous, argument in zip(["", *arguments], arguments):
        is_value = previous in _RUNNER_FLAGS and not argument.startswith("--")
        if not is_value and argument.partition("=")[0] not in _RUNNER_FLAGS:
            kept.append(argument)
    return kept


def shown(path: str) -> str:
    """On one line, and short enough to leave room for the remedy in a run's reason."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in path)
    return text if len(text) <= _PATH_CHARACTERS else "..." + text[3 - _PATH_CHARACTERS :]


def say(message: str) -> None:
    """In one write, since many processes share the log, and whatever the encoding of the locale."""
    os.write(2, f"{message}\n".encode(errors="backslashreplace"))
