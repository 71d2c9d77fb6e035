"""From what an operation is given to what the program reads."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Union

from . import _azure
from ._errors import ValidationError
from ._program import Source
from ._records import Record


class Entity(Protocol):
    """An object of azure-ai-ml."""

    @property
    def base_path(self) -> Any: ...


Given = Union[str, "os.PathLike[str]", Mapping[str, Any], Entity]


def source_of(given: Given) -> Source:
    if isinstance(given, Record):
        raise ValidationError(f"{given!r} is there already", "give a new object, a YAML file or a dictionary")
    if isinstance(given, (str, os.PathLike)):
        return Path(given).expanduser().absolute()
    if _azure.is_entity(given):
        return _azure.document(given)
    if isinstance(given, Mapping):
        return given
    hint = "give an object of azure-ai-ml, the path of a YAML file, or a dictionary"
    raise ValidationError(f"a {type(given).__name__} describes nothing that can be created", hint)
