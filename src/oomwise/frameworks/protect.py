"""`oomwise.protect` and `run --protect`: applies the cures to a framework's own training loop."""

import functools
import importlib
from typing import TypeVar

import torch

from oomwise import frameworks
from oomwise._base.errors import OomwiseError, say
from oomwise._base.patching import patch
from oomwise.cures.guard import distributed
from oomwise.cures.guard.guard import StepRunner
from oomwise.frameworks.common import allocators, dataloader_workers
from oomwise.frameworks.common.protection_state import ProtectionState, process
from oomwise.probe.events import notify
from oomwise.probe.hooks import around
from oomwise.probe.models import modules_under
from oomwise.probe.tracker import Tracker
from oomwise.probe.user_frames import user_location

T = TypeVar("T")
_ADAPTERS = {one.library_module: one for one in frameworks.ADAPTERS if one.feature == frameworks.PROTECT}


def protect(trainer: T) -> T:
    """Makes a trainer's steps and evaluation batches survive an OOM, and applies the cures that change no result.

    It takes Hugging Face's Trainer and its subclasses, Lightning's, or a SentenceTransformer before its `fit`, and
    returns the same object.
    """
    kinds = () if isinstance(trainer, type) else type(trainer).__mro__
    for kind in kinds:
        if kind.__name__ == "Trainer" and kind.__module__ in _ADAPTERS:
            if reason := _ADAPTERS[kind.__module__].load().why_unsupported(trainer):
                raise OomwiseError(f"{reason}: leave protect() out, and use a smaller batch")
            ProtectionState(_install, kind.__module__).attach_to(trainer)
            return trainer
    if hasattr(trainer, "fit") and any(kind.__module__.startswith("sentence_transformers.") for kind in kinds):
        ProtectionState(_install, "transformers.trainer").attach_to(trainer)
        return trainer
    raise OomwiseError(
        f"protect() got a {type(trainer).__name__}: pass a Hugging Face or Lightning Trainer, "
        "or use oomwise.Guard in a loop of your own"
    )


def protect_everything() -> None:
    """Protects every trainer that this process makes from now on."""
    process.protects_everything = True
    patch(torch.autograd, "backward", around(before=_advise_on_plain_loop))
    _patch_torch()
    frameworks.enable(frameworks.PROTECT)


def _install(trainer_module: str) -> None:
    """Patches the `Trainer` class of that module. Pickles of protected trainers and models name this function."""
    _patch_torch()
    _ADAPTERS[trainer_module].load().install(importlib.import_module(trainer_module))


@functools.cache
def _patch_torch() -> None:
    allocators.install()
    dataloader_workers.install()


def _advise_on_plain_loop(*_: object) -> None:
    """Shows, once, what to add to a loop of the user's own, whose steps cannot be run again from outside."""
    if process.has_said_what_is_unprotected or StepRunner.steps_in_progress:
        return
    process.has_said_what_is_unprotected = True
    models: list[torch.nn.Module] = []
    notify(Tracker.models_wanted, models)
    if reason := distributed.why_unsupported(modules_under(*models)):
        say(f"{reason}; the run is still watched")
        return
    where = f" at {location}" if (location := user_location()) else ""
    say(f"--protect cannot retry the backward pass{where}, which is in a plain loop. To protect it, add:")
    say("    guard = oomwise.Guard(model)  # once, after `import oomwise`")
    say("    loss = guard.backward(loss_fn, batch)  # in place of loss_fn(batch).backward()")
