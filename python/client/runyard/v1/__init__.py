"""For notebooks of Azure ML's first SDK: import from here what they import from `azureml`."""

from ._compute import AmlCompute, ComputeTarget, ComputeTargetException
from ._configuration import Estimator, RunConfiguration, ScriptRunConfig
from ._data import Dataset, Datastore
from ._environment import CondaDependencies, Environment
from ._experiment import Experiment, Run, RunDetails
from ._targets import (
    AbstractComputeTarget,
    LocalTarget,
    RemoteTarget,
    attach_legacy_compute_target,
    is_compute_target_prepared,
    prepare_compute_target,
    remove_legacy_compute_target,
)
from ._workspace import Workspace

__all__ = [
    "AbstractComputeTarget",
    "AmlCompute",
    "ComputeTarget",
    "ComputeTargetException",
    "CondaDependencies",
    "Dataset",
    "Datastore",
    "Environment",
    "Estimator",
    "Experiment",
    "LocalTarget",
    "RemoteTarget",
    "Run",
    "RunConfiguration",
    "RunDetails",
    "ScriptRunConfig",
    "Workspace",
    "attach_legacy_compute_target",
    "is_compute_target_prepared",
    "prepare_compute_target",
    "remove_legacy_compute_target",
]
