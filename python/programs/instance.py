"""Runs an instance's set-up scripts, which its argument lists as JSON, and then keeps JupyterLab going."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from runyard_serving.tools import jupyter_command

# One that ends sooner would end again.
MIN_LIFE_SECONDS = 30


def run_script(script: dict[str, Any], home: Path) -> None:
    name, seconds = script["name"], script["timeout_seconds"] or None
    command = script["command"]
    if f"AZURE_ML_INPUT_{name}" in os.environ:
        # Saved on Windows, it would not be a script at all.
        text = Path(os.environ[f"AZURE_ML_INPUT_{name}"]).read_bytes().replace(b"\r\n", b"\n")
        os.environ["RUNYARD_SCRIPT"] = os.path.abspath(f"{name}.sh")
        Path(f"{name}.sh").write_bytes(text[3:] if text.startswith(b"\xef\xbb\xbf") else text)
        command = f'"$(command -v bash || echo sh)" "$RUNYARD_SCRIPT" {command}'
    print(f"Running the {name}.", flush=True)
    try:
        code = subprocess.run(command, shell=True, cwd=home, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        sys.exit(f"The {name} took longer than its timeout_minutes. Raise that, or do less in it.")
    if code:
        sys.exit(f"The {name} ended with the code {code}. Mend it, and start the instance again.")


def main(scripts: list[dict[str, Any]]) -> int:
    home = Path.home()
    created = home / ".runyard" / "created"
    for script in scripts:
        if script["name"] != "creation_script":
            run_script(script, home)
        elif not created.exists():
            run_script(script, home)
            created.parent.mkdir(exist_ok=True)
            created.touch()
    command = jupyter_command(os.environ["RUNYARD_PORT_jupyter"], str(home))
    while True:
        began = time.monotonic()
        code = subprocess.run(command, cwd=home).returncode
        if time.monotonic() - began < MIN_LIFE_SECONDS:
            return code or 1
        print("JupyterLab has ended, and is started again.", flush=True)


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
