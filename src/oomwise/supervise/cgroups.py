"""Reads the memory limit, usage and OOM kills of this process's control group, in cgroup v1 or v2."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# v1 spells "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 2**60


def read_counters(path: Path) -> dict[str, int]:
    """Parses a file of `name value` lines. Returns nothing if it cannot be read."""
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except (OSError, ValueError):
        return {}
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _read_number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class Cgroup:
    version: int
    own: Path
    limiting: Path
    limit_bytes: int | None

    def used_bytes(self) -> int | None:
        """Returns the usage of everything under the limit, without the page cache, which the kernel can drop."""
        usage = _read_number(self.limiting / ("memory.current" if self.version == 2 else "memory.usage_in_bytes"))
        if usage is None:
            return None
        stat, prefix = read_counters(self.limiting / "memory.stat"), "" if self.version == 2 else "total_"
        droppable = ("active_file", "inactive_file", "slab_reclaimable")
        return max(0, usage - sum(stat.get(prefix + name, 0) for name in droppable))

    def oom_kills(self) -> int | None:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        return read_counters(self.own / name).get("oom_kill")


def find_cgroup(root: Path = Path("/")) -> Cgroup | None:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        mounts = (root / "proc/self/mountinfo").read_text(errors="replace").splitlines()
    except (OSError, ValueError):
        return None
    paths = {
        1 if row[1] else 2: row[2]
        for row in memberships
        if len(row) == 3 and (not row[1] or "memory" in row[1].split(","))
    }
    # Where both are mounted, the memory controller belongs to v1.
    for version, mount_root, mount_point in sorted(_memory_mounts(mounts)):
        if version in paths:
            top = root / mount_point.lstrip("/")
            return _with_tightest_limit(version, top, _own_folder(top, mount_root, paths[version]))
    return None


def _memory_mounts(lines: list[str]) -> Iterator[tuple[int, str, str]]:
    for line in lines:
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(filesystem) < 3:
            continue
        if filesystem[0] == "cgroup2":
            yield 2, mount[3], mount[4]
        elif filesystem[0] == "cgroup" and "memory" in filesystem[2].split(","):
            yield 1, mount[3], mount[4]


def _own_folder(top: Path, mount_root: str, path: str) -> Path:
    """Returns this process's cgroup folder. A container mounts it as the top, though /proc may give the host's path."""
    member = PurePosixPath(path)
    if ".." in member.parts or not member.is_relative_to(mount_root):
        return top
    folder = top / member.relative_to(mount_root)
    return folder if folder.is_dir() else top


def _with_tightest_limit(version: int, top: Path, own: Path) -> Cgroup:
    """Finds the tightest limit. It is often an ancestor's: Slurm sets it on the job, and Kubernetes on the pod."""
    name = "memory.max" if version == 2 else "memory.limit_in_bytes"
    folders = [folder for folder in (own, *own.parents) if folder.is_relative_to(top)]
    limits = [(limit, folder) for folder in folders if (limit := _read_number(folder / name)) is not None]
    if version == 1 and (inherited := read_counters(own / "memory.stat").get("hierarchical_memory_limit")):
        limits.append((inherited, own))  # set on an ancestor that the container cannot see
    tightest = min(limits, key=lambda entry: entry[0], default=None)
    if tightest is None or tightest[0] >= _UNLIMITED_BYTES:
        return Cgroup(version, own, own, None)
    return Cgroup(version, own, tightest[1], tightest[0])
