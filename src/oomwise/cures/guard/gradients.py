"""Keeps a failed pass out of the gradients, without making a copy of them."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from oomwise._torch import private_api

# Pairs of a leaf's id and a backward call's number: under reentrant checkpointing, several nested calls may add to it.
Additions = frozenset[tuple[int, int]]


class PartialGradients(contextlib.ExitStack):
    """Tracks what one pass writes to the gradients, in case it fails halfway.

    A gradient that the failed pass created is dropped. An addition to an older one cannot be taken back, so it is
    noted, and every later pass over the same rows skips it.
    """

    def __init__(self, already_added: Additions) -> None:
        super().__init__()
        self._already_added, self._skipped = already_added, {key for key, _ in already_added}
        self._added: set[tuple[int, int]] = set()
        self._calls: dict[int, int] = {}
        self._followed: dict[int, Any] = {}
        self._without_gradient: list[torch.Tensor] = []

    def follow(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in (one for one in leaves if id(one) not in self._followed):
            # A leaf's node lasts only while something holds it.
            node = self._followed[id(leaf)] = get_gradient_edge(leaf).node if id(leaf) in self._skipped else None
            if node is not None:
                self.enter_context(node.register_prehook(functools.partial(self._withhold, id(leaf))))
            if leaf.grad is None:
                self._without_gradient.append(leaf)
            else:
                self.enter_context(leaf.register_post_accumulate_grad_hook(self._note_addition))

    def _withhold(self, key: int, _: object) -> tuple[None] | None:
        return (None,) if (key, self._call_number()) in self._already_added else None

    def _note_addition(self, leaf: torch.Tensor) -> None:
        self._added.add((id(leaf), self._call_number()))

    def _call_number(self) -> int:
        return self._calls.setdefault(private_api.current_backward_id(), len(self._calls))

    def drop(self) -> Additions:
        """Drops the gradients that the pass created, and returns its additions to the others."""
        for leaf in self._without_gradient:
            leaf.grad = None
        return frozenset(self._added)
