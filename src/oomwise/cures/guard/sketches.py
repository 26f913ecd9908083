"""Takes the gradients of a pass that must leave none, as sketches that are small enough to keep."""

import math
import weakref
from typing import Any

import torch

from oomwise.cures.guard.moments import host_copy


class Sketcher:
    def __init__(self) -> None:
        self._set_aside: dict[int, tuple[torch.Tensor, torch.Tensor | None, Any]] = {}
        self._sketches: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    def include(self, leaves: list[torch.Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._set_aside:
                self._set_aside[id(leaf)] = leaf, leaf.grad, leaf.register_post_accumulate_grad_hook(self._take)
                leaf.grad = None

    def _take(self, leaf: torch.Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None and gradient.numel():
            sketch, earlier = _sketch(gradient), self._sketches.get(id(leaf))
            self._sketches[id(leaf)] = weakref.ref(leaf), sketch if earlier is None else earlier[1] + sketch

    def put_back(self) -> None:
        for leaf, gradient, handle in self._set_aside.values():
            handle.remove()
            leaf.grad = gradient
        self._set_aside.clear()

    def result(self) -> dict[int, torch.Tensor]:
        """Without the leaves that the pass made for itself."""
        return {key: sketch for key, (leaf, sketch) in self._sketches.items() if leaf() is not None}


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    dense = gradient.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).flatten()
    width = math.isqrt(len(flat))
    direction = torch.randn(width, generator=torch.Generator().manual_seed(width), device="cpu") / math.sqrt(width)
    square, rest = flat[: width * width].view(width, width), flat[width * width :]
    return host_copy(torch.cat([(square @ direction.to(flat)).float(), rest.float() / math.sqrt(width)]))
