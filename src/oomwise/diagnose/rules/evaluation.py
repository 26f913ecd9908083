"""`grad-in-eval` and `eval-accumulation`: evaluation needs more memory than it should."""

from collections.abc import Iterator

from oomwise._base.devices import HOST
from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import as_expression
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.growth import Growth, GrowthKind
from oomwise.diagnose.recording.process_view import ProcessView, footprint, highest
from oomwise.diagnose.rewrites import container_of, letting_go, place_of, with_stored_value
from oomwise.diagnose.rules.unheld_growth import unpinning
from oomwise.evidence.records import GradPass, Phase, StepBlock

_SMALLEST_REMARK_BYTES = 16 * MIB
_FEWEST_OUTPUTS_KEPT = 2
_IMAGE_DIMENSIONS = 4
_ALWAYS_MAPPED_BYTES = 32 * MIB
_TRAINER_FIX = """\
# Reduce each batch's logits before they are kept; compute_metrics then gets the result:
trainer.preprocess_logits_for_metrics = lambda logits, labels: (
    logits[0] if isinstance(logits, tuple) else logits
).argmax(-1)"""


def _peak_in(subject: ProcessView, device: str, passes: list[StepBlock], step: int) -> int:
    death = subject.died_on(device)
    died_here = death is not None and death.phase == "evaluation" and death.steps_done >= step
    return max(highest(device, passes), death.needed_bytes if death and died_here else 0)


def _training_peak(subject: ProcessView, device: str, step: int) -> int:
    """Of the steps before, since the host's heap stays large afterwards."""
    return highest(device, [block for block in subject.steps if block.step <= step] or subject.steps[:1])


def diagnose_gradients(subject: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    latest = {(record.model, record.location): record for record in subject.process.all(GradPass)}
    unused = [record for record in latest.values() if not record.used]
    for record in unused[:1]:  # the parts of one model are called from neighbouring lines
        passes = [block for block in subject.passes if block.last >= record.index and block.step == record.step]
        if not record.step and not passes and subject.death:
            yield (
                f"{record.model} was in eval mode with gradients on at {record.location}. If that line evaluates, "
                "it needs `torch.no_grad()`; the run ended too soon to tell."
            )
            return
        excesses = {device: _graph_excess(subject, device, record, passes) for device in subject.devices}
        device = max(excesses, key=lambda name: excesses[name][0] - excesses[name][1])
        peak, usual = excesses[device]
        summary = f"{record.model} is evaluated with gradients on, so it keeps activations for no backward pass"
        if not subject.matters(device, peak - usual):
            yield f"{summary} ({record.location}). It costs little here; `torch.no_grad()` would save time too."
            continue
        keeper = next(
            (one.holder for one in growths if one.kind is GrowthKind.EVALUATION and one.holder.graph_nodes), None
        )
        evidence = [f"Evaluation peaked at {format_size(peak)}, against {format_size(usual)} without it."]
        if keeper:
            evidence.append(f"`{keeper.path}` also keeps the graph of each batch.")
        function = "" if record.function in (None, "<module>") else f" in {record.function}()"
        yield Finding(
            cause="grad-in-eval",
            where=subject.where(device),
            bytes=peak - usual,
            holder=keeper.path if keeper else None,
            location=record.location,
            step=record.step or None,
            summary=f"{summary}: {format_size(peak - usual)}.",
            evidence=[*evidence, "`model.eval()` does not turn gradients off."],
            fix=f"# Around {record.location}{function}:\nwith torch.no_grad():",
        )


def _graph_excess(subject: ProcessView, device: str, record: GradPass, passes: list[StepBlock]) -> tuple[int, int]:
    """The peak of these passes, and the level that the run would have reached without them."""
    starts = (phase for phase in subject.process.all(Phase) if phase.name == "evaluation" and phase.step == record.step)
    start = next(starts, None)
    at_start = footprint(device, start.memory.get(device)) if start else 0
    usual = max(at_start, _training_peak(subject, device, record.step) if record.step or device != HOST else 0)
    peak = _peak_in(subject, device, passes, record.step)
    return (peak, usual) if usual else (0, 0)


def diagnose_accumulation(growth: Growth, all_growths: list[Growth]) -> Iterator[Result]:
    subject, holder, device = growth.subject, growth.holder, growth.device
    first = growth.evaluation_rises[0].before
    passes = [block for block in subject.passes if block.step >= first.step]
    output_bytes = max((block.output_bytes or 0 for block in passes), default=0)
    held_bytes = holder.bytes[device]
    if not passes or (not growth.is_accumulating and held_bytes < _FEWEST_OUTPUTS_KEPT * output_bytes):
        return
    if holder.graph_nodes and any(not record.used for record in subject.process.all(GradPass)):
        return  # that is `grad-in-eval`
    peak = _peak_in(subject, device, passes, first.step)
    usual = max(highest(device, passes[:1]), _training_peak(subject, device, first.step) if first.step else 0)
    # Joining the pieces needs a second copy of them, but anything beyond that is not this holder's doing.
    batches = subject.passes[-1].last - first.passes + 2
    size_bytes = min(peak - usual, round(3 * max(held_bytes, growth.bytes_per_pass * batches)))
    per_pass = sum(
        one.bytes_per_pass for one in all_growths if one.kind is GrowthKind.EVALUATION and one.device == device
    )
    size_bytes = min(size_bytes, round((peak - usual) * growth.bytes_per_pass / per_pass))
    feeds_training = bool(subject.steps) and all(rise.after.step == 0 for rise in growth.evaluation_rises)
    if holder.max_length is not None or feeds_training or not subject.matters(device, size_bytes):
        if held_bytes >= _SMALLEST_REMARK_BYTES:
            yield f"`{holder.path}` gathered {format_size(held_bytes)} or more of the model's outputs."
        return
    yield Finding(
        cause="eval-accumulation",
        where=subject.where(device),
        bytes=size_bytes,
        holder=holder.path,
        location=growth.location,
        step=first.step or None,
        summary=f"`{holder.path}` keeps the results of every evaluation batch, which adds {format_size(size_bytes)}.",
        evidence=[
            f"It grew by {format_size(growth.bytes_per_pass)} a batch, to at least {format_size(held_bytes)}.",
            f"Evaluation peaked at {format_size(peak)}, against {format_size(usual)} without it.",
        ],
        fix=_accumulation_fix(growth),
    )


def _unpinning(growth: Growth) -> str:
    return unpinning(growth) if growth.bytes_per_pass < _ALWAYS_MAPPED_BYTES else ""


def _accumulation_fix(growth: Growth) -> str:
    holder = growth.holder
    name = container_of(holder) or as_expression(holder.path)
    if holder.site is None and "evaluation_loop()" in holder.path:  # Hugging Face's Trainer, or a subclass
        return _TRAINER_FIX + _unpinning(growth)
    if _is_never_reset(growth):
        return f"# It is never reset. At the end of each evaluation, after its last use:\n{letting_go(holder, name)}"
    shape = holder.item_shape or []
    class_axis = 1 if len(shape) >= _IMAGE_DIMENSIONS else -1
    statement = with_stored_value(holder, f"{{}}.argmax({class_axis})".format)
    if statement and len(shape) > 1 and shape[class_axis] > 1:
        return (
            "# Keep only what the metric needs, and drop that step where the results are read.\n"
            f"# If these are class scores, replace {place_of(holder)} with:\n{statement}{_unpinning(growth)}"
        )
    return (
        f"# Add up the metric batch by batch, instead of gathering the results in {name}:\n"
        "total += metric(outputs, targets).item() * len(targets)"
    )


def _is_never_reset(growth: Growth) -> bool:
    """It holds far more than one evaluation adds."""
    evaluations = len({block.step for block in growth.subject.passes})
    one_evaluation_bytes = growth.bytes_per_pass * growth.subject.passes[-1].last / evaluations
    return growth.holder.bytes[growth.device] > 1.5 * one_evaluation_bytes and evaluations > 1
