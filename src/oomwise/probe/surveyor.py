"""Runs the searches for holders within a budget of time, and records what they find."""

import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from oomwise._base.collector import collector_paused
from oomwise._base.devices import HOST
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.sizes import MIB
from oomwise.evidence.records import LAST_TRACEBACK, Holder, HolderSearch, NotebookInventory
from oomwise.probe.holders.changes import Changes
from oomwise.probe.holders.roots import running_frames
from oomwise.probe.holders.search import Search
from oomwise.probe.holders.walk import CheckpointMarks
from oomwise.probe.host_memory import pinned_bytes
from oomwise.probe.meter import Meter
from oomwise.probe.models import Models
from oomwise.probe.user_frames import user_location

_SHARE_OF_TIME = 0.01
_CREDIT_S = 6.0
_UNEXPLAINED_BYTES = 12 * MIB
_MOST_HOLDERS = 3
_MOST_IN_INVENTORY, _MOST_LEFTOVERS = 16, 200
# On a slow machine one search of the libraries can use up the credit, and alone it shows no growth.
_WIDE_SEARCHES_TO_COMPARE = 4


def _count_the_rest_as_activations(census: HolderSearch, search: Search) -> None:
    """A device's counter is exact, and a step that fails has activations that no variable leads to."""
    graph_bytes = round(sum(root.counts.get("graph", 0) for root in search.roots.values()))
    for device, level in census.memory.items():
        if device != HOST and level.allocated is not None:
            roles = census.roles.setdefault(device, {})
            roles["other"], roles["activations"] = max(0, roles.get("other", 0) - graph_bytes), 0
            roles["activations"] = max(0, level.allocated - sum(roles.values()))


def _is_leftover(path: str) -> bool:
    return path == LAST_TRACEBACK or path.startswith("Out[")


class Surveyor:
    def __init__(self, write: Callable[[object], None], meter: Meter, models: Models) -> None:
        self._write = write
        self._meter = meter
        self._models = models
        self._changes = Changes()
        self._shield = FaultBarrier("looking for what holds memory")
        self._began = time.perf_counter()
        self._spent_s = 0.0
        self._searching = False
        self._least_unexplained: dict[str, float] = {}
        self._wide_searches = 0
        self._activations: dict[str, int] = {}

    def can_search(self) -> bool:
        budget_s = _CREDIT_S + (time.perf_counter() - self._began) * _SHARE_OF_TIME
        is_affordable = self._spent_s < budget_s or 0 < self._wide_searches < _WIDE_SEARCHES_TO_COMPARE
        return self._shield.is_on and not self._searching and is_affordable

    def _run(self, task: Callable[[], object]) -> None:
        if self._searching or not self._shield.is_on:
            return
        began, self._searching = time.perf_counter(), True
        try:
            with self._shield, collector_paused():  # a collection would hide the job's garbage
                task()
        finally:
            self._spent_s += time.perf_counter() - began
            self._searching = False

    def _start(self, step: int, frames: list[FrameType], marks: CheckpointMarks | None = None) -> Search:
        search = Search(frames, marks)
        for role, tensor in self._models.tensors_by_role(step):
            search.claim(role, tensor)
        return search

    def measure_activations(self, step: int, losses: Iterable[Any]) -> None:
        """What the graph has saved by the time that backward starts."""

        def measure() -> None:
            search = self._start(step, [])
            for loss in losses:
                search.claim("activations", loss, with_graph=True)
            self._activations = {device: roles.get("activations", 0) for device, roles in search.roles.items()}

        self._run(measure)

    def take_census(
        self,
        census: HolderSearch,
        inputs: Iterable[Any] = (),
        unwound: Iterable[FrameType] = (),
        is_mid_step: bool = False,
    ) -> None:
        """`inputs` are on their way into the model, and `unwound` are the frames of a traceback."""

        def take() -> None:
            search = self._start(census.step, list(dict.fromkeys([*running_frames(), *unwound])))
            for tensor in inputs:
                search.claim("other", tensor)
            search.search_variables()
            census.heap_free, census.pinned = self._meter.host.heap_free_bytes, pinned_bytes()
            first_seen = self._search_further(search, census)
            # The job may survive a failure, and what a step holds halfway through is no baseline.
            changes = self._changes.fork() if census.trigger == "failure" else self._changes
            census.holders = changes.holders(search, first_seen)
            census.roles = self._roles(search)
            if is_mid_step:
                _count_the_rest_as_activations(census, search)
            census.location = census.location or user_location()
            self._write(census)

        self._run(take)

    def _search_further(self, search: Search, census: HolderSearch) -> set[str]:
        """Libraries and garbage cost ten times as much, so they wait until variables fail to explain the growth."""
        is_first_time = not self._wide_searches
        if is_first_time and not self._has_unexplained_growth(search, census):
            return set()
        self._wide_searches += 1
        search.search_garbage()
        known = set(search.roots)
        search.search_libraries()
        return set(search.roots) - known if is_first_time else set()

    def _has_unexplained_growth(self, search: Search, census: HolderSearch) -> bool:
        if census.trigger not in ("step", "trial"):  # in the middle of a step, activations are unexplained too
            return False
        for device, level in census.memory.items():
            in_use = level.allocated
            if device == HOST and level.reserved is not None:
                in_use = max(in_use or 0, level.reserved - (census.heap_free or 0))
            explained = sum(search.roles.get(device, {}).values())
            explained += sum(int(root.bytes.get(device, 0)) for root in search.roots.values())
            unexplained = (in_use or 0) - explained
            least = self._least_unexplained[device] = min(self._least_unexplained.get(device, unexplained), unexplained)
            if unexplained - least >= _UNEXPLAINED_BYTES:
                return True
        return False

    def _roles(self, search: Search) -> dict[str, dict[str, int]]:
        by_device = {device: dict(roles) for device, roles in search.roles.items()}
        for root in search.roots.values():
            for device, size_bytes in root.bytes.items():
                roles = by_device.setdefault(device, {})
                roles["other"] = roles.get("other", 0) + round(size_bytes)
        for device, size_bytes in self._activations.items():
            if size_bytes:
                by_device.setdefault(device, {})["activations"] = size_bytes
        return by_device

    def take_inventory(self, inventory: NotebookInventory) -> None:
        def take() -> None:
            search = Search([])
            search.search_variables()
            leftovers = [search.roots.pop(path) for path in list(search.roots) if _is_leftover(path)]
            leftovers.sort(key=lambda node: -node.total_bytes)
            for node in leftovers[:_MOST_LEFTOVERS]:
                holder = search.describe(node)
                parts = (part for part in node.subtree() if part.scope and part.path.endswith(f"(): {part.scope.name}"))
                heaviest = max(parts, key=lambda part: part.total_bytes, default=None)
                is_most = heaviest is not None and 2 * heaviest.total_bytes > node.total_bytes
                holder.heavy_fields = [heaviest.path.rpartition(" → ")[2]] if heaviest and is_most else []
                inventory.leftovers.append(holder)
            largest = sorted(search.roots.values(), key=lambda node: -node.total_bytes)[:_MOST_IN_INVENTORY]
            inventory.holders = list(map(search.describe, largest))
            self._write(inventory)

        self._run(take)

    def checkpoint_holders(self, step: int, marks: CheckpointMarks) -> list[Holder]:
        """Who holds the unused tensors of a checkpoint. Each holder's `bytes` count those tensors alone."""
        holders: list[Holder] = []

        def idle_bytes(counts: dict[str, float]) -> dict[str, int]:
            prefix = "checkpoint "
            return {name.removeprefix(prefix): round(size) for name, size in counts.items() if name.startswith(prefix)}

        def find() -> None:
            search = self._start(step, running_frames(), marks)
            search.search_variables()
            for node in search.largest(lambda node: sum(idle_bytes(node.counts).values()), _MOST_HOLDERS):
                holder = search.describe(node)
                holder.bytes = idle_bytes(node.counts)
                if not (marks.variable and holder.site and holder.site.accumulates):  # updated by assigning anew
                    holders.append(holder)

        self._run(find)
        return holders

    def dataset_holders(self, dataset: object) -> list[Holder]:
        """The parts of a dataset that are made of Python objects."""
        holders: list[Holder] = []

        def find() -> None:
            search = Search(running_frames())
            search.search_dataset(dataset)
            holders.extend(
                map(search.describe, search.largest(lambda node: node.counts.get("python", 0), _MOST_HOLDERS))
            )

        self._run(find)
        return holders
