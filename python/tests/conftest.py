"""Makes the programs importable, as they are in a job, whose working folder holds them."""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest
from parallel_harness import Scheduler

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "programs"))
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture
def step(tmp_path):
    with closing(Scheduler(tmp_path)) as scheduler:
        yield scheduler


@pytest.fixture(autouse=True, scope="session")
def _outside_the_repository(tmp_path_factory):
    """MLflow creates `mlruns` in the current folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("current"))
        yield
