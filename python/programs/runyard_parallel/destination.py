"""Writes the step's outputs. It renames nothing, so they may be on any file system."""

from __future__ import annotations

import errno
import os

from .bundle import Stored


class Destination:
    """An earlier attempt may have left files there."""

    def __init__(self) -> None:
        self._umask = os.umask(0)
        os.umask(self._umask)
        self._written: set[tuple[int, int]] = set()

    def make_folder(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(path, 0o700)

    def write(self, path: str, pieces: list[Stored], mode: int | None) -> None:
        """A file or a link."""
        target = pieces[0].piece.target if pieces else ""
        if os.path.lexists(path):
            if _identity(path) in self._written:
                raise FileExistsError(errno.EEXIST, "its file system takes it for another of the output's names")
            if target or os.path.islink(path) or not os.access(path, os.W_OK):
                os.remove(path)
        if target:
            os.symlink(target, path)
        else:
            with open(path, "wb") as file:
                for stored in pieces:
                    file.writelines(stored.blocks())
            self.set_mode(path, mode, usual=0o666)
        self._written.add(_identity(path))

    def set_mode(self, path: str, mode: int | None, usual: int = 0o777) -> None:
        # Some shares refuse every chmod, which should matter only to a script that has chosen permissions.
        if mode is not None and mode != usual & ~self._umask:
            os.chmod(path, mode)


def _identity(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_dev, status.st_ino
