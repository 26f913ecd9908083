"""Measures autograd graphs, whose saved tensors the garbage collector cannot see."""

from collections.abc import Iterator
from typing import Any

import torch

from oomwise._torch import private_api
from oomwise.probe.attributes import attributes, type_name
from oomwise.probe.tensors import is_tensor, storages

# A node with its edges and input metadata: about 600 B in malloc's count, for a transformer's graph on torch 2.13.
NODE_BYTES = 600
_MOST_NODES = 30_000


class GraphWalk:
    """Visits each node once, however many tensors lead to it."""

    def __init__(self) -> None:
        # The Python objects must live, or their ids would be used again.
        self._seen: dict[int, object] = {}

    @property
    def node_count(self) -> int:
        return len(self._seen)

    def saved_storages(self, root: object) -> Iterator[torch.UntypedStorage]:
        pending: list[Any] = [root]
        while pending and len(self._seen) < _MOST_NODES:
            node = pending.pop()
            if node is None or id(node) in self._seen:
                continue
            self._seen[id(node)] = node
            held = [node.variable] if type_name(type(node)) == "AccumulateGrad" else private_api.saved_values(node)
            for value in (*held, *attributes(node).values()):  # a custom function may keep tensors on its context
                if is_tensor(value):
                    yield from storages(value)
            pending += (successor for successor, _ in node.next_functions)
