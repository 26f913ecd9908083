"""What the failure itself says, where no holder explains it."""

from typing import TYPE_CHECKING

from oomwise._base.devices import HOST, SHARED_MEMORY, SIMULATED
from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_limit, describe_moment, describe_roles
from oomwise.diagnose.allocation import CONTEXT_BYTES, FRAGMENTED_SHARE, SHM_FIX, SMALLER_STEP, Reading, classify
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.recording.process_view import Death, ProcessView, was_killed_for_memory
from oomwise.diagnose.remedies import Setup, remedies
from oomwise.diagnose.rules.shared_gpu import read_sharing
from oomwise.evidence.oom_figures import OomFigures
from oomwise.evidence.recording import LaunchLog
from oomwise.evidence.records import Batch, Failure, LaunchEnd, Model, Phase, Sample

if TYPE_CHECKING:
    from oomwise.diagnose.snapshots.cures import Cure

_SHM_FULL_SHARE = 0.9


def figures_of(subject: ProcessView, failure: Failure) -> OomFigures:
    device = subject.device(failure.device)
    capacity, sample = device.capacity if device else failure.allowed, subject.launch.last(Sample)
    if failure.device == HOST and capacity is None and sample and sample.limit:
        capacity = sample.limit.bytes
    return OomFigures(
        requested=failure.requested,
        capacity=capacity,
        free=failure.free,
        allocated=failure.allocated,
        reserved=failure.reserved,
        other_processes=_other_processes(subject, failure),
        allowed=failure.allowed,
    )


def _other_processes(subject: ProcessView, failure: Failure) -> int | None:
    device = subject.device(failure.device)
    if device is None or device.backend == SIMULATED:
        return None
    sample = subject.launch.last(Sample)
    for gpu in sample.gpus if sample else ():
        if gpu.uuid == device.uuid and gpu.by_job is not None:
            return max(0, gpu.used - gpu.by_job) if gpu.other_pids else None
    if device.capacity is None or failure.free is None or failure.reserved is None:
        return None
    return max(0, device.capacity - failure.free - failure.reserved - CONTEXT_BYTES) or None


def _contents(subject: ProcessView, device: str) -> list[str]:
    if roles := describe_roles(subject.roles(device)):
        return [f"By role: {roles}."]
    weights = max((model.parameter_bytes.get(device, 0) for model in subject.process.all(Model)), default=0)
    return [f"The model's parameters take {format_size(weights)}."] if weights else []


def _remedies(subject: ProcessView, device: str) -> str:
    models, batch = subject.process.all(Model), subject.process.last(Batch)
    shape = next((shape for shape in batch.inputs.values() if shape), None) if batch else None
    return remedies(
        subject.roles(device),
        Setup(
            batch_size=shape[0] if shape else None,
            is_checkpointed=any(model.is_checkpointed for model in models),
            is_low_precision=any(model.is_low_precision for model in models),
            optimizer=next((one.optimizer for one in reversed(subject.process.all(Phase)) if one.optimizer), None),
        ),
    )


def diagnose_failure(subject: ProcessView, death: Death, failure: Failure) -> Finding:
    where, figures = subject.where(failure.device), figures_of(subject, failure)
    reading, evidence = classify(where, figures, failure.location), _contents(subject, failure.device)
    if reading.cause in ("other-process", "device-full", "undetermined"):
        reading = read_sharing(subject, failure.device) or reading
    unused_bytes = (figures.reserved or 0) - (figures.allocated or 0)
    # The unused part may fall short of the request and still be the cause, if the same work fitted before.
    is_suspect = death.steps_done > 1 and unused_bytes >= FRAGMENTED_SHARE * (figures.capacity or 0)
    if reading.cause == "fragmentation" or (reading.cause == "device-full" and is_suspect):
        cure = _replay(subject, failure)
        if cure is not None and (cure.is_found or reading.cause == "fragmentation"):
            reason = f"{format_size(unused_bytes)} is reserved, but in pieces too small for it"
            reading, evidence = Reading("fragmentation", unused_bytes, reason, cure.fix or reading.fix), cure.evidence
    request = f"A request for {format_size(failure.requested)}" if failure.requested else "An allocation"
    return Finding(
        cause=reading.cause,
        where=where,
        bytes=reading.avoidable_bytes,
        location=failure.location,
        step=death.steps_done + 1 if death.phase in ("forward", "backward", "optimizer") else death.steps_done or None,
        summary=f"{request} failed {describe_moment(death.phase, death.steps_done)}: {reading.reason}.",
        evidence=evidence,
        fix=_remedies(subject, failure.device) if reading.cause == "device-full" else reading.fix,
    )


def _replay(subject: ProcessView, failure: Failure) -> "Cure | None":
    from oomwise.diagnose.snapshots.exhaustion import replay_failure  # slow to import, and seldom needed

    snapshot = subject.process.snapshot(failure.snapshot) if failure.snapshot and subject.may_replay else None
    return replay_failure(snapshot, int(failure.device.partition(":")[2] or 0)) if snapshot else None


def diagnose_kill(launch: LaunchLog, subject: ProcessView | None) -> Finding:
    sample, death = launch.last(Sample), subject.death if subject else None
    evidence = []
    if sample and sample.limit:
        evidence.append(f"The job last had {format_size(sample.total)}, against {describe_limit(*sample.limit)}.")
    if subject is None:
        evidence.append("It had not yet run a model, or it ran where the probe could not load, so no holder is known.")
    else:
        evidence += [*_contents(subject, HOST), "Nothing was seen to grow, and no batch stood out."]
    moment = f" {describe_moment(death.phase, death.steps_done)}" if death else ""
    return Finding(
        cause="host-killed",
        where="host",
        location=death.location if death else None,
        confidence=was_killed_for_memory(launch) or "possible",
        summary=f"The job needed more host memory than its limit allows{moment}.",
        evidence=evidence,
        fix=SMALLER_STEP if subject else "# Raise the limit, or load the data in pieces.",
    )


def diagnose_shared_memory(launch: LaunchLog) -> Finding | None:
    """A worker that finds /dev/shm full may die of SIGBUS without a word."""
    ending = launch.last(LaunchEnd)
    if ending is None or ending.exit_code == 0 or ending.signal not in (None, "SIGBUS"):
        return None
    for sample in launch.all(Sample)[-3:]:
        if sample.shm_used and sample.shm_capacity and sample.shm_used >= _SHM_FULL_SHARE * sample.shm_capacity:
            return Finding(
                cause="shm-full",
                where=SHARED_MEMORY,
                confidence="likely",
                summary="/dev/shm, through which workers hand over batches, was full when the job failed.",
                evidence=[f"{format_size(sample.shm_used)} of its {format_size(sample.shm_capacity)} was in use."],
                fix=SHM_FIX,
            )
    return None


def diagnose_nearly_full(subject: ProcessView, device: str) -> Finding | str:
    room = subject.room(device)
    summary = f"Memory peaked at {format_size(subject.peak(device))}"
    summary += f", close to the limit of {format_size(room[0])}." if room else ", close to the limit."
    if device == HOST:
        return summary
    return Finding(
        cause="device-full",
        where=subject.where(device),
        summary=summary,
        evidence=_contents(subject, device),
        fix=_remedies(subject, device),
    )
