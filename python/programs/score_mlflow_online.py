"""The scoring script of an online deployment that has only an MLflow model."""

from __future__ import annotations

import json
from typing import Any

from azureml_inference_server_http.api.aml_response import AMLResponse
from mlflow.exceptions import MlflowException
from runyard_serving.model import Model
from runyard_tables import TableError

FORMS = 'Send {"input_data": ...} with {"columns": [...], "data": [[...]]}, a list of rows, or named tensors.'
model: Model


def init() -> None:
    global model
    model = Model()


def run(body: str) -> Any:
    try:
        request = json.loads(body.encode())
        if not isinstance(request, dict) or "input_data" not in request:
            raise ValueError("it has no input_data")
        data = model.input_from(request["input_data"])
    except (ValueError, TypeError, IndexError, OverflowError, TableError) as error:
        return _refusal(f"The request cannot be read: {str(error).rstrip('.')}. {FORMS}")
    try:
        return model.predict(data, request.get("params"))
    except MlflowException as error:
        return _refusal(f"The input does not fit the model: {error.message}")
    except ValueError as error:
        return _refusal(f"The input does not fit the model: {error}")


def _refusal(message: str) -> Any:
    return AMLResponse({"message": message}, 400, json_str=True)
