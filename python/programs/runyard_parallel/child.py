"""The process in which the entry script runs. It answers each request of the worker with one `Reply`."""

from __future__ import annotations

import faulthandler
import importlib.util
import inspect
import io
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, Callable, NamedTuple

from . import machine, returns
from .batches import Batch
from .journal import Recorder
from .step import Step, StepError, say

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
# Before the name of one of Runyard's own programs.
_OWN_SCRIPT = "runyard:"


class Setup(NamedTuple):
    step: Step
    arguments: list[str]
    outputs: str
    journal: str
    batch_file: str
    rows_file: str


class Reply(NamedTuple):
    error: str = ""
    details: str = ""
    missing: int = 0
    has_shutdown: bool = False


class MiniBatchContext(NamedTuple):
    """The second argument of run(), with Azure's names."""

    minibatch_index: int
    partition_key_value: dict[str, Any]
    dataset: None = None


def serve(descriptor: str) -> int:
    machine.die_with_parent()
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.set_inheritable(int(descriptor), False)
    worker = Connection(int(descriptor))
    script = _Script(worker.recv())
    for request in iter(worker.recv, "exit"):
        worker.send(script.answer(request))
    return 0


class _Script:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._pid = os.getpid()
        self._recorder = Recorder(setup.journal, setup.outputs) if setup.step.outputs else None
        self._module = ModuleType("not imported yet")
        self._takes_context = False
        self._shown: set[tuple[object, ...]] = set()

    def answer(self, request: str) -> Reply:
        try:
            try:
                missing = {"init": self._init, "run": self._run, "shutdown": self._shutdown}[request]()
            finally:
                if self._recorder:
                    self._recorder.flush()
            reply = Reply(missing=missing or 0, has_shutdown=hasattr(self._module, "shutdown"))
        except BaseException as error:
            # A process that the script forked ends with sys.exit(), and must not answer in this one's place.
            if os.getpid() != self._pid:
                raise
            reply = self._failure(error, is_try=request == "run")
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        return reply

    def _init(self) -> None:
        written = self._setup.step.entry_script
        is_own = written.startswith(_OWN_SCRIPT)
        path = (
            os.path.join(os.path.dirname(_PACKAGE), written[len(_OWN_SCRIPT) :]) if is_own else os.path.abspath(written)
        )
        name = os.path.splitext(os.path.basename(path))[0]
        spec = importlib.util.spec_from_file_location(name, path)
        if not os.path.isfile(path) or spec is None or spec.loader is None:
            raise StepError(f"The entry_script {written} is not a Python file in the task's code. Check its path.")
        sys.argv = [written, *self._setup.arguments]
        sys.path[:0] = [os.path.dirname(path), os.getcwd()]
        sys.path.append(os.path.join(_PACKAGE, "provided"))
        self._module = importlib.util.module_from_spec(spec)
        # pickle finds the script's functions by this name.
        sys.modules.setdefault(name, self._module)
        spec.loader.exec_module(self._module)
        if not callable(getattr(self._module, "run", None)):
            raise StepError(f"{written} has no function run(mini_batch). Define one.")
        for function in ("init", "run", "shutdown"):
            defined = getattr(self._module, function, None)
            if inspect.iscoroutinefunction(defined) or inspect.isasyncgenfunction(defined):
                raise StepError(
                    f"{function}() in {written} is async. Make it a plain function that calls asyncio.run()."
                )
        getattr(self._module, "init", lambda: None)()
        self._takes_context = _takes_context(self._module.run)

    def _run(self) -> int:
        with open(self._setup.batch_file, "rb") as file:
            batch: Batch = pickle.load(file)
        # The script may change what it is given, and the count must be of what it was given.
        counted = batch._replace(items=range(len(batch.items)))
        context = [MiniBatchContext(batch.number, dict(batch.partition))] if self._takes_context else []
        items = returns.as_items(self._module.run(batch.items, *context))
        if self._setup.step.keeps_rows and items is not None:
            returns.write_rows(items, self._setup.rows_file)
        return returns.missing(items, counted, self._setup.step)

    def _shutdown(self) -> None:
        getattr(self._module, "shutdown", lambda: None)()

    def _failure(self, error: BaseException, is_try: bool) -> Reply:
        if isinstance(error, StepError):
            return Reply(str(error), str(error))
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith((__file__, "<frozen importlib")):
            frames = frames.tb_next
        details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        # The same fault in thousands of mini-batches would bury the log.
        place = (type(error), *((frame.filename, frame.lineno) for frame in traceback.extract_tb(frames)))
        if is_try and (place not in self._shown or self._setup.step.logging_level.lower() == "debug"):
            self._shown.add(place)
            say(details)
        return Reply(f"{type(error).__name__}: {error}".rstrip(": "), details)


def _takes_context(run: Callable[..., Any]) -> bool:
    """A second parameter with a default of the script's own, such as a threshold, is not meant for the context."""
    try:
        parameters = list(inspect.signature(run).parameters.values())
    except ValueError:
        return False
    if len(parameters) < 2 or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[1].default is None or parameters[1].default is inspect.Parameter.empty
