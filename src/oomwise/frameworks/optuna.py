"""Optuna says when a trial starts, before the trial has built anything."""

from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.events import notify
from oomwise.probe.hooks import around
from oomwise.probe.tracker import Tracker


def integrate(study: ModuleType) -> None:
    patch(study.Study, "ask", around(after=lambda *_: notify(Tracker.trial_started)))
