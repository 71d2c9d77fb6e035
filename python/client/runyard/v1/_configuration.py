"""The three ways in which the first SDK describes a job."""

from __future__ import annotations

import copy
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from .._errors import ValidationError
from ._data import Dataset
from ._environment import CondaDependencies, Environment


class Named(Protocol):
    @property
    def name(self) -> str: ...


class RunConfiguration:
    def __init__(
        self,
        script: str | None = None,
        arguments: Sequence[object] | None = None,
        framework: str | None = None,
        conda_dependencies: CondaDependencies | None = None,
    ) -> None:
        self.script, self.arguments = script, arguments or []
        self.target: str | Named = "local"
        self.environment = Environment("default")
        self.environment.python.conda_dependencies = conda_dependencies or CondaDependencies()
        self.environment_variables: dict[str, str] = {}
        self.node_count = 1
        self.max_run_duration_seconds: int | None = None
        self.data: dict[str, Dataset] = {}

    def _as_job(self, command: str) -> dict[str, Any]:
        return {
            "command": command,
            "compute": self.target if isinstance(self.target, str) else self.target.name,
            "environment": self.environment._for_job(),
            "environment_variables": {**self.environment.environment_variables, **self.environment_variables},
            "resources": {"instance_count": self.node_count},
            "limits": {"timeout": self.max_run_duration_seconds},
        }


class ScriptRunConfig:
    def __init__(
        self,
        source_directory: str | os.PathLike[str],
        script: str | None = None,
        arguments: Sequence[object] | None = None,
        run_config: RunConfiguration | None = None,
        *,
        compute_target: str | Named | None = None,
        environment: Environment | None = None,
        max_run_duration_seconds: int | None = None,
        command: str | Sequence[object] | None = None,
        docker_runtime_config: object = None,
    ) -> None:
        self.source_directory, self.command = os.path.abspath(source_directory), command
        self.run_config = config = copy.copy(run_config) or RunConfiguration()
        given = arguments or config.arguments
        self.script, self.arguments = (
            script or config.script,
            shlex.split(given) if isinstance(given, str) else list(given),
        )
        config.target, config.environment = compute_target or config.target, environment or config.environment
        config.max_run_duration_seconds = max_run_duration_seconds or config.max_run_duration_seconds

    def _as_job(self) -> dict[str, Any]:
        inputs: dict[str, object] = {name: _as_input(data) for name, data in self.run_config.data.items()}

        def word(argument: object) -> str:
            # An input's value is only ever text, and so carries what a command would take for an expression.
            if not isinstance(argument, Dataset) and "${{" not in str(argument) and "$[[" not in str(argument):
                return shlex.quote(str(argument))
            name = getattr(argument, "input_name", None) or f"argument_{len(inputs) + 1}"
            inputs[name] = _as_input(argument) if isinstance(argument, Dataset) else {"value": str(argument)}
            return f'"${{{{inputs.{name}}}}}"'

        if self.command is None:
            if not self.script:
                raise ValidationError("there is nothing to run", "give `script` or `command`")
            words = map(word, ["python", self.script, *self.arguments])
        else:
            # As in Azure, a command's own words are the shell's.
            given = [self.command] if isinstance(self.command, str) else self.command
            words = map(lambda it: word(it) if isinstance(it, Dataset) else str(it), given)
        return {**self.run_config._as_job(" ".join(words)), "code": self.source_directory, "inputs": inputs}


class Estimator(ScriptRunConfig):
    def __init__(
        self,
        source_directory: str | os.PathLike[str],
        *,
        entry_script: str,
        compute_target: str | Named | None = None,
        script_params: Mapping[str, object] | None = None,
        inputs: Iterable[Dataset] | None = None,
        environment_definition: Environment | None = None,
        conda_packages: Iterable[str] | None = None,
        pip_packages: Iterable[str] | None = None,
        conda_dependencies_file: str | None = None,
        pip_requirements_file: str | None = None,
        custom_docker_image: str | None = None,
        user_managed: bool = False,
        environment_variables: Mapping[str, str] | None = None,
        node_count: int = 1,
        max_run_duration_seconds: int | None = None,
        use_docker: bool = True,
        use_gpu: bool = False,
    ) -> None:
        """The node decides on Docker, and a job gets its node's GPUs, so the last two have no effect."""
        packages = CondaDependencies.create(pip_packages=pip_packages, conda_packages=conda_packages)
        if conda_dependencies_file:
            packages = CondaDependencies(os.path.join(source_directory, conda_dependencies_file))
            packages.conda_packages, packages.pip_packages = list(conda_packages or []), list(pip_packages or [])
        if pip_requirements_file:
            packages.add_pip_package(f"-r {os.path.abspath(os.path.join(source_directory, pip_requirements_file))}")
        config = RunConfiguration(conda_dependencies=packages)
        config.environment.docker.base_image = custom_docker_image
        config.environment.python.user_managed_dependencies = user_managed
        config.environment_variables, config.node_count = dict(environment_variables or {}), node_count
        config.data = {data.input_name or f"input_{number}": data for number, data in enumerate(inputs or [], 1)}
        # A flag with no value is given as "" or None.
        arguments = [word for pair in (script_params or {}).items() for word in pair if word not in ("", None)]
        super().__init__(
            source_directory,
            entry_script,
            arguments,
            config,
            compute_target=compute_target,
            environment=environment_definition,
            max_run_duration_seconds=max_run_duration_seconds,
        )


def _as_input(data: Dataset) -> dict[str, str]:
    return {"type": data.type, "path": data.path}
