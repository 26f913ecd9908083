"""`oomwise.protect` and `run --protect`: the cures, applied to a framework's own loop."""

import functools
import importlib
from types import ModuleType
from typing import Any, TypeVar

from oomwise._base.errors import OomwiseError
from oomwise._base.import_hooks import when_imported
from oomwise._base.versions import PROTECTION, require_version
from oomwise.frameworks import PROTECTED
from oomwise.frameworks.protect import allocators, marks, plain_loop, trials, workers

T = TypeVar("T")


def protect(trainer: T) -> T:
    """Make a trainer's steps and evaluation batches survive an OOM, and apply the cures that change no result.

    It takes Hugging Face's Trainer and its subclasses, Lightning's, or a SentenceTransformer before its `fit`.
    """
    kinds = () if isinstance(trainer, type) else type(trainer).__mro__
    for kind in kinds:
        if kind.__name__ == "Trainer" and kind.__module__ in PROTECTED:
            if refusal := _integration(kind.__module__).refusal(trainer):
                raise OomwiseError(f"{refusal}: leave protect() out, and use a smaller batch")
            marks.mark(trainer, marks.Mark(_install, kind.__module__))
            return trainer
    if hasattr(trainer, "fit") and any(kind.__module__.startswith("sentence_transformers.") for kind in kinds):
        marks.mark(trainer, marks.Mark(_install, "transformers.trainer"))
        return trainer
    raise OomwiseError(
        f"protect() got a {type(trainer).__name__}: pass a Hugging Face or Lightning Trainer, "
        "or use oomwise.Guard in a loop of your own"
    )


def protect_everything() -> None:
    marks.everything.is_marked = True
    plain_loop.install()
    _patch_torch()
    when_imported("optuna.study.study", trials.install_for_optuna)
    for name in PROTECTED:
        when_imported(name, _patch)


def _integration(module_name: str) -> Any:
    return importlib.import_module(f"{__name__}.{PROTECTED[module_name]}")


def _install(module_name: str) -> None:
    _patch_torch()
    _patch(importlib.import_module(module_name))


@functools.cache
def _patch_torch() -> None:
    allocators.install()
    workers.install()


@functools.cache
def _patch(module: ModuleType) -> None:
    try:
        require_version(PROTECTION, module.__name__.partition(".")[0])
    except OomwiseError:
        plain_loop.notice.is_due = False  # the refusal says why nothing is protected
        raise
    _integration(module.__name__).install(module.Trainer)
