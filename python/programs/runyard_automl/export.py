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
from runyard_tables import parsing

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
        shutil.copyfile(parsing.__file__, code / "model" / "parsing.py")
        mlflow.sklearn.save_model(
            predictor,
            str(folder),
            code_paths=[str(code)],
            serialization_format="pickle",
            signature=_signature(prepared),
            pip_requirements=sorted(map(_pinned, packages)),
            metadata=_metadata(prepared),
        )


def _metadata(prepared: Prepared) -> dict[str, object]:
    numbers = {column.name for column in prepared.columns if column.kind == "number"}
    if prepared.timeline:
        numbers.add(prepared.settings.target)
    return {
        "task": prepared.settings.task,
        "columns": {column.name: column.kind for column in prepared.columns},
        # A batch deployment hands these over as they are written, since the model knows best what they mean.
        "runyard_text_columns": [name for name in prepared.inputs if name not in numbers],
    }


def _pinned(package: str) -> str:
    try:
        name = SMALLER.get(package, package)
        return f"{name}=={metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return f"{package}=={metadata.version(package)}"


def _signature(prepared: Prepared) -> ModelSignature:
    """Inputs are of any type, as MLflow refuses integers for a `double` and missing values for a `long`."""
    anything = AnyType()  # type: ignore[no-untyped-call]
    used = {column.name for column in prepared.columns}
    # In the table's order, which is that of a request whose rows have no names.
    inputs = [ColSpec(anything, name, required=name in used) for name in prepared.inputs]
    output = LABEL_TYPES.get(prepared.labels.dtype.kind, "string")
    return ModelSignature(Schema([*inputs]), Schema([ColSpec(output, prepared.settings.target)]))
