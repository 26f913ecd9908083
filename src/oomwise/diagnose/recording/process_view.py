"""One process of a recording, with the questions that every rule asks of it."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from oomwise._base.devices import HOST, SHARED_MEMORY, SIMULATED
from oomwise._base.sizes import MIB
from oomwise.evidence.recording import LaunchLog, ProcessLog
from oomwise.evidence.records import (
    Device,
    FailedCell,
    Failure,
    HolderSearch,
    LaunchEnd,
    Level,
    NotebookInventory,
    Phase,
    ProcessExit,
    RankExit,
    Rescue,
    Sample,
    StepBlock,
)

SMALLEST_WASTE_BYTES = 64 * MIB
_SMALLEST_SHARE_OF_PEAK = 0.1
_NEAR_LIMIT_SHARE = 0.92


def footprint(device: str, level: Level | None) -> int:
    """What counts against the limit: resident memory on the host, where freed memory is not always given back."""
    if level is None:
        return 0
    return (level.reserved if device == HOST else level.allocated) or 0


def highest(device: str, blocks: Iterable[StepBlock]) -> int:
    usages = (block.memory[device] for block in blocks if device in block.memory)
    return max((footprint(device, Level(usage.peak, usage.peak_reserved)) for usage in usages), default=0)


def was_killed_for_memory(launch: LaunchLog) -> str | None:
    """How sure it is that the host's memory ended the launch: `measured`, `likely`, `possible` or None."""
    ending, sample = launch.last(LaunchEnd), launch.last(Sample)
    killer = ending.killer if ending else None
    if killer in ("host-limit", "kernel-oom"):
        return "measured"
    if launch.running:
        return None
    if sample is None or sample.headroom is None:  # an isolated trial is sampled without its limit
        return "possible" if ending and killer == "probable-kernel-oom" and ending.signal == "SIGKILL" else None
    at_limit = sample.headroom < (1 - _NEAR_LIMIT_SHARE) * (sample.total + sample.headroom)
    if ending is None or (killer is None and (ending.signal == "SIGKILL" or ending.exit_code is None)):
        return "possible" if at_limit else None
    if killer == "probable-kernel-oom" and ending.signal in (None, "SIGKILL"):
        return "likely" if at_limit else "possible"
    return None


@dataclass(frozen=True)
class Death:
    """`needed_bytes` is a lower bound: the process did not get to say how much more it wanted."""

    device: str
    steps_done: int
    phase: str | None
    needed_bytes: int
    location: str | None
    failure: Failure | None = None


class ProcessView:
    def __init__(self, launch: LaunchLog, process: ProcessLog, dies_at_last_failure: bool = False) -> None:
        self._dies_at_last_failure = dies_at_last_failure
        self.launch = launch
        self.process = process
        self.rank, self.node = process.header.rank, process.header.node
        # The ranks that ran beside it on its node, itself included.
        self.peers = [self]
        self.was_restarted = False
        # Reading a snapshot takes seconds, so of many ranks that failed only the first has its own replayed.
        self.may_replay = True
        self.steps = [block for block in process.all(StepBlock) if not block.evaluation]
        self.passes = [block for block in process.all(StepBlock) if block.evaluation]
        self.censuses = process.all(HolderSearch)
        self.accelerators = list(dict.fromkeys(device.name for device in process.all(Device)))
        self.is_simulated = any(device.backend == SIMULATED for device in process.all(Device))
        # A simulated GPU's tensors lie in host memory, so there the host's levels say nothing about the host.
        self.devices = self.accelerators if self.is_simulated else [HOST, *self.accelerators]
        latest = (process.last(kind) for kind in (StepBlock, HolderSearch, Phase, Failure, ProcessExit))
        self.steps_done: int = max((getattr(record, "step", 0) for record in latest), default=0)

    def device(self, name: str) -> Device | None:
        return next((device for device in self.process.all(Device) if device.name == name), None)

    def where(self, name: str) -> str:
        if name in (HOST, SHARED_MEMORY):
            return "host" if name == HOST else name
        device = self.device(name)
        return device.backend if device else name.partition(":")[0]

    @functools.cached_property
    def death(self) -> Death | None:
        failure, ended = self.process.last(Failure), self.process.last(ProcessExit)
        if failure is not None and (self._dies_at_last_failure or self._was_fatal(failure, ended)):
            needed = footprint(failure.device, Level(failure.allocated, failure.reserved)) + (failure.requested or 0)
            return Death(failure.device, failure.step, failure.phase, needed, failure.location, failure)
        if not was_killed_for_memory(self.launch) or (ended is not None and ended.error is None):
            return None
        # Where the launcher saw a rank killed, it ended the others itself.
        killed = self.launch.killed_ranks()
        if self.process.header.pid not in killed and (killed or self.was_restarted):
            return None
        phase = self.process.last(Phase)
        name, location = (phase.name, phase.location) if phase and not ended else (None, None)
        return Death(HOST, self.steps_done, name, self._last_resident_bytes(), location)

    def _was_fatal(self, failure: Failure, ended: ProcessExit | None) -> bool:
        if ended is not None and ended.error is not None:
            return ended.out_of_memory
        cell, rescue = self.process.last(FailedCell), self.process.last(Rescue)
        if rescue is not None and (rescue.time or 0) > (failure.time or math.inf):
            return False
        ending = self.launch.last(LaunchEnd)
        failed = ending is not None and ending.exit_code != 0 and ending.signal not in ("SIGINT", "SIGTERM")
        failed = (
            failed
            or self.was_restarted
            or self.casualty is not None
            or (cell is not None and cell.step == failure.step)
        )
        return failed and failure.step == self.steps_done

    @functools.cached_property
    def casualty(self) -> RankExit | None:
        return next((one for one in self.launch.first_rank_exits() if one.pid == self.process.header.pid), None)

    @functools.cached_property
    def fresh(self) -> "ProcessView | None":
        """For a process that resumed: the run that began from scratch."""
        return ProcessView(LaunchLog(), self.process.fresh) if self.process.fresh else None

    def fresh_peak(self, device: str) -> int | None:
        return (self.fresh.peak(device) or None) if self.fresh else None

    def _last_resident_bytes(self) -> int:
        """The last sweep's figure for this process, plus what the tree has gained since."""
        samples = self.launch.all(Sample)
        for sample in reversed(samples):
            for process in sample.processes:
                if process.pid == self.process.header.pid:
                    return process.resident + max(0, samples[-1].total - sample.total)
        return samples[-1].total if samples else 0

    def died_on(self, device: str) -> Death | None:
        return self.death if self.death and self.death.device == device else None

    @functools.cached_property
    def peaks(self) -> dict[str, Level]:
        ended = self.process.last(ProcessExit)
        if ended is not None:
            return ended.peak
        levels: dict[str, list[Level]] = {}
        for block in self.process.all(StepBlock):
            for device, usage in block.memory.items():
                levels.setdefault(device, []).append(Level(usage.peak, usage.peak_reserved))
        searches: list[HolderSearch | NotebookInventory] = [*self.censuses, *self.process.all(NotebookInventory)]
        for memory in [record.memory for record in self.process.all(Phase)] + [one.memory for one in searches]:
            for device, level in memory.items():
                levels.setdefault(device, []).append(level)
        if self.death and self.death.failure is None:
            levels.setdefault(HOST, []).append(Level(None, self.death.needed_bytes))
        return {
            device: Level(*(max(filter(None, gauge), default=None) for gauge in zip(*seen, strict=True)))
            for device, seen in levels.items()
        }

    def peak(self, device: str) -> int:
        return footprint(device, self.peaks.get(device))

    def matters(self, device: str, waste_bytes: float) -> bool:
        """Whether one-off waste is worth a finding, and not just a note."""
        is_large = waste_bytes >= SMALLEST_WASTE_BYTES or self.died_on(device) is not None
        return is_large and waste_bytes > 0 and waste_bytes >= _SMALLEST_SHARE_OF_PEAK * self.peak(device)

    def room(self, device: str) -> tuple[int, int] | None:
        """The device's limit, and how far below it the latest steps peak."""
        recent = highest(device, (self.steps or self.passes)[-3:])
        if device != HOST:
            known = self.device(device)
            return (known.capacity, known.capacity - recent) if known and known.capacity else None
        sample = self.launch.last(Sample)
        if sample is None or sample.limit is None or sample.headroom is None:
            return None
        sweep = next((sample for sample in reversed(self.launch.all(Sample)) if sample.processes), None)
        own = [one.resident for one in sweep.processes if one.pid == self.process.header.pid] if sweep else []
        others = max(0, sweep.total - own[0]) if sweep and own else 0
        return sample.limit.bytes, sample.total + sample.headroom - others - recent

    def is_near_limit(self, device: str) -> bool:
        if device == HOST:
            return any(
                sample.headroom is not None and sample.total >= _NEAR_LIMIT_SHARE * (sample.total + sample.headroom)
                for sample in self.launch.all(Sample)
            )
        known = self.device(device)
        return bool(known and known.capacity and self.peak(device) >= _NEAR_LIMIT_SHARE * known.capacity)

    def roles(self, device: str) -> dict[str, int]:
        """From the last census in the middle of training; between trials there is no model."""
        return next((one.roles.get(device, {}) for one in reversed(self.censuses) if one.trigger != "trial"), {})
