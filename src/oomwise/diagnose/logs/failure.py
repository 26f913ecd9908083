"""The finding that an error's own figures support."""

import dataclasses
from collections.abc import Iterator

from oomwise._base.oom_messages import MessageKind
from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.diagnose.allocation import CONTEXT_BYTES, OTHERS_SHARE, Reading, classify, shapes_fix
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.logs import advice
from oomwise.diagnose.logs.episodes import Episode
from oomwise.diagnose.logs.failure_context import FailureContext
from oomwise.evidence.logs.parsed_log import LoggedError
from oomwise.evidence.oom_figures import OomFigures

_NOTABLE_SHARE = 0.15


def _held_outside(event: LoggedError) -> int:
    """What other processes hold, listed or not: a container hides its neighbours."""
    figures, own = event.figures, event.details.process_bytes
    if own is None and figures.reserved is not None:
        own = figures.reserved + CONTEXT_BYTES
    if own is None or figures.capacity is None or figures.free is None:
        return figures.other_processes or 0
    return max(figures.other_processes or 0, figures.capacity - figures.free - own)


def figures_of(event: LoggedError) -> OomFigures:
    """A small remainder may be this process's own context, so only a large one counts as other processes."""
    figures, outside = event.figures, _held_outside(event)
    if figures.other_processes is None and figures.capacity and outside >= OTHERS_SHARE * figures.capacity:
        return dataclasses.replace(figures, other_processes=outside)
    return figures


def _outside_pytorch(event: LoggedError) -> int:
    """What this process holds beside PyTorch's allocator, if that is much."""
    figures, details = event.figures, event.details
    size_bytes = details.used_bytes or 0
    if details.process_bytes is not None and figures.reserved is not None:
        size_bytes = details.process_bytes - figures.reserved
    return size_bytes if size_bytes >= max(_NOTABLE_SHARE * (figures.capacity or 0), 2 * CONTEXT_BYTES) else 0


def _read(scene: FailureContext) -> Reading:
    event, where = scene.event, scene.event.sign.where or ""
    if event.details.is_beyond_limit:
        reason = "no device could hold it" if where != "mps" else "it is larger than any one buffer may be"
        return Reading("oversized-request", event.figures.requested, reason, shapes_fix(scene.location))
    if event.details.is_capped:
        fix = "# Raise per_process_memory_fraction in the allocator's settings, or remove it."
        return Reading("memory-cap", None, "it would pass this process's memory fraction", fix)
    figures = dataclasses.replace(event.figures, other_processes=_held_outside(event) or None)
    reading = classify(where, figures, scene.location)
    match reading.cause:
        case "fragmentation":
            return reading._replace(fix=advice.for_fragmentation(scene))
        case "device-full" if _outside_pytorch(event) > (figures.allocated or 0):
            fix = "torch.mps.empty_cache()  # between steps; and keep shapes constant, as each has its own cached graph"
            other = "# Find what else in this process uses the GPU, such as TensorFlow, JAX, CuPy or NCCL's buffers."
            return reading._replace(fix=fix if where == "mps" else other)
        case "device-full":
            return reading._replace(fix=advice.for_full_device(scene))
        case "host-alloc-failed":
            return reading._replace(fix=advice.for_host_refusal(scene))
        case "undetermined":
            reason = (
                reading.reason
                if figures.capacity and figures.free is not None
                else "the message gives too few figures to say why"
            )
            return reading._replace(reason=reason, fix=advice.rerun(scene, "To get the cause"))
    return reading


def _arithmetic(scene: FailureContext, cause: str) -> Iterator[str]:
    event = scene.event
    figures, details = event.figures, event.details
    if cause == "other-process" and _held_outside(event) > 1.1 * sum(details.listed_bytes):
        yield "That is what is neither free nor this process's; the message does not list who holds it all."
    elif details.listed_bytes:
        others = count(len(details.listed_bytes), "other process")
        yield f"The message lists {others}, with {format_size(sum(details.listed_bytes))}."
    if cause == "device-full" and figures.reserved is not None and figures.allocated is not None:
        spare = figures.reserved - figures.allocated
        if spare > 0:
            why = "less than the request" if spare < (figures.requested or 0) else "which is normal slack"
            yield f"{format_size(spare)} is reserved but unusable, {why}, so tuning the allocator would win little."
    if outside := _outside_pytorch(event):
        yield f"This process also holds {format_size(outside)} of the device outside PyTorch's allocator."
    if figures.capacity and (details.private_pool_bytes or 0) >= _NOTABLE_SHARE / 2 * figures.capacity:
        yield f"{format_size(details.private_pool_bytes or 0)} is in private pools, such as those of CUDA graphs."
    if figures.capacity and (figures.allocated or 0) > figures.capacity:
        yield "More is allocated than the device has: the driver spills to host RAM, or some of it is unmapped."
    if cause == "undetermined":
        if scene.passes_through("pin_memory"):
            yield "It failed while pinning host memory, which CUDA reports in the same words as a full GPU."
        elif figures.free and figures.requested and figures.free >= figures.requested:
            yield "Another process may have just let go, or the driver lacked host RAM or, on Windows, paging file."
        elif event.sign.kind is MessageKind.SUSPECT:
            yield "A bad index in an earlier kernel or a mismatched install can give the same error."


def _ranks(episode: Episode, scene: FailureContext, is_whole: bool) -> Iterator[str]:
    ranks = {event.rank for event in episode.echoes} - {None}
    if len(ranks) > 1:
        amount = f"{'' if is_whole else 'At least '}{count(len(ranks), 'rank')}"
        yield f"{amount} report this error" + (f"; rank {scene.rank} was first." if scene.rank is not None else ".")


def _kill(episode: Episode, scene: FailureContext) -> Finding:
    kills = [event for event in episode.events if event.sign.is_kill]
    is_proven = scene.event.sign.kind is MessageKind.KILLED
    others = dict.fromkeys(event.sign.says for event in kills if event.sign.says != scene.event.sign.says)
    evidence = [f"{says}." for says in others]
    if sized := next((event.details for event in kills if event.details.used_bytes), None):
        who = f"The process, {sized.victim}, held" if sized.victim else "In use:"
        limit = scene.event.figures.capacity
        evidence.append(
            f"{who} {format_size(sized.used_bytes or 0)}" + (f" of {format_size(limit)}." if limit else ".")
        )
    elif scene.event.figures.capacity:
        evidence.append(f"The limit was {format_size(scene.event.figures.capacity)}.")
    if not is_proven:
        evidence.append("A person or a scheduler can send it too; `dmesg -T | grep -i oom` on that machine would know.")
    reason = "host memory ran out, not the GPU's" if is_proven else "that is usually the kernel, out of host memory"
    return Finding(
        cause="host-killed",
        where="host",
        confidence="measured" if is_proven else "likely",
        summary=f"{scene.event.sign.says}{scene.moment}: {reason}.",
        evidence=evidence,
        fix=advice.for_kill(scene, [event.sign.name for event in kills]),
    )


def _refusal(scene: FailureContext) -> Finding:
    event = scene.event
    sign, requested = event.sign, event.figures.requested
    cause, size_bytes, reason, fix = _read(scene)
    what, evidence = sign.says, []
    if requested or sign.where == "host":
        what = f"A request for {format_size(requested)} failed" if requested else "An allocation failed"
        evidence = [f"{sign.says}."] if sign.kind is not MessageKind.ALLOCATOR or sign.where == "host" else []
    if sign.name == "nccl-shm":
        reason = "the container's shared memory is too small for its buffers"
    is_inferred = sign.name == "bus-error" or (cause == "other-process" and not event.details.listed_bytes)
    return Finding(
        cause=cause,
        where=sign.where or "",
        bytes=size_bytes,
        confidence="possible" if sign.kind is MessageKind.SUSPECT else "likely" if is_inferred else "measured",
        summary=f"{what}{scene.moment}: {reason}.",
        evidence=[*evidence, *_arithmetic(scene, cause)],
        fix=fix,
    )


def diagnose_failure(episode: Episode, scene: FailureContext, is_whole: bool) -> Finding:
    finding = _kill(episode, scene) if scene.event.sign.is_kill else _refusal(scene)
    finding.location, finding.step, finding.rank = scene.location, scene.step, scene.rank
    finding.evidence += _ranks(episode, scene, is_whole)
    if scene.ran_long and finding.where != "shm":
        finding.evidence.append(f"The job reached {scene.distance}, so the model itself fits.")
    return finding
