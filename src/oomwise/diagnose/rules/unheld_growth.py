"""Growth that no variable accounts for: `malloc-retention`, or a `leak` in native code."""

from collections.abc import Iterator

from oomwise._base.devices import HOST
from oomwise._base.sizes import MIB, format_size
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.growth import Growth, GrowthKind
from oomwise.diagnose.recording.process_view import SMALLEST_WASTE_BYTES, ProcessView
from oomwise.diagnose.recording.trend import Trend
from oomwise.evidence.records import Model, StepBlock, TrialStart

_SMALLEST_BYTES = 128 * MIB
_SMALLEST_SHARE_OF_PEAK = 0.2
_FEWEST_STEPS = 20
# Varied lengths leave a heap of a few times what one step needs, and use it again.
_WORKING_SETS_WHEN_SHAPES_VARY = 3
_RETURN_LARGE_BLOCKS = "import ctypes; ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD"


def unpinning(growth: Growth) -> str:
    """For a fix that goes on keeping small tensors: in glibc's heap, each would pin a freed large one."""
    if growth.device != HOST or growth.rises[-1].after.heap_free is None:
        return ""
    return f"\n# So that the small tensors kept do not pin freed ones in malloc's heap:\n{_RETURN_LARGE_BLOCKS}"


def _keeps_rising(trend: Trend) -> bool:
    """Warm-up and varied lengths grow the heap too, but less and less."""
    return trend.end >= _FEWEST_STEPS and trend.lasting_rise(trend.end // 2) >= 0.3 * trend.lasting_rise(3) > 0


def _spare_bytes(blocks: list[StepBlock]) -> int:
    """Resident memory beyond all that the steps had in use at their peak."""
    usages = [block.memory[HOST] for block in blocks if HOST in block.memory]
    in_use = max((usage.peak or 0 for usage in usages), default=0)
    return max(usage.peak_reserved or 0 for usage in usages) - in_use if in_use else 0


def _trains_models_of_several_sizes(subject: ProcessView) -> bool:
    sizes = {sum(model.parameter_bytes.values()) for model in subject.process.all(Model)}
    return len(sizes) > 1 and bool(subject.process.all(TrialStart))


def _ordinary_spare_bytes(subject: ProcessView) -> int:
    blocks = subject.steps
    shapes_vary = any(block.inputs != blocks[0].inputs for block in blocks) or _trains_models_of_several_sizes(subject)
    usages = [block.memory[HOST] for block in blocks if HOST in block.memory]
    floors = [usage.floor for usage in usages if usage.floor]
    working_bytes = max(usage.peak or 0 for usage in usages) - min(floors, default=0)
    return _WORKING_SETS_WHEN_SHAPES_VARY * working_bytes if shapes_vary else 0


def diagnose_malloc(subject: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    censuses = [census for census in subject.censuses if census.trigger == "step" and census.heap_free is not None]
    if subject.is_simulated or len(censuses) < 2 or not _keeps_rising(Trend(subject.steps, HOST, reserved=True)):
        return
    python_bytes = sum(
        growth.total_bytes for growth in growths if growth.holder.python_bytes > growth.measured_bytes / 2
    )
    size_bytes = _spare_bytes(subject.steps) - _spare_bytes(subject.steps[:3]) - python_bytes
    free_bytes = censuses[-1].heap_free or 0
    is_large = size_bytes >= max(_SMALLEST_BYTES, _SMALLEST_SHARE_OF_PEAK * subject.peak(HOST))
    # Evaluation and loading leave a large heap as well, and need it again the next time.
    is_from_steps = size_bytes >= (subject.peaks[HOST].allocated or 0) - max(
        block.memory[HOST].peak or 0 for block in subject.steps if HOST in block.memory
    )
    if not is_large or not is_from_steps or free_bytes < size_bytes / 3:
        return
    summary = f"malloc keeps {format_size(size_bytes)} that the job has already freed."
    if not subject.died_on(HOST) and size_bytes < _ordinary_spare_bytes(subject):
        yield f"{summary} That is usual where shapes vary; MALLOC_MMAP_THRESHOLD_=65536 would give it back."
        return
    pinner = next(
        (one for one in growths if one.kind is GrowthKind.PLAIN and one.is_accumulating and len(one.rises) > 2), None
    )
    evidence = [
        f"At step {censuses[-1].step:,}, malloc had {format_size(free_bytes)} free that it had not given back.",
        "Resident memory kept rising while the memory in use did not.",
    ]
    if pinner:
        evidence.append(f"`{pinner.holder.path}` gains small objects at each step, which can pin the freed blocks.")
    yield Finding(
        cause="malloc-retention",
        where="host",
        bytes=size_bytes,
        holder=pinner.holder.path if pinner else None,
        location=pinner.location if pinner else censuses[-1].location,
        summary=summary,
        evidence=evidence,
        fix=f"# Run with --protect, or have malloc give back large blocks from the start:\n{_RETURN_LARGE_BLOCKS}",
    )


def diagnose_native(subject: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    if _trains_models_of_several_sizes(subject):
        return
    blocks = subject.steps or subject.passes
    for device in subject.devices:
        trend = Trend(blocks, device, reserved=False)
        if device == HOST and not trend.end:  # no counters of malloc's here
            trend = Trend(blocks, device, reserved=True)
        held_bytes = sum(growth.total_bytes for growth in growths if growth.device == device)
        rise_bytes = trend.lasting_rise(3)
        size_bytes = rise_bytes - held_bytes
        if size_bytes < max(SMALLEST_WASTE_BYTES, rise_bytes / 2) or not _keeps_rising(trend):
            continue
        if trend.levelled_at() is not None:
            continue
        suspects = (one for one in growths if len(one.rises) > 2 and one.is_accumulating and one.holder.opaque_objects)
        suspect = next(suspects, None)
        summary = f"Memory in use rose by {format_size(size_bytes)} that no Python variable accounts for."
        caches = "Native libraries keep caches for each input shape, which level off; a longer run would tell."
        if suspect is None and not (subject.died_on(device) and subject.matters(device, size_bytes)):
            yield f"{summary} {caches}"
            continue
        yield Finding(
            cause="leak",
            where=subject.where(device),
            bytes=size_bytes,
            holder=suspect.holder.path if suspect else None,
            location=suspect.location if suspect else None,
            confidence="possible",
            summary=summary,
            evidence=[
                f"`{suspect.holder.path}` gains objects whose size Python cannot see, such as images."
                if suspect
                else caches
            ],
            fix="# Stop keeping those objects, or close them."
            if suspect
            else "# Pad inputs to a few fixed shapes. If it still grows, a native profiler such as memray can tell.",
        )
