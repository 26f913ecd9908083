"""The job's variables, in the order of how much they are needed, and the names under which memory is reported."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType

from oomwise._base.code_origin import is_user_file
from oomwise.evidence.part_kinds import DEAD, HANDLED_ERROR, UNREAD
from oomwise.evidence.records import Part, SourceSite
from oomwise.probe.anatomy.needs import Needs
from oomwise.probe.holders.nodes import Node, Scope
from oomwise.probe.holders.roots import Root, variable_roots
from oomwise.probe.holders.source import find_site

# From needed to not needed.
NEEDS = (None, UNREAD, DEAD)
_HOLD_NO_DATA = (ModuleType, type, FunctionType, int, float, bool, type(None))


class Variables:
    """Nothing here may refer to itself: a cycle would keep the job's tensors alive."""

    def __init__(self, frames: list[FrameType], needs: Needs) -> None:
        self._needs = needs
        self._user_files = [name for frame in frames if is_user_file(name := frame.f_code.co_filename)]
        self.roots: list[Node] = []
        self.scopes: dict[str | None, list[list[Root]]] = {need: [] for need in NEEDS}
        self._need_of: dict[Node, str | None] = {}
        self._parents: dict[Node, Node] = {}
        self._sites: dict[Scope, SourceSite | None] = {}
        for scope in variable_roots(frames):
            for node, value in scope:
                self._add(node, None if type(value) in _HOLD_NO_DATA else needs.of_variable(node))
            for need, scopes in self.scopes.items():
                scopes.append([root for root in scope if self._need_of[root[0]] == need])
        # In an `except` block, the error's traceback keeps the frames of the failed try.
        if (error := sys.exc_info()[1]) is not None:
            self.scopes[DEAD].append([(self._add(Node(HANDLED_ERROR, None), DEAD), error)])

    def _add(self, root: Node, need: str | None) -> Node:
        self.roots.append(root)
        self._need_of[root] = need
        return root

    def unnamed(self, label: str) -> Node:
        return self._add(Node(label, None), None)

    def link(self, shared: Iterable[Node]) -> None:
        """Learns where each node hangs, after the walk. Something else may need the items of the `shared` nodes."""
        self._need_of.update({child: None for node in shared for child in node.children.values()})
        nodes = (node for root in self.roots for node in root.subtree())
        self._parents = {child: node for node in nodes for child in node.children.values()}

    def path_to(self, node: Node) -> list[Node]:
        return [*self.path_to(self._parents[node]), node] if node in self._parents else [node]

    def need_of(self, node: Node | None) -> str | None:
        if node is not None and node not in self._need_of:
            # A module's or a dataset's own code reaches its parts in ways that no spelling shows.
            is_plain_data = node.kind != "model" and node.type != "Parameter" and not node.in_dataset
            is_unread = is_plain_data and self._needs.is_unread_attribute(node)
            self._need_of[node] = self.need_of(self._parents[node]) or (UNREAD if is_unread else None)
        return self._need_of[node] if node else None

    def owner(self, node: Node) -> Node:
        """Returns the outermost model or optimizer that the node is in."""
        return next((one for one in self.path_to(node) if one.kind in ("model", "optimizer")), node)

    def collection_around(self, node: Node) -> Node:
        return next((one for one in self.path_to(node) if one.length is not None), node)

    def name(self, part: Part, holder: Node, need: str | None) -> None:
        """Gives the part its holder, and the line that fills that."""
        root = self.path_to(holder)[0]
        holder = root if root.path == HANDLED_ERROR else holder  # the way through its frames says nothing
        part.holder, part.type, part.need = holder.path, holder.type, need
        part.is_users = bool(root.scope and root.scope.filename and is_user_file(root.scope.filename))
        part.is_in_running_call = root.scope is not None and self._needs.is_inside_loop(root.scope)
        if scope := (root if need == DEAD else holder).scope:
            if scope not in self._sites:
                in_user_code = scope.filename is not None and is_user_file(scope.filename)
                own = scope if in_user_code else scope._replace(filename=None)
                self._sites[scope] = find_site(own, self._user_files)
            part.site = self._sites[scope]
            part.location = part.site.location if part.site else None

    def dead(self) -> Iterator[Root]:
        return (root for scope in self.scopes[DEAD] for root in scope)
