"""A notebook's Spark session: a Spark job that serves Spark Connect, reached through the scheduler."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import JobFailedError, RunyardError, ValidationError
from ._program import Program, find_program
from ._run import Run

_DRIVER = Path(__file__).with_name("_spark_driver.py")
_POLL_SECONDS = 0.5


class ServerlessSpark:
    """Starts a driver and executors, and returns once `spark` can be used. They end when idle, or with `close()`.

    `inputs`, `outputs`, `conf` and `environment` are as in a Spark job's file.
    """

    run: Run
    # A `pyspark.sql.SparkSession`.
    spark: Any
    # The paths by which Spark knows them.
    inputs: dict[str, str]
    outputs: dict[str, str]

    def __init__(
        self,
        *,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        conf: Mapping[str, object] | None = None,
        instance_type: str | None = None,
        compute: str | None = None,
        environment: str | Mapping[str, Any] | None = None,
        idle_seconds: float = 1200,
        workspace_name: str | None = None,
    ) -> None:
        if not idle_seconds > 0:
            raise ValidationError(f"`idle_seconds` is {idle_seconds}", "give a number above 0")
        version = _client_version()
        # Functions are sent to executors as bytecode, which only the same Python can run.
        packages = ["python={}.{}".format(*sys.version_info), {"pip": [f"pyspark[connect]=={version}"]}]
        with tempfile.TemporaryDirectory() as code:
            shutil.copy(_DRIVER, code)
            job = {
                "type": "spark",
                "display_name": "Spark session",
                "code": code,
                "entry": {"file": _DRIVER.name},
                "args": f"serve {float(idle_seconds)}",
                "inputs": inputs,
                "outputs": outputs,
                "conf": conf,
                "compute": compute,
                "environment": environment or {"conda_file": {"dependencies": packages}},
                "resources": {"instance_type": instance_type, "runtime_version": "4.0"},
            }
            self.run = Run(Program(workspace_name).call("job create", job))
        self._listener = socket.create_server(("127.0.0.1", 0))
        try:
            description = self._wait_until_open()
            threading.Thread(target=self._relay, args=[description["port"]], daemon=True).start()
            self.spark = _connect(self.run, self._listener.getsockname()[1], description["token"])
        except BaseException:
            self._listener.close()
            self.run.cancel()
            raise
        paths = description["paths"]
        self.inputs = {name: paths[key] for name in inputs or {} if (key := f"AZURE_ML_INPUT_{name}") in paths}
        self.outputs = {name: paths[f"AZURE_ML_OUTPUT_{name}"] for name in outputs or {}}

    def close(self) -> None:
        """Returns once its outputs are stored and its nodes are free."""
        if not self.run.refresh().ended_at:
            with contextlib.suppress(Exception):
                self.spark.stop()
            if subprocess.run(self._beside_driver("close"), stdin=subprocess.DEVNULL, capture_output=True).returncode:
                self.run.cancel()
            self.run.wait(raise_on_error=False)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self) -> ServerlessSpark:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ServerlessSpark(run={self.run.name!r})"

    def _beside_driver(self, arguments: str) -> list[str]:
        place = [f"--name={self.run.name}", f"--workspace-name={self.run.workspace}"]
        script = f'exec "$(command -v python || echo python3)" {_DRIVER.name} {arguments}'
        return [find_program(), "job", "connect-ssh", *place, "--", script]

    def _wait_until_open(self) -> Any:
        said = ""
        while not self.run.refresh().ended_at:
            if self.run.reason != said:
                print(said := self.run.reason, file=sys.stderr)
            if self.run.status == "Running":
                asked = subprocess.run(self._beside_driver("describe"), stdin=subprocess.DEVNULL, capture_output=True)
                if asked.returncode == 0:
                    return json.loads(asked.stdout)
            time.sleep(_POLL_SECONDS)
        hint = f"its log is in `runyard job logs -n {self.run.name}`"
        raise JobFailedError(f"the Spark session {self.run.name} is {self.run.status}: {self.run.reason}", hint)

    def _relay(self, port: int) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._listener.accept()[0], port], daemon=True).start()

    def _carry(self, connection: socket.socket, port: int) -> None:
        """Interrupting a notebook signals its whole group, and must not cut the session off."""
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            command, pipe = self._beside_driver(f"relay {port}"), connection.fileno()
            subprocess.run(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _client_version() -> str:
    hint = "run `pip install pyspark-client`"
    try:
        import pyspark
    except ImportError:
        raise RunyardError("a Spark session needs Spark's client", hint) from None
    if int(pyspark.__version__.partition(".")[0]) < 4:
        raise RunyardError(f"a Spark session needs a client of Spark 4, and this is {pyspark.__version__}", hint)
    # It names the packages that it lacks, and should do so before a cluster is started.
    importlib.import_module("pyspark.sql.connect.session")
    return str(pyspark.__version__)


def _connect(run: Run, port: int, token: str) -> Any:
    from pyspark.sql.connect.client import DefaultChannelBuilder
    from pyspark.sql.connect.client.retries import DefaultPolicy
    from pyspark.sql.connect.session import SparkSession

    attempts = len(run.refresh().attempts)

    class WhileItRuns(DefaultPolicy):  # type: ignore[misc]
        """Spark's client would take the session's end for a passing fault, and try again for ten minutes."""

        def can_retry(self, error: BaseException) -> bool:
            may_pass = bool(super().can_retry(error))
            if may_pass and run.refresh().ended_at:
                raise RunyardError(f"the Spark session {run.name} has ended, as it does when idle", "open another")
            # A new driver has nothing of the session, and another token.
            if may_pass and len(run.attempts) > attempts:
                run.cancel()
                raise RunyardError(f"the Spark session {run.name} has lost its driver", "open another")
            return may_pass

    # As `SparkSession.builder.remote` does, so that `pyspark.sql.functions` looks for no local JVM.
    os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
    # Only under this name does the client send a token without TLS, which the tunnel has.
    channel = DefaultChannelBuilder(f"sc://localhost:{port}/;token={token}", [("grpc.enable_http_proxy", 0)])
    spark = SparkSession.builder.channelBuilder(channel).create()
    spark.client.set_retry_policies([WhileItRuns()])
    return spark
