"""Sorts a recording's processes into attempts: the ranks that ran together, on however many nodes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import Process


@dataclass
class Attempt:
    """A new one begins with a launch after the others have ended, or when a launcher starts its ranks again."""

    launches: list[LaunchLog]
    subjects: list[ProcessView] = field(default_factory=list)

    @property
    def ranks(self) -> set[int]:
        return {subject.rank for subject in self.subjects if subject.rank is not None}

    @property
    def nodes(self) -> set[str]:
        return {subject.node for subject in self.subjects}

    def by_launch(self) -> list[tuple[LaunchLog, list[ProcessView]]]:
        subjects: defaultdict[int, list[ProcessView]] = defaultdict(list)
        for subject in self.subjects:
            subjects[id(subject.launch)].append(subject)
        return [(launch, subjects[id(launch)]) for launch in self.launches]


def find_attempts(recording: Recording) -> list[Attempt]:
    """In order of time."""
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
    """A rank's number comes up again, after its last holder fell silent. Its own children start before that."""
    subjects = [ProcessView(launch, process) for launch in launches for process in launch.processes]
    _name_nodes(subjects)
    attempts, heard_until = [Attempt(launches)], dict[int, float]()
    for subject in sorted(subjects, key=lambda one: one.process.header.time):
        if subject.rank is not None:
            if subject.process.header.time > heard_until.get(subject.rank, math.inf):
                attempts.append(Attempt(launches))
                heard_until = {}
            heard_until[subject.rank] = max(heard_until.get(subject.rank, 0), subject.process.last_time)
        attempts[-1].subjects.append(subject)
    for attempt in attempts:
        _introduce(attempt.subjects)
    for number, attempt in enumerate(attempts[:-1], 1):
        restarted = {id(subject.launch) for later in attempts[number:] for subject in later.subjects}
        for subject in attempt.subjects:
            subject.was_restarted = subject.rank is not None and id(subject.launch) in restarted
    return attempts


def _name_nodes(subjects: list[ProcessView]) -> None:
    """Launchers that share a machine, and call themselves different nodes, are `HOST/0` and `HOST/1`."""
    launches: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for subject in subjects:
        header: Process = subject.process.header
        if header.node_rank is not None:
            launches[header.node].setdefault(id(subject.launch), header.node_rank)
    for subject in subjects:
        numbers = launches[subject.node]
        if len(set(numbers.values())) > 1 and id(subject.launch) in numbers:
            subject.node = f"{subject.node}/{numbers[id(subject.launch)]}"


def _introduce(subjects: list[ProcessView]) -> None:
    """Each rank's first process stands for it; the later ones are its children."""
    by_node: defaultdict[str, dict[int, ProcessView]] = defaultdict(dict)
    for subject in subjects:
        if subject.rank is not None:
            by_node[subject.node].setdefault(subject.rank, subject)
    for ranks in by_node.values():
        peers = list(ranks.values())
        for subject in peers:
            subject.peers = peers
