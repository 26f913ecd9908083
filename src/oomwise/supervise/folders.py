"""Chooses the recording's folder, and tells the user where it is."""

import os
import re
import tempfile
import time
from pathlib import Path

import psutil

from oomwise._base.errors import OomwiseError, say
from oomwise.evidence import DEFAULT_ROOT
from oomwise.evidence.writer import launch_id_at


def new_launch_id() -> str:
    """Unique across nodes, and in order of time when sorted."""
    return f"{launch_id_at(time.time())}-{os.urandom(3).hex()}"


def choose_folder(out: Path | None, program: str) -> Path:
    """Make the folder. If it cannot be written, the job still runs, and records to a temporary one."""
    if out is not None and os.path.isfile(out):
        raise OomwiseError(f"{out} is a file: give --out a folder")
    try:
        folder = out or _new_default_folder(program)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _fall_back(out or DEFAULT_ROOT, error)
    return folder


def prepare_folder(out: Path | None, program: str) -> Path:
    folder = choose_folder(out, program)
    say(f"recording to {folder}")
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    if vanishes_with_container(folder.resolve(), mounts, _in_container()):
        say("warning: that folder will vanish with this container; pass --out with a folder on a mounted volume")
    return folder.absolute()


def _new_default_folder(program: str) -> Path:
    if not DEFAULT_ROOT.is_dir():
        DEFAULT_ROOT.mkdir(exist_ok=True)
        (DEFAULT_ROOT / ".gitignore").write_text("*\n")
    name = re.sub(r"[^\w.-]", "_", program.removesuffix(".py"))[:40]
    return DEFAULT_ROOT / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{os.urandom(2).hex()}"


def _fall_back(wanted: Path, error: OSError) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix="oomwise-"))
    except OSError:
        return wanted  # the first write gives the warning
    say(f"warning: cannot write to {wanted} ({error.strerror}); using a temporary folder instead")
    return folder


def _in_container() -> bool:
    marked = any(os.path.exists(marker) for marker in ("/.dockerenv", "/run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ


def vanishes_with_container(folder: Path, filesystems: dict[str, str], in_container: bool) -> bool:
    """True for a folder on the container's own layer or in its RAM. `filesystems` maps mount points to types."""
    mount = max((point for point in filesystems if folder.is_relative_to(point)), key=len, default=None)
    if mount is None:
        return False
    if mount == "/":
        return in_container or "overlay" in filesystems[mount]
    return in_container and filesystems[mount] == "tmpfs"
