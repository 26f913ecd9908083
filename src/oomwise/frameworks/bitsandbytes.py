"""bitsandbytes: paged optimizers under `fit`."""

from types import ModuleType

import torch

from oomwise._base.patching import Function
from oomwise.simulate.fit.session import RehearsalSession


def count_paged_state(optimizers: ModuleType, session: RehearsalSession) -> None:
    """Counts paged state as GPU memory. It lies there until it is pushed out, and then every step is slow."""
    session.patches.wrap(optimizers.Optimizer8bit, "get_state_buffer", _unpaged)


def _unpaged(_: Function, __: object, parameter: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.zeros_like(parameter.data, dtype=dtype)
