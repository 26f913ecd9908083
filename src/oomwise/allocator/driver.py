"""A model of the CUDA driver: it reserves and releases the device's memory, and chooses the addresses."""

from collections.abc import Callable

from oomwise.allocator.blocks import Block
from oomwise.evidence.snapshots.schema import SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP

_FIRST_ADDRESS = 0x7F00_0000_0000


class Driver:
    """One device. Addresses count up or down, which decides between free blocks of equal size.

    Since PyTorch 2.13 the oldest segment wins, which rising addresses reproduce. Before that the lowest address won,
    and real drivers mostly count down.
    """

    def __init__(self, capacity: int | None, first_address: int = _FIRST_ADDRESS, counts_down: bool = False) -> None:
        self.capacity = capacity
        self.reserved = self.peak_reserved = self.reservations = self.releases = 0
        self.recorded_address: int | None = None
        self.on_event: Callable[[str, Block], None] | None = None
        self._edge = first_address
        self._counts_down = counts_down

    def has_room(self, size: int) -> bool:
        return self.capacity is None or self.reserved + size <= self.capacity

    def address_for(self, size: int) -> int:
        address, self.recorded_address = self.recorded_address, None
        if address is not None:
            return address
        self._edge += -size if self._counts_down else size
        return self._edge if self._counts_down else self._edge - size

    def count_reserved(self, size: int) -> None:
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def reserve(self, block: Block) -> None:
        self.count_reserved(block.size)
        self.reservations += 1
        if self.on_event is not None:
            self.on_event(SEGMENT_ALLOC if block.range_base is None else SEGMENT_MAP, block)

    def release(self, block: Block) -> None:
        self.reserved -= block.size
        self.releases += 1
        if self.on_event is not None:
            self.on_event(SEGMENT_FREE if block.range_base is None else SEGMENT_UNMAP, block)
