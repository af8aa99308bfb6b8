"""What this process has of its machine: cores, memory and mounts.

In a container the system's calls describe the host, and the limits are in cgroups. A group is also
bound by all those above it. Where there are no such files, as on macOS, there is no limit.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_MOUNT = re.compile(r"^\d+ \d+ (\d+):(\d+) (\S+) (\S+) .*? - (\S+) \S* (\S+)$", re.M | re.A)

# These filesystems lock a file for all machines, unless they are mounted with one of these options.
_LOCKING = {"nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "gfs2", "ocfs2"}
_LOCAL_LOCKS = {
    "nolock",
    "local_lock=all",
    "local_lock=flock",
    "nobrl",
    "localflock",
    "localflocks",
}
_SHARED = _LOCKING | {"fuse", "virtiofs", "9p", "vboxsf", "gpfs", "beegfs", "wekafs", "afs"}


class Mount(NamedTuple):
    device: int
    root: Path  # the folder of the filesystem that is seen at `point`
    point: Path
    kind: str
    options: set[str]


def cores() -> int:
    """Part of a core counts as a whole one, so that all of a quota can be used."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _cgroups("cpu"):
        text = _read(group / "cpu.max") or " ".join(
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        if quota := re.match(r"(\d+)\s+(\d+)", text):  # Without a limit it is "max" or -1.
            limits.append(math.ceil(int(quota[1]) / int(quota[2])))
    return min(limit or 1 for limit in limits)


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes", "memory.stat"):
            # Version 1 also tells the limit of groups above those that a container can see.
            limits += re.findall(r"(?m)^(?:hierarchical_memory_limit )?(\d+)$", _read(group / name))
    return min(map(int, limits))


def mounts() -> list[Mount]:
    found = _MOUNT.findall(_read(_PROC / "self/mountinfo"))
    return [
        Mount(
            os.makedev(int(major), int(minor)), _path(root), _path(point), kind, {*rest.split(",")}
        )
        for major, minor, root, point, kind, rest in found
    ]


def is_shared(path: Path) -> bool:
    """Whether other machines may have this filesystem too."""
    return _shared_mount(path.stat().st_dev) is not None


def lock_stays_here(descriptor: int) -> bool:
    """Whether a machine that shares this file might not see the `flock` that it holds."""
    if (mount := _shared_mount(os.fstat(descriptor).st_dev)) is None:
        return False
    if mount.kind.startswith("fuse"):
        # Linux lists the lock only if it keeps it, because the filesystem's program takes none.
        return "lock:" in (_read(_PROC / f"self/fdinfo/{descriptor}") or "lock:")
    return mount.kind not in _LOCKING or bool(mount.options & _LOCAL_LOCKS)


def boot_id() -> str:
    """It is the same in all containers of a machine, whatever their names, until it restarts."""
    return _read(_PROC / "sys/kernel/random/boot_id") or os.uname().nodename


def _shared_mount(device: int) -> Mount | None:
    shared = (mount for mount in mounts() if mount.kind.split(".")[0] in _SHARED)
    return next((mount for mount in shared if mount.device == device), None)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group, and of those above it as far as they are mounted."""
    lines = re.findall(r"(?m)^\d+:(.*?):(.*)$", _read(_PROC / "self/cgroup"))
    # Version 1 has a tree for each controller. Version 2 has one for all, which names none.
    groups = {name: Path(group) for names, group in lines for name in names.split(",")}
    for mount in mounts():
        if mount.kind == "cgroup2" or (mount.kind == "cgroup" and controller in mount.options):
            group = groups.get(controller if mount.kind == "cgroup" else "", mount.root)
            below = group.relative_to(mount.root) if group.is_relative_to(mount.root) else Path()
            yield from (mount.point / part for part in (below, *below.parents))


def _path(escaped: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
