"""Lets transformers run under `fit`, where tensors have shapes but no values."""

import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import Function, Patches
from oomwise.simulate.fit.allocations import RehearsalDevice

# From the second on, each batch of a gradient accumulation needs the same memory.
_MOST_ACCUMULATION_STEPS = 2


def turn_hub_kernels_off(_: ModuleType, __: Patches, device: RehearsalDevice, *___: object) -> None:
    """Makes models use torch's own operators, and notes that in the result if they would not have."""
    if "USE_HUB_KERNELS" not in os.environ and importlib.util.find_spec("kernels") is not None:
        when_imported("transformers.modeling_utils", lambda _: device.note_feature("plain kernels"))
    os.environ["USE_HUB_KERNELS"] = "NO"


def stop_at_generate(generation: ModuleType, patches: Patches, _: object, give_up: Callable[[str], NoReturn]) -> None:
    reason = "generate(), whose length depends on values"
    patches.wrap(generation.GenerationMixin, "generate", lambda *_, **__: give_up(reason))


def shorten_accumulation(module: ModuleType, patches: Patches, *_: object) -> None:
    def train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        steps = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = min(steps, _MOST_ACCUMULATION_STEPS)
        return original(trainer, *args, **kwargs)

    patches.wrap(module.Trainer, "train", train)
