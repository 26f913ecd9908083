"""Skims a log of any size, and keeps the few blocks that are worth reading closely."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from oomwise._base.sizes import KIB

BLOCK_BYTES = 128 * KIB

_OVERLAP_BYTES = 128
_HEAD_BLOCKS = 2
_SETUP_BLOCKS = 512
_CONTEXT_BLOCKS = 8
_BURST_BLOCKS = 24
_EARLIER_BURST_BLOCKS = 2
_FEWEST_BLOCKS = 3
_CONTEXT_LINES = 10_000
_BURST_LINES = 30_000

# Each key costs a pass over the whole log. Where it occurs, one of its longer forms must too.
_ALARMS = {
    "of memory": (),
    "to allocate": (),
    "illed": ("illed by signal", "illed due to", "illed process", "OOMKilled", "OOM Killed", "being killed"),
    "MemoryError": (),
    "SIGKILL": (),
    "ALLOC_FAILED": (),
    "code = -9": (),
}
_VOCABULARY = "ocab"
_REQUEST = "ried to allocate"

_Block = tuple[int, bytes]


@dataclass
class _Burst:
    """Alarms close together. Its start has the rank that failed first, and its end has how the job ended."""

    start: list[_Block]
    lead_blocks: int
    last_alarm: int
    end: deque[_Block] = field(default_factory=lambda: deque(maxlen=_CONTEXT_BLOCKS))

    def add(self, block: _Block) -> None:
        (self.start if len(self.start) < self.lead_blocks + _BURST_BLOCKS else self.end).append(block)


def _has_alarm(data: bytes, encoding: str) -> bool:
    def has(words: str) -> bool:
        # Seeking one byte is thirty times as fast as seeking a word, and a block often lacks one of its letters.
        return all(byte in data for byte in words.encode()) and words.encode(encoding) in data

    return any(has(key) and (not forms or any(map(has, forms))) for key, forms in _ALARMS.items())


def _within(blocks: Iterable[_Block], most_lines: int) -> list[_Block]:
    """The first few. Close reading costs by the line, so fewer blocks are kept where lines are short."""
    kept: list[_Block] = []
    for block in blocks:
        if most_lines <= 0 and len(kept) >= _FEWEST_BLOCKS:
            break
        kept.append(block)
        most_lines -= max(block[1].count(b"\n"), block[1].count(b"\r"))
    return kept


def _kept_blocks(blocks: Iterable[bytes], encoding: str) -> dict[int, bytes]:
    head: list[_Block] = []
    recent: deque[_Block] = deque(maxlen=_CONTEXT_BLOCKS)
    landmarks: dict[str, list[_Block]] = {}
    earlier: list[_Block] = []
    burst: _Burst | None = None
    window = b""
    for index, data in enumerate(blocks):
        block = index, data
        if index < _HEAD_BLOCKS:
            head.append(block)
        window = window[-_OVERLAP_BYTES:] + data
        has_alarm = _has_alarm(window, encoding)
        if has_alarm and (burst is None or index - burst.last_alarm > _CONTEXT_BLOCKS):
            if burst:
                earlier = burst.start[max(0, burst.lead_blocks - 1) :][: 1 + _EARLIER_BURST_BLOCKS]
            burst = _Burst(list(recent), len(recent), index)
        if burst and has_alarm:
            burst.last_alarm = index
            if recent and recent[-1] is not (burst.end or burst.start)[-1]:
                burst.add(recent[-1])
        if burst and index - burst.last_alarm <= 1:
            burst.add(block)
        for landmark in landmarks.values():
            if landmark[-1][0] == index - 1 and len(landmark) < 3:
                landmark.append(block)
        for word, is_sought in ((_VOCABULARY, index < _SETUP_BLOCKS), (_REQUEST, has_alarm)):
            if is_sought and word.encode(encoding) in window:
                landmarks[word] = [recent[-1] if recent else block, block]
        recent.append(block)
    groups = [head, earlier, *landmarks.values(), _within(reversed(recent), _CONTEXT_LINES)]
    if burst:
        groups.append(_within(reversed(burst.start[: burst.lead_blocks]), _CONTEXT_LINES))
        groups.append(_within(burst.start[burst.lead_blocks :], _BURST_LINES))
        groups.append(_within(reversed([*burst.start, *burst.end]), _CONTEXT_LINES)[:_CONTEXT_BLOCKS])
    return {index: data for group in groups for index, data in group}


def excerpts(blocks: Iterable[bytes], encoding: str) -> list[bytes]:
    """The start, the end and the surroundings of the last errors, in order. A short log is one excerpt."""
    kept = _kept_blocks(blocks, encoding)
    runs: list[list[bytes]] = []
    for index in sorted(kept):
        if index - 1 not in kept:
            runs.append([])
        runs[-1].append(kept[index])
    return [b"".join(run) for run in runs]
