"""CPUs and process trees on Linux."""

from __future__ import annotations

import glob
import math
import os
import signal
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    cpus = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # Without a limit the quota is `max` or -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in files).split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def kill_tree(leader: int) -> None:
    """Kills a session's leader, its members, and their descendants that have left the session."""
    children: dict[int, list[int]] = {}
    doomed = [leader]
    for path in glob.glob("/proc/[0-9]*/stat"):
        with suppress(OSError, ValueError):
            _state, parent, _group, session = Path(path).read_bytes().rpartition(b")")[2].split()[:4]
            pid = int(path.split("/")[2])
            children.setdefault(int(parent), []).append(pid)
            if int(session) == leader:
                doomed.append(pid)
    for pid in doomed:
        doomed.extend(children.pop(pid, []))
    # The group comes first, and catches what was forked since the listing.
    for target in (-leader, *doomed):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)


def die_with_parent() -> None:
    """To the kernel, the parent is the thread that started this process."""
    call_libc("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def flush_c_streams() -> None:
    call_libc("fflush", None)


def call_libc(function: str, *arguments: object) -> int:
    """-1 on failure, also in a build of Python that has no ctypes."""
    try:
        import ctypes

        return int(getattr(ctypes.CDLL(None), function)(*arguments))
    except (ImportError, OSError, AttributeError):
        return -1
