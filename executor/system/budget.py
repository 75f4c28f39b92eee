"""How much of the machine this process may use."""

import os
import platform
from contextlib import suppress
from math import ceil
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_CPU_FACTS = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")


def describe_cpu() -> tuple[str, ...]:
    """Its model and its instructions, on which compiled models and measured costs depend."""
    facts = [platform.machine()]
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():  # The end of the first processor's entry.
                return tuple(facts)
            if line.partition(":")[0].strip() in _CPU_FACTS:
                facts.append(line)
    # With no way to tell processors apart, share nothing with other machines.
    return (*facts, platform.node())


def usable_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_budget(cgroups: Path = _CGROUPS) -> int:
    """The smaller of the affinity mask and the cgroup quota, in cores."""
    quotas = [_read(folder / "cpu.max").split() for folder in _own_cgroups(cgroups)]
    quotas += [
        _read(folder / "cpu.cfs_quota_us").split() + _read(folder / "cpu.cfs_period_us").split()
        for folder in _own_cgroups(cgroups, "cpu")
    ]
    limits = [ceil(int(q[0]) / int(q[1])) for q in quotas if len(q) == 2 and q[0].isdigit()]
    return min([len(usable_cpus()), *limits])


def memory_budget(cgroups: Path = _CGROUPS) -> int:
    """The smaller of the machine's memory and the cgroup limit, in bytes."""
    files = [folder / "memory.max" for folder in _own_cgroups(cgroups)]
    files += [folder / "memory.limit_in_bytes" for folder in _own_cgroups(cgroups, "memory")]
    limits = [int(word) for file in files for word in _read(file).split() if word.isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _own_cgroups(cgroups: Path, controller: str = "") -> list[Path]:
    """This process's cgroup and those above it, any of which may set a limit.

    Version 1 has a tree for each controller. Version 2 has one tree, and names no controller.
    """
    root = cgroups / controller
    entries = (line.split(":", 2) for line in _read(_MEMBERSHIPS).splitlines())
    paths = (path for _, controllers, path in entries if controller in controllers.split(","))
    parts = Path(next(paths, "/")).parts[1:]
    # A container may be told its path on the host, yet see only its own part of the tree.
    tails = (Path(*parts[start:]) for start in range(len(parts)))
    own = next((tail for tail in tails if os.path.isdir(root / tail)), Path(*parts))
    return [root / folder for folder in (own, *own.parents)]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
