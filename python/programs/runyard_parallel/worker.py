"""The run on one node: a thread for each slot, and a process for each thread."""

from __future__ import annotations

import os
import queue
import shutil
import tempfile
import threading

from . import machine
from .batches import split
from .process import Process
from .progress import Progress
from .server import Server
from .slot import Slot
from .step import Step, StepError, say, shown, without_runner_flags

_SIGNAL_SECONDS = 0.2


def work(step: Step, arguments: list[str]) -> None:
    server, batches = Server(), split(step)
    if not batches.total:
        raise StepError(f"The input `{step.input}` has no files or rows. Check its path, or the step that writes it.")
    cpus = machine.usable_cpus()
    slots = min(step.processes or cpus, batches.total)
    say(f"Split {batches.contents} into {batches.total} mini-batches. Processes on this node: {slots}.")
    # Left alone, the numeric libraries of every process would each start a thread for every CPU of the machine.
    variables = {"OMP_NUM_THREADS": str(max(cpus // slots, 1)), **os.environ}
    processes = _Processes(step, without_runner_flags(arguments), variables)
    digest, progress = batches.digest(), Progress(batches.total, step.logging_level)
    real_outputs = _list_real_outputs(step)
    endings: queue.Queue[BaseException | None] = queue.Queue()

    def fill(number: int) -> None:
        try:
            Slot(number, step, server, processes.start).work(batches, digest, progress)
            endings.put(None)
        except BaseException as error:
            endings.put(error)

    try:
        for number in range(slots):
            threading.Thread(target=fill, args=[number], daemon=True).start()
        while slots:
            try:
                # A signal that another thread receives does not end this wait.
                error = endings.get(timeout=_SIGNAL_SECONDS)
            except queue.Empty:
                continue
            if error:
                raise error
            slots -= 1
    finally:
        server.stop()
        progress.stop()
        processes.stop()
    progress.report()
    strays = _list_real_outputs(step) - real_outputs
    if strays:
        raise StepError(
            f"The script wrote {shown(min(strays))}, which is outside its process's copy of the output, and so not in"
            " the result. Pass the output's path as a word of its own, and write to that path."
        )


def _list_real_outputs(step: Step) -> set[str]:
    folders = filter(os.path.isdir, step.output_folders().values())
    return {os.path.join(folder, name) for folder in folders for name in os.listdir(folder)}


class _Processes:
    def __init__(self, step: Step, arguments: list[str], variables: dict[str, str]) -> None:
        self._step, self._arguments, self._variables = step, arguments, variables
        # Without links, to compare equal to the paths of open files.
        self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="runyard-parallel-"))
        self._started: list[Process] = []
        self._lock = threading.Lock()

    def start(self) -> Process:
        with self._lock:
            self._started = [process for process in self._started if os.path.exists(process.folder)]
            self._started.append(Process(self._step, self._arguments, self._variables, self._scratch))
            return self._started[-1]

    def stop(self) -> None:
        # Never released: no slot may replace a process that is killed here.
        self._lock.acquire()
        for process in self._started:
            process.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)
