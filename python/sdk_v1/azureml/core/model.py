"""Registering and fetching models. Arguments for lineage and for Azure's own deployments are accepted and unused."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any, Iterable, Mapping

from .._runyard import registry
from .._runyard.artifacts import LocalPath
from .._runyard.job import current_job
from .._runyard.rest import from_pairs
from .._runyard.unserved import PartlyServed, placeholders, refuse

__getattr__ = placeholders(__name__)


class Model(PartlyServed):
    class Framework:
        CUSTOM = "Custom"
        MULTI = "Multi"
        ONNX = "Onnx"
        PYTORCH = "PyTorch"
        SCIKITLEARN = "ScikitLearn"
        TENSORFLOW = "TensorFlow"
        TFKERAS = "TfKeras"

    def __init__(
        self,
        workspace: object,
        name: str | None = None,
        id: str | None = None,
        tags: object = None,
        properties: object = None,
        version: int | str | None = None,
        run_id: str | None = None,
        model_framework: str | None = None,
        expand: bool = True,
    ) -> None:
        if id:
            name, _, version = id.partition(":")
        if not name or tags or properties or run_id or model_framework:
            refuse("Finding a Model by anything but its name and version")
        self._take(registry.find(current_job().server, name, version or None))

    @staticmethod
    def register(
        workspace: object,
        model_path: LocalPath,
        model_name: str,
        tags: Mapping[str, object] | None = None,
        properties: Mapping[str, object] | None = None,
        description: str | None = None,
        datasets: object = None,
        model_framework: str | None = None,
        model_framework_version: str | None = None,
        child_paths: Iterable[LocalPath] | None = None,
        sample_input_dataset: object = None,
        sample_output_dataset: object = None,
        resource_configuration: object = None,
    ) -> Model:
        artifacts, root = current_job().artifacts, os.path.abspath(model_path)
        # A folder that no other call or process uses, so that two versions' files never mix.
        artifact = f"models/{model_name.replace('/', '_')}-{uuid.uuid4().hex[:12]}/{os.path.basename(root)}"
        paths = [Path(root, child) for child in child_paths or ["."]]
        uploaded = [artifacts.upload(artifact / path.relative_to(root), path) for path in paths]
        if not any(uploaded):
            raise FileNotFoundError(f"the model_path {root!r} holds no files")
        return Model._create(
            model_name, artifact, tags, properties, description, model_framework, model_framework_version
        )

    @staticmethod
    def get_model_path(model_name: str, version: int | None = None, _workspace: object = None) -> str:
        deployed = os.environ.get("AZUREML_MODEL_DIR")
        if deployed and not os.environ.get("AZUREML_RUN_ID"):
            # A scoring script has no run to ask, and has its one model at hand.
            entries = os.listdir(deployed)
            return os.path.join(deployed, entries[0]) if len(entries) == 1 else deployed
        model = Model(_workspace, model_name, version=version)
        return model.download(Path("azureml-models", model.name, str(model.version)), exist_ok=True)

    def download(self, target_dir: LocalPath = ".", exist_ok: bool = False, exists_ok: bool | None = None) -> str:
        return registry.download(current_job().server, self.name, self.version, target_dir, exist_ok or bool(exists_ok))

    @classmethod
    def _create(
        cls,
        name: str,
        artifact: str,
        tags: Mapping[str, object] | None,
        properties: Mapping[str, object] | None,
        description: str | None,
        framework: str | None,
        framework_version: str | None,
    ) -> Model:
        # MLflow has only tags for all of these.
        about = {"model_framework": framework, "model_framework_version": framework_version}
        labels = {**{key: value for key, value in about.items() if value}, **(properties or {}), **(tags or {})}
        model = cls.__new__(cls)
        model._take(registry.create(current_job(), name, artifact, labels, description))
        return model

    def _take(self, found: Any) -> None:
        version = found["version"]
        self.name: str = found["name"]
        # Numbers in SDK v1, but a model made from a YAML file may have any text.
        self.version: int | str = int(version) if version.isdecimal() and version[0] != "0" else version
        self.id = f"{self.name}:{version}"
        self.description: str | None = found.get("description") or None
        self.run_id: str | None = found.get("run_id") or None
        self.tags = self.properties = from_pairs(found.get("tags", []))
