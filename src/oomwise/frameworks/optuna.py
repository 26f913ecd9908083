"""Optuna: `Study.ask` marks the start of a trial, before the trial has built anything."""

import weakref
from types import ModuleType

from oomwise._base.patching import patch
from oomwise.probe.events import notify
from oomwise.probe.hooks import around
from oomwise.probe.tracker import Tracker


def watch(module: ModuleType) -> None:
    patch(module.Study, "ask", around(after=lambda *_: notify(Tracker.trial_started)))


def protect(module: ModuleType) -> None:
    """Frees what each trial has left to the garbage collector and the allocators, before the next one starts."""
    from oomwise.frameworks.common.allocators import release_between_trials  # watching must not load the cures

    started_studies = weakref.WeakSet[object]()

    def trial_starts(study: object, *_: object) -> None:
        if study in started_studies:
            release_between_trials()
        started_studies.add(study)

    patch(module.Study, "ask", around(before=trial_starts))
