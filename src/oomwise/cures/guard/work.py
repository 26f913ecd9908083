"""The work to be done on one batch, in a form that can be run again, or on a part of the batch."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from oomwise.cures.guard.passes import PassRunner
    from oomwise.cures.guard.splitting import Split

Undo = Callable[[], None]


class CannotRetry(Exception):
    """No further pass could give the right result. The message says why, as a clause."""


class CannotRecompute(CannotRetry):
    """The forward pass itself needs its activations. The batch may still be split."""


class CannotSplit(Exception):
    """The batch must not be split. The message says why, as a clause."""


class PassResult(NamedTuple):
    """`outputs` is all else that the pass gives, in any nesting. Those of a batch's parts are merged."""

    loss: torch.Tensor | None
    outputs: Any = None


class PassKind(enum.Enum):
    WHOLE = enum.auto()
    PART = enum.auto()
    LAST_PART = enum.auto()  # every other row has had its pass
    TRIAL = enum.auto()  # it is undone, and logs nothing


class BatchWork:
    """The forward and backward pass of one batch. `Guard` and each framework have a subclass."""

    trains = True
    # Two batches with the same identity and the same structure are taken to run the same code.
    identity: Hashable = None
    step: int | None = None
    # The user's function or object, from which the rest of what a pass may change is reached.
    code: object = None
    # Whether `save_state` and the merging of parts take care of the numbers that `code` holds.
    keeps_own_counters = False

    # The runner sets the rest.
    is_rescuing = False  # the batch has run out of memory, or is known to be too large
    peer_checks: Sequence[Callable[[], None]] = ()  # to be called before any collective

    def forward(self, part: Any, kind: PassKind) -> PassResult:
        raise NotImplementedError

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        raise NotImplementedError

    def plan_split(self, passes: "PassRunner", batch: Any) -> "Split":
        """Returns how the batch is split and its results add up, or raises CannotSplit."""
        raise NotImplementedError

    def save_state(self) -> list[Undo]:
        """Returns functions that restore whatever a pass changes that the runner cannot find."""
        return []
