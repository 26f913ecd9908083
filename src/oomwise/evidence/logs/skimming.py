"""Skims a log of any size in bounded memory, and keeps the few blocks that are worth parsing."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from oomwise._base.oom_messages import SKIM_WORDS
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

_VOCABULARY = b"ocab"
_REQUEST = b"ried to allocate"

_Block = tuple[int, bytes]


@dataclass
class _ErrorBurst:
    """Blocks with errors close together. Its start shows the rank that failed first, and its end how the job ended."""

    start: list[_Block]
    lead_blocks: int
    last_error_index: int
    end: deque[_Block] = field(default_factory=lambda: deque(maxlen=_CONTEXT_BLOCKS))

    def add(self, block: _Block) -> None:
        (self.start if len(self.start) < self.lead_blocks + _BURST_BLOCKS else self.end).append(block)


def _has_error_word(data: bytes) -> bool:
    def has(words: bytes) -> bool:
        # Finding one byte is thirty times as fast as finding a word, and a block often lacks one of the letters.
        return all(byte in data for byte in words) and words in data

    return any(has(key) and (not forms or any(map(has, forms))) for key, forms in SKIM_WORDS.items())


def _first_lines(blocks: Iterable[_Block], most_lines: int) -> list[_Block]:
    """Returns the first blocks, up to about `most_lines` lines, since parsing costs time per line."""
    kept: list[_Block] = []
    for block in blocks:
        if most_lines <= 0 and len(kept) >= _FEWEST_BLOCKS:
            break
        kept.append(block)
        most_lines -= max(block[1].count(b"\n"), block[1].count(b"\r"))
    return kept


def _kept_blocks(blocks: Iterable[bytes]) -> dict[int, bytes]:
    head: list[_Block] = []
    recent: deque[_Block] = deque(maxlen=_CONTEXT_BLOCKS)
    last_mentions: dict[bytes, list[_Block]] = {}
    earlier: list[_Block] = []
    burst: _ErrorBurst | None = None
    window = b""
    for index, data in enumerate(blocks):
        block = index, data
        if index < _HEAD_BLOCKS:
            head.append(block)
        # The words are ASCII, and NULs are dropped as they are in `clean_lines`, so nothing needs decoding yet.
        window = window[-_OVERLAP_BYTES:] + (data.translate(None, b"\0") if 0 in data else data)
        has_error = _has_error_word(window)
        if has_error and (burst is None or index - burst.last_error_index > _CONTEXT_BLOCKS):
            if burst:
                earlier = burst.start[max(0, burst.lead_blocks - 1) :][: 1 + _EARLIER_BURST_BLOCKS]
            burst = _ErrorBurst(list(recent), len(recent), index)
        if burst and has_error:
            burst.last_error_index = index
            if recent and recent[-1] is not (burst.end or burst.start)[-1]:
                burst.add(recent[-1])
        if burst and index - burst.last_error_index <= 1:
            burst.add(block)
        for mention in last_mentions.values():
            if mention[-1][0] == index - 1 and len(mention) < 3:
                mention.append(block)
        for word, is_sought in ((_VOCABULARY, index < _SETUP_BLOCKS), (_REQUEST, has_error)):
            if is_sought and word in window:
                last_mentions[word] = [recent[-1] if recent else block, block]
        recent.append(block)
    groups = [head, earlier, *last_mentions.values(), _first_lines(reversed(recent), _CONTEXT_LINES)]
    if burst:
        groups.append(_first_lines(reversed(burst.start[: burst.lead_blocks]), _CONTEXT_LINES))
        groups.append(_first_lines(burst.start[burst.lead_blocks :], _BURST_LINES))
        groups.append(_first_lines(reversed([*burst.start, *burst.end]), _CONTEXT_LINES)[:_CONTEXT_BLOCKS])
    return {index: data for group in groups for index, data in group}


def skim(blocks: Iterable[bytes]) -> list[bytes]:
    """Returns the log's start, its end and the parts around its last errors, in order. A short log is one part."""
    kept = _kept_blocks(blocks)
    runs: list[list[bytes]] = []
    for index in sorted(kept):
        if index - 1 not in kept:
            runs.append([])
        runs[-1].append(kept[index])
    return [b"".join(run) for run in runs]
