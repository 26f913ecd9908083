"""The tree of names that a search builds. The items of a collection share one node, `[*]`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

ITEMS = "[*]"


class Scope(NamedTuple):
    """Where to look in the source for a name: `attribute` for `x.name`, or a function's variable, or a global."""

    name: str
    filename: str | None
    function: str | None = None
    attribute: bool = False
    in_notebook: bool = False

    @property
    def is_roaming(self) -> bool:
        return self.attribute or self.in_notebook


class Node:
    __slots__ = (
        "bytes",
        "children",
        "counts",
        "cycle",
        "depth",
        "graph_roots",
        "graphs",
        "in_dataset",
        "in_model",
        "kind",
        "length",
        "max_length",
        "path",
        "scope",
        "shape",
        "type",
    )

    def __init__(self, path: str, scope: Scope | None, parent: "Node | None" = None) -> None:
        self.path = path
        self.scope: Scope | None = scope or (parent.scope if parent else None)
        self.depth: int = parent.depth + 1 if parent else 0
        self.in_dataset: bool = bool(parent and parent.in_dataset)
        self.in_model: bool = bool(parent and parent.in_model)
        self.cycle: str | None = parent.cycle if parent else None
        self.children: dict[str, Node] = {}
        self.type = ""
        self.kind: str | None = None
        self.shape: list[int] | None = None
        self.length: float | None = None
        self.max_length: int | None = None
        # Both count the node's own objects until `add_up`, and its whole subtree after.
        self.bytes: dict[str, float] = {}
        self.counts: dict[str, float] = {}
        self.graphs: list[tuple[Any, float]] = []
        self.graph_roots: str | None = None

    def child(self, piece: str, scope: Scope | None = None) -> "Node":
        if piece not in self.children:
            self.children[piece] = Node(self.path + piece, scope, self)
        return self.children[piece]

    def charge(self, device: str, size_bytes: float, *also: str) -> None:
        self.bytes[device] = self.bytes.get(device, 0) + size_bytes
        for count in also:
            self.count(count, size_bytes)

    def count(self, name: str, amount: float) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount

    @property
    def total_bytes(self) -> float:
        return sum(self.bytes.values())

    def add_up(self) -> None:
        for child in self.children.values():
            child.add_up()
            for device, size_bytes in child.bytes.items():
                self.charge(device, size_bytes)
            for name, amount in child.counts.items():
                self.count(name, amount)

    def subtree(self) -> Iterator["Node"]:
        yield self
        for child in self.children.values():
            yield from child.subtree()
