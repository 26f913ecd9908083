"""Takes a step that could not be rescued out of the gradients, for a caller that catches the OOM and goes on."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api

# To copy more in each accumulated batch would slow the steps that fit.
_MOST_COPIED_BYTES = 64 * MIB
CLEARED = "A part of this batch had been added to the gradients of earlier ones, so all gradients are now zero."

_Version = tuple[int, int] | None  # which tensor a gradient is, and how often it has been written
_UNKNOWN = (0, 0)


def leaves_under(*losses: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors that the losses send gradients to. It also works after the backward pass."""
    nodes: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    source = tensor.detach()
    moved = source.cpu()
    return source.clone() if moved is source else moved


def _version_of(gradient: torch.Tensor | None) -> _Version:
    return None if gradient is None else (private_api.tensor_key(gradient), private_api.write_count(gradient))


class GradientBackup:
    """It holds no gradient and no leaf, so one that the step drops is freed."""

    def __init__(self, leaves: Iterable[torch.Tensor]) -> None:
        self._before = {id(leaf): (weakref.ref(leaf), _version_of(leaf.grad)) for leaf in leaves}
        self._copies: dict[int, torch.Tensor] = {}

    def _leaves(self) -> list[tuple[int, torch.Tensor, _Version]]:
        return [(key, leaf, version) for key, (ref, version) in self._before.items() if (leaf := ref()) is not None]

    def add(self, leaves: Iterable[torch.Tensor], may_have_changed: bool = False) -> None:
        for leaf in leaves:
            if id(leaf) not in self._before or self._before[id(leaf)][0]() is not leaf:
                self._before[id(leaf)] = weakref.ref(leaf), _UNKNOWN if may_have_changed else _version_of(leaf.grad)

    def copy_to_host(self) -> None:
        """Copies the gradients of earlier batches, if they are small. An addition to one cannot be taken back."""
        untouched = {
            key: leaf.grad
            for key, leaf, version in self._leaves()
            if leaf.grad is not None and _version_of(leaf.grad) == version and key not in self._copies
        }
        is_plain = all(type(one) is torch.Tensor and one.layout is torch.strided for one in untouched.values())
        if is_plain and sum(one.nbytes for one in untouched.values()) <= _MOST_COPIED_BYTES:
            with contextlib.suppress(RuntimeError, MemoryError):  # there is no room even for that
                self._copies |= {key: host_copy(one) for key, one in untouched.items()}

    def restore(self) -> bool:
        """Puts the gradients back as they were and returns True, or else zeroes them all."""
        older, changed = [], dict[int, torch.Tensor]()
        for key, leaf, version in self._leaves():
            if version is None:
                leaf.grad = None
            elif leaf.grad is not None:
                older.append(leaf.grad)
                changed |= {key: leaf.grad} if _version_of(leaf.grad) != version else {}
        with torch.no_grad():
            if not changed.keys() <= self._copies.keys():
                for gradient in older:
                    gradient.zero_()
                return False
            for key, gradient in changed.items():
                gradient.copy_(self._copies[key])
        return True
