"""The job file's AutoML keys, in one spelling and with their types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .messages import InputError, Notices
from .model.values import as_text

# Keys that are accepted and do nothing, with what happens instead.
WITHOUT_EFFECT = {
    "training.enable_model_explainability": "no explanations are computed",
    "training.enable_onnx_compatible_models": "the model is saved for MLflow only",
    "training.enable_dnn_training": "no neural networks are trained",
    "training.stack_ensemble_settings": "a stack's last learner is always a linear one",
    "training.ensemble_model_download_timeout_minutes": "an ensemble's members are fitted again, not downloaded",
    "featurization.enable_dnn_featurization": "text is counted by its words",
    "featurization.dataset_language": "text in any language is split at spaces and punctuation",
    "forecasting.feature_lags": "only the target is lagged",
    "forecasting.use_stl": "series are not decomposed",
}


def fold(name: object) -> str:
    """The same for `LightGBM` and `light_gbm`."""
    return str(name).replace("_", "").replace("-", "").lower()


@dataclass(frozen=True)
class Settings:
    """Keys are paths such as `limits.max_trials`. An absent one gives None, or nothing."""

    values: dict[str, Any]

    def get(self, key: str) -> Any:
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def text(self, key: str) -> str | None:
        value = self.get(key)
        return None if value is None else name_of(value)

    def texts(self, key: str) -> list[str]:
        value = self.get(key)
        return [] if value is None else [name_of(each) for each in (value if isinstance(value, list) else [value])]

    def choice(self, key: str) -> str | None:
        """Folded, and None for `none` too."""
        return None if fold(self.get(key)) == "none" else fold(self.get(key))

    def flag(self, key: str, default: bool) -> bool:
        return default if self.get(key) is None else fold(self.get(key)) in ("true", "yes", "on", "1")

    def number(self, key: str) -> float | None:
        """None for `auto` too."""
        if self.choice(key) in (None, "auto"):
            return None
        try:
            return float(self.get(key))
        except (TypeError, ValueError):
            raise InputError(f"`{key}` must be a number, not `{self.get(key)}`.") from None

    def count(self, key: str) -> int | None:
        number = self.number(key)
        if number is not None and number < 1:
            raise InputError(f"`{key}` must be at least 1.")
        return None if number is None else int(number)

    def share(self, key: str) -> float | None:
        number = self.number(key)
        if number and not 0 < number < 1:
            raise InputError(f"`{key}` is a share of the rows, so it must be between 0 and 1, not {number:g}.")
        return number or None

    def required(self, key: str) -> str:
        value = self.text(key)
        if not value:
            raise InputError(f"A {self.task} job needs `{key}`.")
        return value

    @property
    def task(self) -> str:
        return fold(self.get("task"))

    @property
    def target(self) -> str:
        return self.required("target_column_name")

    @property
    def featurises(self) -> bool:
        # YAML reads an unquoted `off` as false.
        return self.choice("featurization.mode") not in ("off", "false")

    def note_those_without_effect(self, notices: Notices) -> None:
        for key, instead in WITHOUT_EFFECT.items():
            if self.get(key) and self.choice(key) not in (None, "false"):
                notices.add(f"`{key}` has no effect: {instead}.")
        if self.choice("training.training_mode") == "distributed":
            notices.add("`training.training_mode` has no effect: each trial runs on one node.")
        if self.task == "forecasting" and self.flag("training.enable_stack_ensemble", False):
            notices.add("`training.enable_stack_ensemble` has no effect in forecasting: only a vote is tried.")


def name_of(value: object) -> str:
    return value if isinstance(value, str) else as_text(value)
