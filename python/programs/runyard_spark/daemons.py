"""Spark's master and worker. The shim ends them once the launcher has exited."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from .job import Node
from .setup import LOG_LEVEL

LOGS = Path("logs", "spark")
POLL_SECONDS = 0.1
MAX_RESTARTS = 5
# The launcher has counted memory already. If the worker did too, a script that asked for more would wait for ever.
UNCOUNTED_MEMORY = "1000t"
# Daemons do little, and should take little from the executors.
_QUICK_START = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1"


def _start(home: Path, name: str, arguments: list[str], log: Path | None) -> subprocess.Popen[bytes]:
    """With no `log`, its output is the launcher's."""
    # Its web page asks for no secret, so it gets a port that is closed to other runs.
    page = os.environ["RUNYARD_SPARK_MASTER_PAGE" if name.startswith("master") else "RUNYARD_SPARK_WORKER_PAGE"]
    command = [str(home / "bin" / "spark-class"), f"org.apache.spark.deploy.{name}", "--webui-port", page, *arguments]
    variables = {"SPARK_DAEMON_JAVA_OPTS": _QUICK_START, LOG_LEVEL: "info", **os.environ}
    LOGS.mkdir(parents=True, exist_ok=True)
    with open(log or os.dup(1), "ab") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, env=variables)


def _last_words(log: Path | None) -> str:
    return "".join(log.read_text(errors="replace").splitlines(keepends=True)[-20:]) if log else ""


def _master_answers(node: Node) -> bool:
    try:
        socket.create_connection((node.master_host.strip("[]"), node.master_port), timeout=5).close()
    except OSError:
        return False
    return True


def start_master(home: Path, node: Node) -> None:
    """Returns once it listens."""
    log = LOGS / "master.log"
    master = _start(home, "master.Master", ["--host", node.host, "--port", str(node.master_port)], log)
    while not _master_answers(node):
        if master.poll() is not None:
            sys.exit(f"{_last_words(log)}Spark's master exited with code {master.returncode}. See {log}.")
        time.sleep(POLL_SECONDS)


def wait_for_master(node: Node) -> None:
    """A worker that is refused waits many seconds before it tries again."""
    began, has_complained = time.monotonic(), False
    while not _master_answers(node):
        if time.monotonic() - began > 60 and not has_complained:
            print(f"Still waiting for {node.master_url}. Check that the nodes can reach each other.", flush=True)
            has_complained = True
        time.sleep(POLL_SECONDS)


class Worker:
    def __init__(self, home: Path, scratch: Path, node: Node, cores: int) -> None:
        self._home, self._folder, self._restarts = home, scratch / "work", 0
        # The first node's output is the driver's alone.
        self._log = LOGS / "worker.log" if node.rank == 0 else None
        self._arguments = ["--host", node.host, "--cores", str(cores), "--memory", UNCOUNTED_MEMORY]
        self._arguments += ["--work-dir", str(self._folder), node.master_url]
        self._process = _start(home, "worker.Worker", self._arguments, self._log)

    def tend(self) -> None:
        """Starts it again if it has died, and has the logs of its executors kept with the run."""
        for log in self._folder.glob("app-*/*/stderr"):
            link = LOGS / f"executor-{log.parent.parent.name.rpartition('-')[2]}-{log.parent.name}.log"
            if LOGS.is_dir() and not link.is_symlink():
                link.symlink_to(os.path.relpath(log, LOGS))
        code = self._process.poll()
        if code is None:
            return
        if self._restarts == MAX_RESTARTS:
            sys.exit(f"{_last_words(self._log)}Spark's worker keeps ending, last with code {code}.")
        print(f"Spark's worker ended with code {code}, and is started again.", flush=True)
        self._process, self._restarts = (
            _start(self._home, "worker.Worker", self._arguments, self._log),
            self._restarts + 1,
        )
