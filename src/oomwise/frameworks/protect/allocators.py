"""Makes the allocators give back what they do not use. Neither changes a number that the job computes."""

import ctypes
import functools
import os
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from oomwise._base.errors import say
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.sizes import MIB, format_size
from oomwise._torch import private_api
from oomwise.allocator.settings import VARIABLE, VARIABLES
from oomwise.cures.guard.recovery import release_caches
from oomwise.frameworks.protect import marks
from oomwise.probe import accelerators
from oomwise.probe.host_memory import HostMemory

_EXPANDABLE = "expandable_segments:True"
_CU_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
_TRIM_AFTER_BYTES, _NOTABLE_BYTES = 128 * MIB, 64 * MIB
_LEAST_GAP_S, _SHARE_OF_TIME = 0.1, 0.02


def install() -> None:
    register_optimizer_step_post_hook(_trimmer.step_ended)
    if accelerators.simulated.device is not None:
        accelerators.simulated.device.before_first_use.append(_expand_simulated)
    elif torch.version.cuda and sys.platform == "linux":
        private_api.when_started(torch.cuda, _expand_cuda)


def _has_own_settings() -> bool:
    """Asked as late as can be, since scripts set these at their top."""
    return any(os.environ.get(name) for name in VARIABLES)


def _expand_simulated(environment: dict[str, str]) -> None:
    if not _has_own_settings():
        environment[VARIABLE] = _EXPANDABLE
        say("turned on expandable segments, against fragmentation")


def _expand_cuda() -> None:
    with FaultBarrier("choosing the allocator's settings"):
        # vLLM's sleep mode refuses them, and WSL reports support that it lacks.
        is_suitable = "vllm" not in sys.modules and not os.path.exists("/dev/dxg") and _driver_can_expand()
        if is_suitable and not _has_own_settings() and private_api.set_allocator_settings(_EXPANDABLE):
            say("turned on expandable segments, against fragmentation")


def _driver_can_expand() -> bool:
    driver, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    return all(
        driver.cuDeviceGetAttribute(ctypes.byref(answer), _CU_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, index) == 0
        and answer.value
        for index in range(torch.cuda.device_count())
    )


class _Trimmer:
    """Trims only when the freed memory that is resident has grown: a step's own share is needed again at once."""

    def __init__(self) -> None:
        self._shield = FaultBarrier("trimming malloc's heap")
        self._due = 0.0
        self._idle_bytes: int | None = None
        self._has_spoken = False

    def step_ended(self, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling() or not (marks.is_any_in_force() and self._shield.is_on):
            return
        began = time.monotonic()
        if began >= self._due:
            with self._shield:
                self._trim_if_grown()
            self._due = time.monotonic() + max(_LEAST_GAP_S, (time.monotonic() - began) / _SHARE_OF_TIME)

    def _trim_if_grown(self) -> None:
        idle_bytes = _idle_bytes()
        if idle_bytes is None:
            self._shield.is_on = False
        elif self._idle_bytes is None or idle_bytes < self._idle_bytes:
            self._idle_bytes = idle_bytes
        elif idle_bytes - self._idle_bytes >= _TRIM_AFTER_BYTES:
            returned_bytes = trim_malloc()
            # Whatever the next step takes back is the new level.
            self._idle_bytes = None
            if returned_bytes >= _NOTABLE_BYTES and not self._has_spoken:
                self._has_spoken = True
                say(f"malloc held {format_size(returned_bytes)} that the job had freed; trimming it from now on")


_trimmer = _Trimmer()
private_api.hide_from_dynamo(_Trimmer.step_ended.__code__)


def _idle_bytes() -> int | None:
    level = HostMemory().read(with_heap=True)[0]
    return None if level.allocated is None or level.reserved is None else level.reserved - level.allocated


def trim_malloc() -> int:
    """Returns the bytes that went back to the system."""
    before = _idle_bytes()
    if before is None:
        return 0
    ctypes.CDLL(None).malloc_trim(0)
    return max(0, before - (_idle_bytes() or 0))


@functools.cache
def _announce_releases() -> None:
    say("releasing garbage, device caches and malloc's free memory between trials")


def release_between_trials() -> None:
    with FaultBarrier("releasing memory between trials"):
        _announce_releases()
        release_caches()
        trim_malloc()
