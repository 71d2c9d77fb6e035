"""A run's files. A name is relative to the run; a location is relative to the server's root."""

from __future__ import annotations

import os
import posixpath
import stat
import tempfile
from itertools import count
from pathlib import Path
from typing import IO, Any, Iterator, Union

from .rest import Server, TrackingError

LocalPath = Union[str, "os.PathLike[str]"]


class Artifacts:
    def __init__(self, server: Server, uri: str) -> None:
        self._server = server
        self._root = location_of(uri)
        # An earlier script or attempt may have logged some. Listed now, so that logging never waits for the scheduler.
        self._images = {entry["path"] for entry in server.list_folder(f"{self._root}/images")}

    def upload_file(self, name: LocalPath, path: LocalPath) -> None:
        with open(path, "rb") as file:
            self._server.upload(self._location(name), file)

    def upload_stream(self, name: LocalPath, stream: IO[Any]) -> None:
        location = self._location(name)
        # A copy has a known length and can be sent again, which a stream may not.
        with tempfile.TemporaryFile() as copy:
            while True:
                block = stream.read(1 << 20)
                if not block:
                    break
                copy.write(block.encode() if isinstance(block, str) else block)
            self._server.upload(location, copy)

    def upload(self, name: LocalPath, path: LocalPath) -> list[str]:
        """Uploads a file or a folder, and returns the names of the files."""
        named = {str(name / file.relative_to(path)): file for file in local_files(Path(path))}
        for file_name, file in named.items():
            self.upload_file(file_name, file)
        return list(named)

    def names(self) -> list[str]:
        return list(files_under(self._server, self._root))

    def names_under(self, folder: str) -> list[str]:
        return [f"{folder}/{file}" for file in files_under(self._server, self._location(folder))]

    def exists(self, name: str) -> bool:
        folder, base = posixpath.split(self._location(name))
        return any(entry["path"] == base for entry in self._server.list_folder(folder))

    def fresh_image_name(self, label: str, suffix: str) -> str:
        """Numbers a label from its second use on, so that nothing is overwritten."""
        stem = label.replace("/", "_")
        names = (f"{stem}_{number}{suffix}" if number else stem + suffix for number in count())
        name = next(name for name in names if name not in self._images)
        self._images.add(name)
        return f"images/{name}"

    def _location(self, name: LocalPath) -> str:
        if not is_contained(name):
            raise ValueError(f"{os.fspath(name)!r} cannot name a file of the run: use a relative path with no `..`")
        return f"{self._root}/{posixpath.normpath(name)}"


def local_files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, and raises for what cannot be read. Sockets and pipes hold no data."""
    mode = path.stat().st_mode
    if stat.S_ISREG(mode):
        yield path
    elif stat.S_ISDIR(mode):
        real = path.resolve()
        if real in above:
            raise ValueError(f"{path} leads back to {real}, so the folder has no end. Remove the link.")
        for child in sorted(path.iterdir()):
            yield from local_files(child, (*above, real))


def is_contained(name: LocalPath) -> bool:
    return posixpath.normpath(name).split("/")[0] not in ("", ".", "..")


def location_of(uri: str) -> str:
    """Not through a URL parser: MLflow leaves `#`, `?` and `%` in these URIs unescaped."""
    scheme, _, path = uri.partition(":")
    if scheme != "mlflow-artifacts":
        raise TrackingError(f"the files at {uri} are not served by the job's MLflow server")
    return path.strip("/")


def files_under(server: Server, location: str) -> Iterator[str]:
    for entry in server.list_folder(location):
        name = entry["path"]
        if entry.get("is_dir"):
            yield from (f"{name}/{file}" for file in files_under(server, f"{location}/{name}"))
        else:
            yield name
