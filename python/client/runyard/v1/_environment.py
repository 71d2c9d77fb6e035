"""Environments, and their packages."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .._errors import ValidationError
from .._records import RegisteredEnvironment

if TYPE_CHECKING:
    from ._workspace import Workspace

_USUAL_PYTHON = "3.11"
_PYTHON = re.compile(r"python($|[\s=<>!~])")


class CondaDependencies:
    def __init__(self, conda_dependencies_file_path: str | os.PathLike[str] | None = None) -> None:
        self._file = conda_dependencies_file_path and os.path.abspath(conda_dependencies_file_path)
        self.conda_channels: list[str] = []
        self.conda_packages = [] if self._file else [f"python={_USUAL_PYTHON}"]
        self.pip_packages: list[str] = []

    @staticmethod
    def create(
        pip_indexurl: str | None = None,
        pip_packages: Iterable[str] | None = None,
        conda_packages: Iterable[str] | None = None,
        python_version: str = _USUAL_PYTHON,
        pin_sdk_version: bool = True,
    ) -> CondaDependencies:
        made = CondaDependencies()
        made.set_python_version(python_version)
        for package in conda_packages or []:
            made.add_conda_package(package)
        made.pip_packages = [*([f"--index-url {pip_indexurl}"] if pip_indexurl else []), *(pip_packages or [])]
        return made

    def add_channel(self, channel: str) -> None:
        self.conda_channels.append(channel)

    def set_python_version(self, version: str) -> None:
        self.add_conda_package(f"python={version}")

    def add_conda_package(self, conda_package: str) -> None:
        if _PYTHON.match(conda_package):
            self.conda_packages = [package for package in self.conda_packages if not _PYTHON.match(package)]
        self.conda_packages.append(conda_package)

    def add_pip_package(self, pip_package: str) -> None:
        self.pip_packages.append(pip_package)

    def _as_file(self) -> Any:
        if self._file and (self.conda_channels or self.conda_packages or self.pip_packages):
            raise ValidationError(f"packages cannot be added to {self._file} from here", "add them in that file")
        pip = [{"pip": list(self.pip_packages)}] if self.pip_packages else []
        return self._file or {"channels": list(self.conda_channels), "dependencies": [*self.conda_packages, *pip]}


class Environment:
    def __init__(self, name: str, version: str | None = None) -> None:
        self.name, self.version = name, version
        self.python = SimpleNamespace(conda_dependencies=CondaDependencies(), user_managed_dependencies=False)
        self.docker = SimpleNamespace(base_image=None, base_dockerfile=None, enabled=True)
        self.environment_variables: dict[str, str] = {}
        # Of one that is registered: its reference, and what it was like then.
        self._registered: tuple[str, Any] | None = None

    @staticmethod
    def from_conda_specification(name: str, file_path: str | os.PathLike[str]) -> Environment:
        made = Environment(name)
        made.python.conda_dependencies = CondaDependencies(file_path)
        return made

    @staticmethod
    def from_pip_requirements(name: str, file_path: str | os.PathLike[str]) -> Environment:
        made = Environment(name)
        made.python.conda_dependencies.add_pip_package(f"-r {os.path.abspath(file_path)}")
        return made

    @staticmethod
    def from_docker_image(name: str, image: str, *, conda_specification: str | None = None) -> Environment:
        made = Environment(name)
        made.docker.base_image, made.python.user_managed_dependencies = image, conda_specification is None
        made.python.conda_dependencies = CondaDependencies(conda_specification)
        return made

    @staticmethod
    def get(workspace: Workspace, name: str, version: str | None = None, label: str | None = None) -> Environment:
        if not name.startswith("AzureML-"):
            return Environment._of(workspace.client.environments.get(name, version, label))
        curated = Environment(name, version)
        curated._registered = (f"azureml:{name}:{version}" if version else f"azureml:{name}@latest", curated._own())
        return curated

    @staticmethod
    def list(workspace: Workspace) -> dict[str, Environment]:
        return {asset.name: Environment._of(asset) for asset in workspace.client.environments.list()}

    @staticmethod
    def _of(asset: RegisteredEnvironment) -> Environment:
        made = Environment(asset.name, asset.version)
        made.docker.base_image, made.python.user_managed_dependencies = asset.image, asset.conda_file is None
        if asset.conda_file:
            packages, listed = made.python.conda_dependencies, asset.conda_file["dependencies"]
            packages.conda_channels = asset.conda_file["channels"]
            packages.conda_packages = [item for item in listed if isinstance(item, str)]
            packages.pip_packages = [line for item in listed if isinstance(item, Mapping) for line in item["pip"]]
        made._registered = (asset.id, copy.deepcopy(made._own()))
        return made

    def register(self, workspace: Workspace) -> Environment:
        """The same content again makes no new version. Its variables stay with the object that this returns."""
        if not isinstance(file := self._for_job(), dict):
            if file == "host":
                raise ValidationError(f"{self.name} has nothing to register", "give it an image, or packages")
            return self
        registered = Environment._of(workspace.client.environments.create_or_update({**file, "name": self.name}))
        registered.environment_variables = dict(self.environment_variables)
        return registered

    def _own(self) -> Any:
        if self.docker.base_dockerfile:
            hint = "register it with `runyard environment create --build-context DIR`, and use `Environment.get`"
            raise ValidationError("`base_dockerfile` is not supported", hint)
        if self.python.user_managed_dependencies:
            return {"image": self.docker.base_image} if self.docker.base_image else "host"
        return {"image": self.docker.base_image, "conda_file": self.python.conda_dependencies._as_file()}

    def _for_job(self) -> Any:
        if self._registered and self._registered[1] == self._own():
            return self._registered[0]
        if self._registered and self.name.startswith("AzureML-"):
            raise ValidationError(f"{self.name} cannot be changed", "make an environment with all its packages")
        return self._own()

    def __repr__(self) -> str:
        return f"Environment(name={self.name!r}, version={self.version!r})"
