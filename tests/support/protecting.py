"""Protection on the simulated GPU for the length of a block."""

import contextlib

import oomwise
from oomwise.frameworks import protect
from oomwise.frameworks.common.protection_state import ProtectionState, trainer_running


@contextlib.contextmanager
def protected(capacity):
    """As `protect()`, but it ends."""
    protect._patch_torch()
    with oomwise.simulated_gpu(int(capacity)), trainer_running(ProtectionState()):
        yield
