"""Calls to the job's MLflow server."""

from __future__ import annotations

import json
import os
import shutil
import socket
import time
from http.client import HTTPException
from typing import IO, Any, Callable, Iterator, Mapping, TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, Request, build_opener

_TRACKING = "/api/2.0/mlflow/"
_ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"
_BLOCK_BYTES = 1 << 20
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

# The server is on this machine, so a proxy that is set for the job's downloads must not get these calls.
_opener = build_opener(ProxyHandler({}))

T = TypeVar("T")


class TrackingError(RuntimeError):
    """`code` is MLflow's error code, if the server gave one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def setting(name: str) -> str:
    value = os.environ.get(name)
    if not value:
        raise TrackingError(
            f"{name} is not set, so there is no run to record to. Runyard's azureml.core works only inside a job that"
            " does not set an MLFLOW_TRACKING_URI of its own, in a process that has kept the job's variables."
        )
    return value


def pairs(labels: Mapping[Any, object]) -> list[dict[str, str]]:
    return [{"key": str(key), "value": "" if value is None else str(value)} for key, value in labels.items()]


def from_pairs(labels: list[dict[str, str]]) -> dict[str, str]:
    return {label["key"]: label.get("value", "") for label in labels}


class Server:
    def __init__(self) -> None:
        self.uri = setting("MLFLOW_TRACKING_URI").rstrip("/")
        self._authorization = {"Authorization": f"Bearer {setting('MLFLOW_TRACKING_TOKEN')}"}
        self._timeout = float(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or 120)
        self._retries = int(os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES") or 7)

    def get(self, route: str, **query: object) -> Any:
        return self._call(lambda: self._request("GET", f"{_TRACKING}{route}?{urlencode(query)}"), json.load)

    def post(self, route: str, **fields: object) -> Any:
        body, headers = json.dumps(fields).encode(), {"Content-Type": "application/json"}
        return self._call(lambda: self._request("POST", _TRACKING + route, body, headers), json.load)

    def list_folder(self, location: str) -> list[dict[str, Any]]:
        """Empty for a file, and for a location that does not exist."""
        reply = self._call(lambda: self._request("GET", f"{_ARTIFACTS}?path={quote(location)}"), json.load)
        return list(reply.get("files", []))

    def upload(self, location: str, file: IO[bytes]) -> None:
        size = file.seek(0, os.SEEK_END)
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        route = f"{_ARTIFACTS}/{quote(location)}"
        self._call(lambda: self._request("PUT", route, _blocks(file, size), headers), lambda reply: reply.read())

    def download(self, location: str, path: str) -> None:
        def save(reply: Any) -> None:
            with open(path, "wb") as file:
                shutil.copyfileobj(reply, file, _BLOCK_BYTES)
            # Reading in blocks does not raise when the connection ends early.
            if reply.length:
                raise ConnectionError("the download broke off")

        self._call(lambda: self._request("GET", f"{_ARTIFACTS}/{quote(location)}"), save)

    def _request(
        self, method: str, route: str, body: bytes | Iterator[bytes] | None = None, headers: Mapping[str, str] = {}
    ) -> Request:
        return Request(self.uri + route, body, {**self._authorization, **headers}, method=method)

    def _call(self, make_request: Callable[[], Request], read: Callable[[Any], T]) -> T:
        """Retries, because a restart of the node's agent breaks the calls in flight and must not fail the job."""
        attempt = 0
        while True:
            request = make_request()
            try:
                with _opener.open(request, timeout=self._timeout) as reply:
                    return read(reply)
            except HTTPError as error:
                if error.code not in _PASSING_STATUSES or attempt >= self._retries:
                    raise _refusal(request, error) from None
            except (URLError, HTTPException, ConnectionError, socket.timeout) as error:
                if attempt >= self._retries:
                    raise TrackingError(f"no answer from {request.full_url}: {error}") from error
            time.sleep(min(0.5 * 2**attempt, 30))
            attempt += 1


def _blocks(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Exactly the announced size, even of a file that is still being written."""
    file.seek(0)
    while size:
        block = file.read(min(size, _BLOCK_BYTES))
        if not block:
            raise TrackingError(f"{file.name} shrank while it was being uploaded")
        size -= len(block)
        yield block


def _refusal(request: Request, error: HTTPError) -> TrackingError:
    text = error.read().decode(errors="replace")
    try:
        reply = json.loads(text)
        return TrackingError(f"{reply['error_code']}: {reply['message']}", reply["error_code"])
    except (ValueError, KeyError, TypeError):
        return TrackingError(f"{request.full_url} answered {error.code}: {text[:500]}")
