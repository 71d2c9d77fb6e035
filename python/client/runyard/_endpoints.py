"""The operations on endpoints and deployments, with the names and the arguments that azure-ai-ml gives them."""

from __future__ import annotations

import builtins
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from . import _azure
from ._errors import RunyardError
from ._operations import Operations, assignments
from ._poller import Poller, finished
from ._records import Deployment, Endpoint, Record
from ._run import Run
from ._sources import Given, source_of

_POLL_INTERVAL_SECONDS = 0.5


class _Endpoints(Operations):
    _noun: str

    def begin_create_or_update(self, endpoint: Given | Endpoint) -> Poller[Endpoint]:
        source = endpoint.as_file() if isinstance(endpoint, Endpoint) else source_of(endpoint)
        return finished(Endpoint(self._program.call(f"{self._noun} create", source)))

    def get(self, name: str) -> Endpoint:
        return Endpoint(self._program.call(f"{self._noun} show", name=name))

    def list(self) -> builtins.list[Endpoint]:
        return [Endpoint(endpoint) for endpoint in self._program.call(f"{self._noun} list")]

    def begin_delete(self, name: str) -> Poller[None]:
        return finished(self._program.call(f"{self._noun} delete", name=name))


class OnlineEndpoints(_Endpoints):
    _noun = "online-endpoint"

    def get_keys(self, name: str) -> Record:
        """It has `primary_key` and `secondary_key`, or `access_token` and `expiry_time_utc`."""
        given = self._program.call("online-endpoint get-credentials", name=name)
        if "accessToken" in given:
            return Record({"access_token": given["accessToken"], "expiry_time_utc": given["expiryTimeUtc"]})
        return Record({"primary_key": given["primaryKey"], "secondary_key": given["secondaryKey"]})

    def begin_regenerate_keys(self, name: str, *, key_type: str = "primary") -> Poller[None]:
        self._program.call("online-endpoint regenerate-keys", name=name, key_type=key_type)
        return finished(None)

    def invoke(
        self,
        endpoint_name: str,
        *,
        request_file: str | os.PathLike[str] | None = None,
        deployment_name: str | None = None,
    ) -> str:
        """The answer, as text."""
        flags = {"name": endpoint_name, "request_file": request_file, "deployment_name": deployment_name}
        answer = self._program.text("online-endpoint invoke", None, **flags)
        try:
            return json.dumps(json.loads(answer))
        except ValueError:
            return answer


class BatchEndpoints(_Endpoints):
    _noun = "batch-endpoint"

    def invoke(
        self,
        endpoint_name: str,
        *,
        deployment_name: str | None = None,
        input: object = None,
        inputs: Mapping[str, object] | None = None,
        outputs: Mapping[str, object] | None = None,
        job_name: str | None = None,
        experiment_name: str | None = None,
        params_override: builtins.list[Mapping[str, object]] | None = None,
    ) -> Run:
        """An input is an `Input`, a dictionary or a literal value. `input` may also be a path."""
        data = {"path": os.fspath(input)} if isinstance(input, (str, os.PathLike)) else input
        given = {"inputs": {**(inputs or {}), **({} if data is None else {"data": data})}, "outputs": outputs or {}}
        file = {side: {name: _azure.port(it) for name, it in ports.items()} for side, ports in given.items()}
        changes = {key: value for change in params_override or [] for key, value in change.items()}
        flags = {
            "name": endpoint_name,
            "deployment_name": deployment_name,
            "job_name": job_name,
            "experiment_name": experiment_name,
            "mini_batch_size": changes.pop("mini_batch_size", None),
            "instance_count": changes.pop("compute.instance_count", None),
            "set": [f"{key}={value}" for key, value in changes.items()],
        }
        return Run(self._program.call("batch-endpoint invoke", file, **flags))

    def list_jobs(self, endpoint_name: str) -> builtins.list[Run]:
        return [Run(run) for run in self._program.call("batch-endpoint list-jobs", name=endpoint_name)]


class _Deployments(Operations):
    _noun: str

    def begin_create_or_update(
        self, deployment: Given | Deployment, *, skip_script_validation: bool = False
    ) -> Poller[Deployment]:
        """Its result comes once it is ready, and raises with the reason if it has failed."""
        if isinstance(deployment, Deployment):
            flags = {"name": deployment.name, "endpoint_name": deployment.endpoint_name, "no_wait": True}
            put = self._program.call(f"{self._noun} update", None, set=assignments(deployment.changes()), **flags)
        else:
            put = self._program.call(f"{self._noun} create", source_of(deployment), no_wait=True)

        def settled() -> Deployment | None:
            latest = self.get(put["name"], put["endpoint_name"])
            return None if latest.provisioning_state in ("Creating", "Updating") else latest

        def finish(timeout: float | None) -> Deployment:
            began = time.monotonic()
            while (latest := settled()) is None:
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise TimeoutError(f"gave up after {timeout} seconds; the deployment goes on")
                time.sleep(_POLL_INTERVAL_SECONDS)
            if latest.provisioning_state == "Failed":
                hint = "`online_deployments.get_logs` has the whole log"
                raise RunyardError(f"the deployment {latest.name} has failed. {latest.reason}", hint)
            return latest

        return Poller(finish, lambda: settled() is not None)

    def get(self, name: str, endpoint_name: str) -> Deployment:
        return Deployment(self._program.call(f"{self._noun} show", name=name, endpoint_name=endpoint_name))

    def list(self, endpoint_name: str) -> builtins.list[Deployment]:
        return [Deployment(it) for it in self._program.call(f"{self._noun} list", endpoint_name=endpoint_name)]

    def begin_delete(self, name: str, endpoint_name: str) -> Poller[None]:
        return finished(self._program.call(f"{self._noun} delete", name=name, endpoint_name=endpoint_name))


class OnlineDeployments(_Deployments):
    _noun = "online-deployment"

    def get_logs(self, name: str, endpoint_name: str, lines: int = 5000, **ignored: Any) -> str:
        return self._program.text("online-deployment get-logs", name=name, endpoint_name=endpoint_name, lines=lines)


class BatchDeployments(_Deployments):
    _noun = "batch-deployment"

    def list_jobs(self, endpoint_name: str, *, name: str | None = None) -> builtins.list[Run]:
        if name is None:
            return BatchEndpoints(self._program).list_jobs(endpoint_name)
        listed = self._program.call("batch-deployment list-jobs", name=name, endpoint_name=endpoint_name)
        return [Run(run) for run in listed]
