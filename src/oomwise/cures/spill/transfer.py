"""Moves a storage between a device and the host. The tensors that show it keep their identity, layout and version."""

import collections
import contextlib
import functools
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from oomwise._torch import interception, private_api
from oomwise.cures.spill.host_room import HostRoom
from oomwise.probe import accelerators

# A block is free only once its copy has ended, so the job must not run far ahead of the copies.
_MOST_COPIES_IN_FLIGHT = 2
_STEPS_TO_KEEP_PINNED = 8
_empty = torch.ops.aten.empty.memory_format  # the simulated GPU wraps `torch.empty`
_room = HostRoom()
_in_flight = collections.deque[Any]()


class HostIsFull(Exception):
    pass


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with torch.inference_mode(False), private_api.no_torch_function(), private_api.no_torch_dispatch():
        yield


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, dtype and strides are all that there is to it."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def has_no_other_user(tensors: list[torch.Tensor]) -> bool:
    """Whether only these hold their storage. Then moving it frees memory, and nothing else can notice."""
    return private_api.storage_users(tensors[0].untyped_storage()) == len(tensors)


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def wait_for_all_streams(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def empty_on_device(size_bytes: int, device: torch.device) -> torch.Tensor:
    """Allocates unseen. The simulated GPU's tensors are on the CPU."""
    with _unseen():
        block: torch.Tensor = _empty([size_bytes], dtype=torch.uint8, device=device)
        if device.type == "cpu" and accelerators.simulated.device is not None:
            accelerators.simulated.device.place(block)
    return block


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    whole: torch.Tensor = _empty([0], dtype=torch.uint8, device=storage.device).set_(storage)
    return whole


def _point_at(tensors: list[torch.Tensor], storage: torch.UntypedStorage) -> None:
    for tensor in tensors:
        view = _empty([0], dtype=tensor.dtype, device=storage.device)
        tensor.data = view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class _PinnedMemory:
    """PyTorch keeps each pinned block that is freed. That makes the next step fast, but it cannot be swapped."""

    def __init__(self) -> None:
        self._idle_steps: int | None = None  # None while spilling has left none

    def take(self, size_bytes: int) -> torch.Tensor | None:
        # PyTorch rounds up to a power of two. Hosts word a refusal in many ways, such as "invalid argument".
        if _room.take(1 << (size_bytes - 1).bit_length()):
            self._idle_steps = 0
            with contextlib.suppress(RuntimeError):
                block: torch.Tensor = _empty([size_bytes], dtype=torch.uint8, device="cpu", pin_memory=True)
                return block
        return None

    def step_ended(self) -> None:
        if self._idle_steps is not None:
            self._idle_steps += 1
            if self._idle_steps > _STEPS_TO_KEEP_PINNED:
                self._idle_steps = None
                interception.release_pinned_memory()


pinned_memory = _PinnedMemory()


def _host_buffer(size_bytes: int, wants_pinned: bool) -> tuple[torch.Tensor, bool]:
    if wants_pinned and (block := pinned_memory.take(size_bytes)) is not None:
        return block, True
    if not _room.take(size_bytes):
        raise HostIsFull
    try:
        pages = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)  # malloc might not give them back
    except OSError as error:
        raise HostIsFull from error
    return torch.frombuffer(pages, dtype=torch.uint8), False


class Spilled:
    """A storage that has gone to the host. `streams` may still be using it. If `is_async`, the job does not wait."""

    def __init__(self, tensors: list[torch.Tensor], streams: Iterable[Any] = (), is_async: bool = False) -> None:
        storage = tensors[0].untyped_storage()
        self.device, self.size_bytes = accelerators.device_of(storage), storage.nbytes()
        self._place = storage.device
        with _unseen():
            on_host, self._is_pinned = _host_buffer(self.size_bytes, is_async and self._place.type == "cuda")
            on_device = _as_bytes(storage)
            self._copy(on_host, on_device, on_device, streams)
            _point_at(tensors, on_host.untyped_storage())
        accelerators.spilled.add(on_host.untyped_storage(), self.device)

    def bring_back(self, tensors: list[torch.Tensor]) -> Any:
        """Returns the event to wait for, if there is one. After an OOM, nothing has changed."""
        with _unseen():
            on_device = empty_on_device(self.size_bytes, self._place)
            event = self._copy(on_device, _as_bytes(tensors[0].untyped_storage()), on_device, ())
            _point_at(tensors, on_device.untyped_storage())
        return event

    def _copy(self, target: torch.Tensor, source: torch.Tensor, on_device: torch.Tensor, streams: Iterable[Any]) -> Any:
        if self._place.type != "cuda":
            target.copy_(source)
            return None
        side = _side_stream(self._place)
        for stream in {current_stream(self._place), *streams}:
            side.wait_stream(stream)
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=self._is_pinned)
        if not self._is_pinned:
            return None
        on_device.record_stream(side)
        _in_flight.append(event := side.record_event())
        while len(_in_flight) > _MOST_COPIES_IN_FLIGHT:
            _in_flight.popleft().synchronize()
        return event
