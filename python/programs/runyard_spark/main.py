"""Every node has a worker. The first has the master and the driver too, and ends as the driver does."""

from __future__ import annotations

import subprocess
import time
from pathlib import Path

from . import daemons, setup
from .job import Application, executors_on, read_application, read_node

TENDING_SECONDS = 0.25


def main(arguments: list[str]) -> int:
    application, node, home = read_application(), read_node(), setup.find_spark()
    counts = [executors_on(rank, application, node) for rank in range(node.count)]
    # Beside the working folder, so that it goes with the run.
    scratch = Path.cwd().parent / "spark"
    setup.configure(home, scratch, application, node, sum(counts))
    if node.rank > 0:
        daemons.wait_for_master(node)
    else:
        if sum(counts) < application.executors:
            print(
                f"Its nodes have memory for {sum(counts)} of the {application.executors} executors. "
                "For more, lower spark.executor.memory, or use larger nodes.",
                flush=True,
            )
        daemons.start_master(home, node)
    worker = daemons.Worker(home, scratch, node, counts[node.rank] * application.executor_cores)
    driver = subprocess.Popen(submit_command(home, application) + arguments) if node.rank == 0 else None
    while driver is None or driver.poll() is None:
        time.sleep(TENDING_SECONDS)
        worker.tend()
    return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode


def submit_command(home: Path, application: Application) -> list[str]:
    command = [str(home / "bin" / "spark-submit")]
    entry, jars = application.entry_file, application.jars
    if application.entry_class:
        command += ["--class", application.entry_class]
        entry, *jars = jars
    lists = {
        "py-files": application.py_files,
        "jars": jars,
        "files": application.files,
        "archives": application.archives,
    }
    command += [f"--{flag}={','.join(paths)}" for flag, paths in lists.items() if paths]
    return [*command, f"./{entry}" if entry.startswith("-") else entry]
