"""Expandable segments: one address range per pool, with pages mapped on demand. A hole is a run of unmapped pages."""

from oomwise.allocator.blocks import Block, Pool
from oomwise.allocator.driver import Driver
from oomwise.allocator.settings import round_up

_ENDLESS_BYTES = 1 << 50


def range_bytes(driver: Driver, page_bytes: int) -> int:
    return round_up(_ENDLESS_BYTES if driver.capacity is None else driver.capacity * 9 // 8, page_bytes)


def best_fit(block: Block) -> Block:
    """Returns the block to use, from `block` on. One that can grow into a hole counts as that much larger."""
    if block.next is None or block.next.is_mapped:
        return block
    for candidate in block.pool.after(block):
        if _size_with_hole(candidate) >= _size_with_hole(block):
            break
        block = candidate
    return block


def choice_at_unknown_end(chosen: Block, size: int, recorded_address: int) -> Block | None:
    """Returns the recorded block if the choice turned on where a range ends, which goes by the device's size."""
    recorded = next((block for block in chosen.pool.free_blocks() if block.address == recorded_address), None)
    if recorded is None or recorded.size < size:
        return None
    return recorded if max(map(_size_with_hole, (chosen, recorded))) >= _ENDLESS_BYTES // 2 else None


def _size_with_hole(block: Block) -> int:
    return block.size + (block.next.size if block.next is not None and not block.next.is_mapped else 0)


def grow(pool: Pool, size: int, page_bytes: int, driver: Driver) -> Block | None:
    """Maps pages until a free block has `size` bytes, and returns it. On failure, pages already mapped stay mapped."""
    block = _first_run(pool, size, driver.recorded_address if driver.capacity is None else None)
    if block is None:
        if not driver.has_room(round_up(size, page_bytes)):
            return None
        span = max(range_bytes(driver, page_bytes), round_up(size, page_bytes))
        base = driver.address_for(span)
        block = Block(pool, base, span, range_base=base, is_mapped=False)
        pool.holes[block.address] = block
    while not block.is_mapped or block.size < size:
        hole = block.next if block.is_mapped else block
        assert hole is not None
        wanted = min(hole.size, round_up(size - (block.size if block.is_mapped else 0), page_bytes))
        if not driver.has_room(wanted):
            return None
        del pool.holes[hole.address]
        if wanted < hole.size:
            rest = hole.split(wanted)
            pool.holes[rest.address] = rest
        hole.is_mapped = True
        driver.reserve(hole)
        block = pool.add_merged(hole)
    return block


def _first_run(pool: Pool, size: int, recorded_address: int | None) -> Block | None:
    """Where the device's size is unknown, so is a range's end. It is reached if the recorded address is elsewhere."""
    for _, hole in sorted(pool.holes.items()):
        start = hole.previous if hole.previous is not None and hole.previous.is_free else hole
        block: Block | None = start
        room = 0
        while block is not None and room < size and (block.is_free or not block.is_mapped):
            room, block = room + block.size, block.next
        if room >= size and (room < _ENDLESS_BYTES // 2 or recorded_address in (None, start.address)):
            return start
    return None


def unmap(block: Block, page_bytes: int, driver: Driver) -> None:
    """Returns each whole page inside a free block to the driver."""
    assert block.range_base is not None
    pool, head_bytes = block.pool, (block.range_base - block.address) % page_bytes
    size = (block.size - head_bytes) // page_bytes * page_bytes
    if size <= 0:
        return
    pool.remove(block)
    if head_bytes:
        head, block = block, block.split(head_bytes)
        pool.add(head)
    if size < block.size:
        pool.add(block.split(size))
    block.is_mapped = False
    driver.release(block)
    if block.next is not None and not block.next.is_mapped:
        block.absorb(pool.holes.pop(block.next.address))
    if block.previous is not None and not block.previous.is_mapped:
        block.previous.absorb(block)
        block = block.previous
    pool.holes[block.address] = block
    if block.is_whole_segment:
        del pool.holes[block.address]
