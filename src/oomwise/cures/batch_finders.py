"""Tells when a library is trying batch sizes. It needs to see the OOM, or it would pick another size."""

import sys
from types import FrameType

from oomwise.probe.user_frames import frames_outward

_MODULES = (
    "accelerate.utils.memory",
    "lightning.pytorch.tuner.batch_size_scaling",
    "pytorch_lightning.tuner.batch_size_scaling",
    "toma",
    "torch_max_mem.api",
    "ultralytics.utils.autobatch",
)


def _has_smaller_size(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") not in _MODULES:
        return False
    size = frame.f_locals.get("batch_size")
    return not (type(size) is int and size == 1)


def is_finding_batch_size() -> bool:
    """It looks at every thread, since autograd has its own."""
    return any(_has_smaller_size(frame) for top in sys._current_frames().values() for frame in frames_outward(top))
