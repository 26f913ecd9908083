"""What the figures of a failed allocation say by themselves. Recordings, logs and snapshots share this."""

from typing import NamedTuple

from oomwise._base.sizes import GIB, format_size
from oomwise.evidence.oom_figures import OomFigures

CONTEXT_BYTES = GIB
SMALLER_STEP = (
    "# Halve the batch and accumulate gradients over two, or recompute activations:\n"
    "model.gradient_checkpointing_enable()  # Hugging Face models; otherwise torch.utils.checkpoint"
)
SHM_FIX = "# Give the container more, or use fewer workers and a lower prefetch_factor:\ndocker run --shm-size=8g ..."
FRAGMENTED_SHARE = 0.1
OTHERS_SHARE = 0.25

_OVERSIZED_SHARE = 0.9
_MOSTLY_FREE_SHARE = 0.5
_BEYOND_ANY_DEVICE_BYTES = 1024 * GIB
_ROUNDING = 0.99  # messages print sizes to two decimals
_DEVICE_TOOLS = {
    "cuda": ("nvidia-smi", "CUDA_VISIBLE_DEVICES"),
    "hip": ("rocm-smi --showpids", "HIP_VISIBLE_DEVICES"),
    "xpu": ("xpu-smi ps", "ZE_AFFINITY_MASK"),
}


class Reading(NamedTuple):
    """`reason` completes "A request for 2 GiB failed: …"."""

    cause: str
    avoidable_bytes: int | None
    reason: str
    fix: str


def shapes_fix(location: str | None) -> str:
    place = f"at {location}" if location else "on the line that failed"
    return (
        f"# Check the shapes {place}: a broadcast or a wrong index often makes such a size.\n"
        "# If they are right, compute that one tensor in pieces."
    )


def classify(where: str, figures: OomFigures, location: str | None = None) -> Reading:
    """The first cause that fits wins."""
    requested, capacity, others = figures.requested or 0, figures.capacity, figures.other_processes
    allocated, reserved, free, allowed = figures.allocated, figures.reserved, figures.free, figures.allowed
    trace_fix = "# Run it again with `oomwise run --trace` to keep the allocator's history."
    if where == "shm":
        return Reading("shm-full", None, "/dev/shm, through which workers hand over batches, is full", SHM_FIX)
    if capacity and requested >= _OVERSIZED_SHARE * capacity:
        reason = f"it alone would fill the {format_size(capacity)} limit"
        return Reading("oversized-request", requested, reason, shapes_fix(location))
    if where == "host":
        limit = f" under a limit of {format_size(capacity)}" if capacity else ""
        return Reading("host-alloc-failed", None, f"the system refused it{limit}", SMALLER_STEP)
    if not capacity:
        if requested >= _BEYOND_ANY_DEVICE_BYTES:
            return Reading("oversized-request", requested, "no device could hold it", shapes_fix(location))
        return Reading("undetermined", None, "the device's counters say no more", trace_fix)
    has_room = free is not None and 0 < requested <= free
    held = reserved if reserved is not None else allocated
    if allowed and allowed < _ROUNDING * capacity and (has_room or (held or 0) + requested > _ROUNDING * allowed):
        reason = f"this process may use only {format_size(allowed)} of {format_size(capacity)}"
        module = "xpu" if where == "xpu" else "cuda"
        return Reading("memory-cap", capacity - allowed, reason, f"torch.{module}.set_per_process_memory_fraction(1.0)")
    if free and has_room and free >= _MOSTLY_FREE_SHARE * capacity:
        return Reading("undetermined", None, f"{format_size(free)} was free, so it should have fitted", trace_fix)
    if others and others >= OTHERS_SHARE * capacity:
        tool, variable = _DEVICE_TOOLS.get(where, _DEVICE_TOOLS["cuda"])
        fix = f"# See who they are, then end them or choose another GPU with {variable}:\n{tool}"
        return Reading("other-process", others, f"other processes hold {format_size(others)} of the device", fix)
    if allocated is None or (
        reserved is None and where != "mps" and allocated < (1 - FRAGMENTED_SHARE) * capacity - requested
    ):
        return Reading("undetermined", None, "the figures do not say what holds the device", trace_fix)
    spare = (reserved or allocated) - allocated
    if spare >= max(requested, FRAGMENTED_SHARE * capacity) and where != "mps":
        variable = "PYTORCH_ALLOC_CONF" if where == "xpu" else "PYTORCH_CUDA_ALLOC_CONF"
        fix = f"export {variable}=expandable_segments:True"
        return Reading("fragmentation", spare, f"{format_size(spare)} is reserved, but in pieces too small for it", fix)
    reason = f"tensors fill {format_size(allocated)} of the device's {format_size(capacity)}"
    return Reading("device-full", None, reason, SMALLER_STEP)
