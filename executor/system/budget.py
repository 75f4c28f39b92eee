"""How much of the machine this process may use."""

import os
from math import ceil
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_budget(cgroups: Path = _CGROUPS) -> int:
    """The smaller of the affinity mask and the cgroup quota, in cores."""
    quotas = [_words(folder / "cpu.max") for folder in _own_cgroups(cgroups)]
    version_1 = cgroups / "cpu"
    quotas.append(_words(version_1 / "cpu.cfs_quota_us") + _words(version_1 / "cpu.cfs_period_us"))
    limits = [ceil(int(q[0]) / int(q[1])) for q in quotas if len(q) == 2 and q[0].isdigit()]
    return min([len(usable_cpus()), *limits])


def memory_budget(cgroups: Path = _CGROUPS) -> int:
    """The smaller of the machine's memory and the cgroup limit, in bytes."""
    files = [folder / "memory.max" for folder in _own_cgroups(cgroups)]
    files.append(cgroups / "memory" / "memory.limit_in_bytes")
    limits = [int(word) for file in files for word in _words(file) if word.isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _own_cgroups(root: Path) -> list[Path]:
    """This process's cgroup and those above it, any of which may set a limit."""
    entries = _words(Path("/proc/self/cgroup"))
    own = Path(next((entry[4:] for entry in entries if entry.startswith("0::/")), ""))
    return [root / folder for folder in (own, *own.parents)]


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
