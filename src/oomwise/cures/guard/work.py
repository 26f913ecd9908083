"""The work to be done on one batch, in a form that can be run again, or on a part of the batch."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

Undo = Callable[[], None]


class CannotRetry(Exception):
    """No further pass could give the right result. The message says why, as a clause."""


class CannotRecompute(CannotRetry):
    """The forward pass itself needs its activations. The batch may still be split."""


class NotSeparable(Exception):
    """The batch must not be split. The message says why, as a clause."""


class Unproven(NotSeparable):
    """The check has not shown that the rows are independent, though the user may know that they are."""


class PassResult(NamedTuple):
    """`outputs` is all else that the pass gives, in any nesting. Those of a batch's parts are merged."""

    loss: torch.Tensor | None
    outputs: Any = None


class PassKind(enum.Enum):
    WHOLE = enum.auto()
    PART = enum.auto()
    LAST_PART = enum.auto()  # every other row has had its pass
    CHECK = enum.auto()  # of the separability check, whose results are discarded


class BatchWork:
    """The forward and backward pass of one batch. `Guard` and each framework have a subclass."""

    trains = True
    # Two batches with the same identity and the same structure are taken to run the same code.
    identity: Hashable = None
    why_not_split: str | None = None
    step: int | None = None
    # Guard's loss is a mean by contract. A framework's results may be sums, which only a comparison shows.
    is_known_mean = False

    # The runner sets the rest.
    is_rescuing = False  # the batch has run out of memory, or is known to be too large
    peer_checks: Sequence[Callable[[], None]] = ()  # to be called before any collective
    merge_rules: dict[tuple[Any, ...], str] | None = None  # once the batch is split

    def forward(self, part: Any, kind: PassKind) -> PassResult:
        raise NotImplementedError

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        raise NotImplementedError

    def save_state(self) -> list[Undo]:
        """Returns functions that restore whatever a pass changes besides gradients, buffers and random state."""
        return []
