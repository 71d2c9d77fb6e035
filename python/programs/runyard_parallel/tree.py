"""Lists an output as its next reader is to see it: links within it stay, and any other gives way to its content."""

from __future__ import annotations

import errno
import os
import stat
from typing import Callable, Iterator, NamedTuple

from .step import StepError, shown


class Entry(NamedTuple):
    kind: str  # file, folder or link
    status: os.stat_result
    target: str = ""

    @property
    def mode(self) -> int:
        return self.status.st_mode & 0o777


def walk(root: str, start: str, before_listing: Callable[[str], None]) -> Iterator[tuple[str, Entry]]:
    """`start` and all below it, a folder before its contents. No part of `root` may be a link."""
    waiting = [start]
    while waiting:
        path = waiting.pop()
        entry = _entry(root, path)
        if entry is None:
            continue
        yield path, entry
        if entry.kind == "folder":
            before_listing(path)
            waiting.extend(f"{path}/{name}" for name in os.listdir(path))


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def parents(path: str, root: str) -> Iterator[str]:
    """The nearest first, and `root` last."""
    while len(path) > len(root):
        path = os.path.dirname(path)
        yield path


def _entry(root: str, path: str) -> Entry | None:
    """None for what is gone, and for sockets, pipes and devices, which hold no data."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(status.st_mode):
        followed = _follow(root, path)
        target = _inner_target(root, path)
        if target:
            return Entry("link", status, target)
        if followed is None:
            raise _refusal(root, path, "leads out of the output to nothing")
        if stat.S_ISDIR(followed.st_mode) and _leads_above(root, path):
            raise _refusal(root, path, "makes a loop")
        status = followed
    if stat.S_ISDIR(status.st_mode):
        return Entry("folder", status)
    return Entry("file", status) if stat.S_ISREG(status.st_mode) else None


def _follow(root: str, link: str) -> os.stat_result | None:
    try:
        return os.stat(link)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise _refusal(root, link, "makes a loop") from None
        raise


def _inner_target(root: str, link: str) -> str:
    """Relative to the link's folder. Empty if the link leads out of the output."""
    written = os.readlink(link)
    folder = os.path.dirname(link)
    parent, name = os.path.split(os.path.join(folder, written))
    # The last name is not resolved at first, so that a link to a link stays one.
    target = os.path.normpath(os.path.join(os.path.realpath(parent), name))
    if not is_within(target, root):
        target = os.path.realpath(link)
    if not is_within(target, root):
        return ""
    from_root = os.path.normpath(os.path.join(os.path.relpath(folder, root), written))
    is_portable = from_root.split("/")[0] not in ("", "..") and os.path.realpath(folder) == folder
    return written if is_portable else os.path.relpath(target, folder)


def _leads_above(root: str, link: str) -> bool:
    target = os.path.realpath(link)
    return any(is_within(os.path.realpath(parent), target) for parent in parents(link, root))


def _refusal(root: str, link: str, cause: str) -> StepError:
    name = shown(os.path.relpath(link, root))
    return StepError(f"the link {name} -> {shown(os.readlink(link))} {cause}; remove it, or point it at a file")
