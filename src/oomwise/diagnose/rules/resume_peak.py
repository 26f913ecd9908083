"""`resume-peak`: loading a checkpoint needs memory that a fresh run does not."""

import dataclasses
from collections.abc import Iterator

from oomwise._base.sizes import format_size
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.process_view import Death, ProcessView, footprint, highest
from oomwise.diagnose.rules.checkpoints import fresh_run_evidence, streaming_call
from oomwise.evidence.records import Checkpoint, Level

_DEEPSPEED_FIX = """\
# Map the files instead of copying them into each rank (torch 2.6+). Never save over the tag that you resumed from.
from torch.utils.serialization import config
with config.patch("load.mmap", True):
    engine.load_checkpoint(...)"""


def diagnose(subject: ProcessView) -> Iterator[Result]:
    loads, death = _loads(subject), subject.death
    if death and death.phase == "load" and loads and loads[-1].step == death.steps_done:
        yield from _fatal(subject, loads[-1], death)
        return
    excesses = [
        (max(_above_training(subject, load, device), _above_fresh_run(subject, load, device)), device, load)
        for load in loads
        for device in load.loaded_bytes
    ]
    if not excesses:
        return
    size_bytes, device, load = max(excesses, key=lambda entry: entry[0])
    if subject.matters(device, size_bytes):
        summary = f"Loading the checkpoint needs {format_size(size_bytes)} more than training does."
        evidence = [
            f"`torch.load` returned {format_size(load.loaded_bytes[device])} beside the state that it replaces.",
            f"Memory peaked at {format_size(footprint(device, load.peak.get(device)))} while loading.",
            *fresh_run_evidence(subject, device),
        ]
        yield _finding(subject, load, device, size_bytes, summary, evidence)


def _loads(subject: ProcessView) -> list[Checkpoint]:
    """A framework reads several files for one call of the user's, and those count as one."""
    loads: list[Checkpoint] = []
    for record in subject.process.checkpoints:
        if not (loads and record.loader and (loads[-1].step, loads[-1].location) == (record.step, record.location)):
            loads.append(record)
            continue
        first = loads.pop()
        devices = first.loaded_bytes | record.loaded_bytes
        loaded = {device: first.loaded_bytes.get(device, 0) + record.loaded_bytes.get(device, 0) for device in devices}
        file_bytes = (first.file_bytes or 0) + (record.file_bytes or 0)
        loads.append(dataclasses.replace(first, loaded_bytes=loaded, file_bytes=file_bytes))
    return loads


def _fatal(subject: ProcessView, load: Checkpoint, death: Death) -> Iterator[Finding]:
    before = footprint(death.device, load.before.get(death.device))
    rise_bytes = death.needed_bytes - before
    size_bytes = min(rise_bytes, load.file_bytes or 0)
    # The phase lasts until the next forward pass, so what came after the load may be what rose.
    if not (load.file_bytes and subject.matters(death.device, load.file_bytes) and 2 * size_bytes >= rise_bytes):
        return
    files = f"DeepSpeed reads {format_size(load.file_bytes)} of files into each rank, and holds each whole."
    file = f"The file is {format_size(load.file_bytes)}, and `torch.load` holds all of it at once."
    evidence = [
        f"Memory went from {format_size(before)} to over {format_size(death.needed_bytes)} while loading.",
        files if load.loader else file,
        *fresh_run_evidence(subject, death.device),
    ]
    summary = "Memory ran out while a checkpoint was loaded beside the state that it replaces."
    yield _finding(subject, load, death.device, max(size_bytes, 0) or None, summary, evidence)


def _above_training(subject: ProcessView, load: Checkpoint, device: str) -> int:
    """Both gauges must agree: the host's heap may stay large after the load, or may have been large before it."""
    if not (load.resumes_optimizer and subject.steps):
        return 0
    peak = load.peak.get(device, Level(None, None))
    usages = [block.memory[device] for block in subject.steps if device in block.memory]
    excesses = [load.loaded_bytes[device]]
    if peak.allocated and (training := max((usage.peak or 0 for usage in usages), default=0)):
        excesses.append(peak.allocated - training)
    else:
        excesses.append(footprint(device, peak) - highest(device, subject.steps))
    if earlier := highest(device, [block for block in subject.steps if block.step <= load.step]):
        excesses.append(footprint(device, peak) - earlier)
    return min(excesses)


def _above_fresh_run(subject: ProcessView, load: Checkpoint, device: str) -> int:
    """The fresh run shows what training needs, also where this one ended first. Kept weights have their own rule."""
    fresh_bytes, peak_bytes = subject.fresh_peak(device), footprint(device, load.peak.get(device))
    if fresh_bytes is None or load.step or not load.resumes_optimizer:
        return 0
    if load.holders:  # the entries that are not weights may be what left no room for the first step
        death = subject.death
        is_still_held = death and (death.device, death.steps_done) == (device, 0) and death.needed_bytes >= peak_bytes
        counts = is_still_held and not subject.matters(device, load.retained.get(device, 0))
    else:
        counts = peak_bytes >= highest(device, subject.steps)
    return min(load.loaded_bytes[device], peak_bytes - fresh_bytes) if counts else 0


def _finding(
    subject: ProcessView, load: Checkpoint, device: str, size_bytes: int | None, summary: str, evidence: list[str]
) -> Finding:
    return Finding(
        cause="resume-peak",
        where=subject.where(device),
        bytes=size_bytes,
        holder=load.holders[0].path if load.holders else load.variable,
        location=load.location,
        step=load.step or None,
        summary=summary,
        evidence=evidence,
        fix=_DEEPSPEED_FIX if load.loader == "deepspeed" else _streaming_fix(load),
    )


def _streaming_fix(load: Checkpoint) -> str:
    places, call = streaming_call(load)
    if places:
        return f"# Stream it into place. Replace {places} with:\nimport oomwise; {call}"
    if load.statement is None:
        return f"# For Trainer, run with --protect, which streams it. In a loop of your own:\nimport oomwise; {call}"
    return f"# Stream it into place, in place of {load.location} and its load_state_dict calls:\nimport oomwise; {call}"
