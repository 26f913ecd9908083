"""The allocator's blocks, linked by address within a segment, and its pools of free blocks in best-fit order."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from oomwise.evidence.snapshots.schema import PoolId

# One integer that orders by size and then address compares faster than a pair. Addresses may be negative.
_ADDRESS_BITS = 90
_LOWEST_ADDRESS = -(1 << _ADDRESS_BITS - 1)


class Block:
    """Part of a segment. In an expandable one, `range_base` is its start, and an unmapped block is not free."""

    __slots__ = ("address", "freed_at", "is_free", "is_mapped", "next", "pool", "previous", "range_base", "size")

    def __init__(
        self, pool: "Pool", address: int, size: int, range_base: int | None = None, is_mapped: bool = True
    ) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        self.range_base = range_base
        self.is_mapped = is_mapped
        self.is_free = False
        self.freed_at = 0
        self.previous: Block | None = None
        self.next: Block | None = None

    @property
    def is_whole_segment(self) -> bool:
        return self.previous is None and self.next is None

    def split(self, size: int) -> "Block":
        """Keeps the first `size` bytes, and returns the rest as a new block that is not yet in a pool."""
        rest = Block(self.pool, self.address + size, self.size - size, self.range_base, self.is_mapped)
        rest.previous, rest.next = self, self.next
        if self.next is not None:
            self.next.previous = rest
        self.next, self.size = rest, size
        return rest

    def absorb(self, following: "Block") -> None:
        self.size += following.size
        self.next = following.next
        if following.next is not None:
            following.next.previous = self


class Pool:
    """The free blocks of one size class (small or large), one stream and one memory pool id."""

    def __init__(self, is_small: bool, stream: int, owner: PoolId) -> None:
        self.is_small = is_small
        self.stream = stream
        self.owner = owner
        self.holes: dict[int, Block] = {}
        self._order: list[int] = []
        self._free: dict[int, Block] = {}

    def add(self, block: Block) -> None:
        key = (block.size << _ADDRESS_BITS) + block.address
        insort(self._order, key)
        self._free[key], block.is_free = block, True

    def remove(self, block: Block) -> None:
        key = (block.size << _ADDRESS_BITS) + block.address
        del self._order[bisect_left(self._order, key)], self._free[key]
        block.is_free = False

    def add_merged(self, block: Block) -> Block:
        """Frees the block, merges it with its free neighbours, and returns the merged block."""
        previous, following = block.previous, block.next
        if following is not None and following.is_free:
            self.remove(following)
            block.absorb(following)
        if previous is not None and previous.is_free:
            self.remove(previous)
            previous.absorb(block)
            block = previous
        self.add(block)
        return block

    def best_fit(self, size: int) -> Block | None:
        index = bisect_left(self._order, (size << _ADDRESS_BITS) + _LOWEST_ADDRESS)
        return self._free[self._order[index]] if index < len(self._order) else None

    def find(self, size: int, address: int) -> Block | None:
        return self._free.get((size << _ADDRESS_BITS) + address)

    def after(self, block: Block) -> Iterator[Block]:
        start = bisect_left(self._order, (block.size << _ADDRESS_BITS) + block.address)
        return (self._free[self._order[index]] for index in range(start + 1, len(self._order)))

    def free_blocks(self) -> list[Block]:
        return [self._free[key] for key in self._order]
