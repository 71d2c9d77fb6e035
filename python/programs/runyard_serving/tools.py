"""Starting JupyterLab and TensorBoard in an environment that may lack them."""

from __future__ import annotations

import glob
import importlib.util
import os
import subprocess
import sys
import tempfile


def python_with(package: str) -> str:
    """A Python that has the package, and all that this one has. The environment itself is not changed."""
    if importlib.util.find_spec(package):
        return sys.executable
    print(f"Installing {package}. Add it to the environment to start sooner.", flush=True)
    # Beside the working folder, so that it goes with the run.
    folder = tempfile.mkdtemp(prefix=f"{package}-", dir=os.path.dirname(os.getcwd()))
    python = os.path.join(folder, "bin", "python")
    steps = [[python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", package]]
    if not importlib.util.find_spec("pip"):
        steps.insert(0, [python, "-m", "ensurepip"])
    try:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (packages,) = glob.glob(os.path.join(glob.escape(folder), "lib", "*", "site-packages"))
        with open(os.path.join(packages, "environment.pth"), "w") as file:
            file.writelines(f"{path}\n" for path in sys.path if path.endswith("-packages"))
        for step in steps:
            subprocess.run(step, check=True)
    except subprocess.CalledProcessError:
        sys.exit(f"{package} could not be installed. Add it to the environment.")
    return python


def jupyter_command(port: str, folder: str) -> list[str]:
    """Other jobs on the node can reach its port, so it asks for the key that the scheduler sends."""
    os.environ["JUPYTER_TOKEN"] = os.environ.pop("RUNYARD_SERVICE_KEY")
    settings = {"ip": "127.0.0.1", "port": port, "port_retries": 0, "root_dir": folder}
    settings.update(allow_root=True, allow_remote_access=True, quit_button=False)
    flags = [f"--ServerApp.{name}={value}" for name, value in settings.items()]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly"]
    flags.append("--LabApp.news_url=None")
    return [python_with("jupyterlab"), "-m", "jupyterlab", "--no-browser", *flags]
