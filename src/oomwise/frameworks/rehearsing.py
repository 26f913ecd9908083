"""What particular libraries need in order to run on a GPU that is not there."""

import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import Function, Patches
from oomwise.simulate.fit.ledger import RehearsalLedger

_MOST_ACCUMULATION = 2
_RealDevice: Any = torch.device


class _AnyDevice(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _RealDevice)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_index = len(args) == 1 and type(args[0]) is int
        return _RealDevice("cuda", *args) if is_index else _RealDevice(*args, **kwargs)


def install(patches: Patches, ledger: RehearsalLedger, give_up: Callable[[str], NoReturn]) -> None:
    def follow_transformers(trainer: ModuleType) -> None:
        patches.wrap(trainer.Trainer, "train", _train_briefly)

    def follow_models(_: ModuleType) -> None:
        if would_use_hub_kernels:
            ledger.note_feature("plain kernels")

    def follow_generation(generation: ModuleType) -> None:
        reason = "generate(), whose length depends on values"
        patches.wrap(generation.GenerationMixin, "generate", lambda *_, **__: give_up(reason))

    def follow_bitsandbytes(optimizers: ModuleType) -> None:
        patches.wrap(optimizers.Optimizer8bit, "get_state_buffer", _unpaged)

    # With these away, libraries fall back to torch's own operators, whose shapes a rehearsal can follow.
    would_use_hub_kernels = "USE_HUB_KERNELS" not in os.environ and importlib.util.find_spec("kernels") is not None
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    # A device map names GPUs by bare numbers, which a build without CUDA refuses.
    when_imported(
        "accelerate", lambda _: patches.set(torch, "device", _AnyDevice("device", (), {"__module__": "torch"}))
    )
    when_imported("transformers.modeling_utils", follow_models)
    when_imported("transformers.generation.utils", follow_generation)
    when_imported("transformers.trainer", follow_transformers)
    when_imported("bitsandbytes.optim.optimizer", follow_bitsandbytes)


def _train_briefly(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """From the second on, each batch of an accumulation needs the same memory."""
    arguments = trainer.args
    arguments.gradient_accumulation_steps = min(arguments.gradient_accumulation_steps, _MOST_ACCUMULATION)
    return original(trainer, *args, **kwargs)


def _unpaged(_: Function, __: object, parameter: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Paged state lies on the GPU until it is pushed out, and then every step is slow, so it counts."""
    return torch.zeros_like(parameter.data, dtype=dtype)
