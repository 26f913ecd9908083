"""`oomwise.protect` and `run --protect`: applies the cures to any loop, and to a framework's own."""

import functools
import importlib
from typing import Any, TypeVar, overload

from oomwise import frameworks
from oomwise._base.errors import OomwiseError
from oomwise.cures.guard.promises import Promises
from oomwise.cures.spill.any_loop import LoopProtection
from oomwise.cures.spill.guarded_steps import GuardedSteps
from oomwise.frameworks.common import allocators, dataloader_workers
from oomwise.frameworks.common.protection_state import ProtectionState, process

T = TypeVar("T")
_ADAPTERS = {one.library_module: one for one in frameworks.ADAPTERS if one.feature == frameworks.PROTECT}


@overload
def protect(*, repeatable: bool = False, separable: bool | None = None) -> None: ...
@overload
def protect(trainer: T, *, repeatable: bool = False, separable: bool | None = None) -> T: ...
def protect(trainer: Any = None, *, repeatable: bool = False, separable: bool | None = None) -> Any:
    """Makes steps and evaluation batches survive an OOM, and applies the cures that change no result.

    With no argument it protects every loop and trainer in this process. It also takes Hugging Face's Trainer and its
    subclasses, Lightning's, or a SentenceTransformer before its `fit`, and returns the same object.

    By default a step is only spilled to the host. For a trainer's steps, you can allow more:

    repeatable: you promise that a step gives the same result, and does no harm, when it runs again on a batch. That
        allows recomputing activations.
    separable: you promise that as well, and that the rows of a batch do not affect each other. A batch that is too
        large is then split.
    """
    if trainer is None:
        process.protects_everything, process.promises = True, Promises(repeatable, separable)
        _patch_torch()
        frameworks.enable(frameworks.PROTECT)
        return None
    kinds = () if isinstance(trainer, type) else type(trainer).__mro__
    for kind in kinds:
        if kind.__name__ == "Trainer" and kind.__module__ in _ADAPTERS:
            ProtectionState(_install, kind.__module__, separable, repeatable).attach_to(trainer)
            return trainer
    if hasattr(trainer, "fit") and any(kind.__module__.startswith("sentence_transformers.") for kind in kinds):
        ProtectionState(_install, "transformers.trainer", separable, repeatable).attach_to(trainer)
        return trainer
    raise OomwiseError(
        f"protect() got a {type(trainer).__name__}: pass a Hugging Face or Lightning Trainer, "
        "or nothing to protect a loop of your own"
    )


def _install(trainer_module: str) -> None:
    """Patches the `Trainer` class of that module. Pickles of protected trainers and models name this function."""
    _patch_torch()
    _ADAPTERS[trainer_module].load().install(importlib.import_module(trainer_module))


@functools.cache
def _patch_torch() -> None:
    allocators.install()
    dataloader_workers.install()
    LoopProtection(lambda: process.is_protecting and not GuardedSteps.in_progress, _advice).install()


def _advice() -> str:
    """A trainer's step names its own options."""
    return "" if process.running_trainers else Promises().advice_for_loop()
