"""Azure's helper for entry scripts."""

from __future__ import annotations

import json
import logging
import os
import sys

# The script imports this before it has a chance to change the working folder.
_WORKING_FOLDER = os.getcwd()


class EntryScript:
    @property
    def logging_level(self) -> str:
        return str(json.loads(os.environ["RUNYARD_PARALLEL"]).get("logging_level") or "info").upper()

    @property
    def logger(self) -> logging.Logger:
        """Writes to the log of the worker's run."""
        logger = logging.getLogger("azureml_user.parallel_run")
        if not logger.handlers:
            handler = logging.StreamHandler(sys.stdout)
            handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {self.agent_name}: %(message)s"))
            logger.addHandler(handler)
            logger.setLevel(self.logging_level)
            logger.propagate = False
        return logger

    @property
    def agent_name(self) -> str:
        return f"process{os.getpid()}"

    @property
    def working_dir(self) -> str:
        return _WORKING_FOLDER

    @property
    def output_dir(self) -> str:
        """Kept with the worker's run. The outputs of the step come as arguments."""
        return _folder("outputs")

    @property
    def log_dir(self) -> str:
        return _folder("logs")


def _folder(name: str) -> str:
    path = os.path.join(_WORKING_FOLDER, name)
    os.makedirs(path, exist_ok=True)
    return path
