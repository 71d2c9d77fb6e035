"""The objects of azure-ai-ml as the files that they stand for.

That SDK writes most of a file itself. What it writes is for its own eyes, so this mends the rest: local paths,
booleans, bindings and references.
"""

from __future__ import annotations

import copy
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from ._errors import ValidationError
from ._records import Asset

_ASSET = re.compile(r"[\w.-]+[:@][\w.+-]+")
_AUTOML_TABLES = ("training_data", "validation_data", "test_data")
# On a stub, the reference and the type of the registered component that it stands for.
_STANDS_FOR, _OF_TYPE = "runyard.stands_for", "runyard.type"
_PORT_KEYS = ("type", "optional", "default", "min", "max", "enum", "description")


def is_entity(value: object) -> bool:
    return any(kind.__module__.startswith("azure.ai.ml") for kind in type(value).__mro__)


def document(entity: Any) -> dict[str, Any]:
    # Writing a file makes it warn of every experimental class that it has.
    warnings = logging.getLogger("azure.ai.ml._utils._experimental")
    was_disabled, warnings.disabled = warnings.disabled, True
    try:
        job = _writable(entity)
        file: dict[str, Any] = _without_nulls(job._to_dict())
    finally:
        warnings.disabled = was_disabled
    if file.get("enable_node_public_ip"):
        # Its default, which would cause a notice.
        del file["enable_node_public_ip"]
    if "jobs" not in file and hasattr(entity, "_to_job"):
        file["inputs"] = {**_defaults(entity), **file.get("inputs", {})}
    if "jobs" in file:
        # It leaves out those that say nothing about themselves.
        file["outputs"] = {**{name: {} for name in job.outputs}, **file.get("outputs", {})}
    _mend(file, job, os.path.abspath(entity.base_path or "."))
    return file


def as_component(given: Any) -> Any:
    """Of a function under `@pipeline`, or of what `command(…)` makes. Anything else stays as it is."""
    if hasattr(given, "_pipeline_builder"):
        return given._pipeline_builder.build(user_provided_kwargs={})
    return given.component if is_entity(given) and hasattr(given, "_to_job") else given


def component_stub(fields: Mapping[str, Any]) -> Any:
    """It has the ports that `@pipeline` checks, and is replaced by a reference when the pipeline is submitted."""
    from azure.ai.ml.entities import CommandComponent

    def ports(side: str) -> dict[str, Any]:
        declared = (fields.get(side) or {}).items()
        return {
            name: {"type": "uri_folder", **{key: port[key] for key in _PORT_KEYS if key in (port or {})}}
            for name, port in declared
        }

    tags = {_STANDS_FOR: fields["id"], _OF_TYPE: fields["type"]}
    name = fields["name"]
    return CommandComponent(name=name, display_name=name, tags=tags, inputs=ports("inputs"), outputs=ports("outputs"))


def port(given: Any) -> Any:
    """An `Input` or an `Output` as a file has it. Anything else stays as it is."""
    if not is_entity(given):
        return given
    if given.path is None:
        return getattr(given, "default", None)
    return {"type": given.type, "path": _mended_path(str(given.path), os.getcwd())}


def tier_name(given: str) -> str:
    """Azure's SDKs take `LowPriority` too, but a file does not."""
    return given.lower().replace("lowpriority", "low_priority")


def _writable(entity: Any) -> Any:
    if isinstance(tier := getattr(entity, "tier", None), str):
        entity = copy.copy(entity)
        entity.tier = tier_name(tier)
    for key in ("model", "component"):
        if isinstance(asset := getattr(entity, key, None), Asset):
            entity = copy.copy(entity)
            setattr(entity, key, asset.id)
    if not hasattr(entity, "_to_job"):
        return entity
    # `command(…)` and `.sweep(…)` make steps, which become jobs when they are submitted alone.
    job = entity._to_job()
    if job.type == "command" and job.environment is None and (job.command is None or entity.component.environment):
        raise ValidationError("a component cannot be submitted alone", "call it inside a function under `@pipeline`")
    return job


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        given = {key: inner for key, inner in value.items() if inner is not None and (key, inner) != ("properties", {})}
        # An output that says nothing about itself is still one.
        if isinstance(outputs := given.get("outputs"), Mapping):
            given["outputs"] = {name: output or {} for name, output in outputs.items()}
        return {key: _without_nulls(inner) for key, inner in given.items()}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _defaults(step: Any) -> dict[str, Any]:
    """Of inputs that were given as `Input(type="number", default=3)`, which a job has no place for."""
    given = getattr(step, "inputs", None) or {}
    declared = getattr(getattr(step, "component", None), "inputs", None) or {}
    return {name: port.default for name, port in declared.items() if port.default is not None and name in given}


def _mend(file: dict[str, Any], entity: Any, folder: str) -> None:
    """`file` is a job, a step, a component or a deployment, and `entity` what it was written from."""
    # Azure fills it in with what the run has logged.
    file.pop("parameters", None)
    _mend_inputs(file, entity, folder)
    for name, output in file.get("outputs", {}).items():
        if isinstance(output, dict) and "job_output_type" in output:
            output["type"] = output.pop("job_output_type")
        if isinstance(output, dict) and "value" in output:
            file["outputs"][name] = output["value"]
    for holder in (file, file.get("task"), file.get("code_configuration")):
        _mend_program(holder, folder)
    if "model" in file:
        file["model"] = _mended_input(file["model"], folder)
    for key in ("component", "trial"):
        inner = file.get(key)
        if isinstance(inner, dict) and _STANDS_FOR in inner.get("tags", {}):
            file[key] = inner["tags"][_STANDS_FOR]
            file["type"] = inner["tags"][_OF_TYPE] if key == "component" else file["type"]
        elif isinstance(inner, dict):
            part = getattr(entity, key)
            _mend(inner, part, os.path.abspath(getattr(part, "base_path", None) or folder))
    if file.get("jobs"):
        _mend_steps(file, entity, folder)


def _mend_steps(file: dict[str, Any], entity: Any, folder: str) -> None:
    # A pipeline's parameter that is None is not written, and its steps go without it.
    parameters = [*entity.inputs, *getattr(entity, "component", entity).inputs]
    unset = [f"${{{{parent.inputs.{key}}}}}" for key in parameters if key not in file.get("inputs", {})]
    for name, step in file["jobs"].items():
        _mend(step, entity.jobs[name], folder)
        if "inputs" in step:
            step["inputs"] = {key: value for key, value in step["inputs"].items() if value not in unset}


def _mend_inputs(file: dict[str, Any], entity: Any, folder: str) -> None:
    """It writes booleans as 1 and 0, where Azure's script gets True and False."""
    inputs = getattr(entity, "inputs", None) or {}
    for name, written in file.get("inputs", {}).items():
        given = _given(inputs.get(name))
        is_asset = type(given).__name__ == "Input" and str(given.path).startswith("azureml:")
        if isinstance(given, bool):
            file["inputs"][name] = given
        elif not is_asset:
            file["inputs"][name] = _mended_input(written, folder)
    for name, written in file.get("search_space", {}).items():
        choices = getattr(entity.search_space[name], "values", None)
        if isinstance(choices, list) and any(isinstance(choice, bool) for choice in choices):
            written["values"] = list(choices)
    for table in file.keys() & _AUTOML_TABLES:
        # In a step, it writes a table as Python would print it.
        if isinstance(file[table], str) and file[table].startswith("{"):
            given = _given(getattr(entity, table))
            file[table] = {"type": given.type, "path": given.path}
        file[table] = _mended_input(file[table], folder)


def _given(port: Any) -> Any:
    return getattr(port, "_data", port)


def _mend_program(holder: Any, folder: str) -> None:
    if not isinstance(holder, dict):
        return
    if isinstance(code := holder.get("code"), str):
        holder["code"] = _mended_path(code, folder)
    if holder.get("environment") == "azureml:host":
        holder["environment"] = "host"


def _mended_input(written: Any, folder: str) -> Any:
    if not isinstance(written, dict) or not isinstance(path := written.get("path"), str):
        return written
    if path.startswith("${{") and len(written) == 1:
        return path
    return {**written, "path": _mended_path(path, folder)}


def _mended_path(path: str, folder: str) -> str:
    """It puts `azureml:` before a local path too."""
    rest = path.removeprefix("azureml:")
    if "://" in path or "${{" in path or rest.startswith(("/subscriptions/", "runs:", "models:")):
        return path
    local = os.path.normpath(os.path.join(folder, os.path.expanduser(rest)))
    return path if _ASSET.fullmatch(rest) and not os.path.exists(local) else local
