"""Small live blocks that keep large segments from going back to the driver."""

from collections import Counter
from typing import NamedTuple

from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.allocator.history import SegmentLayout
from oomwise.diagnose.snapshots.origins import Origin, Origins
from oomwise.evidence.snapshots.schema import DEFAULT_POOL

_SMALLEST_SHARE = 0.04


class StrandedBytes(NamedTuple):
    origin: Origin
    live_bytes: int
    blocks: int
    pinned_bytes: int

    def __str__(self) -> str:
        live = f"{format_size(self.live_bytes)} in {count(self.blocks, 'block')}"
        return f"{self.origin}: {live} keeps {format_size(self.pinned_bytes)} reserved and unused."


def find_stranded(layout: SegmentLayout, origins: Origins) -> list[StrandedBytes]:
    """In segments that are mostly free, the free bytes are charged to the live blocks in equal parts."""
    live: Counter[Origin] = Counter()
    blocks: Counter[Origin] = Counter()
    pinned: Counter[Origin] = Counter()
    for segment, allocations in layout:
        free_bytes = segment.size - sum(allocation.size for allocation in allocations)
        if not segment.is_expandable and segment.pool == DEFAULT_POOL and free_bytes > segment.size / 2:
            for allocation in allocations:
                origin = origins.of(allocation)
                live[origin] += allocation.size
                blocks[origin] += 1
                pinned[origin] += free_bytes // len(allocations)
    pins = (StrandedBytes(origin, live[origin], blocks[origin], size) for origin, size in pinned.most_common())
    return [pin for pin in pins if pin.pinned_bytes >= _SMALLEST_SHARE * pinned.total()]


def private_free_bytes(layout: SegmentLayout) -> int:
    private = ((segment, blocks) for segment, blocks in layout if segment.pool != DEFAULT_POOL)
    return sum(segment.size - sum(block.size for block in blocks) for segment, blocks in private)
