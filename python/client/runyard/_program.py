"""Calling the `runyard` program, which does all the work."""

from __future__ import annotations

import codecs
import contextlib
import functools
import importlib.metadata
import json
import os
import re
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from ._errors import ResourceExistsError, ResourceNotFoundError, RunyardError, ValidationError

# A YAML file's path, or its keys and values.
Source = Union[Path, Mapping[str, Any]]

_ERRORS = {"NotFound": ResourceNotFoundError, "AlreadyExists": ResourceExistsError, "InvalidArgument": ValidationError}


@functools.cache
def find_program() -> str:
    """The wheel's own comes before PATH, which in a notebook's kernel is often another environment's."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("runyard") or []:
            if file.name == "runyard" and os.path.isfile(path := str(file.locate())):
                return os.path.realpath(path)
    if found := shutil.which("runyard"):
        return found
    raise RunyardError("the program `runyard` is not installed", "install the package `runyard` again")


def _arguments(flags: Mapping[str, object]) -> Iterator[str]:
    """With `=`, so that no value can pass for a flag."""
    for key, given in flags.items():
        flag = f"--{key.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    # NumPy's numbers and arrays.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ValidationError(f"a {type(value).__name__} cannot be part of a file", "use text, numbers, lists and dicts")


@dataclass(frozen=True)
class Program:
    workspace: str | None = None

    def call(self, command: str, source: Source | None = None, **flags: object) -> Any:
        """What it prints as JSON, if anything."""
        return json.loads(self.text(command, source, **flags) or "null")

    def text(self, command: str, source: Source | None = None, **flags: object) -> str:
        printed: list[str] = []
        self.stream(command, printed.append, source, seconds=None, **flags)
        return "".join(printed)

    def stream(
        self,
        command: str,
        take: Callable[[str], object],
        source: Source | None = None,
        *,
        seconds: float | None = None,
        **flags: object,
    ) -> None:
        """Gives `take` its output as that comes, and passes its notices on. A run that fails is no error here."""
        flags = {**flags, "workspace_name": self.workspace, "output": "json"}
        with tempfile.TemporaryFile() as document:
            if isinstance(source, Mapping):
                document.write(json.dumps(source, indent=1, ensure_ascii=False, default=_plain).encode())
                document.seek(0)
            flags["file"] = "-" if isinstance(source, Mapping) else source
            with subprocess.Popen(
                [find_program(), *command.split(), *_arguments(flags)],
                stdin=document,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "RUNYARD_ERRORS": "json"},
                # Interrupting a notebook signals its whole group, and must not end a live view.
                start_new_session=True,
            ) as process:
                try:
                    _relay(process, take, seconds)
                except BaseException:
                    process.kill()
                    raise
        if process.returncode not in (0, 1):
            kind = ValidationError if process.returncode == 2 else RunyardError
            raise kind(f"`runyard {command}` ended with the status {process.returncode}", "see what it printed above")


def _relay(process: subprocess.Popen[bytes], take: Callable[[str], object], seconds: float | None) -> None:
    deadline, notices = None if seconds is None else time.monotonic() + seconds, ""
    with selectors.DefaultSelector() as pipes:
        for pipe in filter(None, [process.stdout, process.stderr]):
            pipes.register(pipe, selectors.EVENT_READ, codecs.getincrementaldecoder("utf-8")("replace"))
        while pipes.get_map():
            ready = pipes.select(None if deadline is None else deadline - time.monotonic())
            if not ready or (deadline is not None and time.monotonic() > deadline):
                raise TimeoutError(f"gave up after {seconds} seconds; the run goes on")
            for key, _ in ready:
                data = os.read(key.fd, 1 << 16)
                text = key.data.decode(data, final=not data)
                if not data:
                    pipes.unregister(key.fileobj)
                if key.fileobj is process.stdout:
                    take(text)
                    continue
                *lines, notices = (notices + text).split("\n")
                for line in lines:
                    _pass_on(line)


def _pass_on(line: str) -> None:
    # Its lines mean nothing to whoever gave an object.
    line = re.sub(r"standard input(:\d+)?: ", "", line)
    if not line.startswith('{"error":{"code":'):
        print(line, file=sys.stderr)
        return
    error = json.loads(line)["error"]
    message = "\n".join(filter(None, [error["message"], error["excerpt"]]))
    raise _ERRORS.get(error["code"], RunyardError)(message, error["hint"])
