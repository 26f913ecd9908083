"""A walk that keeps one entry for each storage or array that it reaches."""

import bisect
import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from oomwise._base.devices import HOST
from oomwise._torch import private_api
from oomwise.probe.accelerators import device_of
from oomwise.probe.attributes import attributes
from oomwise.probe.holders.edges import Edge, ObjectKind
from oomwise.probe.holders.nodes import Node
from oomwise.probe.holders.walk import OWN_REFERENCES, Walk
from oomwise.probe.tensors import is_tensor, read, shape_of, storages

_DATA_KINDS = (ObjectKind.TENSOR, ObjectKind.ARRAY, ObjectKind.COLLECTION, ObjectKind.INSTANCE)

# The word also means a file, as in `save_checkpoint`.
_CHECKPOINTING_SWITCH = re.compile(r"(?!.*(sav|load|resum|restor|writ)).*checkpoint")


@dataclass(eq=False)
class Entry:
    """One storage. In a sampled collection it stands for `copies` like it."""

    device: str
    size_bytes: int
    shape: list[int]
    dtype: str
    node: Node | None = None
    role: str | None = None
    copies: float = 1.0
    viewed_bytes: int = 0
    # How many tensors share it that the walk has not met.
    unseen_users: int = 0
    is_trained: bool = False
    is_frozen: bool = False
    graph: Any = None
    address: int = 0
    value: Any = None  # the first tensor or array that led to it
    module: Node | None = None  # of a weight, to which the walk may have come through an optimizer
    is_array: bool = False
    bases: set[int] = field(default_factory=set)

    @property
    def total_bytes(self) -> int:
        return round(self.size_bytes * self.copies)


def new_entry(tensor: Any, storage: torch.UntypedStorage) -> Entry:
    dtype = str(read(tensor, "dtype")).removeprefix("torch.")
    return Entry(device_of(storage), storage.nbytes(), shape_of(tensor) or [], dtype)


class LedgerWalk(Walk):
    def __init__(self, optimizers: Iterable[object]) -> None:
        super().__init__()
        self.entries: dict[int, Entry] = {}
        self.modules: dict[int, Node] = {}
        # The modules on which some switch for activation checkpointing is on.
        self.checkpointed: set[int] = set()
        # The modules that have a weight of an optimizer's, at any depth.
        self.trained_modules: set[int] = set()
        self._built_modules: list[torch.nn.Module] = []
        self.graphs: list[tuple[Any, Node]] = []
        self.trained = {id(one): one for each in optimizers for one in _parameters_of(each)}
        # Sampled collections whose items are in others too, where another sample may have missed them.
        self.shared: set[Node] = set()
        self._arrays: dict[int, Entry] = {}
        self._roles: dict[int, tuple[str, bool]] = {}

    def note_role(self, role: str, tensor: Any, is_trained: bool = True) -> None:
        for storage in storages(tensor):
            self._roles.setdefault(private_api.storage_key(storage), (role, is_trained))

    def link_modules(self) -> None:
        """Learns which module each weight is in, and which modules are trained."""
        trained, found = self.trained.keys(), self.trained_modules
        for module in self._built_modules:
            for weight in private_api.own_parameters(module):
                for tensor in filter(is_tensor, (weight, read(weight, "grad") if read(weight, "is_leaf") else None)):
                    for storage in storages(tensor):
                        if entry := self.entries.get(private_api.storage_key(storage)):
                            entry.module = entry.module or self.modules[id(module)]
            if not trained.isdisjoint(map(id, private_api.own_parameters(module))):
                found.add(id(module))
        children = {id(one): set(map(id, private_api.submodules(one))) for one in self._built_modules}
        while parents := {key for key, own in children.items() if key not in found and not found.isdisjoint(own)}:
            found |= parents

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def _follow(self, edge: Edge, parent: Node, weight: float, fanout: int) -> None:
        if weight * edge.stride > 1:
            counts = zip(edge.values, list(map(sys.getrefcount, edge.values)), strict=True)
            if any(count > OWN_REFERENCES + 1 and self.kind(value) in _DATA_KINDS for value, count in counts):
                self.shared.add(parent)
        super()._follow(edge, parent, weight, fanout)

    def _inspect(self, value: Any, node: Node, weight: float, fanout: int) -> Iterator[Edge]:
        kind = self.kind(value)
        if kind is ObjectKind.TENSOR:
            self.add_tensor(value, node, weight)
        elif kind is ObjectKind.ARRAY:
            self._add_array(value, node, weight)
        elif issubclass(type(value), torch.nn.Module):
            self.modules[id(value)] = node
            members = attributes(value)
            if any(is_on is True and _CHECKPOINTING_SWITCH.match(str(name)) for name, is_on in members.items()):
                self.checkpointed.add(id(value))
            if "_buffers" in members:  # it may be half built
                self._built_modules.append(value)
                for buffer in filter(is_tensor, private_api.own_buffers(value).values()):
                    self.note_role("buffers", buffer, is_trained=False)
        return super()._inspect(value, node, weight, fanout)

    def add_tensor(self, tensor: Any, node: Node | None, weight: float = 1.0) -> None:
        is_parameter, is_trained = issubclass(type(tensor), torch.nn.Parameter), id(tensor) in self.trained
        graph = read(tensor, "grad_fn")
        if is_parameter or is_trained:
            self.note_role("parameters", tensor, is_trained)
            if graph is None and (gradient := read(tensor, "grad")) is not None:
                self.note_role("gradients", gradient, is_trained)
        if graph is not None and node is not None:
            self.graphs.append((graph, node))
        for storage in storages(tensor):
            key = private_api.storage_key(storage)
            if (entry := self.entries.get(key)) is None:
                entry = self.entries[key] = new_entry(tensor, storage)
                entry.node, entry.graph, entry.unseen_users = node, graph, private_api.storage_users(storage)
                entry.copies, entry.value = max(1.0, weight / entry.unseen_users), tensor
                entry.address = storage.data_ptr() if entry.device == HOST else 0
            if key in self._roles and (entry.role is None or is_parameter):
                entry.role, entry.is_trained = self._roles[key]
                entry.is_frozen = is_parameter and not read(tensor, "requires_grad")
            entry.viewed_bytes += math.prod(shape_of(tensor) or []) * read(tensor, "dtype").itemsize
            # A view keeps the tensor that it was taken from, which is then one more user.
            for user in filter(None, (private_api.tensor_key(tensor), private_api.base_key(tensor))):
                entry.unseen_users -= user not in entry.bases
                entry.bases.add(user)

    def _add_array(self, array: Any, node: Node, weight: float) -> None:
        ndarray = sys.modules["numpy"].ndarray
        owner = array if ndarray.flags.__get__(array).owndata else ndarray.base.__get__(array)
        if not issubclass(type(owner), ndarray) or not ndarray.flags.__get__(owner).owndata:
            return
        if (entry := self._arrays.get(id(owner))) is None:
            shape, dtype = list(ndarray.shape.__get__(array)), ndarray.dtype.__get__(owner).name
            entry = self._arrays[id(owner)] = Entry(
                HOST, ndarray.nbytes.__get__(owner), shape, dtype, node, is_array=True, value=array
            )
            # Its references are this function's variable, the call's argument, and one for each view.
            entry.unseen_users = 0 if owner is array else sys.getrefcount(owner) - 2
            entry.copies = max(1.0, weight / max(1, entry.unseen_users))
            entry.address = ndarray.__array_interface__.__get__(owner)["data"][0]
        elif owner is array and entry.unseen_users <= 0:
            return  # the walk has come to it from its view
        entry.unseen_users -= owner is not array
        entry.viewed_bytes += ndarray.nbytes.__get__(array)

    def arrays(self) -> Iterator[Entry]:
        """Yields the arrays that no tensor shares, as one from `from_numpy` does."""
        addresses = sorted(entry.address for entry in self.entries.values())
        for entry in self._arrays.values():
            index = bisect.bisect_left(addresses, entry.address)
            if index == len(addresses) or addresses[index] >= entry.address + entry.size_bytes:
                yield entry


def _parameters_of(optimizer: object) -> Iterator[Any]:
    for group in attributes(optimizer).get("param_groups") or ():
        yield from group["params"]
