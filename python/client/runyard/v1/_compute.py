"""Clusters."""

from __future__ import annotations

import builtins
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._azure import tier_name
from .._errors import ResourceNotFoundError, RunyardError
from .._records import Compute

if TYPE_CHECKING:
    from ._workspace import Workspace

_LOOK_AGAIN_SECONDS = 0.5


class ComputeTargetException(RunyardError):
    pass


@dataclass(frozen=True)
class ComputeStatus:
    _compute: Compute

    @property
    def provisioning_state(self) -> str:
        return self._compute.provisioning_state

    @property
    def allocation_state(self) -> str:
        return "Resizing" if self._compute.resizing else "Steady"

    @property
    def current_node_count(self) -> int:
        return sum(self._compute.node_counts[state] for state in ("idle", "busy", "draining"))

    @property
    def errors(self) -> list[str] | None:
        return [self._compute.provider_error] if self._compute.provider_error else None

    def serialize(self) -> dict[str, Any]:
        compute, counts = self._compute, self._compute.node_counts
        return {
            "currentNodeCount": self.current_node_count,
            "targetNodeCount": compute.node_count - counts["releasing"],
            "nodeStateCounts": {
                "preparingNodeCount": counts["starting"],
                "runningNodeCount": counts["busy"],
                "idleNodeCount": counts["idle"],
                "unusableNodeCount": counts["unreachable"] + counts["draining"],
                "leavingNodeCount": counts["releasing"],
            },
            "allocationState": self.allocation_state,
            "errors": self.errors,
            "provisioningState": self.provisioning_state,
            "scaleSettings": {
                "minNodeCount": compute.min_instances,
                "maxNodeCount": compute.max_instances,
                "nodeIdleTimeBeforeScaleDown": f"PT{compute.idle_time_before_scale_down or 0}S",
            },
            "vmPriority": "LowPriority" if compute.tier == "low_priority" else "Dedicated",
            "vmSize": compute.size,
        }


class ComputeTarget:
    def __init__(self, workspace: Workspace, name: str) -> None:
        """Gets one that exists."""
        self.workspace, self.name = workspace, name
        try:
            compute = self._read()
        except ResourceNotFoundError as error:
            raise ComputeTargetException(error.message, "create it with `ComputeTarget.create`") from None
        self.type = {"amlcompute": "AmlCompute", "kubernetes": "Kubernetes"}.get(compute.type, "VirtualMachine")
        if compute.type == "amlcompute":
            # Azure's tutorials check `type(target) is AmlCompute`.
            self.__class__ = AmlCompute
        self.vm_size, self.provisioning_state = compute.size, compute.provisioning_state

    @classmethod
    def create(cls, workspace: Workspace, name: str, provisioning_configuration: Mapping[str, Any]) -> ComputeTarget:
        try:
            workspace.client.compute.begin_create_or_update({**provisioning_configuration, "name": name})
        except RunyardError as error:
            raise ComputeTargetException(error.message, error.hint) from None
        return cls(workspace, name)

    @classmethod
    def list(cls, workspace: Workspace) -> builtins.list[ComputeTarget]:
        return [cls(workspace, compute.name) for compute in workspace.client.compute.list()]

    def _read(self) -> Compute:
        return self.workspace.client.compute.get(self.name)

    def get_status(self) -> ComputeStatus:
        return ComputeStatus(self._read())

    def wait_for_completion(
        self, show_output: bool = False, min_node_count: int | None = None, timeout_in_minutes: float = 25
    ) -> None:
        """Until it has that many nodes, or by default its minimum."""
        deadline = time.monotonic() + timeout_in_minutes * 60
        wanted = (self._read().min_instances or 0) if min_node_count is None else min_node_count
        while (status := self.get_status()).current_node_count < wanted:
            if time.monotonic() > deadline:
                message = f"{self.name} has {status.current_node_count} of {wanted} nodes"
                raise ComputeTargetException(message, (status.errors or ["raise its `min_nodes`, or wait longer"])[0])
            time.sleep(_LOOK_AGAIN_SECONDS)
        if show_output:
            print(f"{self.name} is ready.")

    def update(
        self,
        min_nodes: int | None = None,
        max_nodes: int | None = None,
        idle_seconds_before_scaledown: int | None = None,
    ) -> None:
        self.workspace._program.call(
            "compute update",
            name=self.name,
            min_instances=min_nodes,
            max_instances=max_nodes,
            idle_time_before_scale_down=idle_seconds_before_scaledown,
        )

    def list_nodes(self) -> builtins.list[dict[str, Any]]:
        return [node.as_dict() for node in self.workspace.client.compute.list_nodes(self.name)]

    def delete(self) -> None:
        self.workspace.client.compute.begin_delete(self.name)

    def __repr__(self) -> str:
        return f"{self.type}(name={self.name!r})"


class AmlCompute(ComputeTarget):
    @staticmethod
    def provisioning_configuration(
        vm_size: str = "",
        vm_priority: str | None = None,
        min_nodes: int | None = None,
        max_nodes: int | None = None,
        idle_seconds_before_scaledown: int = 1800,
        *,
        tags: Mapping[str, str] | None = None,
        description: str | None = None,
        **ignored: object,
    ) -> dict[str, Any]:
        """Azure's settings for networks, identities and SSH are ignored."""
        settings = {
            "type": "amlcompute",
            "size": vm_size or None,
            "tier": vm_priority and tier_name(vm_priority),
            "min_instances": min_nodes,
            "max_instances": max_nodes,
            "idle_time_before_scale_down": idle_seconds_before_scaledown,
            "tags": tags,
            "description": description,
        }
        # A null would reset the setting of a cluster that exists.
        return {key: value for key, value in settings.items() if value is not None}
