"""Forks safely, where that can be done."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri", "/dev/dxg", "/dev/accel")
_OPENMP = re.compile(r"/\S*/lib[gi]?omp[^/\s]*\.so\S*$", re.MULTILINE)
_OMP_PAUSE = "omp_pause_resource_all"
_PR_SET_PDEATHSIG, _OMP_PAUSE_SOFT = 1, 1


def can_use_devices_after_fork(opens_nvml: bool = False) -> bool:
    """Even `torch.cuda.is_available()` starts the driver, and a child that was forked after that cannot use it.

    NVML is harmless, but opens the same device files as the driver does, all but one.
    """
    if sys.platform != "linux":
        return False
    torch, readers = sys.modules.get("torch"), sys.modules.get("oomwise.probe.accelerators")
    if readers and readers.simulated.device is not None:
        return True
    if torch and torch.cuda.is_initialized():
        return False
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(_DRIVER_FILES if opens_nvml else (*_DRIVER_FILES, "/dev/nvidia")):
                return False
    return True


def fork(task: Callable[[], object]) -> BaseProcess:
    """The child ends when the task does, or when the calling thread does."""
    _stop_openmp_threads()
    process = multiprocessing.get_context("fork").Process(target=_run, args=(task, os.getpid()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
        process.start()
    return process


def would_hang_after_fork() -> bool:
    """Older wheels of torch bring a GNU OpenMP that cannot stop its threads."""
    torch = sys.modules.get("torch")
    runtimes = (runtime for path, runtime in _openmp_runtimes().items() if "/torch/lib/libgomp" in path)
    return bool(torch and torch.get_num_threads() > 1) and not all(hasattr(one, _OMP_PAUSE) for one in runtimes)


def _stop_openmp_threads() -> None:
    """A child would wait for ever for the threads of a pool that it has only the memory of. They restart on demand."""
    for runtime in _openmp_runtimes().values():
        if hasattr(runtime, _OMP_PAUSE):
            getattr(runtime, _OMP_PAUSE)(_OMP_PAUSE_SOFT)


def _openmp_runtimes() -> dict[str, ctypes.CDLL]:
    runtimes = {}
    with contextlib.suppress(OSError):
        for path in set(_OPENMP.findall(Path("/proc/self/maps").read_text(errors="replace"))):
            with contextlib.suppress(OSError):
                runtimes[path] = ctypes.CDLL(path)
    return runtimes


def _run(task: Callable[[], object], parent_pid: int) -> None:
    code = 1
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent_pid:
            task()
            code = 0
    finally:
        leave(code)


def leave(code: int) -> None:
    """Without the parent's exit handlers, and without waiting for threads that exist only there."""
    try:
        for child in multiprocessing.active_children():
            child.terminate()
    finally:
        os._exit(code)
