"""A model of PyTorch's caching allocator for one device."""

from collections.abc import Container

from oomwise.allocator import expandable
from oomwise.allocator.blocks import Block, Pool
from oomwise.allocator.driver import Driver
from oomwise.allocator.settings import LARGEST_SMALL_BYTES, Settings
from oomwise.evidence.oom_figures import OomFigures
from oomwise.evidence.snapshots.schema import DEFAULT_POOL, PoolId


class Allocator:
    def __init__(self, settings: Settings, driver: Driver) -> None:
        self.settings = settings
        self.driver = driver
        self.allowed = int(settings.fraction * driver.capacity) if settings.fraction and driver.capacity else None
        self.allocated = self.peak_allocated = self.retries = self.ties_followed = 0
        self.pools: dict[tuple[bool, int, PoolId], Pool] = {}
        self.pending: dict[Block, None] = {}
        self._large_searches = 0

    def pool(self, is_small: bool, stream: int, owner: PoolId) -> Pool:
        if (is_small, stream, owner) not in self.pools:
            self.pools[is_small, stream, owner] = Pool(is_small, stream, owner)
        return self.pools[is_small, stream, owner]

    def allocate(
        self, requested: int, stream: int = 0, owner: PoolId = DEFAULT_POOL, recorded_address: int | None = None
    ) -> Block | None:
        """Returns a block, or None for an OOM. `recorded_address` only breaks ties between equal blocks."""
        settings = self.settings
        size = settings.block_bytes(requested)
        is_small = size <= LARGEST_SMALL_BYTES
        pool = self.pools.get((is_small, stream, owner)) or self.pool(is_small, stream, owner)
        if not is_small and owner == DEFAULT_POOL:
            self._large_searches += 1
        block = pool.best_fit(size)
        if block is not None and (block.range_base is not None or settings.max_split_bytes is not None):
            block = self._usable_block(block, size)
        if block is None:
            self.driver.recorded_address = recorded_address
            block = self._on_miss(pool, size)
            if block is None:
                return None
        elif recorded_address is not None and recorded_address != block.address:
            tied = pool.find(block.size, recorded_address)
            self.ties_followed += tied is not None
            block = tied or expandable.choice_at_unknown_end(block, size, recorded_address) or block
        return self._take(block, size)

    def allocate_afresh(self, cached: Block, requested: int, recorded_address: int) -> Block | None:
        """Gives back a block that was just taken from the cache, and serves its request as if there had been none."""
        self.free(cached)
        self.driver.recorded_address, size = recorded_address, self.settings.block_bytes(requested)
        block = self._reserve(cached.pool, size)
        return block and self._take(block, size)

    def _take(self, block: Block, size: int) -> Block:
        pool, settings, remainder = block.pool, self.settings, block.size - size
        pool.remove(block)
        if remainder and (pool.is_small or settings.expandable or settings.splits_large(size, remainder)):
            pool.add(block.split(size))
        self.allocated += block.size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return block

    def figures_of_refusal(self, requested: int) -> OomFigures:
        """Returns the sizes that PyTorch's OOM message would give, where the request is a whole segment."""
        settings, driver = self.settings, self.driver
        return OomFigures(
            requested=settings.segment_bytes(settings.block_bytes(requested)),
            capacity=driver.capacity,
            free=(driver.capacity or 0) - driver.reserved,
            allocated=self.allocated,
            reserved=driver.reserved,
            allowed=self.allowed,
        )

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.pool.add_merged(block).freed_at = self._large_searches

    def free_later(self, block: Block) -> None:
        """Frees a block that another stream still uses. It cannot be reused until `complete_free`."""
        self.allocated -= block.size
        self.pending[block] = None

    def complete_free(self, block: Block) -> None:
        del self.pending[block]
        block.pool.add_merged(block).freed_at = self._large_searches

    def empty_cache(self, abandoned_pools: Container[PoolId] = ()) -> None:
        for block in list(self.pending):
            self.complete_free(block)
        for pool in sorted(self.pools.values(), key=lambda pool: (pool.owner, pool.is_small, pool.stream)):
            if pool.owner == DEFAULT_POOL or pool.owner in abandoned_pools:
                for block in pool.free_blocks():
                    self.release(block)

    def release(self, block: Block) -> None:
        """Returns as much of a free block to the driver as possible."""
        if block.range_base is not None:
            expandable.unmap(block, self.settings.page_bytes(block.pool.is_small), self.driver)
        elif block.is_whole_segment:
            block.pool.remove(block)
            self.driver.release(block)

    def _usable_block(self, smallest: Block, size: int) -> Block | None:
        block: Block | None = smallest
        if smallest.range_base is not None:
            if self.settings.expandable:
                block = expandable.best_fit(smallest)
            else:  # the option was turned off during the run
                block = next((other for other in smallest.pool.after(smallest) if other.range_base is None), None)
        max_split = self.settings.max_split_bytes
        if block is None or max_split is None:
            return block
        too_large = max_split if size < max_split else size + self.settings.non_split_rounding_bytes
        return block if block.size < too_large else None

    def _on_miss(self, pool: Pool, size: int) -> Block | None:
        self._collect_garbage()
        # A fraction's own check comes first, and leads to a retry as usual.
        is_strict = self.settings.rejects_without_retry and self.allowed is None
        if is_strict and not self.driver.has_room(self.settings.segment_bytes(size)):
            return None
        block = self._reserve(pool, size)
        if block is None and self._release_oversized(pool, size):
            block = self._reserve(pool, size)
        if block is None:
            self.empty_cache()
            self.retries += 1
            block = self._reserve(pool, size)
        return block

    def _exceeds_fraction(self, size: int) -> bool:
        return self.allowed is not None and self.driver.reserved + self.settings.segment_bytes(size) > self.allowed

    def _reserve(self, pool: Pool, size: int) -> Block | None:
        if self._exceeds_fraction(size):
            return None
        if self.settings.expandable:
            return expandable.grow(pool, size, self.settings.page_bytes(pool.is_small), self.driver)
        segment_bytes = self.settings.segment_bytes(size)
        if not self.driver.has_room(segment_bytes):
            return None
        block = Block(pool, self.driver.address_for(segment_bytes), segment_bytes)
        self.driver.reserve(block)
        pool.add(block)
        return block

    def _release_oversized(self, pool: Pool, size: int) -> bool:
        max_split = self.settings.max_split_bytes
        if max_split is None:
            return False
        oversized = [block for block in _free_segments(pool) if block.size >= max_split]
        wanted = max(size, max_split)
        for block in [block for block in oversized if block.size >= wanted][:1] or reversed(oversized):
            self.release(block)
            if (wanted := wanted - block.size) <= 0:
                return True
        return False

    def _collect_garbage(self) -> None:
        if self.settings.collection_threshold is None or self.allowed is None:
            return
        target = int(self.settings.collection_threshold * self.allowed)
        pools = (pool for pool in self.pools.values() if not pool.is_small and pool.owner == DEFAULT_POOL)
        idle = [block for pool in pools for block in _free_segments(pool)] if self.driver.reserved > target else []
        while idle and self.driver.reserved > target:
            total_time = sum(block.freed_at for block in idle)
            for block in idle:
                if block.freed_at * len(idle) <= total_time:  # at least as old as the mean
                    self.release(block)
            idle = [block for block in idle if block.is_free]


def _free_segments(pool: Pool) -> list[Block]:
    return [block for block in pool.free_blocks() if block.range_base is None and block.is_whole_segment]
