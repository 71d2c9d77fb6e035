"""Puts the `runyard` program into the wheel: the one that RUNYARD_BINARY names, or else a release build."""

from __future__ import annotations

import json
import os
import subprocess
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ProgramHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        own_platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{os.environ.get('RUNYARD_WHEEL_PLATFORM', own_platform)}"
        build_data["pure_python"] = False
        program = os.environ.get("RUNYARD_BINARY") or self._build()
        build_data["shared_scripts"] = {os.path.abspath(program): "runyard"}

    def _build(self) -> str:
        command = "cargo build --locked --release --package runyard --message-format json-render-diagnostics"
        messages = map(json.loads, subprocess.check_output(command.split(), cwd=self.root).splitlines())
        return str([message["executable"] for message in messages if message.get("executable")][-1])
