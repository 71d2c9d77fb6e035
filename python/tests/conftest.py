"""Makes the programs importable, as they are in a job, whose working folder holds them."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "programs"))
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
