"""What is to be done with one batch, in the terms that let it be done again, or in parts."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

Undo = Callable[[], None]


class Unrepeatable(Exception):
    """No further pass can be right. The message says why, as a clause."""


class Outcome(NamedTuple):
    """`outputs` is a nest of all else that the pass gives. Those of a batch's parts are merged."""

    loss: torch.Tensor | None
    outputs: Any = None


class Work:
    """Each framework has a subclass."""

    trains = True
    # Two batches with the same identity and the same structure are taken to run the same code.
    identity: Hashable = None
    why_not_split: str | None = None
    step: int | None = None
    # The protector sets these two: what to call before a collective, and how the outcome came about.
    roll_calls: Sequence[Callable[[], None]] = ()
    was_split = False

    def forward(self, part: Any, is_last: bool) -> Outcome:
        """`is_last` says that this pass is for real, and that every other row of the batch has had its own."""
        raise NotImplementedError

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        loss.backward()

    def save_state(self) -> Undo:
        """For what a pass changes beyond gradients, buffers and random state."""
        return lambda: None
