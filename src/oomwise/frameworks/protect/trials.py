"""Releases what a finished trial has left to the collector and the allocators, before the next one builds anything."""

import weakref
from types import ModuleType
from typing import Any

from oomwise._base.patching import patch
from oomwise.frameworks.protect import marks
from oomwise.frameworks.protect.allocators import release_between_trials
from oomwise.probe.hooks import around

_have_run_a_trial: weakref.WeakSet[Any] = weakref.WeakSet()


def install_for_optuna(study: ModuleType) -> None:
    patch(study.Study, "ask", around(before=_trial_starts))


def _trial_starts(study: Any, *_: object) -> None:
    if study in _have_run_a_trial:
        release_between_trials()
    _have_run_a_trial.add(study)


def install_for_trainer(trainer_class: type) -> None:
    patch(trainer_class, "call_model_init", around(before=_model_is_rebuilt))


def _model_is_rebuilt(trainer: Any, trial: object = None, *_: object) -> None:
    """Trainer replaces all of these next, but only once the new model stands beside them."""
    if trial is None or marks.mark_of(trainer) is None:
        return
    for owner in (trainer, trainer.callback_handler):
        for name in ("model", "model_wrapped", "optimizer", "lr_scheduler"):
            if name in vars(owner):
                setattr(owner, name, None)
    release_between_trials()
