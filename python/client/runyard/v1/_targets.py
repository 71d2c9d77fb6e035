"""Compute targets that Azure did not manage, and preparing a target ahead of time."""

from __future__ import annotations

import os

from .._errors import RunyardError, ValidationError
from ._compute import ComputeTargetException
from ._configuration import RunConfiguration
from ._experiment import Experiment, Run


class AbstractComputeTarget:
    def __init__(self, compute_target_type: str, name: str) -> None:
        self.type, self.name = compute_target_type, name


class LocalTarget(AbstractComputeTarget):
    """The scheduler's own machine."""

    def __init__(self) -> None:
        super().__init__("local", "local")


class RemoteTarget(AbstractComputeTarget):
    """A machine that `ssh` reaches with no password. `address` is `host` or `host:port`."""

    def __init__(
        self, name: str, address: str, username: str | None = None, *, private_key_file: str | None = None
    ) -> None:
        super().__init__("remote", name)
        self.address, self.username, self.private_key_file = address, username, private_key_file


def attach_legacy_compute_target(
    experiment: Experiment, source_directory: str | os.PathLike[str], compute_target: AbstractComputeTarget
) -> None:
    """Makes the machine a compute with the target's name. The local one is always there."""
    if isinstance(compute_target, LocalTarget):
        return
    if not isinstance(compute_target, RemoteTarget):
        message = f"a target of the type {compute_target.type} cannot be attached"
        raise ComputeTargetException(message, "use `RemoteTarget`, or `ComputeTarget.create` for a cluster")
    address = compute_target.address
    host, _, port = address.partition(":") if address.count(":") == 1 else (address, "", "")
    _call(
        experiment,
        "compute attach",
        name=compute_target.name,
        ssh="@".join(filter(None, [compute_target.username, host])),
        ssh_port=port or None,
        ssh_private_key_file=compute_target.private_key_file,
    )


def remove_legacy_compute_target(
    experiment: Experiment, source_directory: str | os.PathLike[str], compute_target_name: str
) -> None:
    """Waits for its runs, and removes what was installed on its machines."""
    if compute_target_name != "local":
        _call(experiment, "compute detach", name=compute_target_name)


def prepare_compute_target(
    experiment: Experiment, source_directory: str | os.PathLike[str], run_config: RunConfiguration
) -> Run:
    """Starts a run that builds the environment on the target."""
    run = experiment.workspace._program.call("compute prepare", _idle_job(run_config), detach=True)
    return Run(experiment, run["name"])


def is_compute_target_prepared(
    experiment: Experiment, source_directory: str | os.PathLike[str], run_config: RunConfiguration
) -> bool:
    return bool(experiment.workspace._program.call("compute is-prepared", _idle_job(run_config)))


def _idle_job(run_config: RunConfiguration) -> dict[str, object]:
    if not isinstance(run_config, RunConfiguration):
        raise ValidationError("`.runconfig` files are not read", "give a `RunConfiguration`")
    return run_config._as_job("true")


def _call(experiment: Experiment, command: str, **flags: object) -> None:
    try:
        experiment.workspace._program.call(command, None, **flags)
    except RunyardError as error:
        raise ComputeTargetException(error.message, error.hint) from None
