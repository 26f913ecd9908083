"""A loop of the user's own cannot be run again from outside, so `--protect` says what to add to it."""

from types import SimpleNamespace

import torch

from oomwise._base.errors import say
from oomwise._base.patching import patch
from oomwise.cures.guard import refusals
from oomwise.cures.guard.protector import Protector
from oomwise.probe.events import notify
from oomwise.probe.hooks import around
from oomwise.probe.models import modules_under
from oomwise.probe.tracker import Tracker
from oomwise.probe.user_frames import user_location

notice = SimpleNamespace(is_due=True)


def install() -> None:
    patch(torch.autograd, "backward", around(before=_backward_starts))


def _backward_starts(*_: object) -> None:
    if not notice.is_due or Protector.steps_in_progress:
        return
    notice.is_due = False
    models: list[torch.nn.Module] = []
    notify(Tracker.models_wanted, models)
    if name := refusals.find_unsupported(modules_under(*models)):
        say(f"{refusals.describe_refusal(name)}; the run is still watched")
        return
    location = user_location()
    say(f"--protect cannot retry the backward pass{f' at {location}' if location else ''}: it is in a plain loop. Add:")
    say("    guard = oomwise.Guard(model)  # once, after `import oomwise`")
    say("    loss = guard.backward(loss_fn, batch)  # in place of loss_fn(batch).backward()")
