"""Tells which batch a rehearsal has judged, and whether a smaller one would give the same results."""

from collections import Counter
from typing import Any

import torch

from oomwise._torch import private_api
from oomwise.simulate.fit.allocations import AllocationLog

_MEAN = 1
_GATHERING = ("index_select", "index", "gather")


class JudgedBatch:
    """A model may be called to probe its shapes, or to evaluate. Only a call that a backward pass follows trains."""

    def __init__(self, log: AllocationLog) -> None:
        self._log, self._rehearsal = log, log.rehearsal
        self._rows_of_loader: dict[object, int | None] = {}
        self._drawn: set[object] = set()
        self._steps_fed: Counter[object] = Counter()
        self._largest, self._has_trained = (0, 0), False
        self._pending: tuple[tuple[int, int], list[int], int] | None = None
        self._input_keys: list[int] = []
        self._rows_seen_second: int | None = None
        self._mixes_rows = False

    def loader_yielded(self, loader: object, rows: int | None) -> None:
        self._rows_of_loader[loader] = max(rows, self._rows_of_loader.get(loader) or 0) if rows else None
        self._drawn.add(loader)

    def module_called(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if vars(module).get("batch_first") is False and args and getattr(args[0], "ndim", 0) == 3:
            self._rows_seen_second = args[0].shape[1]

    def model_called(self, inputs: list[torch.Tensor], args: tuple[Any, ...]) -> None:
        if not inputs or (self._has_trained and not torch.is_grad_enabled()):
            return
        is_list = args and type(args[0]) is list and args[0] and args[0][0] is inputs[0]  # as detection models take
        rows = self._rows_of_loader.values()
        inputs = sorted(inputs, key=lambda one: len(one) not in rows or one.dim() == 1)  # labels may come first
        size = inputs[0].numel(), sum(tensor.numel() for tensor in inputs)
        if self._pending is None or size >= self._pending[0] or not self._has_trained:
            self._pending = size, list(inputs[0].shape), len(args[0]) if is_list else 0
        self._input_keys = [*self._input_keys[-1:], private_api.storage_key_of(inputs[0])]
        if not self._has_trained:
            self._choose(self._largest)

    def backward_started(self) -> None:
        self._steps_fed.update(self._drawn)
        self._drawn.clear()
        self._choose(self._largest if self._has_trained else (0, 0))
        self._has_trained, self._pending = True, None

    def _choose(self, largest: tuple[int, int]) -> None:
        """Takes the batch of the loader that has fed the most steps, or else the input's."""
        if self._pending is None:
            return
        size, shape, listed = self._pending
        loader = max(reversed(self._rows_of_loader), key=self._steps_fed.__getitem__, default=None)
        if size >= largest:
            self._largest, self._rehearsal.input_shapes = size, [shape]
            self._rehearsal.batch_size = listed or shape[shape[1:2] == [self._rows_seen_second]]
        self._rehearsal.batch_size = self._rows_of_loader.get(loader) or self._rehearsal.batch_size
        if loader is None and self._mixes_rows and len(set(self._input_keys)) == 1:
            self._log.note_feature("whole graph")

    def operator_ran(self, name: str, args: Any) -> None:
        if self._log.moment.phase != "forward":
            return
        rows = self._rehearsal.input_shapes[0][0] if self._rehearsal.input_shapes else None
        if name in ("nll_loss_forward", "nll_loss2d_forward") and args[3] == _MEAN:
            # Each part of a batch would be divided by its own count of targets, or by its own sum of class weights.
            if args[2] is not None or args[1].numel() > (self._rehearsal.batch_size or 0):
                self._log.note_feature("mean over targets")
        elif name == "div" and args[0].requires_grad and isinstance(args[1], torch.Tensor) and not args[0].dim():
            if self._rehearsal.framework != "transformers" and self._log.allocation_of(args[1]) is not None:
                self._log.note_feature("mean over targets")
        elif self._log.moment.module is not None and args and isinstance(args[0], torch.Tensor) and args[0].dim() == 2:
            is_gather = name in _GATHERING and len(args[0]) == rows and (name == "index" or args[1] in (0, -2))
            self._mixes_rows |= is_gather or (
                name == "mm" and args[0].shape == (rows, rows) and args[0].shape != args[1].shape
            )
