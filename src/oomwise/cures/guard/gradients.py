"""Keeps a failed pass, or one that is only a check, out of the gradients, without making a copy of them."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from oomwise._torch import private_api
from oomwise.cures.guard.rollback import host_copy

# Pairs of a leaf's id and a backward call's number: under reentrant checkpointing, several nested calls may add to it.
Additions = frozenset[tuple[int, int]]


class PartialGradients:
    """Tracks what a backward pass has written, in case it fails halfway.

    A gradient that the failed pass created is dropped. An addition to an older one cannot be taken back, so it is
    noted, and every later pass over the same rows skips it.
    """

    def __init__(self) -> None:
        self._hooked: dict[int, tuple[weakref.ref[torch.Tensor], Any]] = {}
        self._added: set[tuple[int, int]] = set()
        self._calls: dict[int, int] = {}
        self._without_gradient: list[torch.Tensor] = []

    def start_pass(self, leaves: list[torch.Tensor]) -> None:
        self._added, self._calls = set(), {}
        self._without_gradient = [leaf for leaf in leaves if leaf.grad is None]
        if len(self._without_gradient) < len(leaves):
            for leaf in leaves:
                hooked = self._hooked.get(id(leaf))
                if hooked is None or hooked[0]() is not leaf:
                    self._hook(leaf)

    def _hook(self, leaf: torch.Tensor) -> None:
        key, hooked = id(leaf), self._hooked
        hooked[key] = (
            weakref.ref(leaf, lambda _: hooked.pop(key, None)),
            leaf.register_post_accumulate_grad_hook(self._note_addition),
        )

    def _note_addition(self, leaf: torch.Tensor) -> None:
        self._added.add((id(leaf), self._call_number()))

    def _call_number(self) -> int:
        return self._calls.setdefault(private_api.current_backward_id(), len(self._calls))

    def end_pass(self) -> None:
        self._without_gradient = []

    def end_failed_pass(self) -> Additions:
        """Drops the gradients that the pass created, and returns its additions to the others."""
        dropped = set(map(id, self._without_gradient))
        for leaf in self._without_gradient:
            leaf.grad = None
        self.end_pass()
        return frozenset(addition for addition in self._added if addition[0] not in dropped)

    @contextlib.contextmanager
    def skipping(self, additions: Additions, leaves: list[torch.Tensor]) -> Iterator[None]:
        def withhold(key: int) -> Any:
            return lambda _: (None,) if (key, self._call_number()) in additions else None

        keys = {key for key, _ in additions}
        # A leaf's node lasts only while something holds it.
        nodes = {id(leaf): get_gradient_edge(leaf).node for leaf in leaves if id(leaf) in keys} if keys else {}
        handles = [node.register_prehook(withhold(key)) for key, node in nodes.items()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def unhook(self) -> None:
        for _, handle in list(self._hooked.values()):
            handle.remove()
        self._hooked.clear()


def leaves_under(loss: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors that the loss sends gradients to. It also works after the backward pass."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


class GradientProjection:
    """Diverts the gradients of a pass from `.grad`, and keeps only their products with a fixed random vector.

    Those are small, and add up as the gradients do.
    """

    def __init__(self) -> None:
        self._set_aside: dict[int, tuple[torch.Tensor, torch.Tensor | None, Any]] = {}
        self._projections: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    def divert(self, leaves: list[torch.Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._set_aside:
                self._set_aside[id(leaf)] = (
                    leaf,
                    leaf.grad,
                    leaf.register_post_accumulate_grad_hook(self._project_gradient),
                )
                leaf.grad = None

    def _project_gradient(self, leaf: torch.Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None and gradient.numel():
            projection, earlier = _project(gradient), self._projections.get(id(leaf))
            self._projections[id(leaf)] = weakref.ref(leaf), projection if earlier is None else earlier[1] + projection

    def restore(self) -> None:
        for leaf, gradient, handle in self._set_aside.values():
            handle.remove()
            leaf.grad = gradient
        self._set_aside.clear()

    def result(self) -> dict[int, torch.Tensor]:
        """Returns the projections by the id of their leaf, without the leaves that the pass made for itself."""
        return {key: projection for key, (leaf, projection) in self._projections.items() if leaf() is not None}


def _project(gradient: torch.Tensor) -> torch.Tensor:
    dense = gradient.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).flatten()
    width = math.isqrt(len(flat))
    with private_api.no_torch_dispatch():  # or the check would take it for the step's own noise
        direction = torch.randn(width, generator=torch.Generator().manual_seed(width), device="cpu") / math.sqrt(width)
    square, rest = flat[: width * width].view(width, width), flat[width * width :]
    return host_copy(torch.cat([(square @ direction.to(flat)).float(), rest.float() / math.sqrt(width)]))
