"""Keeps gradients right when a backward pass fails halfway, with no copy of them.

A gradient that the failed pass began is dropped. One that it added to cannot be taken back, so the ledger notes the
addition, and every later pass over the same rows leaves that one out.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from oomwise._torch import private_api

# A leaf, and which of the pass's nested backward calls it was: under reentrant checkpointing each one may add to it.
Additions = frozenset[tuple[int, int]]


class Ledger:
    def __init__(self) -> None:
        self._hooked: dict[int, tuple[weakref.ref[torch.Tensor], Any]] = {}
        self._added: set[tuple[int, int]] = set()
        self._calls: dict[int, int] = {}
        self._empty: list[torch.Tensor] = []

    def open(self, leaves: list[torch.Tensor]) -> None:
        self._added, self._calls = set(), {}
        self._empty = [leaf for leaf in leaves if leaf.grad is None]
        if len(self._empty) < len(leaves):
            for leaf in leaves:
                hooked = self._hooked.get(id(leaf))
                if hooked is None or hooked[0]() is not leaf:
                    self._hook(leaf)

    def _hook(self, leaf: torch.Tensor) -> None:
        key, hooked = id(leaf), self._hooked
        hooked[key] = (
            weakref.ref(leaf, lambda _: hooked.pop(key, None)),
            leaf.register_post_accumulate_grad_hook(self._note),
        )

    def _note(self, leaf: torch.Tensor) -> None:
        self._added.add((id(leaf), self._call_number()))

    def _call_number(self) -> int:
        return self._calls.setdefault(private_api.current_backward_id(), len(self._calls))

    def close(self) -> None:
        self._empty = []

    def close_after_failure(self) -> Additions:
        """Returns the additions that stay."""
        dropped = set(map(id, self._empty))
        for leaf in self._empty:
            leaf.grad = None
        self.close()
        return frozenset(addition for addition in self._added if addition[0] not in dropped)

    @contextlib.contextmanager
    def leaving_out(self, additions: Additions, leaves: list[torch.Tensor]) -> Iterator[None]:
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
    """The tensors that the loss sends gradients to, also after its backward pass has run."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
