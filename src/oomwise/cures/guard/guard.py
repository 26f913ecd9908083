"""`oomwise.Guard`"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise.cures.guard.layouts import OWN, Layout
from oomwise.cures.guard.protector import Protector
from oomwise.cures.guard.separability import Options
from oomwise.cures.guard.work import BatchWork, PassKind, PassResult


class Guard:
    """Runs a forward and backward pass that survives running out of memory, with the same gradients.

    model: what is trained, with its DDP wrapper if it has one.
    weight: `weight(part)` is what the loss is a mean over, such as the part's tokens. By default, its rows.
    scaler: a `GradScaler`.
    separable: whether the rows of a batch are independent. By default this is checked before a batch is split.
    backward: called in place of `loss.backward()`, as `accelerator.backward` must be.
    count_rows, take_rows: for a layout of your own. `take_rows(batch, [0, 2])` gives a batch of those rows.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        weight: Callable[[Any], Any] | None = None,
        scaler: Any = None,
        separable: bool | None = None,
        backward: Callable[[torch.Tensor], object] | None = None,
        count_rows: Callable[[Any], int] | None = None,
        take_rows: Callable[[Any, list[int]], Any] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise OomwiseError(f"Guard got a {type(model).__name__}: pass the torch.nn.Module that is trained")
        if (count_rows is None) != (take_rows is None):
            raise OomwiseError("a layout of your own needs both count_rows= and take_rows=: pass the other one too")
        if scaler is not None and backward is not None:
            raise OomwiseError("scaler= with backward= could scale the loss twice: scale it inside backward= only")
        layout_of = functools.partial(_own_layout, count_rows, take_rows) if count_rows and take_rows else None
        self._model = model
        self._backward = backward or functools.partial(_scaled_backward, scaler)
        self._protector = Protector(Options(weight, separable, layout_of))
        if reason := self._protector.refusal(model):
            raise OomwiseError(f"{reason}: call backward() yourself, with a smaller batch")

    def backward(self, loss_fn: Callable[[Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """Leaves the gradients of `loss_fn(batch).backward()`, and returns the detached loss.

        After an OOM, `loss_fn` is called again, also on parts of the batch.
        """
        loss = self._protector.run([self._model], _LossFunction(loss_fn, self._backward), batch).loss
        assert loss is not None
        return loss


class _LossFunction(BatchWork):
    def __init__(self, loss_fn: Callable[[Any], torch.Tensor], backward: Callable[[torch.Tensor], object]) -> None:
        self._loss_fn, self._backward = loss_fn, backward
        self.identity = _code_of(loss_fn)

    def forward(self, part: Any, role: PassKind) -> PassResult:
        loss = self._loss_fn(part)
        if not isinstance(loss, torch.Tensor):
            raise OomwiseError(f"loss_fn returned a {type(loss).__name__}: have it return the loss, as a tensor")
        return PassResult(loss)

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        self._backward(loss)


def _code_of(function: Any) -> Hashable:
    """A lambda in a loop is a new object at every step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or type(function).__qualname__


def _scaled_backward(scaler: Any, loss: torch.Tensor) -> None:
    (loss if scaler is None else scaler.scale(loss)).backward()


def _own_layout(count_rows: Callable[[Any], int], take_rows: Callable[[Any, list[int]], Any], batch: Any) -> Layout:
    return Layout(OWN, count_rows(batch), lambda rows: take_rows(batch, list(rows)))
