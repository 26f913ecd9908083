"""A run's memory in a few figures for each device: what the pictures split, and what `compare` subtracts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from oomwise._base.devices import HOST, SIMULATED
from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import count
from oomwise.diagnose.findings import Report
from oomwise.diagnose.recording.attempts import Attempt
from oomwise.diagnose.recording.growth import find_growths, is_part_of
from oomwise.diagnose.recording.process_view import SMALLEST_WASTE_BYTES, ProcessView, footprint
from oomwise.diagnose.recording.trend import Trend
from oomwise.evidence.recording import LaunchLog
from oomwise.evidence.records import OFFLOADED, LaunchEnd, NotebookInventory, Phase, Sample

LOADING = "checkpoint being loaded"
OTHER_PROCESSES = "workers and launchers"

_SMALLEST_HOLDER_BYTES = MIB


@dataclass
class Profile:
    """Each role and holder is at its largest, which need not be at the peak. Holders are part of the role `other`."""

    where: str
    label: str
    peak: int | None
    floor: int | None = None
    growth_per_step: int | None = None
    limit: int | None = None
    pinned: int | None = None
    is_searched: bool = True
    roles: dict[str, int] = field(default_factory=dict)
    holders: dict[str, int] = field(default_factory=dict)


# By the keys of a report's `devices`, without a node.
Profiles = dict[str, Profile]


def profile_recording(attempts: list[Attempt]) -> Profiles:
    """For each device the fullest rank, and for the host the fullest node."""
    subjects = [subject for attempt in attempts for subject in attempt.subjects]
    profiles = {}
    for device in sorted({device for subject in subjects for device in subject.accelerators}):
        subject = max((one for one in subjects if device in one.accelerators), key=lambda one: one.peak(device))
        known, whose = subject.device(device), "" if subject.rank is None else f", rank {subject.rank}"
        profile = _sum_of([subject], device, f"{name_device(device)}{whose}")
        profile.limit = known.capacity if known else None
        profiles[device.rpartition(":")[2]] = profile
    nodes = [node for attempt in attempts for node in _nodes(attempt)]
    if nodes and not any(subject.is_simulated for subject in subjects):
        profiles[HOST] = _profile_host(*max(nodes, key=lambda node: _host_peak(*node)))
    return profiles


def name_device(device: str) -> str:
    kind, _, index = device.partition(":")
    return "Host" if device == HOST else "Simulated GPU" if kind == SIMULATED else f"GPU {index} ({kind})"


def profile_snapshot(report: Report) -> Profiles:
    profiles = {}
    for index, device in report.devices.items():
        where, floors = SIMULATED if device.get(SIMULATED) else "cuda", device["allocated_after_steps"] or []
        profile = profiles[index] = Profile(
            where, f"GPU {index}", device["peak_allocated"] or device["final_allocated"]
        )
        profile.floor = floors[-1] if floors else None
        profile.growth_per_step = round((floors[-1] - floors[1]) / (len(floors) - 2)) if len(floors) > 2 else None
        for line in device["lines"]:
            profile.holders[line["label"]] = profile.holders.get(line["label"], 0) + line["bytes"]
    return profiles


def describe_offloading(attempt: Attempt) -> Iterator[str]:
    """What the ranks of the fullest node keep in host memory on purpose, and what loading added to it."""
    if not attempt.subjects:
        return
    _, subjects = max(_nodes(attempt), key=lambda node: _host_peak(*node))
    members = _members(subjects)
    # A run that dies while it loads has had no search, and the fresh run had the same buffers.
    searched = [one if one.censuses or one.fresh is None else one.fresh for one in members]
    offloaded = sum(size for one in searched for role, size in one.roles(HOST).items() if role.startswith(OFFLOADED))
    pinned, loading = sum(map(_pinned_bytes, searched)), sum(_loading_bytes(one, HOST) for one in members)
    if max(offloaded, pinned) >= SMALLEST_WASTE_BYTES:
        whose = f"of the {count(len(members), 'rank')} on {members[0].node}" if len(members) > 1 else "of the job"
        parts = [f"{format_size(offloaded)} is offloaded state"] if offloaded else []
        parts += [f"{format_size(pinned)} is pinned{', offloaded or not' * bool(offloaded)}"] if pinned else []
        parts += [f"loading took {format_size(loading)} more"] if loading else []
        yield f"In the host memory {whose}, {'; '.join(parts)}."


def _nodes(attempt: Attempt) -> list[tuple[list[LaunchLog], list[ProcessView]]]:
    """Slurm may start several launches on one node."""
    nodes: dict[str | None, tuple[list[LaunchLog], list[ProcessView]]] = {}
    for launch, subjects in attempt.by_launch():
        name = subjects[0].node if subjects else launch.header.node if launch.header else None
        launches, members = nodes.setdefault(name, ([], []))
        launches.append(launch)
        members += subjects
    return list(nodes.values())


def _members(subjects: list[ProcessView]) -> list[ProcessView]:
    """Those that are sure to have been there together."""
    return max(subjects, key=lambda one: (one.rank is not None, one.peak(HOST))).peers if subjects else []


def _launch_peak(launch: LaunchLog) -> int:
    ending = launch.last(LaunchEnd)
    return max([*(sample.total for sample in launch.all(Sample)), (ending and ending.peak) or 0])


def _host_peak(launches: list[LaunchLog], subjects: list[ProcessView]) -> int:
    return max([sum(map(_launch_peak, launches)), *(subject.peak(HOST) for subject in subjects)])


def _profile_host(launches: list[LaunchLog], subjects: list[ProcessView]) -> Profile:
    members = _members(subjects)
    label = f"Host, {count(len(members), 'rank')} on {members[0].node}" if len(members) > 1 else "Host"
    profile = _sum_of(members, HOST, label)
    profile.peak = _host_peak(launches, subjects) or None
    profile.pinned = sum(map(_pinned_bytes, members)) or None
    sample = launches[0].last(Sample)
    profile.limit = sample.limit.bytes if sample and sample.limit and len(launches) == 1 else None
    trainers = {process.header.pid for launch in launches for process in launch.processes}
    if others := sum(_others_bytes(launch, trainers) for launch in launches if trainers):
        profile.roles[OTHER_PROCESSES] = others
    return profile


def _others_bytes(launch: LaunchLog, trainers: set[int]) -> int:
    """Their own pages alone, where that is known: those that they share with their parent are in its figures."""
    sweeps = (sample.processes for sample in launch.all(Sample) if any(one.pid in trainers for one in sample.processes))
    sizes = (
        sum(one.resident if one.private is None else one.private for one in sweep if one.pid not in trainers)
        for sweep in sweeps
    )
    return max(sizes, default=0)


def _sum_of(subjects: list[ProcessView], device: str, label: str) -> Profile:
    roles, holders = Counter[str](), Counter[str]()
    for subject in subjects:
        own_holders, own_roles = _holders(subject, device), dict(subject.roles(device))
        own_roles["other"] = max(own_roles.get("other", 0), sum(own_holders.values()))
        own_roles[LOADING] = _loading_bytes(subject, device) if _peaked_while_loading(subject, device) else 0
        roles.update(own_roles)
        holders.update(own_holders)
    trends = [Trend(subject.steps or subject.passes, device, reserved=device == HOST) for subject in subjects]
    return Profile(
        where=subjects[0].where(device) if subjects else "host",
        label=label,
        peak=sum(subject.peak(device) for subject in subjects) or None,
        floor=_total(trend.last_floor for trend in trends),
        growth_per_step=_total(trend.late_slope for trend in trends),
        is_searched=any(subject.censuses for subject in subjects),
        roles=dict((+roles).most_common()),
        holders=dict(holders.most_common()),
    )


def _total(figures: Iterable[float | None]) -> int | None:
    known = [figure for figure in figures if figure is not None]
    return round(sum(known)) if known else None


def _holders(subject: ProcessView, device: str) -> dict[str, int]:
    """Searches thin out, so a holder that grows has gained more since the last of them."""
    inventory = subject.process.last(NotebookInventory)
    censuses = [census for census in subject.censuses if census.trigger != "failure" or subject.death]
    holders = [holder for census in censuses for holder in census.holders]
    holders += [holder for record in subject.process.checkpoints for holder in record.holders]
    holders += inventory.leftovers if inventory else []
    sizes = [(holder.path, holder.bytes.get(device, 0)) for holder in holders]
    for growth in find_growths(subject):
        if growth.device == device:
            since_last_search = growth.total_bytes - growth.measured_bytes
            sizes.append((growth.holder.path, growth.holder.bytes.get(device, 0) + since_last_search))
    found: dict[str, int] = {}
    for path, size_bytes in sorted(sizes, key=lambda entry: -entry[1]):
        is_counted = any(path == other or is_part_of(path, other) or is_part_of(other, path) for other in found)
        if size_bytes >= _SMALLEST_HOLDER_BYTES and not is_counted:
            found[path] = size_bytes
    return found


def _pinned_bytes(subject: ProcessView) -> int:
    return max((census.pinned or 0 for census in subject.censuses), default=0)


def _load_peak(subject: ProcessView, device: str) -> int:
    death = subject.died_on(device)
    peaks = [footprint(device, record.peak.get(device)) for record in subject.process.checkpoints]
    return max([*peaks, death.needed_bytes if death and death.phase == "load" else 0])


def _peaked_while_loading(subject: ProcessView, device: str) -> bool:
    return _load_peak(subject, device) >= subject.peak(device)


def _loading_bytes(subject: ProcessView, device: str) -> int:
    """Above what stayed once the last load was over; or above its start, if it never was."""
    phases = subject.process.all(Phase)
    last = next((index for index in reversed(range(len(phases))) if phases[index].name == "load"), None)
    if last is None:
        return 0
    settled = phases[min(last + 1, len(phases) - 1)].memory.get(device)
    return max(0, _load_peak(subject, device) - footprint(device, settled))
