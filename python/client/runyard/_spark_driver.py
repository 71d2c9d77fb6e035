"""The driver of a notebook's Spark session. It is sent as a job's code, and is never imported.

`serve SECONDS` serves Spark Connect on loopback until nobody has used it for that long. `describe`, `relay PORT` and
`close` are run beside it, in a shell that only the run's owner can get.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

DESCRIPTION = Path("session.json")
CLOSED = Path("closed")
POLL_SECONDS = 0.25
ENDED = {"Finished", "Failed", "Canceled", "Closed"}


def serve(idle_seconds: float) -> None:
    from pyspark.sql import SparkSession

    token = secrets.token_hex(32)
    settings = {"grpc.binding.address": "127.0.0.1", "grpc.binding.port": "0", "authenticate.token": token}
    spark = SparkSession.builder.config(map={f"spark.connect.{key}": it for key, it in settings.items()}).getOrCreate()
    # This is how Java sees an object of Scala's.
    service = getattr(getattr(spark._jvm.org.apache.spark.sql.connect.service, "SparkConnectService$"), "MODULE$")
    service.start(spark._jsc.sc())
    paths = {
        name: path for name, path in os.environ.items() if name.startswith(("AZURE_ML_INPUT_", "AZURE_ML_OUTPUT_"))
    }
    partial = DESCRIPTION.with_suffix(".partial")
    partial.touch(mode=0o600)
    partial.write_text(json.dumps({"port": service.localPort(), "token": token, "paths": paths}))
    partial.rename(DESCRIPTION)
    print("The session is open.", flush=True)
    last_use = time.time()
    while not CLOSED.exists():
        time.sleep(POLL_SECONDS)
        last_use = max(last_use, last_use_of(service, spark))
        if time.time() - last_use > idle_seconds:
            print(f"The session has been idle for {idle_seconds:g} seconds, and ends.", flush=True)
            break
    DESCRIPTION.unlink()
    service.stop(spark._jvm.scala.Option.empty(), spark._jvm.scala.Option.empty())
    spark.stop()


def last_use_of(service: Any, spark: Any) -> float:
    queries = service.listActiveExecutions()
    # One that has ended stays listed until its client releases it, which a client may never do.
    statuses = {query.status().toString() for query in items_of(queries.right().get())} if queries.isRight() else set()
    # Inferring a schema runs jobs outside any query.
    if statuses - ENDED or spark.sparkContext.statusTracker().getActiveJobsIds():
        return time.time()
    clients = items_of(service.sessionManager().listActiveSessions())
    return max((float(client.lastAccessTimeMs()) / 1000 for client in clients), default=0)


def items_of(scala_sequence: Any) -> list[Any]:
    return [scala_sequence.apply(index) for index in range(scala_sequence.size())]


def describe() -> None:
    while not DESCRIPTION.exists():
        time.sleep(POLL_SECONDS)
    print(DESCRIPTION.read_text())


def relay(port: int) -> None:
    """Between standard input and output, and the port."""
    server = socket.create_connection(("127.0.0.1", port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 16):
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := server.recv(1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(float(sys.argv[2]))
    elif sys.argv[1] == "relay":
        relay(int(sys.argv[2]))
    elif sys.argv[1] == "close":
        CLOSED.touch()
    else:
        describe()
