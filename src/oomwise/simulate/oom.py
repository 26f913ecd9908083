"""The error that CUDA's allocator raises, word for word, since frameworks recognise it by its text."""

import torch

from oomwise._base.oom_messages import SIMULATED_MARK
from oomwise._base.sizes import KIB
from oomwise.evidence.figures import Figures


def _size(size_bytes: int | None) -> str:
    value, unit = float(size_bytes or 0), "bytes"
    for larger in ("KiB", "MiB", "GiB"):
        if value > KIB:
            value, unit = value / KIB, larger
    return f"{value:.0f} bytes" if unit == "bytes" else f"{value:.2f} {unit}"


def out_of_memory(figures: Figures, index: int) -> RuntimeError:
    unallocated = (figures.reserved or 0) - (figures.allocated or 0)
    allowed = f"{_size(figures.allowed)} allowed; " if figures.allowed else ""
    error: RuntimeError = torch.cuda.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {_size(figures.requested)}. GPU {index} has a total capacity of "
        f"{_size(figures.capacity)} of which {_size(figures.free)} is free. Including non-PyTorch memory, this process "
        f"has {_size(figures.reserved)} memory in use. {allowed}Of the allocated memory {_size(figures.allocated)} is "
        f"allocated by PyTorch, and {_size(unallocated)} is reserved by PyTorch but unallocated. {SIMULATED_MARK}"
    )
    return error
