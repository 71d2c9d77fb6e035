"""Calls to the job's loopback server, all of which are safe to repeat."""

from __future__ import annotations

import json
import os
import time
from http.client import HTTPException
from typing import IO, Any, Callable, Iterable, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

from .step import StepError, say, setting

_BLOCK_BYTES = 1 << 20
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Long enough for the node's agent or the scheduler to be upgraded.
_TIMEOUT_SECONDS = 30 * 60
_MAX_PAUSE_SECONDS = 5.0


class Lease(NamedTuple):
    number: int
    attempt: int


class Server:
    def __init__(self) -> None:
        self._api = setting("MLFLOW_TRACKING_URI").rstrip("/") + "/api/2.0"
        self._authorization = f"Bearer {setting('MLFLOW_TRACKING_TOKEN')}"
        self._results = f"{setting('MLFLOW_EXPERIMENT_ID')}/{setting('AZUREML_RUN_ID')}/artifacts/mini_batches"
        self._timeout = float(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or 120)
        # The server is on this machine, so a proxy that is set for the job's downloads must not get these calls.
        self._opener = build_opener(ProxyHandler({}))
        self._is_stopped = False

    def stop(self) -> None:
        """Keeps the slots from reporting the worker's own end as failed tries."""
        self._is_stopped = True

    def next_lease(self, slot: int, total: int, digest: str, finished: dict[str, Any] | None) -> Lease | None:
        body = json.dumps({"slot": slot, "total": total, "digest": digest, "finished": finished}).encode()
        headers = {"Content-Type": "application/json"}
        reply = json.loads(self._call("POST", "mlflow/runyard/next-mini-batch", lambda: body, headers))
        return Lease(int(reply["number"]), int(reply["try"])) if "number" in reply else None

    def store(self, name: str, file: IO[bytes]) -> None:
        def rewound() -> Iterable[bytes]:
            file.seek(0)
            # Given the file itself, http.client would send 8 KiB at a time.
            return iter(lambda: file.read(_BLOCK_BYTES), b"")

        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(file.seek(0, os.SEEK_END))}
        self._call("PUT", "mlflow-artifacts/artifacts/" + quote(f"{self._results}/{name}"), rewound, headers)

    def _call(
        self, method: str, route: str, body: Callable[[], bytes | Iterable[bytes]], headers: dict[str, str]
    ) -> bytes:
        url, headers = f"{self._api}/{route}", {**headers, "Authorization": self._authorization}
        pause, deadline = 0.05, None
        while not self._is_stopped:
            try:
                with self._opener.open(Request(url, body(), headers, method=method), timeout=self._timeout) as reply:
                    return bytes(reply.read())
            except HTTPError as error:
                trouble = _refusal(error)
                if error.code not in _PASSING_STATUSES:
                    raise StepError(trouble) from None
            except (OSError, HTTPException) as error:
                trouble = str(error)
            if deadline is None:
                deadline = time.monotonic() + _TIMEOUT_SECONDS
                say(f"A call to the job's server failed and is being repeated: {trouble}")
            elif time.monotonic() > deadline:
                raise StepError(f"{url} has failed for {_TIMEOUT_SECONDS // 60} minutes: {trouble}")
            time.sleep(pause)
            pause = min(pause * 2, _MAX_PAUSE_SECONDS)
        raise StepError("The worker is stopping.")


def _refusal(error: HTTPError) -> str:
    try:
        reply = json.load(error)
        return f"{reply['error_code']}: {reply['message']}"
    except (OSError, HTTPException, ValueError, KeyError, TypeError):
        return f"The job's server answered {error.code} {error.reason}."
