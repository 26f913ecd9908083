"""Lists what autograd graphs have saved, and which gradients each saved tensor is for."""

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from oomwise._torch import private_api
from oomwise.evidence.part_kinds import FOR_INPUTS, FOR_UNTRAINED
from oomwise.probe.anatomy.calls import Call, CallLog
from oomwise.probe.attributes import attributes, type_name
from oomwise.probe.holders.nodes import Node
from oomwise.probe.tensors import is_tensor, shape_of

_MOST_NODES = 100_000
# What the gradients that pass through a node end in, least wanted first. None is a weight that an optimizer has.
_PURPOSES = (FOR_INPUTS, FOR_UNTRAINED, None)
_WANTED = len(_PURPOSES) - 1
# Shorter rows make maps no larger than the layer's other activations.
_SHORTEST_ATTENTION = 128
_OPERATORS_BEFORE_SOFTMAX = 8


class Saved(NamedTuple):
    tensor: Any
    holder: Node
    call: Call | None
    purpose: str | None
    # The outermost call that serves no optimizer at all, if this is part of one.
    unneeded_call: Call | None


def _name(node: object) -> str:
    return str(type_name(type(node)))


def attention_shape(node: Any, shape: list[int]) -> tuple[int, int] | None:
    """Returns the element count and row length of a tensor that is a matrix of attention scores or weights."""
    if len(shape) < 3 or min(shape[-2:]) < _SHORTEST_ATTENTION or node is None:
        return None
    if not _name(node).startswith("Softmax") and shape[-1] != shape[-2]:
        return None
    for _ in range(_OPERATORS_BEFORE_SOFTMAX):
        name = _name(node)
        if name.startswith(("Bmm", "Baddbmm")):
            return math.prod(shape), shape[-1]
        # `scaled_dot_product_attention` makes these only where it has no fused kernel to choose.
        if name.startswith(("Mm", "Addmm", "Conv", "SafeSoftmax")) or not node.next_functions:
            break
        if (node := next((one for one, _ in node.next_functions if one is not None), None)) is None:
            break
    return None


class Graphs:
    def __init__(self, trained: Container[int], trained_modules: Container[int], calls: CallLog) -> None:
        self._trained, self._trained_modules, self._calls = trained, trained_modules, calls
        # The Python objects must live, or their ids would be used again.
        self._ranks: dict[int, tuple[Any, int]] = {}
        self._wanted_calls: set[Call] = set()
        # The calls in which checkpointing has put something other than tensors in the graph.
        self.checkpointed_calls: set[Call] = set()
        self.attention_shapes: set[tuple[int, int]] = set()
        self.is_cut_short = False

    def saved(self, roots: Iterable[tuple[Any, Node]]) -> Iterator[Saved]:
        """Yields what these graphs add to the earlier ones. What serves an optimizer comes first."""
        found = [(node, holder, self._maker(node)) for root, holder in roots for node in self._new_nodes(root)]
        for node, _, call in found:
            if call is not None and self._ranks[id(node)][1] == _WANTED and call not in self._wanted_calls:
                self._wanted_calls.update(call.outward())
        for node, holder, call in sorted(found, key=lambda entry: -self._ranks[id(entry[0])][1]):
            chain = call.outward() if call else []
            unneeded = [one for one in chain if one not in self._wanted_calls and one.line]
            # A call that is still running may yet reach weights that are trained.
            unneeded = [one for one in unneeded if one.module_id not in self._trained_modules]
            for value in (*private_api.saved_values(node), *attributes(node).values()):
                if is_tensor(value):
                    if _name(node).startswith("Softmax") and (shape := attention_shape(node, shape_of(value) or [])):
                        self.attention_shapes.add(shape)
                    purpose = _PURPOSES[self._ranks[id(node)][1]]
                    yield Saved(value, holder, call, purpose, unneeded[-1] if unneeded else None)
                if "Checkpoint" in _name(node) or private_api.is_left_by_checkpoint(value):
                    self.checkpointed_calls.update(chain)

    def _maker(self, node: Any) -> Call | None:
        return None if _name(node) == "AccumulateGrad" else self._calls.maker_of(private_api.node_number(node))

    def _new_nodes(self, root: Any) -> Iterator[Any]:
        """Ranks and yields each node that has not been met, after all that it passes gradients to."""
        pending = [(root, False)]
        while pending:
            node, is_ready = pending.pop()
            if not is_ready and id(node) in self._ranks:
                continue
            if len(self._ranks) >= _MOST_NODES:
                self.is_cut_short = True
                return
            successors = [one for one, _ in node.next_functions if one is not None]
            if is_ready:
                ranks = [self._ranks[id(one)][1] for one in successors]
                # A custom function, such as a reentrant checkpoint, may train weights that the graph does not show.
                ranks += [_WANTED] * issubclass(type(node), torch.autograd.function.BackwardCFunction)
                self._ranks[id(node)] = node, max(ranks) if ranks else self._rank_of_leaf(node)
                yield node
            else:
                self._ranks[id(node)] = node, _WANTED
                pending += [(node, True), *((one, False) for one in successors)]

    def _rank_of_leaf(self, node: Any) -> int:
        if _name(node) != "AccumulateGrad" or id(node.variable) in self._trained:
            return _WANTED
        return _PURPOSES.index(FOR_UNTRAINED if issubclass(type(node.variable), torch.nn.Parameter) else FOR_INPUTS)
