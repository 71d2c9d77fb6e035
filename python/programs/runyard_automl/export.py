"""Saves a predictor as an MLflow model that needs nothing of Runyard."""

from __future__ import annotations

import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import mlflow.sklearn
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from .model.predictors import Predictor
from .prepared import Prepared

ALWAYS = ("mlflow", "numpy", "pandas", "scipy", "scikit-learn")
PACKAGES = {
    "light_gbm": "lightgbm",
    "xg_boost_classifier": "xgboost",
    "xg_boost_regressor": "xgboost",
    "exponential_smoothing": "statsmodels",
    "auto_arima": "statsmodels",
}
SMALLER = {"mlflow": "mlflow-skinny", "xgboost": "xgboost-cpu"}
LABEL_TYPES = {"b": "boolean", "i": "long", "u": "long", "f": "double"}


def save(predictor: Predictor, prepared: Prepared, algorithms: list[str], folder: Path) -> None:
    packages = {*ALWAYS, *(PACKAGES[name] for name in algorithms if name in PACKAGES)}
    if prepared.timeline and prepared.timeline.country:
        packages.add("holidays")
    package = Path(__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch, package.name)
        code.mkdir()
        # Plain copies, since the originals may be read-only.
        for source in [package / "__init__.py", *(package / "model").glob("*.py")]:
            copy = code / source.relative_to(package)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(source, copy)
        mlflow.sklearn.save_model(
            predictor,
            str(folder),
            code_paths=[str(code)],
            serialization_format="pickle",
            signature=_signature(prepared),
            pip_requirements=sorted(map(_pinned, packages)),
            metadata={"task": prepared.settings.task, "columns": {each.name: each.kind for each in prepared.columns}},
        )


def _pinned(package: str) -> str:
    try:
        name = SMALLER.get(package, package)
        return f"{name}=={metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return f"{package}=={metadata.version(package)}"


def _signature(prepared: Prepared) -> ModelSignature:
    """Inputs are of any type, as MLflow refuses integers for a `double` and missing values for a `long`."""
    anything = AnyType()  # type: ignore[no-untyped-call]
    inputs = [ColSpec(anything, column.name) for column in prepared.columns]
    inputs += [ColSpec(anything, name, required=False) for name in prepared.unused]
    output = LABEL_TYPES.get(prepared.labels.dtype.kind, "string")
    return ModelSignature(Schema([*inputs]), Schema([ColSpec(output, prepared.settings.target)]))
