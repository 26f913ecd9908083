"""What is to be done with one batch, in the terms that let it be done again, or in parts."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

Undo = Callable[[], None]


class Unrepeatable(Exception):
    """No further pass can be right. The message says why, as a clause."""


class PassResult(NamedTuple):
    """`outputs` is a nest of all else that the pass gives. Those of a batch's parts are merged."""

    loss: torch.Tensor | None
    outputs: Any = None


class PassKind(enum.Enum):
    """What a pass covers. When the last part runs, every other row has had its pass."""

    WHOLE = enum.auto()
    PART = enum.auto()
    LAST_PART = enum.auto()
    TRIAL = enum.auto()


class BatchWork:
    """Each framework has a subclass."""

    trains = True
    # Two batches with the same identity and the same structure are taken to run the same code.
    identity: Hashable = None
    why_not_split: str | None = None
    step: int | None = None
    # Set from outside: whether the plain pass is out of the question, what to call before a collective, and how the
    # parts are merged, if there are any.
    is_rescuing = False
    roll_calls: Sequence[Callable[[], None]] = ()
    rules: dict[tuple[Any, ...], str] | None = None

    def forward(self, part: Any, role: PassKind) -> PassResult:
        raise NotImplementedError

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        loss.backward()

    def save_state(self) -> list[Undo]:
        """For what a pass changes beyond gradients, buffers and random state."""
        return []
