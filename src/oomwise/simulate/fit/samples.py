"""Tells which tensors grow with the batch: those computed from the model's inputs, less the gradients of weights."""

from typing import Any

import torch

from oomwise.simulate.fit.ledger import RehearsalLedger
from oomwise.simulate.fit.workspaces import USES_CUBLAS
from oomwise.simulate.ops import Traits


def _outline(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(size for size in tensor.shape if size != 1))


class Samples:
    def __init__(self, ledger: RehearsalLedger) -> None:
        self._ledger = ledger
        self._weight_outlines: set[tuple[int, ...]] = set()
        self._inputs: set[tuple[int, int]] = set()

    def note_weight(self, parameter: torch.Tensor) -> None:
        if parameter.requires_grad:
            self._weight_outlines.add(_outline(parameter))

    def note_inputs(self, tensors: list[torch.Tensor]) -> None:
        """An input may be a slice of a whole dataset, which is as large for any batch."""
        for tensor in tensors:
            if (entry := self._ledger.charge_of(tensor)) is None or entry.request.role == "parameters":
                continue
            self._inputs.add((entry.number, tensor.numel()))
            if entry.request.bytes == tensor.nbytes:
                entry.request.is_per_sample, entry.request.role = True, "activations"

    def _is_per_sample(self, tensor: torch.Tensor) -> bool:
        entry = self._ledger.charge_of(tensor)
        return entry is not None and (entry.request.is_per_sample or (entry.number, tensor.numel()) in self._inputs)

    def sources(self, inputs: list[Any]) -> list[torch.Tensor]:
        return [tensor for tensor in inputs if self._is_per_sample(tensor)]

    def judge(self, traits: Traits, inputs: list[Any], sources: list[torch.Tensor], output: torch.Tensor) -> bool:
        phase, batch_size = self._ledger.phase, self._ledger.rehearsal.batch_size
        if phase == "optimizer" or not batch_size:
            return False
        if not sources:
            return not inputs and phase != "load" and output.dim() > 1 and len(output) == batch_size > 1
        if phase != "backward" or _outline(output) not in self._weight_outlines:
            return True
        sums_over_samples = traits.name in USES_CUBLAS and len(sources) > 1
        return not sums_over_samples and any(tensor.numel() == output.numel() for tensor in sources)
