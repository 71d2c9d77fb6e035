"""Runyard's stand-in for Azure ML's SDK v1. It records a job's results through the job's MLflow server."""

import sys

from .._runyard.unserved import PlaceholderModules, placeholders
from .experiment import Experiment
from .model import Model
from .run import Run
from .workspace import Workspace

__all__ = ["Experiment", "Model", "Run", "Workspace"]

# The release of azureml-core whose signatures are followed.
VERSION = __version__ = "1.61.0"

__getattr__ = placeholders(__name__)
sys.meta_path.append(PlaceholderModules())
