"""Starts one of a job's services: `jupyter_lab FOLDER` or `tensor_board FOLDER`."""

import os
import sys

from runyard_serving.tools import jupyter_command, python_with

if __name__ == "__main__":
    (kind, folder), port = sys.argv[1:], os.environ["RUNYARD_PORT"]
    if kind == "jupyter_lab":
        command = jupyter_command(port, os.path.abspath(folder))
    else:
        flags = ["--host=127.0.0.1", f"--port={port}", f"--logdir={folder}"]
        command = [python_with("tensorboard"), "-m", "tensorboard.main", *flags]
    os.execv(command[0], command)
