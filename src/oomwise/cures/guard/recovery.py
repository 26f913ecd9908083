"""Recognises a failed allocation, and gives back all that the failed pass held."""

import contextlib
import gc
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from oomwise._base.code_origin import is_own_file
from oomwise._base.devices import SHARED_MEMORY
from oomwise._base.oom_messages import oom_of
from oomwise.probe import accelerators

T = TypeVar("T")
_TRIES = 4


def is_oom(error: BaseException) -> bool:
    """Whether a retry with less memory can help. It cannot where /dev/shm is full."""
    oom = oom_of(error)
    return oom is not None and oom.device != SHARED_MEMORY


def let_go_of_frames(error: BaseException) -> str:
    """A traceback holds every activation of the failed pass. Returns it as text."""
    frames = [entry for entry in traceback.extract_tb(error.__traceback__) if not is_own_file(entry.filename)]
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return "".join(traceback.format_list(frames))


def drain_autograd() -> None:
    """A failed backward pass leaves tasks in this thread's queue. They hold its graph until the next pass."""
    with contextlib.suppress(RuntimeError, MemoryError), torch.inference_mode(False), torch.enable_grad():
        start = torch.zeros(0, requires_grad=True, device="cpu")
        torch.autograd.grad(start.view(0), start, start.detach())


def release_caches(thoroughly: bool = True) -> bool:
    """Returns whether it found garbage. A full collection takes a fifth of a second once a framework is loaded."""
    found = gc.collect(2 if thoroughly else 1)
    for backend in accelerators.built_backends().values():
        if backend.is_initialized():
            backend.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    return bool(found)


def retry_on_oom(action: Callable[[], T]) -> T:
    """For small work of our own that can safely be done again."""
    for failures in range(_TRIES - 1):
        try:
            return action()
        except Exception as error:
            if not is_oom(error):
                raise
        release_caches(thoroughly=failures > 0)
    return action()
