"""`trial-leak`: what each trial or fold built stays alive in the next."""

from collections.abc import Iterator

from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import as_expression
from oomwise.diagnose.findings import Finding, Forecast, Result
from oomwise.diagnose.recording.growth import Growth
from oomwise.diagnose.recording.process_view import SMALLEST_WASTE_BYTES
from oomwise.diagnose.rewrites import container_of, dropping_fields, letting_go, place_of, with_stored_value
from oomwise.diagnose.rules.retained_graph import detaching_fix
from oomwise.evidence.records import Holder, TrialStart

_SMALLEST_REMARK_BYTES = 16 * MIB
_ISOLATION = """
# Or give each trial a process of its own, by wrapping the function that runs one:
# study.optimize(oomwise.isolated(objective), catch=oomwise.TrialOutOfMemory)"""
_SAVER = """\
def on_disk(kept):  # torch.load(path, weights_only=False) brings it back
    import tempfile
    with tempfile.NamedTemporaryFile(dir=".", suffix=".pt", delete=False) as file:
        torch.save(kept, file)
    return file.name"""


def diagnose(growth: Growth) -> Iterator[Result]:
    subject, holder, size_bytes = growth.subject, growth.holder, growth.total_bytes
    was_fatal = subject.died_on(growth.device) is not None and subject.matters(growth.device, size_bytes)
    # The best model so far is replaced and not added to, though it may be replaced by a larger one.
    piles_up = len(growth.rises) >= (2 if growth.is_accumulating or holder.cycle else 4)
    if not (piles_up or was_fatal):
        return
    trials = [trial for trial in subject.process.all(TrialStart) if trial.number > 1]
    trials_seen = max((trial.number - 1 for trial in trials if trial.step <= growth.last_seen), default=1)
    per_trial = growth.measured_bytes / trials_seen
    summary = (
        f"`{holder.path}` keeps {format_size(per_trial)} from each finished trial: {format_size(size_bytes)} in all."
    )
    has_stopped = growth.was_released or _stayed_flat(growth)
    if not was_fatal and (size_bytes < SMALLEST_WASTE_BYTES or has_stopped):
        if size_bytes >= _SMALLEST_REMARK_BYTES:
            yield f"`{holder.path}` keeps {format_size(size_bytes)} from earlier trials."
        return
    evidence = [f"It rose as trials started, and held {format_size(growth.measured_bytes)} in trial {trials_seen + 1}."]
    if holder.parameter_bytes:
        evidence.append(f"{format_size(holder.parameter_bytes)} of that was the parameters of models no longer in use.")
    forecast = f"+{format_size(per_trial)} a trial, held by `{holder.path}`"
    if (room := subject.room(growth.device)) and trials and not was_fatal:
        last_trial = trials[-1].number + int(max(0, room[1]) / per_trial) + 1
        forecast += f"; reaches the {format_size(room[0])} limit near trial {last_trial:,}"
        evidence.append(f"{forecast}.")
    yield Finding(
        cause="trial-leak",
        where=subject.where(growth.device),
        bytes=size_bytes,
        holder=holder.path,
        location=growth.location,
        step=growth.rises[0].after.step,
        confidence="measured" if piles_up else "likely",
        summary=summary,
        evidence=evidence,
        fix=_fix(holder) + _ISOLATION * _can_be_isolated(holder),
        forecast=Forecast(forecast),
    )


def _stayed_flat(growth: Growth) -> bool:
    """A search that keeps its best few stops growing once it has them."""
    later = [trial for trial in growth.subject.process.all(TrialStart) if trial.step > growth.last_seen]
    per_rise = growth.measured_bytes / len(growth.rises)
    return len(later) >= 2 and growth.own_trend.rise(growth.last_seen + 1) < per_rise / 2


def _can_be_isolated(holder: Holder) -> bool:
    """What a trial adds in a process of its own is lost, and what it returns to the loop is kept as before."""
    return "(): " not in holder.path and not (holder.site and holder.site.read)


def _fix(holder: Holder) -> str:
    if holder.cycle:
        return "# Its objects refer to each other, so collect them before each trial:\nimport gc; gc.collect()"
    if holder.graph_nodes and not holder.parameter_bytes:
        return detaching_fix(holder)
    statement = with_stored_value(holder, "on_disk({})".format)
    if statement and holder.item_kind == "model":
        return f"{_SAVER}\n# Replace {place_of(holder)} with this, and load the model where it is used:\n{statement}"
    name = container_of(holder) or as_expression(holder.path)
    return dropping_fields(holder, name) or (
        f"# Keep only a trial's numbers, and save the rest to disk. When each trial ends:\n{letting_go(holder, name)}"
    )
