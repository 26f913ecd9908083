"""Tensors that a pass leaves in plain attributes, such as an RNN's carried state or a field of the batch."""

from typing import Any

import torch

from oomwise._torch import tree

_ABSENT = object()


def _tensors_in(value: Any) -> list[torch.Tensor]:
    is_small = isinstance(value, torch.Tensor) or (isinstance(value, tuple) and len(value) <= 4)
    return [tensor for _, tensor in tree.tensors(value)] if is_small else []


class Attributes:
    def __init__(self, owners: list[Any]) -> None:
        self._saved = [(owner, dict(vars(owner))) for owner in owners]

    def _replaced(self) -> list[tuple[Any, dict[str, Any], list[str]]]:
        found = []
        for owner, saved in self._saved:
            now = vars(owner)
            names = [name for name in {**saved, **now} if saved.get(name, _ABSENT) is not now.get(name, _ABSENT)]
            if any(_tensors_in(table.get(name)) for name in names for table in (saved, now)):
                found.append((owner, saved, names))
        return found

    def owners_that_changed(self) -> list[Any]:
        return [owner for owner, _, _ in self._replaced()]

    def shapes(self) -> dict[str, object]:
        return {
            f"{type(owner).__name__}.{name}": [tensor.shape for tensor in _tensors_in(vars(owner).get(name))]
            for owner, _, names in self._replaced()
            for name in names
        }

    def restore(self) -> None:
        """With the attributes that changed along with them, since a cache has its length beside it."""
        for owner, saved, names in self._replaced():
            for name in names:
                if name in saved:
                    vars(owner)[name] = saved[name]
                else:
                    del vars(owner)[name]
