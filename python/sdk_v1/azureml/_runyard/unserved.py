"""The rest of `azureml.core`: it can be imported, and says why it fails once it is used.

Scripts and other `azureml.*` packages import far more than they call, so failing at the import would stop working code.
"""

from __future__ import annotations

import functools
from abc import ABCMeta
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Callable, NoReturn


class NotServedError(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `getattr` with a default keep working."""


def refuse(what: str) -> NoReturn:
    raise NotServedError(
        f"{what} is not available in Runyard, which serves only the part of azureml.core (SDK v1) that a job uses for"
        " its own run: Run.get_context(), its log, upload and tag calls, input_datasets, and registering and fetching"
        " models. Use the job's YAML file or MLflow for the rest."
    )


class _RefusingType(ABCMeta):
    def __getattr__(cls, name: str) -> NoReturn:
        refuse(f"{cls.__name__}.{name}")


class PartlyServed(metaclass=_RefusingType):
    """Whatever a subclass does not define is refused, on the class and on its instances."""

    # Hidden from mypy, which would otherwise accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            refuse(f"{type(self).__name__}.{name}")


@functools.lru_cache(maxsize=None)
def _placeholder(module: str, name: str) -> type:
    """A class, so that it can be subclassed or named in `isinstance` and `except`."""

    def new(*args: object, **kwargs: object) -> NoReturn:
        refuse(f"{module}.{name}")

    base = Exception if name.endswith(("Exception", "Error")) else object
    return _RefusingType(name, (base,), {"__module__": module, "__new__": new})


def placeholders(module: str) -> Callable[[str], type]:
    """Makes a module's `__getattr__`."""

    def get(name: str) -> type:
        # The import system and `inspect` take these for facts about the module.
        if name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _placeholder(module, name)

    return get


class PlaceholderModules:
    """Finds and loads any module under `azureml.core`. It goes last in `sys.meta_path`, so real files come first."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("azureml.core."):
            return None
        # importlib.abc.Loader is slow to import, and adds nothing.
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = placeholders(module.__name__)
