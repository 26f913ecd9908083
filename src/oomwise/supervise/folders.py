"""Chooses the recording's folder, and tells the user where it is."""

import os
import re
import tempfile
import time
from pathlib import Path

import psutil

from oomwise._base.errors import OomwiseError, say
from oomwise.evidence.launch_ids import DEFAULT_ROOT, launch_id_at


def new_launch_id() -> str:
    """Returns an id that is unique across nodes and sorts by time."""
    return f"{launch_id_at(time.time())}-{os.urandom(3).hex()}"


def choose_folder(out: Path | None, program: str) -> Path:
    """Creates the folder and returns it. If it cannot be written, returns a temporary one, so the job still runs."""
    if out is not None and os.path.isfile(out):
        raise OomwiseError(f"{out} is a file: give --out a folder")
    try:
        folder = out or _new_default_folder(program)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        try:
            folder = Path(tempfile.mkdtemp(prefix="oomwise-"))
        except OSError:
            return out or DEFAULT_ROOT  # the first write gives the warning
        say(f"warning: cannot write to {out or DEFAULT_ROOT} ({error.strerror}); recording to {folder} instead")
    return folder


def prepare_folder(out: Path | None, program: str, out_option: str | None = "--out") -> Path:
    """Creates the folder and returns its absolute path. If the user did not choose it, says where it is.

    `out_option` is how the user can choose one, or None if they cannot.
    """
    # An earlier recording has had the warning, or has outlived its container. The demo's has not.
    is_first_run = all("-demo-" in earlier.name for earlier in DEFAULT_ROOT.glob("*-*"))
    folder = choose_folder(out, program)
    if out is None:
        if folder.is_relative_to(DEFAULT_ROOT):
            say(f"recording to {folder}")
        if is_first_run and out_option and vanishes_with_container(folder.resolve(), _filesystems(), _in_container()):
            say(f"warning: that folder will vanish with this container; to keep it, point {out_option} at a volume")
    return folder.absolute()


def _new_default_folder(program: str) -> Path:
    if not DEFAULT_ROOT.is_dir():
        DEFAULT_ROOT.mkdir(exist_ok=True)
        (DEFAULT_ROOT / ".gitignore").write_text("*\n")
    name = re.sub(r"[^\w.-]", "_", program.removesuffix(".py"))[:40]
    return DEFAULT_ROOT / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{os.urandom(2).hex()}"


def _filesystems() -> dict[str, str]:
    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


def _in_container() -> bool:
    marked = any(os.path.exists(marker) for marker in ("/.dockerenv", "/run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ


def vanishes_with_container(folder: Path, filesystems: dict[str, str], in_container: bool) -> bool:
    """Whether the folder is on the container's own layer or in its RAM. `filesystems` maps mount points to types."""
    mount = max((point for point in filesystems if folder.is_relative_to(point)), key=len, default=None)
    if mount is None:
        return False
    if mount == "/":
        return in_container or "overlay" in filesystems[mount]
    return in_container and filesystems[mount] == "tmpfs"
