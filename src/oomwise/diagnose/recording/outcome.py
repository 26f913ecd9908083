"""How a launch ended, in one sentence, and what its recording could not see."""

from collections.abc import Iterator

from oomwise._base.devices import HOST, SIMULATED
from oomwise._base.sizes import format_size
from oomwise._base.wording import count, describe_limit
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.recording import LaunchLog
from oomwise.evidence.records import Failure, LaunchEnd, ProcessExit, Rescue, Sample

_KILLS = {
    "host-limit": "was killed at its --host-limit",
    "kernel-oom": "was killed by the kernel's OOM killer",
    "time-limit": "was stopped at its Slurm time limit",
    "cpu-limit": "was killed at its limit of CPU time (ulimit -t)",
    "other": "was killed by SIGKILL, though not by the kernel's OOM killer,",
}


def describe_outcome(launch: LaunchLog, subjects: list[ProcessView]) -> str:
    """`subjects` are those of every node, the first to fail first."""
    ending, steps = launch.last(LaunchEnd), max((subject.steps_done for subject in subjects), default=0)
    program = launch.header.program if launch.header else "The job"
    # Late in a long run, steps are written in blocks.
    is_exact = all(
        subject.process.last(ProcessExit) or all(block.first == block.last for block in subject.steps)
        for subject in subjects
    )
    after = f" after {'' if is_exact else 'at least '}{count(steps, 'step')}" if steps else ""
    ranks, nodes = {one.rank for one in subjects} - {None}, {one.node for one in subjects}
    if len(ranks) > 1:
        program += f" ({len(ranks):,} ranks{f' on {len(nodes):,} nodes' * (len(nodes) > 1)})"
    return f"{program} {_verb(launch, ending, subjects)}{after}".rstrip(",") + f". {_peaks(launch, subjects)}".rstrip()


def _verb(launch: LaunchLog, ending: LaunchEnd | None, subjects: list[ProcessView]) -> str:
    if launch.running:
        return "is still running"
    if ending is None or (ending.exit_code is None and ending.killer is None):
        return "ended with no record of how"
    if ending.exit_code == 0:
        return "finished"
    if ending.killer in _KILLS and ending.signal is None and launch.killed_ranks():
        return f"had a rank that {_KILLS[ending.killer]}"
    if ending.killer in _KILLS:
        return _KILLS[ending.killer]
    if ending.signal:
        return f"was ended by {ending.signal}"
    errors = [ended.error for subject in subjects if (ended := subject.process.last(ProcessExit)) and ended.error]
    return f"failed with {errors[0]}" if errors else f"failed with exit code {ending.exit_code}"


def _peaks(launch: LaunchLog, subjects: list[ProcessView]) -> str:
    ending, samples = launch.last(LaunchEnd), launch.all(Sample)
    host_peak = max(
        [sample.total for sample in samples] + [subject.peak(HOST) for subject in subjects] + [0],
    )
    host_peak = max(host_peak, (ending.peak or 0) if ending else 0)
    parts = []
    if host_peak:
        limit = samples[-1].limit if samples else None
        parts.append(f"{format_size(host_peak)} on the host" + (f", against {describe_limit(*limit)}" if limit else ""))
    on_devices = [(subject.peak(device), device) for subject in subjects for device in subject.accelerators]
    if on_devices:
        size_bytes, device = max(on_devices)
        parts.insert(0, f"{format_size(size_bytes)} on {_name_device(device, subjects)}")
    return f"Peak: {'; '.join(parts)}." if parts else ""


def _name_device(name: str, subjects: list[ProcessView]) -> str:
    device = next(filter(None, (subject.device(name) for subject in subjects)))
    return f"a simulated GPU of {format_size(device.capacity or 0)}" if device.backend == SIMULATED else name


def caveats(launch: LaunchLog, subjects: list[ProcessView]) -> Iterator[str]:
    ending = launch.last(LaunchEnd)
    if launch.cut_short:
        yield "Part of the recording could not be written, so this verdict covers only the run's start."
    elif not subjects and not launch.running:
        yield (
            "No process ran a PyTorch model under the probe, so the job was sampled only from outside. "
            "The probe needs Python 3.10+ without -I, -E or -S, and its PYTHONPATH."
        )
    if ending is None and not launch.running:
        yield "The supervisor ended along with the job or runs on another machine, so how the job ended is not known."
    elif ending is not None and ending.signal == "SIGKILL" and ending.killer is None:
        yield "This system does not say who sent the SIGKILL."
    elif ending is not None and ending.killer == "probable-kernel-oom":
        yield "The kernel's OOM killer ended a process while the job ran; the system does not say which."
    if launch.header and launch.header.missing:
        yield f"This system does not show {', '.join(launch.header.missing)}; shared pages count once for each process."
    for subject in subjects:
        failures = subject.process.all(Failure)
        if rescue := subject.process.last(Rescue):
            rank = subject.process.header.rank
            whose = "" if rank is None else f" on rank {rank}"
            yield f"oomwise rescued {count(rescue.number, 'batch')}{whose} from running out of memory."
        elif failures and subject.death is None:
            yield f"The job survived {count(len(failures), 'failed allocation')}, the first at {failures[0].location}."
    last_failures = (subject.process.last(Failure) for subject in subjects)
    if snapshots := [failure.snapshot for failure in last_failures if failure and failure.snapshot]:
        beside = f", beside those of {count(len(snapshots) - 1, 'other process')}" * (len(snapshots) > 1)
        yield f"The allocator's snapshot at the failure is {snapshots[0]}, in the recording's folder{beside}."
