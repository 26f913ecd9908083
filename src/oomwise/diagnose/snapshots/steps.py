"""Lines whose allocations pile up from one optimizer step to the next."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import count
from oomwise.allocator.history import BEFORE_TRACE, Allocation, History
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.snapshots.origins import Origin, Origins, is_in_optimizer_step
from oomwise.evidence.snapshots.schema import ALLOC, read_stack

_FEWEST_STEPS = 3
_STEPS_TO_BE_LIKELY = 10
_FINDING_BYTES = 64 * MIB
_FINDING_BYTES_PER_STEP = MIB
# The last step's loss and outputs are still alive, and so may be those of the step before.
_STEPS_OF_GRACE = 2


def step_ends(history: History, annotated_us: list[int]) -> list[int]:
    """The position of the first event after each optimizer step."""
    times = [event.time_us for event in history.events if event.time_us is not None]
    if annotated_us and times and len(times) == len(history.events):
        return sorted({bisect_right(times, time_us) for time_us in annotated_us if time_us >= times[0]})
    is_inside: dict[int, bool] = {}
    ends, was_inside = [], False
    for position, event in enumerate(history.events):
        if event.action == ALLOC:
            if id(event.stack) not in is_inside:
                is_inside[id(event.stack)] = is_in_optimizer_step(read_stack(event.stack))
            if was_inside and not is_inside[id(event.stack)]:
                ends.append(position)
            was_inside = is_inside[id(event.stack)]
    return [*ends, len(history.events)] if was_inside else ends


def diagnose_growth(history: History, ends: list[int], origins: Origins) -> Iterator[Result]:
    """The first step sets up optimizer state and workspaces, so growth counts from its end."""
    floors, steps = [history.allocated[end] for end in ends], len(ends) - 1
    grown_bytes = floors[-1] - floors[0] if floors else 0
    if steps < 1 or grown_bytes <= 0:
        return
    summary = f"Between steps, live memory rose by {format_size(grown_bytes)} over {count(steps, 'step')}"
    if steps < _FEWEST_STEPS:
        if grown_bytes >= _FINDING_BYTES:
            yield f"{summary}, too few to tell a leak from warming up."
        return
    piles = {origin: kept for origin, kept in _survivors(history, ends, origins).items() if _piles_up(kept, ends)}
    late_floors = floors[-max(2, len(floors) // 3) :]
    if not piles or late_floors[-1] <= late_floors[0]:
        if grown_bytes >= _FINDING_BYTES:
            yield f"{summary}, but no line keeps adding to it."
        return
    shares = origins.shares(itertools.chain(*piles.values()))
    piled_bytes, lead = min(grown_bytes, sum(share.bytes for share in shares)), shares[0]
    summary = f"Each step keeps {format_size(piled_bytes / steps)} more than the last, most of it from {lead.origin}."
    if piled_bytes < _FINDING_BYTES and piled_bytes / steps < _FINDING_BYTES_PER_STEP:
        yield summary
        return
    kept = (f"{share.origin}: {format_size(share.bytes)} in {count(share.blocks, 'block')}" for share in shares[:3])
    yield Finding(
        cause="leak",
        where="cuda",
        bytes=piled_bytes,
        location=lead.origin.location,
        confidence="likely" if steps >= _STEPS_TO_BE_LIKELY else "possible",
        summary=summary,
        evidence=[f"Still alive after {count(steps, 'step')}: {'; '.join(kept)}."],
        fix="# Keep .item() or .detach().cpu() of what that line computes. To name the variable that holds it:\n"
        "oomwise run train.py",
    )


def _survivors(history: History, ends: list[int], origins: Origins) -> dict[Origin, list[Allocation]]:
    by_origin = defaultdict(list)
    for allocation in history.live_before(ends[-1]):
        if allocation.born != BEFORE_TRACE and allocation.born >= ends[0]:
            by_origin[origins.of(allocation)].append(allocation)
    return by_origin


def _piles_up(kept: list[Allocation], ends: list[int]) -> bool:
    steps, last_step = {bisect_right(ends, allocation.born) for allocation in kept}, len(ends) - 1
    is_spread_over_the_trace = min(steps) <= max(1, last_step / 3) and max(steps) >= last_step * 2 / 3
    return len(steps) > _STEPS_OF_GRACE and is_spread_over_the_trace
