"""Sorts a recording's processes into attempts: the ranks that ran together, on however many nodes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import Process


@dataclass
class Attempt:
    """The ranks that ran together. Another begins with a later launch, or when a launcher restarts its ranks."""

    launches: list[LaunchLog]
    views: list[ProcessView] = field(default_factory=list)

    @property
    def ranks(self) -> set[int]:
        return {view.rank for view in self.views if view.rank is not None}

    @property
    def nodes(self) -> set[str]:
        return {view.node for view in self.views}

    def by_launch(self) -> list[tuple[LaunchLog, list[ProcessView]]]:
        views: defaultdict[int, list[ProcessView]] = defaultdict(list)
        for view in self.views:
            views[id(view.launch)].append(view)
        return [(launch, views[id(launch)]) for launch in self.launches]


def find_attempts(recording: Recording) -> list[Attempt]:
    """Returns them in order of time."""
    return [attempt for launches in _concurrent(recording) for attempt in _split_at_restarts(launches)]


def _concurrent(recording: Recording) -> list[list[LaunchLog]]:
    groups: list[list[LaunchLog]] = []
    busy_until = -math.inf
    for launch in sorted(recording.launches.values(), key=lambda launch: launch.span[0]):
        began, ended = launch.span
        if began > busy_until:
            groups.append([])
        groups[-1].append(launch)
        busy_until = max(busy_until, math.inf if launch.running else ended)
    return groups


def _split_at_restarts(launches: list[LaunchLog]) -> list[Attempt]:
    """Starts an attempt where a rank's number is used again after its last record. Its children start earlier."""
    views = [ProcessView(launch, process) for launch in launches for process in launch.processes]
    _name_nodes(views)
    attempts, last_record_at = [Attempt(launches)], dict[int, float]()
    for view in sorted(views, key=lambda one: one.process.header.time):
        if view.rank is not None:
            if view.process.header.time > last_record_at.get(view.rank, math.inf):
                attempts.append(Attempt(launches))
                last_record_at = {}
            last_record_at[view.rank] = max(last_record_at.get(view.rank, 0), view.process.last_time)
        attempts[-1].views.append(view)
    for attempt in attempts:
        _link_peers(attempt.views)
    for number, attempt in enumerate(attempts[:-1], 1):
        restarted = {id(view.launch) for later in attempts[number:] for view in later.views}
        for view in attempt.views:
            view.was_restarted = view.rank is not None and id(view.launch) in restarted
    return attempts


def _name_nodes(views: list[ProcessView]) -> None:
    """Names launchers that share a machine, and call themselves different nodes, `HOST/0` and `HOST/1`."""
    launches: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for view in views:
        header: Process = view.process.header
        if header.node_rank is not None:
            launches[header.node].setdefault(id(view.launch), header.node_rank)
    for view in views:
        numbers = launches[view.node]
        if len(set(numbers.values())) > 1 and id(view.launch) in numbers:
            view.node = f"{view.node}/{numbers[id(view.launch)]}"


def _link_peers(views: list[ProcessView]) -> None:
    """Tells each rank of the others on its node. A rank is its first process; the later ones are its children."""
    by_node: defaultdict[str, dict[int, ProcessView]] = defaultdict(dict)
    for view in views:
        if view.rank is not None:
            by_node[view.node].setdefault(view.rank, view)
    for ranks in by_node.values():
        peers = list(ranks.values())
        for view in peers:
            view.peers = peers
