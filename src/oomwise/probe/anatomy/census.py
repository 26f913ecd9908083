"""Divides the memory in use into parts, each with one role, holder, maker and need."""

import itertools
import math
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from oomwise._base.devices import HOST
from oomwise._base.sizes import MIB
from oomwise._base.wording import MODEL_PHASES
from oomwise._torch import private_api
from oomwise.evidence.part_kinds import ATTENTION_CACHE, BEING_BUILT, DEAD, FOR_INPUTS, FOR_NO_LOSS, UNREAD
from oomwise.evidence.records import Anatomy, DeadVariable, Part
from oomwise.probe.anatomy.calls import Call, CallLog
from oomwise.probe.anatomy.graphs import Graphs, Saved, attention_shape
from oomwise.probe.anatomy.ledger import Entry, LedgerWalk, new_entry
from oomwise.probe.anatomy.needs import Needs
from oomwise.probe.anatomy.parts import merge_parts
from oomwise.probe.anatomy.running import describe_running_code
from oomwise.probe.anatomy.unfinished import unfinished_collections
from oomwise.probe.anatomy.values import holds_bytes
from oomwise.probe.anatomy.variables import NEEDS, Variables
from oomwise.probe.holders.nodes import ITEMS, Node
from oomwise.probe.holders.roots import Root
from oomwise.probe.models import ModelRegistry
from oomwise.probe.tensors import storages

_MOST_OBJECTS = 150_000
_OBJECTS_FOR_ANY_SCOPE = 10_000
_OBJECTS_FOR_AN_ALIAS = 1000
# Smaller tensors have a weight's shape by chance.
_SMALLEST_WEIGHT_ELEMENTS = 4096
_CACHE_DIMENSIONS = 4
_MOST_SAMPLED_PARTS = 3
_WIDER_THAN_A_BYTE = ("float16", "float32", "float64", "int32", "int64")
# DeepSpeed, FSDP and Megatron put these on the weights that they shard or keep master copies of.
_SHARD_MARKS = {"ds_id", "_hp_mapping", "_is_flat_param", "_fsdp_flattened", "main_grad"}


class Census:
    """Lives for one call. `lines` has each frame of the job with the line that it is at, outermost first."""

    def __init__(self, models: ModelRegistry, calls: CallLog, lines: list[tuple[FrameType, int]]) -> None:
        self._models, self._calls, self._lines = models, calls, lines
        self._needs = Needs(lines)
        self._variables = Variables([frame for frame, _ in lines], self._needs)
        self._walk = LedgerWalk(models.optimizers())
        self._graphs = Graphs(self._walk.trained, self._walk.trained_modules, calls)
        self._saved: dict[int, tuple[Entry, Saved]] = {}
        self._holders_apart: set[Node] = set()  # from the loss
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._knows_what_is_trained = False
        self._objects_left = _MOST_OBJECTS

    def fill_in(self, record: Anatomy, call: Call | None, has_stale_gradients: bool) -> None:
        describe_running_code(record, self._lines)
        self._look(record)
        self._learn_weights()
        entries = [*self._walk.entries.values(), *self._walk.arrays()]
        parts = [self._describe(entry, has_stale_gradients) for entry in entries]
        values = {id(part): entry.value for part, entry in zip(parts, entries, strict=True) if entry.graph is None}
        parts += [self._describe_saved(entry, saved) for entry, saved in self._saved.values()]
        record.parts = merge_parts([*parts, *self._python_objects()])
        # To read values waits for the device, which a job that is going on should not have to do.
        data = (one for one in record.parts if one.role == "tensors" and one.dtype in _WIDER_THAN_A_BYTE)
        for part in itertools.islice(data, _MOST_SAMPLED_PARTS):
            if part.device == HOST or record.trigger == "failure":
                part.holds_bytes = holds_bytes(values.get(id(part)))
        record.is_generating = self._models.is_generating
        record.dead = list(self._dead_variables(record.parts))
        record.is_cut_short = self._graphs.is_cut_short or self._walk.is_cut_short
        record.hides_activations = bool(self._walk.graphs) and not private_api.shows_saved_values()
        record.mixed_precision = self._models.autocast_dtype or self._needs.mixed_precision()
        if call is not None:
            record.module, record.returns_attention = self._module_name(call), call.returns_attention

    def _look(self, record: Anatomy) -> None:
        """Whatever a needed variable or its graph leads to is needed, so those are walked first."""
        walk, variables = self._walk, self._variables
        in_use = list(self._models.tensors_by_role(record.step))
        for role, tensor in in_use:
            if role not in ("parameters", "gradients"):  # the walk knows those, and whether they are trained
                walk.note_role(role, tensor)
        self._explore(variables.scopes[None])
        if self._needs.comprehension_location and record.phase not in MODEL_PHASES:
            self._explore([(variables.unnamed(BEING_BUILT), one)] for one in unfinished_collections(walk.has_seen))
        self._explore(variables.scopes[UNREAD])
        self._explore(variables.scopes[DEAD])
        variables.link(walk.shared)
        walk.link_modules()
        for _, tensor in in_use:
            walk.add_tensor(tensor, None)
        graphs = [(graph, node, variables.need_of(node)) for graph, node in walk.graphs]
        feeds = {node: self._needs.can_feed_loss(variables.path_to(node)) for _, node, _ in graphs}
        self._holders_apart = {node for node, can_feed in feeds.items() if not can_feed}
        for need, can_feed in itertools.product(NEEDS, (True, False)):
            roots = [(graph, node) for graph, node, own in graphs if (own, feeds[node]) == (need, can_feed)]
            self._add_graphs(roots, need)
        for key in self._saved:
            walk.entries.pop(key, None)

    def _explore(self, scopes: Iterable[list[Root]]) -> None:
        for scope in scopes:
            budget = self._walk.objects_left = max(self._objects_left, _OBJECTS_FOR_ANY_SCOPE)
            self._walk.explore(scope)
            self._objects_left -= budget - self._walk.objects_left

    def _add_graphs(self, roots: list[tuple[Any, Node]], need: str | None) -> None:
        need_of = self._variables.need_of
        for saved in self._graphs.saved(roots):
            for storage in storages(saved.tensor):
                key = private_api.storage_key(storage)
                held = self._walk.entries.get(key)
                # Above 0, the graph needs it more than the variable that also has it.
                lead = NEEDS.index(need_of(held.node)) - NEEDS.index(need) if held else 1
                if held is not None and held.role is not None:
                    held.unseen_users += lead > 0
                elif lead > 0 or (lead == 0 and held is not None and held.graph is not None):
                    self._saved.setdefault(key, (new_entry(saved.tensor, storage), saved))

    def _learn_weights(self) -> None:
        entries, variables = self._walk.entries.values(), self._variables
        weights = [one for one in entries if one.role == "parameters" and not variables.need_of(one.node)]
        shapes = {tuple(one.shape) for one in weights if math.prod(one.shape) >= _SMALLEST_WEIGHT_ELEMENTS}
        self._weight_shapes = shapes
        # An optimizer may have shards or master copies, and so not the weights that a graph leads to.
        trained, plain = self._walk.trained.values(), (torch.nn.Parameter, torch.Tensor)
        are_plain = all(type(one) in plain and not vars(one).keys() & _SHARD_MARKS for one in trained)
        has_own = bool(self._walk.trained_modules)
        trained_bytes = sum(one.size_bytes for one in weights if one.is_trained)
        other_bytes = sum(one.size_bytes for one in weights if not one.is_trained and not one.is_frozen)
        may_have_masters = trained_bytes >= other_bytes > 0
        self._knows_what_is_trained = bool(trained) and are_plain and (has_own or not may_have_masters)

    def _module_name(self, call: Call) -> str:
        node = self._walk.modules.get(call.module_id)
        return node.path if node else call.type

    def _describe(self, entry: Entry, has_stale_gradients: bool) -> Part:
        size_bytes, variables = entry.total_bytes, self._variables
        part = Part(entry.role or "tensors", entry.device, size_bytes, shape=entry.shape, dtype=entry.dtype)
        part.is_array, part.count = entry.is_array, round(entry.copies)
        if (
            entry.role is None
            and entry.node
            and any(one.type.endswith("Cache") for one in variables.path_to(entry.node))
        ):
            part.role = ATTENTION_CACHE if len(entry.shape) == _CACHE_DIMENSIONS else part.role
        part.float64_bytes, part.is_frozen = size_bytes * (entry.dtype == "float64"), entry.is_frozen
        is_of_model = entry.role in ("parameters", "gradients")
        part.is_untrained = self._knows_what_is_trained and is_of_model and not entry.is_trained
        if entry.node is not None:
            # Something that the walk cannot see may need it.
            need = variables.need_of(entry.node) if entry.unseen_users <= 0 else None
            node = entry.node if need else entry.module or entry.node
            holder = variables.owner(node) if entry.role else variables.collection_around(node)
            variables.name(part, node if entry.role == "buffers" else holder, need)
        if part.holder == BEING_BUILT:
            part.location = self._needs.comprehension_location
        if entry.role == "gradients" and has_stale_gradients:
            part.need = part.need or UNREAD
        if tuple(entry.shape) in self._weight_shapes and entry.graph is None:
            part.copy_bytes = size_bytes * (entry.role is None or (entry.role == "parameters" and bool(part.need)))
        if entry.role is None:
            if entry.unseen_users <= 0 and 2 * entry.viewed_bytes <= entry.size_bytes:
                part.unviewed_bytes = round((entry.size_bytes - entry.viewed_bytes) * entry.copies)
            part.is_attention = attention_shape(entry.graph, entry.shape) is not None
            if entry.graph is not None and (call := self._calls.maker_of(private_api.node_number(entry.graph))):
                self._add_maker(part, call)
        return part

    def _add_maker(self, part: Part, call: Call) -> None:
        part.module, part.step, part.returns_attention = self._module_name(call), call.step, call.returns_attention
        part.location = part.location or call.location

    def _describe_saved(self, entry: Entry, saved: Saved) -> Part:
        part = Part("activations", entry.device, entry.size_bytes, shape=entry.shape, dtype=entry.dtype)
        part.float64_bytes = entry.size_bytes * (entry.dtype == "float64")
        if need := self._variables.need_of(saved.holder):
            self._variables.name(part, self._variables.collection_around(saved.holder), need)
        if "16" in entry.dtype and self._weight_shapes & {tuple(entry.shape), tuple(reversed(entry.shape))}:
            part.role = "autocast copies"
        part.is_attention = (math.prod(entry.shape), (entry.shape or [0])[-1]) in self._graphs.attention_shapes
        takes_input_gradients = saved.purpose == FOR_INPUTS and self._needs.mentions(".grad", "grad")
        if self._knows_what_is_trained and saved.purpose and not takes_input_gradients:
            part.purpose = saved.purpose
            if branch := saved.unneeded_call:
                part.branch, part.branch_location = self._module_name(branch), branch.location
        elif saved.holder in self._holders_apart and not need and self._walk.trained:
            self._variables.name(part, self._variables.collection_around(saved.holder), None)
            part.purpose = FOR_NO_LOSS
        if call := saved.call:
            self._add_maker(part, call)
            switched = [one for one in call.outward() if one.module_id in self._walk.checkpointed]
            if switched and switched[-1] not in self._graphs.checkpointed_calls:
                part.idle_checkpointing = self._module_name(switched[-1])
                part.in_eval_mode = not switched[-1].is_training
            elif call.outward()[-1] in self._graphs.checkpointed_calls:
                blocks = [one for one in call.outward() if self._module_name(one).endswith(ITEMS)]
                if blocks and blocks[-1] not in self._graphs.checkpointed_calls:
                    part.idle_checkpointing, part.beside_checkpointed = self._module_name(blocks[-1]), True
        return part

    def _python_objects(self) -> Iterator[Part]:
        def size_of(node: Node) -> float:
            return node.counts.get("python", 0) + node.counts.get("text", 0)

        for root in self._variables.roots:
            root.add_up()
            if size_of(root) < MIB:
                continue
            part = Part("Python objects", HOST, round(size_of(root)))
            is_dead = self._variables.need_of(root) == DEAD and self._walk.shared.isdisjoint(root.subtree())
            self._variables.name(part, root.main_part(size_of), DEAD if is_dead else None)
            yield part

    def _dead_variables(self, parts: list[Part]) -> Iterator[DeadVariable]:
        """Yields every variable that must go for the dead parts to be freed: several may lead to one tensor."""
        holders = [part.holder or "" for part in parts if part.need == DEAD and part.bytes >= MIB]
        need_of = self._variables.need_of
        keys = {key for key, one in self._walk.entries.items() if one.size_bytes >= MIB and need_of(one.node) == DEAD}
        for root, value in self._variables.dead() if holders else ():
            walk = LedgerWalk(())
            walk.objects_left = _OBJECTS_FOR_AN_ALIAS
            walk.explore([(Node("", None), value)])
            if not keys.isdisjoint(walk.entries) or any(node.path in holders for node in root.subtree()):
                yield DeadVariable(root.path, self._needs.free_after(root))
