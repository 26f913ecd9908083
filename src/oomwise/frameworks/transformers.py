"""Trainer knows how many steps it will take, which tells whether a slow leak will matter."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.events import notify
from oomwise.probe.hooks import around
from oomwise.probe.tracker import Tracker


def integrate(trainer_callback: ModuleType) -> None:
    patch(trainer_callback.CallbackHandler, "on_train_begin", around(before=_training_begins))


def _training_begins(_: object, __: object = None, state: object = None, *___: object) -> None:
    planned, done = getattr(state, "max_steps", None), getattr(state, "global_step", None)
    if isinstance(planned, int) and isinstance(done, int) and planned > done:
        notify(Tracker.steps_planned, planned - done)
