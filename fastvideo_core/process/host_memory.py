"""How much of the machine's memory this process may use, and whether the kernel has killed for lack of it."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """Return the bytes that this process may use. Containers and Slurm set limits that psutil does not read."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
            if controllers in ("", "memory"):
                for folder in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):  # no limit is "max"
                        limits.append(int((root / folder.relative_to("/") / name).read_text()))
    return min(limits)


def out_of_memory_kills() -> int:
    """Count the kernel's kills since this machine started, or return 0 if it does not say."""
    with suppress(OSError):
        return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines())).get("oom_kill", 0))
    return 0
